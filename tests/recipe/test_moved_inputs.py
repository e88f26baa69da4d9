"""A run finds its data after the folder that holds both has been renamed, or says how to name it."""

import json
import shlex
import shutil

import pytest

import spanloom
from spanloom.errors import InputError
from tests.helpers import sentences, snapshot, write_csv

METRIC = "def one(targets, predictions):\n    return 1.0\n"


@pytest.fixture
def moved_run(tmp_path, tiny_model):
    """A function that finishes a run in old/runs/a with data in old/data, and then renames old/ to new/."""

    def train_and_move(train="rows.csv", **keys):
        data = tmp_path / "old/data"
        data.mkdir(parents=True)
        write_csv(data / "rows.csv", ["text", "kind"], sentences(20))
        (data / "scoring.py").write_text(METRIC)
        files = [str(data / name) for name in train] if isinstance(train, list) else str(data / train)
        task = {"train": files, "validation": 0.2, "input": "{text}", "target": "{kind}"} | keys
        recipe = {"model": tiny_model, "tasks": {"kinds": task}, "train": {"steps": 1, "batch_size": 2}}
        spanloom.run(recipe, out=tmp_path / "old/runs/a")
        return (tmp_path / "old").rename(tmp_path / "new") / "runs/a"

    return train_and_move


@pytest.mark.parametrize("train", ["rows.csv", "*.csv", ["rows.csv"]])
def test_a_run_finds_the_data_and_metrics_that_moved_with_it(moved_run, tmp_path, train):
    run = moved_run(train, metrics=[f"{tmp_path}/old/data/scoring.py:one"])
    before = snapshot(run)
    assert spanloom.evaluate(run)["scores"][0]["value"] == spanloom.run(run)["scores"][0]["value"]
    assert snapshot(run) == before
    assert spanloom.run(run, ["train.steps=2"])["train"]["steps"] == 2
    assert spanloom.evaluate((tmp_path / "new").rename(tmp_path / "newer") / "runs/a")["scores"]


def test_other_content_in_the_same_place_is_not_used(moved_run, tmp_path):
    run = moved_run()
    original = shutil.move(tmp_path / "new/data/rows.csv", tmp_path / "elsewhere.csv")
    write_csv(tmp_path / "new/data/rows.csv", ["text", "kind"], sentences(21))
    with pytest.raises(InputError, match=r"has other content.* tasks\.kinds\.train=PATH$"):
        spanloom.evaluate(run)
    assert spanloom.evaluate(run, overrides=[f"tasks.kinds.train={original}"])["scores"]


@pytest.mark.parametrize("train", ["rows.csv", ["rows.csv"]])
def test_a_run_without_recorded_inputs_names_the_override(moved_run, train):
    run = moved_run(train)
    record = json.loads((run / "run.json").read_text())
    del record["inputs"]
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="is no longer there") as caught:
        spanloom.run(run, ["train.steps=2"])
    overrides = shlex.split(str(caught.value).rpartition("command: ")[2])
    assert spanloom.run(run, ["train.steps=2", *overrides])["train"]["steps"] == 2
