"""Compares the estimates of `spanloom plan` with real runs of five varied recipes, each run right after its plan.

SPANLOOM_DATA=DIR python -m benchmarks.plan
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.processes import run_spanloom
from benchmarks.tables import print_row

T5 = "google-t5/t5-small"
BERT = "google-bert/bert-base-uncased"
RECIPES: dict[str, dict[str, Any]] = {
    "t5-small on Circa": {"model": T5, "train": {"task": "circa", "steps": 20, "batch_size": 64}},
    "flan-t5-small on BoolQ": {
        "model": "google/flan-t5-small",
        "train": {"task": "superglue/boolq", "steps": 20, "batch_size": 16},
    },
    "Pre-training T5 1.1 small": {
        "model": {"preset": "t5-1.1-small"},
        "tasks": {"text": {"corpus": "t5"}},
        "train": {"steps": 8, "batch_size": 8},
    },
    "bert-base on SST-2": {"model": BERT, "train": {"task": "glue/sst2", "steps": 16, "batch_size": 32}},
    "Pre-training bert-mini, in two phases": {
        "model": {"preset": "bert-mini"},
        "tasks": {"short": {"corpus": "bert", "input_length": 128}, "long": {"corpus": "bert", "input_length": 512}},
        "train": [{"task": "short", "steps": 40, "batch_size": 32}, {"task": "long", "steps": 20, "batch_size": 8}],
    },
}
ONE_SMALL_VALIDATION = {"checkpoints": {"every": 1000}, "evaluate": {"limit": 64, "test_limit": 64}}


def plan_and_run(title: str, recipe_file: Path, out: Path) -> None:
    """Print the row of one recipe."""
    plan = run_spanloom("plan", recipe_file)
    run = run_spanloom("run", recipe_file, "--out", out)
    planned_seconds = plan.output["train"]["seconds"]
    real_seconds = run.output["train"]["seconds"]
    planned_bytes = plan.output["memory"]["bytes"]
    print_row(
        title,
        f"{plan.seconds:.0f} s",
        f"{planned_seconds:.1f} s, {real_seconds:.1f} s",
        f"{planned_seconds / real_seconds - 1:+.0%}",
        f"{planned_bytes / 1e9:.2f} GB, {run.peak_bytes / 1e9:.2f} GB",
        f"{planned_bytes / run.peak_bytes - 1:+.0%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", type=int, default=range(len(RECIPES)), help="row numbers, counted from 0")
    options = parser.parse_args()
    text = Path(os.environ["SPANLOOM_DATA"], "wikipedia_en/wiki_00")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for corpus, tokenizer in (("t5", T5), ("bert", BERT)):
            run_spanloom("corpus", text, "--tokenizer", tokenizer, "--out", folder / corpus)
        print_row("Recipe", "The plan took", "Training: planned, real", "Off by", "Memory: planned, real", "Off by")
        for number, (title, recipe) in enumerate(RECIPES.items()):
            if number in options.only:
                (folder / "recipe.yaml").write_text(json.dumps(recipe | ONE_SMALL_VALIDATION))
                plan_and_run(title, folder / "recipe.yaml", folder / str(number))


if __name__ == "__main__":
    main()
