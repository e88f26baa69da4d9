"""A small version of the CAMeLBERT study: pre-trains on five nested fractions of Arabic news, then fine-tunes.

    SPANLOOM_DATA=DIR python -m benchmarks.arabic --out DIR

Run the same command again to resume.
"""

import argparse
from pathlib import Path
from typing import Any

import spanloom
from benchmarks.pretraining import untrained_model_like
from benchmarks.tables import format_score, print_row
from spanloom.tasks.benchmarks.fetching import data_folder

FRACTIONS = ("1", "1/2", "1/4", "1/8", "1/16")
# The task and metric of each column. "short" and "long" are the recipe's phases, of 32 and 128 tokens.
PRETRAINING_SCORES = (
    ("short", "masked_lm_loss"),
    ("long", "masked_lm_loss"),
    ("long", "masked_lm_accuracy"),
    ("long", "next_sentence_accuracy"),
)
TASKS: dict[str, dict[str, Any]] = {
    "sentiment": {
        "train": data_folder() / "arsarcasm/ArSarcasm_train.csv",
        "validation": 0.1,
        "test": data_folder() / "arsarcasm/ArSarcasm_test.csv",
        "input": "{tweet}",
        "target": "{sentiment}",
        "metrics": ["f1_macro"],
    },
    "pos": {
        "train": data_folder() / "ud_arabic/ar_pud-ud-test.conllu",
        "validation": 0.1,
        "test": 0.2,
        "input": "{words}",
        "target": "{upos}",
    },
}
EPOCHS = {"sentiment": 3, "pos": 15}


def pretrain(out: Path, fraction: str) -> list[str]:
    """Pre-train `camelbert-tiny` on a fraction of the corpus, and return the cells of its row."""
    overrides = [f"tasks.short.corpus={out / 'corpus'}", f"tasks.short.fraction={fraction}"]
    results = spanloom.run("camelbert-tiny", overrides, out=out / fraction.replace("/", "-"))
    scores = {(score["task"], score["metric"]): score for score in results["scores"]}
    return [*(format_score(scores[key]) for key in PRETRAINING_SCORES), f"{results['train']['seconds']:.0f} s"]


def fine_tune(out: Path, task: str, source: str) -> str:
    """Return the test score after fine-tuning. `source` is the folder name of a pre-training run, or "fresh"."""
    recipe = {
        "model": untrained_model_like(out / "1", out / "corpus") if source == "fresh" else out / source,
        "tasks": {task: TASKS[task]},
        "train": {"epochs": EPOCHS[task], "learning_rate": {"schedule": "linear", "peak": 5e-4, "warmup": 0.1}},
    }
    return format_score(spanloom.run(recipe, out=out / f"{source}-{task}")["scores"][-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    out = parser.parse_args().out.absolute()

    files = data_folder() / "saudinewsnet/*.json"
    text_options: dict[str, Any] = {"field": "content", "normalizer": "arabic"}
    if not (out / "vocabulary").exists():
        print(spanloom.train_tokenizer(files, kind="wordpiece", size=4000, out=out / "vocabulary", **text_options))
    print(spanloom.build_corpus(files, tokenizer=out / "vocabulary", out=out / "corpus", **text_options)["counts"])
    print_row("Fraction", "Loss at 32", "Loss at 128", "Masked accuracy", "Next-sentence accuracy", "Training")
    for fraction in FRACTIONS:
        print_row(fraction, *pretrain(out, fraction))
    print_row("From", "Sentiment, macro F1", "POS, accuracy")
    for source in ("1", "1-16", "fresh"):
        print_row(source, *(fine_tune(out, task, source) for task in TASKS))


if __name__ == "__main__":
    main()
