"""Trains a vocabulary, builds a corpus and runs `pretrain-tiny` on real text, then fine-tunes with and without it.

    SPANLOOM_DATA=DIR python -m benchmarks.pretraining --out DIR

Run the same command again to resume.
"""

import argparse
from pathlib import Path
from typing import Any

import spanloom
from benchmarks.tables import format_score
from spanloom.recipe.loading import load_recipe
from spanloom.reports.tables import to_markdown
from spanloom.tasks.benchmarks.fetching import data_folder

SEEDS = [1, 2, 3]
EXPLANATIONS = {
    "dataset": "esnli",
    "splits": {"train": "validation", "test": "test"},
    "validation": 0.03,
    "take": 1000,
    "input": "{label}: {hypothesis}",
    "target": "{explanations.0}",
    "target_length": 48,
    "metrics": ["rougeL"],
    "allow_unknown": True,
}


def print_plateau(results: dict[str, Any]) -> None:
    """Print a pre-training run's scores, and how far it is below the unigram entropy."""
    print(f"{results['parameters']:,} parameters, {results['train']}, {results['wall_seconds']:.0f} s in all")
    for score in results["scores"]:
        print(score["metric"], format_score(score))
    print({key: results["scores"][0][key] for key in ("hidden_token_loss", "unigram_entropy")}, flush=True)


def compare_with_fresh_weights(run: Path, corpus: Path, recipe: dict[str, Any], rates: list[float], out: Path) -> None:
    """Fine-tune a run's model, and the same architecture from fresh weights. Print the paired difference.

    Each side takes whichever of the `rates` is best for it on validation.
    """
    pretrained, _ = load_recipe(run)
    fresh = pretrained.as_written()["model"] | {"tokenizer": corpus, "dropout_rate": None}
    variants = {"pretrained": {"model": run}, "fresh": {"model": fresh}}
    sweep = {"seed": SEEDS, "train.learning_rate.peak": rates, "variants": variants}
    recipe = recipe | {"train": recipe["train"] | {"learning_rate": {"schedule": "linear", "warmup": 0.1}}}
    spanloom.run(recipe | {"sweep": sweep, "checkpoints": {"every": 100_000}}, out=out)
    print(to_markdown(spanloom.compare(out, baseline="fresh", best_of="train.learning_rate.peak")), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    out = parser.parse_args().out.absolute()

    files = [data_folder() / "wikipedia_en", data_folder() / "c4"]
    if not (out / "vocabulary").exists():
        print(spanloom.train_tokenizer(files, size=4000, out=out / "vocabulary"))
    print(spanloom.build_corpus(files, tokenizer=out / "vocabulary", out=out / "corpus")["counts"])
    print_plateau(spanloom.run("pretrain-tiny", {"tasks.text.corpus": out / "corpus"}, out=out / "pretrained"))
    recipe = {"tasks": {"explanations": EXPLANATIONS}, "train": {"steps": 200, "batch_size": 16}}
    recipe["evaluate"] = {"test_limit": 1000}
    compare_with_fresh_weights(out / "pretrained", out / "corpus", recipe, [2e-3, 1e-2], out / "explanations")


if __name__ == "__main__":
    main()
