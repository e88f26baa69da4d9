"""The whole chain on real text: a vocabulary, a corpus, `pretrain-tiny`, and fine-tunes with and without it.

    SPANLOOM_DATA=DIR python -m benchmarks.pretraining --out DIR

The same command resumes.
"""

import argparse
from pathlib import Path

import numpy as np

import spanloom
from spanloom.corpus.folder import Corpus
from spanloom.evaluation.held_out import CorpusEvaluation
from spanloom.recipe.loading import load_recipe
from spanloom.tasks.benchmarks.fetching import data_folder
from spanloom.tasks.span_corruption import SpanCorruptionExamples

FINE_TUNES = ("glue/sst2", "circa")


def unigram_loss(run: Path) -> float:
    """On the targets that the run was scored on, of a model that knows only how often each token is a target."""
    settings = load_recipe(run)[0].tasks["text"]
    corpus = Corpus(Path(settings.corpus))
    train, held = (SpanCorruptionExamples(corpus, split, settings) for split in ("train", "validation"))
    seen = np.concatenate([train.example(row, 0).target for row in range(0, len(train), 2)])
    counts = np.bincount(seen, minlength=corpus.tokenizer.size) + 0.5
    targets = np.concatenate([held.example(row, 0).target for row in CorpusEvaluation("", "", settings, held, "").rows])
    return float(-np.log(counts / counts.sum())[targets].mean())


def shown(score: dict) -> str:
    return f"{score['value']:.2f} ({score['low']:.2f} to {score['high']:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    out = parser.parse_args().out.absolute()

    files = [data_folder() / "wikipedia_en", data_folder() / "c4"]
    if not (out / "vocabulary").exists():
        print(spanloom.train_tokenizer(files, size=4000, out=out / "vocabulary"))
    print(spanloom.build_corpus(files, tokenizer=out / "vocabulary", out=out / "corpus")["counts"])
    results = spanloom.run("pretrain-tiny", {"tasks.text.corpus": out / "corpus"}, out=out / "pretrained")
    print(f"{results['parameters']:,} parameters, {results['train']}, {results['wall_seconds']:.0f} s in all")
    print(*(f"{score['metric']} {shown(score)}" for score in results["scores"]), sep="\n")
    print(f"unigram loss {unigram_loss(out / 'pretrained'):.2f}", flush=True)

    fresh = load_recipe(out / "pretrained")[0].as_written()["model"] | {
        "tokenizer": out / "corpus",
        "dropout_rate": 0.1,
    }
    print("| Task | Pre-trained | Fresh |")
    for task in FINE_TUNES:
        recipe = {"train": {"task": task, "steps": 500, "batch_size": 32}, "checkpoints": {"every": 500}}
        recipe |= {"evaluate": {"limit": 2000}, "tasks": {task: {"splits": ["train", "validation"]}}}
        models = {"tuned": out / "pretrained", "fresh": fresh}
        runs = (
            spanloom.run(recipe | {"model": own}, out=out / f"{Path(task).name}-{name}") for name, own in models.items()
        )
        print(f"| {task} | {' | '.join(shown(run['scores'][0]) for run in runs)} |", flush=True)


if __name__ == "__main__":
    main()
