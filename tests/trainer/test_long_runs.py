"""Stopping by time, retention, divergence and rewinds, a full disk, and the tracker."""

import errno
import json
import math
import re
import shutil
import subprocess
from collections import namedtuple
from contextlib import suppress

import numpy as np
import pytest
import wandb
from typer.testing import CliRunner

import spanloom
from spanloom.api import checkpoints as checkpoints_api
from spanloom.cli.app import app
from spanloom.errors import InputError, SpanloomError, Stopped
from spanloom.models import tensor_files
from spanloom.models.t5.model import T5
from spanloom.runs import rewinding
from spanloom.runs.divergence_detector import DivergenceDetector
from spanloom.runs.logs import TrainLog
from spanloom.settings import parse_duration
from spanloom.trainer import stages
from spanloom.training import loop
from tests.helpers import json_lines, stop_at, weights_bytes

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def checkpoint_contents(run):
    """Return what each checkpoint holds, "all" or "weights", by step."""
    return {entry["step"]: entry["holds"] for entry in checkpoints_api.list_checkpoints(run)}


def scale_loss(monkeypatch, batch_numbers, factor):
    """Multiply the loss of these batches of 8 examples, which are numbered from 1 in data order."""
    forward = T5.forward
    batch_after = loop.Phase.batch_after
    bad_micro_batches = []

    def track_batch(self, drawn):
        examples, micro_batches = batch_after(self, drawn)
        if drawn // 8 + 1 in batch_numbers:
            bad_micro_batches.extend(micro_batches)
        return examples, micro_batches

    def scaled_forward(self, batch, *arguments):
        is_bad = any(batch.inputs.ids is bad.inputs.ids for bad in bad_micro_batches)
        return {name: loss * (factor if is_bad else 1) for name, loss in forward(self, batch, *arguments).items()}

    monkeypatch.setattr(loop.Phase, "batch_after", track_batch)
    monkeypatch.setattr(T5, "forward", scaled_forward)


def test_a_time_limit_saves_and_stops_and_does_not_change_the_weights(recipe, run, tmp_path):
    with pytest.raises(Stopped, match="Stopped at step 1"):
        spanloom.run(recipe, out=run, stop_after="0.001s")
    spanloom.run(recipe, ["checkpoints.every=0.0001s", "evaluate.every=6", "checkpoints.keep.last=20"], out=run)
    spanloom.run(
        recipe, ["checkpoints.every=2h", "evaluate.every=6", "checkpoints.keep.every=5"], out=tmp_path / "slow"
    )
    assert list(checkpoint_contents(run)) == list(range(1, 13)) and list(checkpoint_contents(tmp_path / "slow")) == [
        5,
        6,
        10,
        12,
    ]
    assert weights_bytes(run, 12) == weights_bytes(tmp_path / "slow", 12)
    assert [parse_duration(text) for text in ("23h", "1h 30m", "90S")] == [82_800, 5400, 90]
    with pytest.raises(InputError, match="--stop-after: a time is written"):
        spanloom.run(recipe, out=run, stop_after="23")


def test_older_checkpoints_keep_only_their_weights(recipe, run):
    spanloom.run(
        recipe, ["checkpoints={every: 2, keep: {last: 3, every: 4, optimizer: 2}}", "evaluate.select=last"], out=run
    )
    assert checkpoint_contents(run) == {4: "weights", 8: "weights", 10: "all", 12: "all"}
    assert not (run / "checkpoints/4/optimizer").exists()
    assert spanloom.evaluate(run, checkpoint=4)["best_step"] == 4
    with pytest.raises(InputError, match="only its weights"):
        checkpoints_api.rewind(run, 4)


def test_a_rewind_sets_the_later_steps_aside_and_they_come_out_the_same(recipe, run, monkeypatch):
    spanloom.run(recipe, out=run)
    before = weights_bytes(run, 12)
    scores = (run / "eval/validation/kinds-metrics.jsonl").read_text()
    with monkeypatch.context() as patch:  # The process dies right after it has recorded the rewind.
        patch.setattr(rewinding, "complete_rewind", lambda *_: None)
        checkpoints_api.rewind(run, 4)
    spanloom.run(run)
    assert weights_bytes(run, 12) == weights_bytes(run / "rewound/1", 12) == before
    assert (run / "rewound/1/eval/validation/kinds-000008.json").is_file()
    assert (run / "eval/validation/kinds-metrics.jsonl").read_text() == scores
    assert [line["step"] for line in json_lines(run / "train.jsonl")] == list(range(1, 13))


def test_the_printed_rewind_skips_a_bad_batch_and_the_recipe_replays_it(recipe, run, tmp_path, monkeypatch):
    scale_loss(monkeypatch, [7], math.inf)
    with pytest.raises(SpanloomError, match="Step 7 has a loss of inf") as caught:
        spanloom.run(recipe, out=run)
    command = re.search(r"spanloom (checkpoints rewind .*) &&", str(caught.value))[1].split()
    assert command[3:] == ["4", "--skip-batches", "3"] and CliRunner().invoke(app, command).exit_code == 0
    spanloom.run(recipe, out=run)
    spanloom.run(run / "recipe.yaml", out=tmp_path / "replay")
    spanloom.run(recipe, ["divergence.rewinds=1"], out=tmp_path / "auto")
    assert weights_bytes(run, 12) == weights_bytes(tmp_path / "replay", 12) == weights_bytes(tmp_path / "auto", 12)
    assert json.loads((run / "checkpoints/12/state.json").read_text())["drawn"] == {"kinds": 15 * 8}

    checkpoints_api.rewind(run, 0)  # This undoes the skip, although the run's recipe still lists it.
    with pytest.raises(SpanloomError, match="Step 7"):
        spanloom.run(run)


def test_a_loss_that_stays_high_is_diagnosed_and_rewound_a_few_times_at_most(recipe, run, tmp_path, monkeypatch):
    settings = [
        "train.steps=40",
        "divergence.patience=6",
        "checkpoints={every: 4, keep: {last: 1}}",
        "evaluate.every=40",
    ]
    scale_loss(monkeypatch, range(26, 40), 10)
    stop_at(monkeypatch, 28)
    with pytest.raises(Stopped):
        spanloom.run(recipe, settings, out=run)
    with pytest.raises(
        SpanloomError, match=r"(?s)diverged: since step 26.* At step 31.*rewind \S+ 24 --skip-batches 7"
    ):
        spanloom.run(recipe, settings, out=run)
    monkeypatch.undo()
    scale_loss(monkeypatch, range(26, 40), 10)
    with pytest.raises(SpanloomError, match="has used its 1 automatic rewinds"):
        spanloom.run(recipe, [*settings, "divergence.rewinds=1"], out=run)
    assert spanloom.run(recipe, [*settings, "divergence.rewinds=3"], out=run)["train"]["steps"] == 40
    record = json.loads((run / "run.json").read_text())
    assert record["skips"] == {"24": 13} and [rewind["to"] for rewind in record["rewinds"]] == [24, 24]


@pytest.mark.parametrize("hard_fraction", [0.02, 0.3, 0.5])
def test_a_noisy_loss_is_not_taken_for_divergence(hard_fraction):
    """The losses are heavy-tailed, and those of single examples from a hard task and a nearly solved one."""
    generator = np.random.default_rng(0)
    losses = np.where(generator.random(50_000) < hard_fraction, 5.0, 0.02) * generator.lognormal(0, 0.7, 50_000)
    detector = DivergenceDetector()
    longest_streak = 0
    for loss in losses:
        detector = detector.with_loss(loss)
        longest_streak = max(longest_streak, detector.high)
    assert 0 < longest_streak < 20


def test_a_full_disk_is_reported_and_loses_no_work(recipe, run, tmp_path, monkeypatch):
    save_file = tensor_files.save_file

    def fail_at_step_8(tensors, path, metadata):
        if ".8." in str(path) and "optimizer" in str(path):
            raise tensor_files.SafetensorError(f"I/O error: No space left on device (os error {errno.ENOSPC})")
        save_file(tensors, path, metadata)

    with monkeypatch.context() as patch, pytest.raises(SpanloomError, match=r"is full.* Checkpoint 4 is intact"):
        patch.setattr(tensor_files, "save_file", fail_at_step_8)
        spanloom.run(recipe, out=run)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["4"]
    with monkeypatch.context() as patch, pytest.raises(SpanloomError, match=r"a checkpoint needs .* MB are free"):
        free = iter([10**12, 10**12, 10])
        patch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(next(free)))
        spanloom.run(recipe, out=run)
    spanloom.run(recipe, out=run)
    spanloom.run(recipe, out=tmp_path / "uninterrupted")
    assert weights_bytes(run, 12) == weights_bytes(tmp_path / "uninterrupted", 12)


def test_a_disk_that_really_fills_up_loses_no_work(recipe, tmp_path, monkeypatch):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    try:
        log_step = stages._log_step

        def fill_disk_and_log(logs, result, speed):
            if result.position.step == 6:
                with suppress(OSError):
                    (disk / "other").write_bytes(bytes(2**23))
            log_step(logs, result, speed)

        with monkeypatch.context() as patch, pytest.raises(SpanloomError, match=r"is full.* Checkpoint 4 is intact"):
            patch.setattr(stages, "_log_step", fill_disk_and_log)
            spanloom.run(recipe, out=disk / "run")
        (disk / "other").unlink()
        for run in (disk / "run", tmp_path / "uninterrupted"):
            spanloom.run(recipe, out=run)
        assert weights_bytes(disk / "run", 12) == weights_bytes(tmp_path / "uninterrupted", 12)
        assert [line["step"] for line in json_lines(disk / "run/train.jsonl")] == list(range(1, 13))
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_rewind_takes_the_later_steps_out_of_the_summary(recipe, run):
    spanloom.run(recipe, out=run)
    checkpoints_api.rewind(run, 8)
    assert [line["step"] for line in json_lines(run / "eval/validation/kinds-metrics.jsonl")] == [4, 8]


@pytest.mark.parametrize("step", [0, 10, 5000, 19_990, 20_000])
def test_a_long_log_is_truncated_to_the_resumed_step(tmp_path, step):
    lines = [json.dumps({"step": logged, "loss": 1.0}) + "\n" for logged in range(10, 20_001, 10)]
    (tmp_path / "train.jsonl").write_text("".join(line.replace(" ", " " * 50) for line in lines) + '{"step": 200')
    with TrainLog(tmp_path, step):
        assert [line["step"] for line in json_lines(tmp_path / "train.jsonl")] == list(range(10, step + 1, 10))


def test_the_tracker_has_one_id_across_resumes_and_its_failure_stops_nothing(recipe, run, monkeypatch, log_text):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(run.parent / "wandb"))
    tracked = ["log.wandb.project=trial"]
    stop_at(monkeypatch, 6)
    with pytest.raises(Stopped):
        spanloom.run(recipe, tracked, out=run)
    spanloom.run(recipe, tracked, out=run)
    wandb.teardown()
    files = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.stem for file in files} == {f"run-{json.loads((run / 'run.json').read_text())['id']}"}
    stored = b"".join(file.read_bytes() for file in files)
    assert all(word in stored for word in (b"train/loss", b"test/kinds/accuracy", b"kind: {text}"))

    monkeypatch.setattr(wandb, "init", lambda **_: 1 / 0)
    assert spanloom.run(recipe, [*tracked, "train.steps=13"], out=run)["train"]["steps"] == 13
    assert "Weights & Biases failed" in log_text()


def test_skips_in_the_recipe_survive_a_rewind_and_past_skips_cannot_change(recipe, run):
    spanloom.run(recipe, ["skips={10: 2}"], out=run)
    checkpoints_api.rewind(run, 4, 1)
    assert not (run / "model/model.safetensors").exists()
    spanloom.run(run, ["skips.6=3"])
    assert json.loads((run / "run.json").read_text())["skips"] == {"4": 1, "6": 3, "10": 2}
    with pytest.raises(InputError, match=r"skips\.6: the run is past that step"):
        spanloom.run(run, ["skips.6=5"])


@pytest.mark.parametrize("archived", [False, True])
def test_a_run_with_no_usable_checkpoint_does_not_silently_start_over(recipe, run, tmp_path, monkeypatch, archived):
    stop_at(monkeypatch, 10)
    with pytest.raises(Stopped):
        spanloom.run(recipe, ["checkpoints.keep.optimizer=1"], out=run)
    if archived:
        checkpoints_api.archive(run, str(tmp_path / "archive"), every=8)
    for step in (8, 10):
        (run / f"checkpoints/{step}/state.json").write_text("{")
    if archived:
        monkeypatch.undo()
        assert spanloom.run(run)["train"]["steps"] == 12 and not (run / "damaged/4").exists()
    else:
        with pytest.raises(InputError, match=r"checkpoints rewind \S+ 0"):
            spanloom.run(run)


def test_a_run_that_fell_back_does_not_resume_from_a_later_archived_step(recipe, run, tmp_path, monkeypatch):
    def run_until(step):
        with monkeypatch.context() as patch, pytest.raises(Stopped):
            stop_at(patch, step)
            spanloom.run(recipe, out=run)

    run_until(8)
    checkpoints_api.archive(run, str(tmp_path / "archive"), every=8)
    (run / "checkpoints/8/state.json").write_text("{")
    run_until(5)
    for step in (4, 5):
        (run / f"checkpoints/{step}/state.json").write_text("{")
    spanloom.run(recipe, out=run)
    assert [line["step"] for line in json_lines(run / "train.jsonl")] == list(range(1, 13))
