"""A run that is killed, stopped or damaged resumes to the same result, and refuses changes that would alter it."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import spanloom
from spanloom.errors import InputError, SpanloomError, Stopped
from spanloom.evaluation.generation import Seq2SeqRunner
from spanloom.runs import checkpoints
from spanloom.storage import files
from tests.helpers import json_lines, sentences, snapshot, stop_at, weights_bytes, write_csv

# This has two tasks, several micro-batches per step, a warm-up, dropout, and more than one epoch.
MIXED = [
    "tasks.echo={train: rows.csv, input: '{kind} {text}', target: '{text}'}",
    "mixtures.both={tasks: [kinds, echo], rates: equal}",
    "train={task: both, steps: 30, batch_size: 12, learning_rate: {schedule: cosine, peak: 5e-3, warmup: 10}}",
    "checkpoints.every=8",
    "hardware.micro_batch_tokens=100",
]


class Crash(BaseException):
    """Stands in for the death of the process."""


def outcome(run):
    """Return everything that a run produces, except for timings."""
    results = json.loads((run / "results.json").read_text())
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    return {
        "weights": weights_bytes(run, results["train"]["steps"]),
        "export": (run / "model" / "model.safetensors").read_bytes(),
        "log": [line | {"seconds": 0} for line in json_lines(run / "train.jsonl")],
        "curve": [(event.step, event.value) for event in board.Scalars("train/loss")],
        "scores": [score | {"seconds": 0} for score in results["scores"]],
        "predictions": {path.relative_to(run): path.read_text() for path in run.glob("eval/*/*.jsonl")},
        "leftovers": list(run.rglob("*.partial")),
    }


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"


@pytest.fixture
def halfway(recipe, run, monkeypatch):
    """The folder of a run that was stopped at step 6 of 12."""
    stop_at(monkeypatch, 6)
    with pytest.raises(Stopped, match="Stopped at step 6"):
        spanloom.run(recipe, out=run)
    return run


@pytest.mark.parametrize(
    "optimizer", ["adafactor", *(pytest.param(name, marks=pytest.mark.long) for name in ("adamw", "muon"))]
)
@pytest.mark.slow
def test_a_killed_and_resumed_run_matches_an_uninterrupted_one(recipe, run, tmp_path, optimizer):
    overrides = [*MIXED, f"train.optimizer={optimizer}"]
    script = """
import os, signal
from spanloom.cli.app import main
from spanloom.trainer import stages

log_step = stages._log_step

def log_and_die(logs, result, speed):
    log_step(logs, result, speed)
    logs.sync()
    if result.position.step == 21:
        os.kill(os.getpid(), signal.SIGKILL)

stages._log_step = log_and_die
main()
"""
    child = subprocess.run([sys.executable, "-c", script, "run", recipe, *overrides, "--out", run], capture_output=True)
    assert child.returncode == -signal.SIGKILL, child.stderr
    assert json_lines(run / "train.jsonl")[-1]["step"] == 21 and not (run / "checkpoints/24").exists()

    spanloom.run(recipe, overrides, out=run)
    spanloom.run(recipe, overrides, out=tmp_path / "uninterrupted")
    assert outcome(run) == outcome(tmp_path / "uninterrupted")


@pytest.mark.long
def test_the_same_command_recovers_from_a_crash_at_any_commit(recipe, tmp_path, monkeypatch):
    overrides = ["train.steps=4", "checkpoints.every=2", "checkpoints.keep.last=1"]
    commit = files._commit
    commits_until_crash = 10**6

    def commit_or_crash(partial, path):
        nonlocal commits_until_crash
        if path.is_relative_to(tmp_path):
            commits_until_crash -= 1
            if not commits_until_crash:
                shutil.copytree(tmp_path / "run", tmp_path / "as the crash left it")  # before any clean-up
                raise Crash
        commit(partial, path)

    monkeypatch.setattr(files, "_commit", commit_or_crash)
    monkeypatch.setattr(files, "sync", lambda path: None)
    spanloom.run(recipe, overrides, out=tmp_path / "uninterrupted")
    expected = outcome(tmp_path / "uninterrupted")
    commits = 10**6 - commits_until_crash
    assert commits > 25
    for number in range(1, commits + 1):
        commits_until_crash = number
        with pytest.raises(Crash):
            spanloom.run(recipe, overrides, out=tmp_path / "run")
        shutil.rmtree(tmp_path / "run")
        crashed = (tmp_path / "as the crash left it").rename(tmp_path / f"crashed-{number}")
        spanloom.run(recipe, overrides, out=crashed)
        assert outcome(crashed) == expected, f"after a crash at commit {number}"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.slow
def test_a_signal_saves_and_stops(recipe, run, tmp_path, monkeypatch, signal_number):
    spanloom.run(recipe, out=tmp_path / "uninterrupted")
    handler = signal.getsignal(signal_number)
    stop_at(monkeypatch, 7, signal_number)
    with pytest.raises(Stopped):
        spanloom.run(recipe, out=run)
    assert signal.getsignal(signal_number) == handler and (run / "checkpoints/7").is_dir()
    spanloom.run(run)
    assert outcome(run) == outcome(tmp_path / "uninterrupted")


@pytest.mark.slow
def test_a_signal_interrupts_validation(recipe, run, tmp_path, monkeypatch):
    spanloom.run(recipe, out=tmp_path / "uninterrupted")
    search = Seq2SeqRunner.search

    def spy(self, inputs, *arguments):
        if len(inputs) > 2:
            signal.raise_signal(signal.SIGTERM)
        return search(self, inputs, *arguments)

    with monkeypatch.context() as patch, pytest.raises(Stopped, match="step 4"):
        patch.setattr(Seq2SeqRunner, "search", spy)
        spanloom.run(recipe, out=run)
    spanloom.run(run)
    assert outcome(run) == outcome(tmp_path / "uninterrupted")


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-10] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: flip_a_byte(path / "weights/rank-0.safetensors"), "does not match its hash"),
        (lambda path: os.truncate(path / "optimizer/rank-0.safetensors", 99), "has 99 bytes instead"),
        (lambda path: (path / "state.json").unlink(), "state.json is missing"),
        (lambda path: (path / "manifest.json").write_text('{"fi'), "manifest.json is missing or unreadable"),
        (lambda path: (path / "manifest.json").write_text('{"files": {"../4/state.json": {}}}'), "is missing"),
    ],
)
@pytest.mark.slow
def test_a_damaged_checkpoint_is_skipped(recipe, halfway, tmp_path, log_text, damage, message):
    damage(halfway / "checkpoints/6")
    with (halfway / "train.jsonl").open("a") as log:
        log.write('{"step": 7, "lo')
    with pytest.raises(Stopped):  # at step 6 once more
        spanloom.run(halfway)
    spanloom.run(halfway)
    assert "Skipping checkpoint 6" in log_text() and message in log_text() and "Resuming from step 4" in log_text()
    assert (halfway / "damaged/6").is_dir()
    with pytest.raises(Stopped):
        spanloom.run(recipe, out=tmp_path / "other")
    spanloom.run(tmp_path / "other")
    assert outcome(halfway) == outcome(tmp_path / "other")


def test_a_full_disk_leaves_the_last_checkpoint_and_no_partial_files(halfway, monkeypatch):
    def raise_disk_full(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SpanloomError, match="is full: No space"):
        patch.setattr(checkpoints, "write_manifest", raise_disk_full)
        spanloom.run(halfway)
    assert sorted(path.name for path in (halfway / "checkpoints").iterdir()) == ["4", "6"]
    assert spanloom.run(halfway)["train"]["steps"] == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("seed=1", "seed was 0 and is now 1"),
        ("train.learning_rate=1e-4", "train.learning_rate.peak was 0.005 and is now 0.0001"),
        ("train.batch_size=4", "train.batch_size was 8"),
        ("train.steps=10", "train.steps was 12"),
        ("train.z_loss=1e-4", "train.z_loss"),
        ("train.optimizer=adamw", "train.optimizer.name"),
        ("model.dropout_rate=0", "model.dropout_rate"),
        ("tasks.kinds.input=the {text}", "tasks.kinds.input"),
        ("tasks.kinds.validation=0.3", "tasks.kinds.validation was 0.15"),
        ("tasks.kinds.train=fewer.csv", "tasks.kinds.train holds other rows"),
    ],
)
def test_a_change_that_affects_the_weights_is_refused_by_name_unless_allowed(halfway, tmp_path, override, key):
    write_csv(tmp_path / "fewer.csv", ["text", "kind"], sentences(90))
    before = snapshot(halfway)
    with pytest.raises(InputError, match=key):
        spanloom.run(halfway, [override])
    assert snapshot(halfway) == before

    results = spanloom.run(halfway, [override], allow_change=[override.partition("=")[0]])
    changes = json.loads((halfway / "run.json").read_text())["changes"]
    assert (changes[0]["step"], changes[0]["key"]) == (6, key.split()[0])
    assert spanloom.run(halfway) == results


def test_allowing_one_change_does_not_allow_another(halfway, tmp_path, t5_small):
    with pytest.raises(InputError, match=r"--allow-change seed\.$"):
        spanloom.run(halfway, ["seed=1", "train.batch_size=4"], allow_change=["train.batch_size"])
    with pytest.raises(InputError, match="Did you mean 'seed'"):
        spanloom.run(halfway, ["seed=1"], allow_change=["sed"])
    with pytest.raises(InputError, match=r"can't be replaced: model\.from"):
        spanloom.run(halfway, {"model.from": t5_small}, allow_change=["model"])
    with pytest.raises(InputError, match="already reached step 6"):
        spanloom.run(halfway, ["train.steps=5"], allow_change=["train.steps"])


def test_a_run_of_0_1_0_whose_file_now_decodes_differently_resumes_with_cp1252(recipe, run, tmp_path, monkeypatch):
    rows = write_csv(tmp_path / "rows.csv", ["text", "kind"], [(f"{text}…", kind) for text, kind in sentences(100)])
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 6)
        spanloom.run(recipe, out=run)
    # The run has seen this file's Windows-1252 reading, and the detector chooses another.
    rows.write_bytes(rows.read_bytes().decode().encode("cp1252"))
    monkeypatch.setattr("chardet.detect", lambda data, max_bytes: {"encoding": "cp437"})
    record = json.loads((run / "run.json").read_text())

    def refusal(version, override):
        (run / "run.json").write_text(json.dumps(record | {"versions": {"spanloom": version}}))
        with pytest.raises(InputError, match="other settings") as caught:
            spanloom.run(run, override)
        return str(caught.value)

    hint = "set `format: {encoding: cp1252}`"
    assert hint not in refusal("0.2.0", [])
    assert hint not in refusal("0.1.0", ["tasks.kinds.format={encoding: cp1252}", "seed=1"])
    assert hint not in refusal("0.1.0", ["tasks.kinds.format={encoding: cp437}"])
    message = refusal("0.1.0", [])
    assert "tasks.kinds.train holds other rows" in message and hint in message

    assert spanloom.run(run, ["tasks.kinds.format={encoding: cp1252}"])["train"]["steps"] == 12
    assert json.loads((run / "run.json").read_text())["changes"] == []


def test_data_and_model_may_move_and_other_keys_may_change(recipe, halfway, tmp_path, tiny_model):
    shutil.copytree(halfway, tmp_path / "unchanged")
    spanloom.run(tmp_path / "unchanged")
    (tmp_path / "rows.csv").unlink()
    moved = tmp_path / "moved.jsonl"
    moved.write_text("".join(json.dumps({"id": 1, "text": text, "kind": kind}) + "\n" for text, kind in sentences(100)))
    harmless = {"checkpoints.every": 5, "log.every": 2, "evaluate.limit": 10, "tasks.kinds.metrics": ["f1_macro"]}
    model = shutil.copytree(tiny_model, tmp_path / "moved model")
    results = spanloom.run(recipe, {"tasks.kinds.train": moved, "model": model} | harmless, out=halfway)

    assert weights_bytes(halfway, 12) == weights_bytes(tmp_path / "unchanged", 12)
    assert json.loads((halfway / "run.json").read_text())["changes"] == []
    # Step 4 was scored under the old settings. It is scored again, so that all candidates are comparable.
    curve = json_lines(halfway / "eval/validation/kinds-metrics.jsonl")
    assert [(line["step"], list(line)) for line in curve] == [(step, ["step", "f1_macro"]) for step in (4, 10, 12)]
    assert [score["examples"] for score in results["scores"]] == [10, 15]


@pytest.mark.slow
def test_more_steps_repeat_selection_and_testing(recipe, run, tmp_path):
    first = spanloom.run(recipe, out=run)
    second = spanloom.run(recipe, ["train.steps=40"], out=run)
    spanloom.run(recipe, ["train.steps=40"], out=tmp_path / "uninterrupted")
    assert first["best_step"] <= 12 < second["best_step"] == second["scores"][-1]["step"]
    extended = outcome(run)
    uninterrupted = outcome(tmp_path / "uninterrupted")
    assert all(extended[part] == uninterrupted[part] for part in ("weights", "export", "log", "scores"))
    changes = json.loads((run / "run.json").read_text())["changes"]
    assert changes == [{"step": 12, "key": "train.steps", "from": 12, "to": 40}]


def test_an_edit_to_the_stored_recipe_of_a_finished_run_takes_effect(recipe, run):
    spanloom.run(recipe, out=run)
    text = (run / "recipe.yaml").read_text()
    (run / "recipe.yaml").write_text(text.replace("seed: 0", "seed: 1", 1))
    with pytest.raises(InputError, match="seed was 0"):
        spanloom.run(run)
    (run / "recipe.yaml").write_text(text.replace("steps: 12", "steps: 13"))
    assert spanloom.run(run)["train"]["steps"] == 13


@pytest.mark.slow
def test_bf16_resumes_bit_for_bit_too(recipe, run, tmp_path, monkeypatch):
    spanloom.run(recipe, out=tmp_path / "fp32")
    spanloom.run(recipe, ["hardware.precision=bf16"], out=tmp_path / "uninterrupted")
    stop_at(monkeypatch, 6)
    with pytest.raises(Stopped):
        spanloom.run(recipe, ["hardware.precision=bf16"], out=run)
    spanloom.run(run)
    assert (
        weights_bytes(run, 12) == weights_bytes(tmp_path / "uninterrupted", 12) != weights_bytes(tmp_path / "fp32", 12)
    )


def test_more_steps_keep_the_schedule_and_warn(recipe, run, log_text):
    linear = "train.learning_rate={schedule: linear, peak: 8e-3, warmup: 4}"
    spanloom.run(recipe, [linear], out=run)
    spanloom.run(recipe, [linear, "train.steps=14"], out=run)
    assert "The schedule ends at step 12, so steps 13 to 14 run at its last rate, 0, and learn nothing" in log_text()
    spanloom.run(run, ["train.steps=15", "train.learning_rate.steps=24"], allow_change=["train.learning_rate.steps"])
    rates = [1000 * line["learning_rate"] for line in json_lines(run / "train.jsonl")]
    assert rates == pytest.approx([0, 2, 4, 6, 8, 7, 6, 5, 4, 3, 2, 1, 0, 0, 4])


def test_another_micro_batch_size_resumes_with_a_warning(halfway, log_text):
    spanloom.run(halfway, ["hardware.micro_batch_tokens=50"])
    assert "not bit for bit as it would have: micro_batch_tokens was 2048, now 50" in log_text()
