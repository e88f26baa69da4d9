"""Training on several processes, which communicate through gloo on the loopback interface."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

import spanloom
from spanloom import SpanloomError, Stopped
from spanloom.batching.order import DataOrder
from spanloom.devices.ranks import Ranks, ranks_from_launcher
from spanloom.models.t5.model import T5
from spanloom.models.tensor_files import open_weights
from spanloom.recipe.loading import to_yaml
from spanloom.trainer import stages
from tests.conftest import require_program
from tests.helpers import (
    TINY_1_1,
    as_examples,
    assert_near,
    json_lines,
    mixed_examples,
    sentences,
    started,
    stop_at,
    write_csv,
    write_tiny_model,
)
from tests.services import free_port

pytestmark = pytest.mark.slow

RUN = [sys.executable, "-m", "spanloom", "run"]
VARIANTS = ("t5", "t5-few", "t5-muon", "bert", "bert-few")


@pytest.fixture(scope="session")
def sweep(tmp_path_factory, tiny_bert, bert_corpus):
    """A reference sweep, run on one process. A batch has either many micro-batches or fewer than three examples."""
    folder = tmp_path_factory.mktemp("ranks")
    # Adafactor factors only matrices that are at least this large.
    wide_t5 = write_tiny_model(folder / "t5", TINY_1_1.changed(d_model=128, d_ff=130, num_layers=1))
    write_csv(folder / "rows.csv", ["text", "kind"], sentences(80))
    write_csv(folder / "one.csv", ["text", "kind"], sentences(1, 5))
    # The long targets make the evaluation's batches so small that there are several.
    kinds = {
        "train": str(folder / "rows.csv"),
        "validation": 0.5,
        "test": str(folder / "one.csv"),
        "input": "kind: {text}",
        "target": "{kind}",
    }
    text = {"corpus": str(bert_corpus), "objective": "masked_lm", "input_length": 48}
    t5 = {
        "model.from": str(wide_t5),
        "train": {"task": "kinds", "optimizer": {"scale_parameter": True}, "learning_rate": 1e-2},
    }
    bert = {
        "model.from": str(tiny_bert),
        "tasks.text": text,
        "mixtures.both": {"rates": {"kinds": 1, "text": 3}},
        "train.task": "both",
    }
    variants = {"t5": t5 | {"evaluate.beams": 16}, "t5-few": t5 | {"train.batch_size": 2, "train.optimizer": "adamw"}}
    variants["t5-few"] |= {"train.learning_rate": 1e-4}
    variants["t5-muon"] = t5 | {"train.optimizer": "muon", "train.learning_rate": 1e-4}
    variants |= {
        "bert": bert | {"evaluate.limit": 200},
        "bert-few": bert | {"train.batch_size": 2, "evaluate.limit": 7},
    }
    recipe = {
        "model": {"dropout_rate": 0},
        "tasks": {"kinds": kinds | {"target_length": 4}},
        "checkpoints": {"every": 2},
    }
    recipe |= {"train": {"steps": 4, "batch_size": 11, "clip_norm": 0.5}, "sweep": {"variants": variants}}
    recipe |= {"hardware": {"device": "cpu", "precision": "fp32", "micro_batch_tokens": 50}}
    (folder / "recipe.yaml").write_text(to_yaml(recipe))
    spanloom.run(folder / "recipe.yaml", out=folder / "single")
    return folder


def start_ranks(size, *arguments, **environment):
    """Start `spanloom run ARGUMENTS` once for each rank, as a launcher would."""
    port = free_port()
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [Ranks(rank, size, rank, size, "127.0.0.1", port) for rank in range(size)]
    return started([([*RUN, *arguments], environment | rank.environment()) for rank in ranks])


def weights(run):
    return {name: read() for name, read in open_weights(run / "checkpoints/4").items()}


def comparable_weights(run):
    """The gradient of a key bias is only rounding error, which Adam turns into a full-size step, so leave it out."""
    return {name: tensor for name, tensor in weights(run).items() if not name.endswith("key.bias")}


def assert_same_run(run, reference):
    for actual, expected in zip(json_lines(run / "train.jsonl"), json_lines(reference / "train.jsonl"), strict=True):
        assert actual["tokens"] == expected["tokens"]
        for key in ("loss", "gradient_norm"):
            assert actual[key] == pytest.approx(expected[key], rel=1e-5)
    assert_near(comparable_weights(run), comparable_weights(reference), 1e-3)
    for file in sorted(reference.glob("eval/*/*-0*.jsonl")):
        for actual, expected in zip(json_lines(run / file.relative_to(reference)), json_lines(file), strict=True):
            for key in ("input", "prediction", "row"):
                assert actual.get(key) == expected.get(key)
            assert actual.get("loss", 0) == pytest.approx(expected.get("loss", 0), rel=1e-4)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.long)])
def test_any_number_of_ranks_trains_and_scores_as_one_does(sweep, tmp_path, size):
    overrides = "sweep.hardware.shard=[false, true]", f"hardware.activation_checkpointing={size == 3}"
    with start_ranks(size, sweep / "recipe.yaml", *overrides, "--out", tmp_path / "sweep") as ranks:
        stderr = ranks[0].communicate(timeout=300)[1]
        assert [rank.wait(20) for rank in ranks] == [0] * size, stderr
    assert "[rank0]" not in stderr, "torch printed a warning"
    for variant in VARIANTS:
        for shard in ("false", "true"):
            run = tmp_path / f"sweep/{variant}_shard-{shard}"
            assert_same_run(run, sweep / "single" / variant)
            assert len(list(run.glob("checkpoints/4/weights/*"))) == (size if shard == "true" else 1)
            assert json.loads((run / "results.json").read_text())["devices"] == size
            assert not list(run.rglob(".*.partial"))
    percents = [float(percent) for percent in re.findall(r"Sharded: a rank holds ([\d.]+)%", stderr)]
    assert len(percents) == len(VARIANTS) and all(100 / size <= percent < 100 / size + 4 for percent in percents)


def call_at_step(monkeypatch, step, action):
    log_step = stages._log_step

    def log_and_act(logs, result, speed):
        log_step(logs, result, speed)
        if result.position.step == step:
            action()

    monkeypatch.setattr(stages, "_log_step", log_and_act)


def follower_pid():
    """Return the id of the one follower that this process has started."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    (pid,) = [child for child in children if "distributed.follower" in Path(f"/proc/{child}/cmdline").read_text()]
    return int(pid)


def test_a_run_moves_between_numbers_of_ranks_and_a_signal_to_any_rank_stops_it(sweep, tmp_path, monkeypatch):
    member = sweep / "single/t5/recipe.yaml"
    run = tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(Stopped, match=r"at step [12]"):
        call_at_step(patch, 1, lambda: os.kill(follower_pid(), signal.SIGUSR1))
        call_at_step(patch, 2, lambda: time.sleep(1))  # A waiting follower sees the signal only at the next call.
        spanloom.run(member, ["hardware.devices=2", "hardware.shard=true"], out=run)
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="at step 3"):
        stop_at(patch, 3)
        spanloom.run(member, ["hardware.devices=3", "hardware.shard=true"], out=run)
    spanloom.run(member, out=run)
    assert_same_run(run, sweep / "single/t5")


@pytest.mark.long
def test_a_dead_rank_ends_the_job_and_two_ranks_resume_bit_for_bit(sweep, tmp_path, monkeypatch):
    member = sweep / "single/t5-few/recipe.yaml"
    overrides = ["hardware.devices=2", "model.dropout_rate=0.1"]
    with monkeypatch.context() as patch, pytest.raises(SpanloomError, match="rank 1 has ended with code -9"):
        call_at_step(patch, 3, lambda: os.kill(follower_pid(), signal.SIGKILL))
        spanloom.run(member, overrides, out=tmp_path / "resumed")
    for name in ("resumed", "uninterrupted"):
        spanloom.run(member, overrides, out=tmp_path / name)
    assert_near(weights(tmp_path / "resumed"), weights(tmp_path / "uninterrupted"), 0)


@pytest.mark.long
def test_a_frozen_rank_does_not_hang_the_job(sweep, tmp_path):
    arguments = sweep / "single/t5-few/recipe.yaml", "train.steps=100000", "--out", tmp_path / "run"
    with start_ranks(2, *arguments, SPANLOOM_SILENCE="3") as (leader, follower):
        next(line for line in leader.stderr if line.startswith("train "))
        follower.send_signal(signal.SIGSTOP)
        assert "rank 1 has been silent" in leader.communicate(timeout=60)[1] and leader.returncode == 1


@pytest.mark.long
def test_two_hosts_with_no_common_disk_under_torchrun(sweep, tmp_path):
    """Each host is a network namespace, and the second one sees an empty folder in place of the output."""
    ip = require_program("ip")
    hosts = [f"spanloom-{os.getpid()}-{number}" for number in (0, 1)]
    out = tmp_path / "out"
    if os.geteuid():
        pytest.skip("needs root, for network namespaces")
    out.mkdir()
    member = sweep / "single/t5/recipe.yaml"
    spanloom.run(member, ["train.steps=2"], out=out / "run")
    with ExitStack() as stack:
        for host in hosts:
            subprocess.run([ip, "netns", "add", host], check=True)
            stack.callback(subprocess.run, [ip, "netns", "del", host])
        subprocess.run(
            [ip, *f"link add wire netns {hosts[0]} type veth peer name wire netns {hosts[1]}".split()], check=True
        )
        commands = []
        for number, host in enumerate(hosts):
            for words in (f"addr add 10.77.0.{number + 1}/24 dev wire", "link set wire up", "link set lo up"):
                subprocess.run([ip, "-n", host, *words.split()], check=True)
            command = [ip, "netns", "exec", host]
            if number == 1:
                command += ["sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', out]
            command += [sys.executable, "-m", "torch.distributed.run"]
            command += ["--nnodes=2", f"--node-rank={number}", "--master-addr=10.77.0.1"]
            command += [*RUN[1:], member, "hardware.shard=true", "--out", out / "run"]
            commands.append((command, {"GLOO_SOCKET_IFNAME": "wire", "RES_OPTIONS": "attempts:0"}))
        with started(commands) as nodes:
            stderr = nodes[0].communicate(timeout=200)[1]
            assert [node.wait(30) for node in nodes] == [0, 0], stderr
    assert "Resuming from step 2" in stderr
    assert [path.name for path in out.glob("run/checkpoints/4/weights/*")] == ["rank-0.safetensors"]
    assert_near(weights(out / "run"), weights(sweep / "single/t5"), 1e-3)


def test_ranks_get_each_example_once_and_equal_tokens():
    order = DataOrder({"t": as_examples(mixed_examples(500))}, {"t": 1}, 0)
    shards = [order.examples(70, 64, rank, 3) for rank in range(3)]
    distributed = sorted(example.input.tolist() for shard in shards for example in shard)
    assert distributed == sorted(example.input.tolist() for example in order.examples(70, 64))
    assert np.ptp([sum(len(example.input) for example in shard) for shard in shards]) <= 2


def test_ranks_are_read_from_the_environment_of_srun_but_not_of_a_batch_script(monkeypatch):
    for name, value in {"JOB_ID": 7, "PROCID": 5, "LOCALID": 1, "NTASKS": 8}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert ranks_from_launcher() is None
    for name, value in {"ID": 0, "NUM_TASKS": 8, "TASKS_PER_NODE": "4(x2)", "NODELIST": "gpu[07-08,12],big3"}.items():
        monkeypatch.setenv(f"SLURM_STEP_{name}", str(value))
    assert ranks_from_launcher()[:5] == (5, 8, 1, 4, "gpu07")


def test_after_running_out_of_memory_the_run_resumes_with_smaller_micro_batches(
    recipe, tmp_path, monkeypatch, log_text
):
    forward = T5.forward
    token_counts = []

    def fail_on_large_batches(self, batch, *rest):
        token_counts.append(len(batch.inputs.ids) + len(batch.decoder.ids))
        if len(token_counts) > 5 and token_counts[-1] > 45:
            raise torch.OutOfMemoryError
        return forward(self, batch, *rest)

    def always_fail(*_):
        raise torch.OutOfMemoryError

    expected = spanloom.run(recipe, ["model.dropout_rate=0"], out=tmp_path / "plain")
    monkeypatch.setattr(T5, "forward", fail_on_large_batches)
    results = spanloom.run(recipe, ["model.dropout_rate=0", "hardware.micro_batch_tokens=4000"], out=tmp_path / "run")
    assert "Step 6 ran out of memory. The run resumes from step 4, with micro-batches of" in log_text()
    assert json.loads((tmp_path / "run/run.json").read_text())["micro_batch_tokens"] <= 45
    losses = [[line["loss"] for line in json_lines(tmp_path / name / "train.jsonl")] for name in ("run", "plain")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3) and results["train"]["tokens"] == expected["train"]["tokens"]

    monkeypatch.setattr(T5, "forward", always_fail)
    with pytest.raises(SpanloomError, match="Not even one example fits"):
        spanloom.run(recipe, out=tmp_path / "hopeless")
    assert "with activation checkpointing" in log_text()


@pytest.mark.long
def test_when_another_rank_runs_out_of_memory_all_exit_to_be_restarted_with_smaller_micro_batches(sweep, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, torch\n"
        "from spanloom.devices import heartbeat\n"
        "heartbeat._GRACE_TICKS = 10\n"
        "def fail(*_):\n"
        "    torch.empty(2**58)\n"
        "if os.environ['RANK'] == '1':\n"
        "    torch.Tensor.backward = fail\n"
    )
    arguments = sweep / "single/t5/recipe.yaml", "hardware.micro_batch_tokens=400", "--out", tmp_path / "run"
    python_path = os.pathsep.join([str(tmp_path), *sys.path])
    with start_ranks(2, *arguments, PYTHONPATH=python_path) as ranks:
        stderr = ranks[0].communicate(timeout=100)[1]
        assert [rank.wait(20) for rank in ranks] == [75, 75], stderr
    assert json.loads((tmp_path / "run/run.json").read_text())["micro_batch_tokens"] <= 200

    # When nothing smaller is left to try, no rank may ask for a restart, which a cluster grants without limit.
    smallest = "hardware.micro_batch_tokens=1", "hardware.activation_checkpointing=true"
    with start_ranks(2, arguments[0], *smallest, "--out", tmp_path / "hopeless", PYTHONPATH=python_path) as ranks:
        stderr = ranks[0].communicate(timeout=100)[1]
        assert [rank.wait(20) for rank in ranks] == [1, 1] and "Not even one example fits" in stderr, stderr
