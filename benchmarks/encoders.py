"""Fine-tunes five encoders with their defaults on the same 4,000 rows of SST-2 and of ArSarcasm.

    SPANLOOM_DATA=DIR python -m benchmarks.encoders --out DIR

Run the same command again to resume.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import spanloom
from benchmarks.tables import format_score, print_header, print_row, read_rows
from spanloom.tasks.benchmarks.fetching import data_folder

ENCODERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "distilbert/distilbert-base-multilingual-cased",
    "FacebookAI/xlm-roberta-base",
    "intfloat/e5-small-v2",
)
TRAINING_ROWS = 4000
VALIDATION_ROWS = 800  # They only fit the temperature, since a run saves one checkpoint.
TASKS: dict[str, dict[str, Any]] = {
    "sst2": {
        "train": data_folder() / "glue/SST-2/train.tsv",
        "test": data_folder() / "glue/SST-2/dev.tsv",
        "input": "{sentence}",
        "target": "{label}",
        "metrics": ["accuracy"],
    },
    "arsarcasm": {
        "train": data_folder() / "arsarcasm/ArSarcasm_train.csv",
        "test": data_folder() / "arsarcasm/ArSarcasm_test.csv",
        "input": "{tweet}",
        "target": "{sentiment}",
        "metrics": ["f1_macro"],
    },
}


def validation_rows(path: Path) -> list[dict[str, str]]:
    """Return a seeded sample of the rows that follow the training rows."""
    return random.Random(0).sample(read_rows(path)[TRAINING_ROWS:], VALIDATION_ROWS)


def fine_tune(encoder: str, task: str, out: Path) -> list[str]:
    """Fine-tune and test an encoder, and return the cells of its row."""
    recipe = {
        "model": encoder,
        "tasks": {task: TASKS[task] | {"take": TRAINING_ROWS, "validation": validation_rows(TASKS[task]["train"])}},
        "train": {"task": task},
        "checkpoints": {"every": 1000},  # only after the last step
    }
    results = spanloom.run(recipe, out=out / f"{Path(encoder).name}-{task}")
    _, score = results["scores"]
    calibration = results["calibration"]
    return [
        f"{results['parameters'] / 1e6:.0f}M",
        format_score(score, digits=1),
        f"{results['train']['seconds'] / 60:.1f}",
        f"{score['examples'] / score['seconds']:.0f}",
        f"{calibration['ece_before']:.3f}, {calibration['ece_after']:.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--encoders", nargs="+", default=ENCODERS, metavar="MODEL")
    options = parser.parse_args()

    print_header("Task", "Encoder", "Parameters", "Score", "Minutes of training", "Test rows/s", "ECE before, after")
    for task in options.tasks:
        for encoder in options.encoders:
            print_row(task, encoder, *fine_tune(encoder, task, options.out))


if __name__ == "__main__":
    main()
