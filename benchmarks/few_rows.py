"""Trains classifiers on a few rows of each class: Spanloom with its defaults, SetFit, and the TF-IDF baseline.

    SPANLOOM_DATA=DIR python -m benchmarks.few_rows --out DIR

Each draw of rows goes to all three in turn, in one process. A time runs from the encoder's name to a saved model.
Run the same command again to resume.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import spanloom
from benchmarks.tables import print_header, print_row, read_rows
from spanloom.diagnostics.linear_models import BASELINES, tfidf_features
from spanloom.models.released import ENGLISH_SENTENCE_ENCODER, MULTILINGUAL_SENTENCE_ENCODER
from spanloom.tasks.benchmarks.fetching import data_folder

Rows = list[dict[str, str]]  # each has a `text` and a `label`
Predict = Callable[[list[str]], list[str]]
TEST_ROWS = 1000
ARTICLES = 20
SETFIT_PAIRS = 20  # of each kind for each row, as in its paper


def read_table(name: str, text: str, label: str) -> Rows:
    return [{"text": row[text], "label": row[label]} for row in read_rows(data_folder() / name)]


def sst2() -> tuple[Rows, Rows]:
    read = partial(read_table, text="sentence", label="label")
    return read("glue/SST-2/train.tsv"), read("glue/SST-2/dev.tsv")


def arsarcasm() -> tuple[Rows, Rows]:
    read = partial(read_table, text="tweet", label="sentiment")
    test = read("arsarcasm/ArSarcasm_test.csv")
    return read("arsarcasm/ArSarcasm_train.csv"), random.Random(0).sample(test, TEST_ROWS)


def squad_articles() -> tuple[Rows, Rows]:
    """The task is to name the article that a question is about."""
    articles = json.loads((data_folder() / "squad/dev-v1.1.json").read_bytes())["data"][:ARTICLES]
    titles = {
        question["question"]: article["title"]
        for article in articles
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    }
    rows = [{"text": text, "label": title} for text, title in titles.items()]
    random.Random(0).shuffle(rows)
    return rows[TEST_ROWS:], rows[:TEST_ROWS]


class Task(NamedTuple):
    read: Callable[[], tuple[Rows, Rows]]  # the rows to draw from, and the test rows
    encoder: str


TASKS = {
    "sst2": Task(sst2, ENGLISH_SENTENCE_ENCODER),
    "arsarcasm": Task(arsarcasm, MULTILINGUAL_SENTENCE_ENCODER),
    "articles": Task(squad_articles, "sentence-transformers/all-MiniLM-L6-v2"),
}


def draw(rows: Rows, per_class: int, seed: int) -> Rows:
    counts: Counter[str] = Counter()
    drawn = []
    for row in random.Random(seed).sample(rows, len(rows)):
        counts[row["label"]] += 1
        if counts[row["label"]] <= per_class:
            drawn.append(row)
    return drawn


def train_spanloom(rows: Rows, encoder: str, folder: Path) -> Predict:
    task = {"train": rows, "input": "{text}", "target": "{label}"}
    spanloom.run({"model": encoder, "tasks": {"few": task}, "train": {}}, out=folder)
    return lambda texts: spanloom.load(folder / "model").predict(texts)


def train_setfit(rows: Rows, encoder: str, folder: Path) -> Predict:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(encoder)
    options = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
    arguments = TrainingArguments(output_dir=str(folder), num_iterations=SETFIT_PAIRS, **options)
    Trainer(model=model, args=arguments, train_dataset=Dataset.from_list(rows)).train()
    model.save_pretrained(folder)
    return lambda texts: list(map(str, model.predict(texts, as_numpy=True)))


def train_tfidf(rows: Rows, encoder: str, folder: Path) -> Predict:
    labels = [row["label"] for row in rows]
    return lambda texts: BASELINES["label"].linear(labels, *tfidf_features([row["text"] for row in rows], texts))


METHODS = {"spanloom": train_spanloom, "setfit": train_setfit, "tfidf": train_tfidf}


def measure(method: str, encoder: str, rows: Rows, test: Rows) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        predict = METHODS[method](rows, encoder, Path(folder) / "run")
        seconds = time.perf_counter() - start
        predictions = predict([row["text"] for row in test])
    accuracy = 100 * fmean(label == row["label"] for label, row in zip(predictions, test, strict=True))
    return {"accuracy": accuracy, "seconds": seconds}


def warm_up(methods: list[str], encoder: str) -> None:
    """Do the imports and the downloads, and compile the kernels, before anything is timed."""
    rows = [{"text": word, "label": word} for word in ("yes", "no")]
    for method in methods:
        measure(method, encoder, rows, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--per-class", type=int, default=8, metavar="ROWS")
    parser.add_argument("--draws", type=int, default=5)
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    table = []
    for name in options.tasks:
        task = TASKS[name]
        pool, test = task.read()
        warm_up(options.methods, task.encoder)
        results: dict[str, list[dict[str, float]]] = {method: [] for method in options.methods}
        for seed in range(options.draws):
            rows = draw(pool, options.per_class, seed)
            for method in options.methods:
                path = options.out / f"{name}-{options.per_class}-{seed}-{method}.json"
                if not path.exists():
                    path.write_text(json.dumps(measure(method, task.encoder, rows, test)))
                results[method].append(json.loads(path.read_text()))
        for method, draws in results.items():
            scores = [result["accuracy"] for result in draws]
            spread = f"{fmean(scores):.1f} ± {stdev(scores):.1f}" if len(scores) > 1 else f"{scores[0]:.1f}"
            mean_seconds = fmean(result["seconds"] for result in draws)
            seconds = "" if method == "tfidf" else f"{mean_seconds:.1f}"  # It is fitted only as it predicts.
            table.append((name, method, spread, ", ".join(f"{score:.1f}" for score in scores), seconds))

    print_header("Task", "Method", "Accuracy", "Each draw", "Seconds")
    for cells in table:
        print_row(*cells)


if __name__ == "__main__":
    main()
