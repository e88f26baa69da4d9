import json

import pytest
from typer.testing import CliRunner

from spanloom.cli.app import app
from spanloom.recipe.loading import load_recipe
from spanloom.tasks.folds import fold_splits
from spanloom.tasks.loading import load_splits
from tests.tables import save


class Starter:
    """The recipe that `spanloom init` wrote, loaded."""

    def __init__(self, document):
        self.path = document["file"]
        self.text = document["recipe"]
        self.columns = {column["name"]: column for column in document["columns"]}
        self.recipe = load_recipe(self.path)[0]
        ((self.name, self.task),) = self.recipe.tasks.items()
        self.splits = load_splits(self.name, self.task)

    @property
    def folds(self):
        return list(fold_splits(self.splits["train"], self.task, self.recipe.folds))

    @property
    def records(self):
        """The (input, target) of every row, sorted."""
        return sorted((record.input.string, record.target) for split in self.splits.values() for record in split)


@pytest.fixture
def init(tmp_path):
    """Return a function that saves a file, and runs `spanloom init` on it."""

    def init(name, content, *flags):
        save(tmp_path, name.partition("#Rows")[0], content)
        out = tmp_path / "recipes" / "first.yaml"
        out.unlink(missing_ok=True)
        arguments = ["init", str(tmp_path / name), "--out", str(out), "--json", *flags]
        return Starter(json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout))

    return init
