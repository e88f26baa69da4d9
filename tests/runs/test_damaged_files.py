"""A run whose checkpoints are whole outlives damage to its other files."""

import json
import os
import shlex
from pathlib import Path

import pytest

import spanloom
from spanloom.api import checkpoints as checkpoints_api
from spanloom.errors import InputError, Stopped
from tests.helpers import sentences, stop_at, weights_bytes, write_csv

SHORT = ["train.steps=4", "checkpoints.every=2", "evaluate.limit=2", "evaluate.test_limit=2"]


def truncate(path):
    os.truncate(path, path.stat().st_size // 2 + 3)


@pytest.fixture
def finished(recipe, tmp_path):
    spanloom.run(recipe, SHORT, out=tmp_path / "finished")
    return tmp_path / "finished"


@pytest.fixture
def stopped(recipe, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 3)
        spanloom.run(recipe, SHORT, out=tmp_path / "stopped")
    return tmp_path / "stopped"


def test_a_run_with_a_truncated_record_refuses_changes_and_resumes_to_the_same_bits(
    stopped, finished, tmp_path, log_text
):
    truncate(stopped / "run.json")
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        spanloom.run(stopped, ["seed=1"])
    rows = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(90))
    with pytest.raises(InputError, match="holds other rows"):
        spanloom.run(stopped)
    write_csv(rows, ["text", "kind"], sentences(100))
    spanloom.run(stopped)
    assert weights_bytes(stopped, 4) == weights_bytes(finished, 4)
    assert json.loads((stopped / "run.json").read_text())["state"] == "finished"
    assert log_text().count("run.json is damaged or missing") == 1


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{}")], ids=["missing", "empty"])
def test_a_missing_or_empty_record_is_rebuilt_too(stopped, finished, damage):
    damage(stopped / "run.json")
    spanloom.run(stopped)
    assert weights_bytes(stopped, 4) == weights_bytes(finished, 4)


def test_a_finished_run_with_a_truncated_record_exports_its_best_checkpoint_and_rewinds(finished, tmp_path):
    checkpoints_api.rewind(finished, 2)
    results = spanloom.run(finished)
    (finished / "results.json").write_text(json.dumps(results | {"best_step": 2}))
    truncate(finished / "run.json")
    exported = spanloom.export(finished, out=tmp_path / "export")
    assert json.loads((exported / "spanloom.json").read_text())["step"] == 2
    checkpoints_api.rewind(finished, 2)
    assert (finished / "rewound/2/checkpoints/4").is_dir()
    assert spanloom.run(finished)["scores"][0]["value"] == results["scores"][0]["value"]


def test_truncated_results_are_called_damaged_and_are_written_again(finished):
    truncate(finished / "results.json")
    with pytest.raises(InputError, match=r"results\.json is damaged") as caught:
        spanloom.compare([finished])
    _, command, folder = shlex.split(str(caught.value).rpartition(": ")[2])
    getattr(spanloom, command)(folder)
    assert spanloom.compare([finished])


def test_lines_that_the_log_has_lost_are_reported(stopped, log_text):
    truncate(stopped / "train.jsonl")
    spanloom.report(stopped)
    assert "train.jsonl is damaged" in log_text()
    spanloom.run(stopped)
    assert "train.jsonl has no intact line for steps 2 to 3" in log_text()


def test_a_truncated_list_of_archived_checkpoints_can_be_deleted(finished, tmp_path):
    checkpoints_api.archive(finished, str(tmp_path / "archive"))
    truncate(finished / "archive.json")
    with pytest.raises(InputError, match="Delete it"):
        checkpoints_api.list_checkpoints(finished)
    (finished / "archive.json").unlink()
    assert checkpoints_api.archive(finished, str(tmp_path / "archive")) == [2, 4]


def test_a_truncated_list_of_a_sweeps_members_can_be_deleted(recipe, tmp_path):
    spanloom.run(recipe, [*SHORT, "sweep={seed: [1]}"], out=tmp_path / "sweep")
    truncate(tmp_path / "sweep/sweep.json")
    with pytest.raises(InputError, match="Delete it"):
        spanloom.compare([tmp_path / "sweep"])
    (tmp_path / "sweep/sweep.json").unlink()
    assert spanloom.compare(list((tmp_path / "sweep").glob("*/")))
