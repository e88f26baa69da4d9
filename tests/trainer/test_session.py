"""What a run saves, and what it leaves behind when it ends early."""

import json
import shutil
import threading

import pytest

import spanloom
from spanloom.api import checkpoints as checkpoints_api
from spanloom.errors import SpanloomError, Stopped
from spanloom.storage.background import BackgroundWorker
from spanloom.storage.stores import Bucket, StoreError
from spanloom.storage.temporary_names import BACKUP_SUFFIX, temporary_path
from spanloom.trainer import session, stages
from tests.helpers import stop_at


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def test_the_steps_to_keep_and_to_archive_are_saved(recipe, run, tmp_path):
    rules = {"every": 4, "keep": {"last": 1, "every": 3}, "archive": {"to": str(tmp_path / "archive"), "every": 5}}
    spanloom.run(recipe, {"train.steps": 6, "checkpoints": rules, "evaluate.select": "last"}, out=run)
    entries = checkpoints_api.list_checkpoints(run)
    assert [entry["step"] for entry in entries if entry["archived"]] == [5]
    assert [entry["step"] for entry in entries if entry["holds"]] == [3, 6]


def test_an_archive_interval_beyond_the_run_warns(recipe, run, tmp_path, log_text):
    spanloom.run(recipe, {"train.steps": 1, "checkpoints.archive": {"to": str(tmp_path / "a"), "every": 5}}, out=run)
    assert "nothing will be archived" in log_text()


@pytest.mark.parametrize(("module", "function"), [(stages, "train"), (session, "_prepare_folder")])
def test_any_exception_marks_the_run_as_failed(recipe, run, monkeypatch, module, function):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(module, function, fail)
    with pytest.raises(MemoryError):
        spanloom.run(recipe, out=run)
    assert json.loads((run / "run.json").read_text())["state"] == "failed"


def test_archiving_ends_between_files_and_before_the_run_is_unlocked(recipe, run, tmp_path, monkeypatch):
    is_copying = threading.Event()
    is_closing = threading.Event()
    copied = []

    def put_until_closing(self, path, name, put=Bucket.put):
        is_copying.set()
        is_closing.wait()
        put(self, path, name)
        copied.append(threading.current_thread())

    def close_during_a_copy(self, close=BackgroundWorker.close, **options):
        is_copying.wait()
        is_closing.set()
        close(self, **options)

    overrides = {"checkpoints.archive.to": str(tmp_path / "archive"), "train.steps": 6}
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Bucket, "put", put_until_closing)
        patch.setattr(BackgroundWorker, "close", close_during_a_copy)
        stop_at(patch, 5)
        spanloom.run(recipe, overrides, out=run)
    assert [thread.is_alive() for thread in copied] == [False]
    assert not (run / "archive.json").exists()
    assert checkpoints_api.archive(run) == [4, 5]


def test_an_export_that_a_crash_left_aside_is_put_back_with_the_users_files(recipe, run):
    spanloom.run(recipe, ["train.steps=1"], out=run)
    (run / "model/LICENSE").write_text("mine")
    (run / "model").rename(temporary_path(run / "model", BACKUP_SUFFIX))
    spanloom.run(run)
    assert (run / "model/LICENSE").read_text() == "mine"


def test_an_outage_of_the_archive_that_a_run_resumes_from_exits_1(recipe, run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 2)
        spanloom.run(recipe, ["train.steps=3"], out=run)
    checkpoints_api.archive(run, str(tmp_path / "archive"))
    shutil.rmtree(run / "checkpoints")

    def fail(*_):
        raise StoreError("503")

    with monkeypatch.context() as patch, pytest.raises(SpanloomError, match="503") as caught:
        patch.setattr(Bucket, "listing", fail)
        spanloom.run(run)
    assert caught.value.exit_code == 1
    assert spanloom.run(run)["train"]["steps"] == 3
