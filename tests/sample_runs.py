"""Small tasks and training runs that the tests of several packages share."""

import re

import spanloom
from tests.conftest import RECIPE
from tests.helpers import WORDS, json_lines, sentences, write_csv

LABELS = "tasks.kinds.labels=[animal, fruit, tool]"  # an override for RECIPE
ROWS = sentences(240)
TRAIN = {"steps": 60, "batch_size": 16, "learning_rate": 3e-3}
_KIND_OF_WORD = {word: kind for kind, words in WORDS.items() for word in words}


def train_kinds(folder, model):
    """Train RECIPE until it predicts all three kinds, and return the run's folder. The recipe is beside it."""
    write_csv(folder / "rows.csv", ["text", "kind"], sentences(100))
    (folder / "recipe.yaml").write_text(RECIPE.format(model=model))
    spanloom.run(folder / "recipe.yaml", ["train.steps=150", "checkpoints.every=50"], out=folder / "run")
    return folder / "run"


def saved_test_predictions(run):
    return json_lines(next(run.glob("eval/test/kinds-0*.jsonl")))


def tags_of(text):
    return [f"B-{_KIND_OF_WORD[word]}" if word in _KIND_OF_WORD else "O" for word in text.split()]


def conll_text(rows, line_format="{word} X {tag}"):
    """Return a line for each word and an empty line after each sentence. `{number}` counts a sentence's words."""
    lines = []
    for text, _ in rows:
        for number, (word, tag) in enumerate(zip(text.split(), tags_of(text), strict=True), 1):
            lines.append(line_format.format(number=number, word=word, tag=tag))
        lines.append("")
    return "".join(f"{line}\n" for line in lines)


def write_tasks(folder):
    """Write the data of a task for each type of output, and return the tasks' recipe sections by name."""

    def topics(text):
        return "; ".join(word for word in ("old", "new") if word in text.split())

    rows = [(text, kind, topics(text), list(WORDS).index(kind) + 0.5) for text, kind in ROWS]
    table = {"train": str(write_csv(folder / "rows.csv", ["text", "kind", "topics", "size"], rows)), "validation": 0.2}
    (folder / "rows.conll").write_text(conll_text(ROWS))
    return {
        "label": table | {"input": "kind: {text}", "target": "{kind}"},
        "pair": table | {"input": ["the {topics}", "{text}"], "target": "{kind}", "labels": list(WORDS)},
        "labels": table | {"input": "{text}", "target": "{topics}", "predicts": "labels"},
        "number": table | {"input": "{text}", "target": "{size}", "metrics": ["pearson_corrcoef", "rmse"]},
        "tags": {
            "train": str(folder / "rows.conll"),
            "validation": 0.2,
            "input": "{words}",
            "target": "{tags}",
            "metrics": ["entity_f1", "accuracy"],
        },
    }


def train_task(model, task, out, /, **sections):
    """Train `model` on one task, which is named "task". `sections` replace those of the recipe."""
    recipe = {"model": str(model), "tasks": {"task": task}, "train": TRAIN, "checkpoints": {"every": 30}}
    return spanloom.run(recipe | {"hardware": {"device": "cpu", "precision": "fp32"}} | sections, out=out)


def run_card_example(folder, monkeypatch):
    """Run the Python example in a model card, and return the first value that it prints."""
    monkeypatch.chdir(folder)
    printed = []
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1], {"print": printed.append})
    return printed[0]
