"""Several processes, with gloo on loopback."""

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
from spanloom.models.t5 import T5
from spanloom.models.tensor_files import open_weights
from spanloom.recipe.loading import to_yaml
from spanloom.trainer import stages
from tests.conftest import program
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
WAYS = ("t5", "t5-few", "bert", "bert-few")


@pytest.fixture(scope="session")
def study(tmp_path_factory, tiny_bert, bert_corpus):
    """A sweep that was run on one process. Its batches have many micro-batches, or fewer examples than three ranks."""
    folder = tmp_path_factory.mktemp("ranks")
    wide = write_tiny_model(
        folder / "t5", TINY_1_1.changed(d_model=128, d_ff=130, num_layers=1)
    )  # so that Adafactor factors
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
        "model.from": str(wide),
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
    spanloom.run(folder / "recipe.yaml", out=folder / "alone")
    return folder


def as_ranks(size, *arguments, **environment):
    port = free_port()
    own = [
        Ranks(rank, size, rank, size, "127.0.0.1", port).environment() | {"GLOO_SOCKET_IFNAME": "lo"}
        for rank in range(size)
    ]
    return started([([*RUN, *arguments], environment | one) for one in own])


def weights(run):
    return {name: read() for name, read in open_weights(run / "checkpoints/4").items()}


def assert_same_run(run, expected):
    for ours, theirs in zip(json_lines(run / "train.jsonl"), json_lines(expected / "train.jsonl"), strict=True):
        assert ours["tokens"] == theirs["tokens"]
        assert (ours["loss"], ours["gradient_norm"]) == pytest.approx(
            (theirs["loss"], theirs["gradient_norm"]), rel=1e-5
        )
    # A key's bias has no gradient but rounding, which Adam makes a step of full size.
    assert_near(
        *({k: v for k, v in weights(own).items() if not k.endswith("key.bias")} for own in (run, expected)), 1e-3
    )
    for file in sorted(expected.glob("eval/*/*-0*.jsonl")):
        for ours, theirs in zip(json_lines(run / file.relative_to(expected)), json_lines(file), strict=True):
            assert (ours.get("input"), ours.get("prediction"), ours.get("row")) == (
                theirs.get("input"),
                theirs.get("prediction"),
                theirs.get("row"),
            )
            assert ours.get("loss", 0) == pytest.approx(theirs.get("loss", 0), rel=1e-4)


@pytest.mark.parametrize("size", [2, 3])
def test_any_number_of_ranks_trains_and_scores_as_one_does(study, tmp_path, size):
    ways = "sweep.hardware.shard=[false, true]", f"hardware.activation_checkpointing={size == 3}"
    with as_ranks(size, study / "recipe.yaml", *ways, "--out", tmp_path / "sweep") as ranks:
        said = ranks[0].communicate(timeout=300)[1]
        assert [own.wait(20) for own in ranks] == [0] * size, said
    assert "[rank0]" not in said, "torch has spoken"
    for way in WAYS:
        for shard in ("false", "true"):
            assert_same_run(run := tmp_path / f"sweep/{way}_shard-{shard}", study / "alone" / way)
            assert len(list(run.glob("checkpoints/4/weights/*"))) == (size if shard == "true" else 1)
            assert json.loads((run / "results.json").read_text())["devices"] == size and not list(
                run.rglob(".*.partial")
            )
    held = [float(share) for share in re.findall(r"Sharded: a rank holds ([\d.]+)%", said)]
    assert len(held) == 4 and all(100 / size <= share < 100 / size + 4 for share in held)


def act_at(monkeypatch, step, act):
    log_step = stages._log_step
    monkeypatch.setattr(
        stages,
        "_log_step",
        lambda logs, result, speed: (log_step(logs, result, speed), result.position.step == step and act()),
    )


def follower():
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    (own,) = [pid for pid in children if "experiment.follower" in Path(f"/proc/{pid}/cmdline").read_text()]
    return int(own)


def test_a_run_moves_between_numbers_of_ranks_and_any_rank_s_signal_stops_it(study, tmp_path, monkeypatch):
    member, run = study / "alone/t5/recipe.yaml", tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(Stopped, match=r"at step [12]"):
        act_at(patch, 1, lambda: os.kill(follower(), signal.SIGUSR1))
        act_at(patch, 2, lambda: time.sleep(1))  # A rank that waits for the leader notices it with its next word.
        spanloom.run(member, ["hardware.devices=2", "hardware.shard=true"], out=run)
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="at step 3"):
        stop_at(patch, 3)
        spanloom.run(member, ["hardware.devices=3", "hardware.shard=true"], out=run)
    spanloom.run(member, out=run)
    assert_same_run(run, study / "alone/t5")


def test_a_dead_rank_ends_the_job_and_two_ranks_resume_bit_for_bit(study, tmp_path, monkeypatch):
    member, keys = study / "alone/t5-few/recipe.yaml", ["hardware.devices=2", "model.dropout_rate=0.1"]
    with monkeypatch.context() as patch, pytest.raises(SpanloomError, match="rank 1 has ended with code -9"):
        act_at(patch, 3, lambda: os.kill(follower(), signal.SIGKILL))
        spanloom.run(member, keys, out=tmp_path / "broken")
    for name in ("broken", "whole"):
        spanloom.run(member, keys, out=tmp_path / name)
    assert_near(weights(tmp_path / "broken"), weights(tmp_path / "whole"), 0)


def test_a_frozen_rank_does_not_hang_the_job(study, tmp_path):
    with as_ranks(
        2, study / "alone/t5-few/recipe.yaml", "train.steps=100000", "--out", tmp_path / "run", SPANLOOM_SILENCE="3"
    ) as (leader, other):
        next(line for line in leader.stderr if line.startswith("train "))
        other.send_signal(signal.SIGSTOP)
        assert "rank 1 has been silent" in leader.communicate(timeout=60)[1] and leader.returncode == 1


def test_two_hosts_with_no_common_disk_under_torchrun(study, tmp_path):
    """Each has a network namespace, and the second an empty folder in place of the output."""
    ip, hosts, out = program("ip"), [f"spanloom-{os.getpid()}-{number}" for number in (0, 1)], tmp_path / "out"
    if os.geteuid():
        pytest.skip("needs root, for network namespaces")
    out.mkdir()
    member = study / "alone/t5/recipe.yaml"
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
            hidden = ["sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', out] * number
            torchrun = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--nnodes=2",
                f"--node-rank={number}",
                "--master-addr=10.77.0.1",
            ]
            command = [
                ip,
                "netns",
                "exec",
                host,
                *hidden,
                *torchrun,
                *RUN[1:],
                member,
                "hardware.shard=true",
                "--out",
                out / "run",
            ]
            commands.append((command, {"GLOO_SOCKET_IFNAME": "wire", "RES_OPTIONS": "attempts:0"}))
        with started(commands) as nodes:
            said = nodes[0].communicate(timeout=200)[1]
            assert [node.wait(30) for node in nodes] == [0, 0], said
    assert "Resuming from step 2" in said and [path.name for path in out.glob("run/checkpoints/4/weights/*")] == [
        "rank-0.safetensors"
    ]
    assert_near(weights(out / "run"), weights(study / "alone/t5"), 1e-3)


def test_ranks_get_each_example_once_and_equal_tokens():
    order = DataOrder({"t": as_examples(mixed_examples(500))}, {"t": 1}, 0)
    parts = [order.examples(70, 64, rank, 3) for rank in range(3)]
    assert sorted(e.input.tolist() for part in parts for e in part) == sorted(
        e.input.tolist() for e in order.examples(70, 64)
    )
    assert np.ptp([sum(len(e.input) for e in part) for part in parts]) <= 2


def test_srun_s_variables_give_the_ranks_and_a_batch_script_s_do_not(monkeypatch):
    for name, value in {"JOB_ID": 7, "PROCID": 5, "LOCALID": 1, "NTASKS": 8}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert ranks_from_launcher() is None
    for name, value in {"ID": 0, "NUM_TASKS": 8, "TASKS_PER_NODE": "4(x2)", "NODELIST": "gpu[07-08,12],big3"}.items():
        monkeypatch.setenv(f"SLURM_STEP_{name}", str(value))
    assert ranks_from_launcher()[:5] == (5, 8, 1, 4, "gpu07")


def test_after_running_out_of_memory_the_run_goes_on_with_less(recipe, tmp_path, monkeypatch, said):
    forward, calls = T5.forward, []

    def hungry(self, batch, *rest):
        calls.append(len(batch.inputs) + len(batch.targets))
        if len(calls) > 5 and calls[-1] > 45:
            raise torch.OutOfMemoryError
        return forward(self, batch, *rest)

    expected = spanloom.run(recipe, ["model.dropout_rate=0"], out=tmp_path / "plain")
    monkeypatch.setattr(T5, "forward", hungry)
    results = spanloom.run(recipe, ["model.dropout_rate=0", "hardware.micro_batch_tokens=4000"], out=tmp_path / "run")
    assert "Step 6 ran out of memory. The run goes on from step 4, with micro-batches of" in said()
    assert json.loads((tmp_path / "run/run.json").read_text())["micro_batch_tokens"] <= 45
    losses = [[line["loss"] for line in json_lines(tmp_path / name / "train.jsonl")] for name in ("run", "plain")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3) and results["train"]["tokens"] == expected["train"]["tokens"]

    monkeypatch.setattr(T5, "forward", lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError))
    with pytest.raises(SpanloomError, match="Not even one example fits"):
        spanloom.run(recipe, out=tmp_path / "hopeless")
    assert "with activation checkpointing" in said()


def test_when_another_rank_runs_out_of_memory_all_exit_to_be_started_with_less(study, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, torch\n"
        "if os.environ['RANK'] == '1':\n"
        "    torch.Tensor.backward = lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError)\n"
    )
    keys = study / "alone/t5/recipe.yaml", "hardware.micro_batch_tokens=400", "--out", tmp_path / "run"
    with as_ranks(2, *keys, PYTHONPATH=str(tmp_path)) as ranks:
        said = ranks[0].communicate(timeout=100)[1]
        assert [own.wait(20) for own in ranks] == [75, 75], said
    assert json.loads((tmp_path / "run/run.json").read_text())["micro_batch_tokens"] <= 200
