"""Trains a vocabulary, builds a corpus and runs `pretrain-tiny` on real text, then fine-tunes with and without it.

    SPANLOOM_DATA=DIR python -m benchmarks.pretraining --out DIR

Run the same command again to resume.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import spanloom
from benchmarks.tables import format_score, print_row
from spanloom.corpus.folder import Corpus
from spanloom.evaluation.held_out import CorpusEvaluation
from spanloom.recipe.loading import load_recipe
from spanloom.tasks.benchmarks.fetching import data_folder
from spanloom.tasks.corpus_settings import SpanCorruptionSettings
from spanloom.tasks.span_corruption import SpanCorruptionExamples

FINE_TUNING_TASKS = ("glue/sst2", "circa")


def unigram_loss(run: Path) -> float:
    """Return the loss, on the run's held-out targets, of a baseline that knows only each target token's frequency."""
    recipe, _ = load_recipe(run)
    settings = recipe.tasks["text"]
    assert isinstance(settings, SpanCorruptionSettings)
    corpus = Corpus(Path(settings.corpus))
    train = SpanCorruptionExamples(corpus, "train", settings)
    train_targets = np.concatenate([train.example(row, 0).target for row in range(0, len(train), 2)])
    counts = np.bincount(train_targets, minlength=corpus.tokenizer.size) + 0.5

    held_out = SpanCorruptionExamples(corpus, "validation", settings)
    scored_rows = CorpusEvaluation("", "", settings, held_out, "").rows
    targets = np.concatenate([held_out.example(row, 0).target for row in scored_rows])
    return float(-np.log(counts / counts.sum())[targets].mean())


def untrained_model_like(run: Path, corpus: Path) -> dict[str, Any]:
    """Return a recipe's `model` for fine-tuning the architecture of a pre-training run from fresh weights."""
    recipe, _ = load_recipe(run)
    return {**recipe.as_written()["model"], "tokenizer": corpus, "dropout_rate": 0.1}


def fine_tune(model: Path | dict[str, Any], task: str, out: Path) -> str:
    """Return the validation score after fine-tuning."""
    recipe = {
        "model": model,
        "tasks": {task: {"splits": ["train", "validation"]}},
        "train": {"task": task, "steps": 500, "batch_size": 32},
        "checkpoints": {"every": 500},
        "evaluate": {"limit": 2000},
    }
    return format_score(spanloom.run(recipe, out=out)["scores"][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    out = parser.parse_args().out.absolute()

    files = [data_folder() / "wikipedia_en", data_folder() / "c4"]
    if not (out / "vocabulary").exists():
        print(spanloom.train_tokenizer(files, size=4000, out=out / "vocabulary"))
    print(spanloom.build_corpus(files, tokenizer=out / "vocabulary", out=out / "corpus")["counts"])
    pretrained = out / "pretrained"
    results = spanloom.run("pretrain-tiny", {"tasks.text.corpus": out / "corpus"}, out=pretrained)
    print(f"{results['parameters']:,} parameters, {results['train']}, {results['wall_seconds']:.0f} s in all")
    for score in results["scores"]:
        print(score["metric"], format_score(score))
    print(f"unigram loss {unigram_loss(pretrained):.2f}", flush=True)

    untrained = untrained_model_like(pretrained, out / "corpus")
    print_row("Task", "Pre-trained", "Fresh")
    for task in FINE_TUNING_TASKS:
        name = Path(task).name
        pretrained_score = fine_tune(pretrained, task, out / f"{name}-tuned")
        print_row(task, pretrained_score, fine_tune(untrained, task, out / f"{name}-fresh"))


if __name__ == "__main__":
    main()
