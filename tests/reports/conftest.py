import json

import pytest

import spanloom
from tests.helpers import sentences, write_csv

MARKUP = "<script>document.title='run'</script><img src=x onerror=alert(1)>"
ARABIC = "هذا ثعلب قديم"


@pytest.fixture(scope="session")
def grid(tmp_path_factory, tiny_model):
    """A sweep of two learning rates with two seeds each. Its test inputs include HTML, which pages must escape."""
    folder = tmp_path_factory.mktemp("grid")
    write_csv(folder / "rows.csv", ["text", "kind"], sentences(150))
    write_csv(folder / "test.csv", ["text", "kind"], [*sentences(40, 1), (MARKUP, "tool"), (ARABIC, "animal")])
    task = {"train": folder / "rows.csv", "validation": 0.2, "test": folder / "test.csv", "input": "kind: {text}"}
    task |= {"target": "{kind}", "labels": ["animal", "fruit", "tool"], "metrics": ["accuracy", "f1_macro"]}
    recipe = {"model": tiny_model, "tasks": {"kinds": task}, "train": {"steps": 40, "batch_size": 16}}
    recipe |= {"checkpoints": {"every": 20}, "hardware": {"price_per_hour": 3600, "precision": "fp32"}}
    spanloom.run(recipe | {"sweep": {"train.learning_rate": ["1e-4", "1e-2"], "seed": [1, 2]}}, out=folder / "sweep")
    return folder / "sweep"


@pytest.fixture
def read_results():
    return lambda run: json.loads((run / "results.json").read_text())
