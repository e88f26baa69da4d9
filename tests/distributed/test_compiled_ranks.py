"""Compiled training on two ranks, which is the default on several GPUs, equals eager training on one."""

import json
import sys

import pytest
import torch

import spanloom
from spanloom.devices.ranks import Ranks
from spanloom.recipe.loading import to_yaml
from tests.helpers import TINY_1_1, json_lines, sentences, started, write_csv, write_tiny_model
from tests.services import free_port

# Both passes are traced, but no kernel is generated. Each rank reports the graphs that it captures.
MAIN_WITH_AOT_EAGER = """
import functools, sys, torch
def backend(graph, inputs):
    print("captured a graph", file=sys.stderr, flush=True)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
torch.compile = functools.partial(torch.compile, backend=backend)
from spanloom.cli.app import main
main()
"""


def curve(run):
    return torch.tensor([(line["loss"], line["gradient_norm"]) for line in json_lines(run / "train.jsonl")])


@pytest.mark.long
def test_compiled_data_parallel_and_sharded_training_equal_eager_training(tiny_bert, tmp_path):
    t5 = write_tiny_model(tmp_path / "t5", TINY_1_1.changed(num_layers=1, num_decoder_layers=1))
    rows = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(40))
    models = {"t5": {"model.from": str(t5)}, "bert": {"model.from": str(tiny_bert)}}
    recipe = {
        "model": {"dropout_rate": 0},
        "tasks": {"kinds": {"train": str(rows), "input": "{text}", "target": "{kind}"}},
        "train": {"steps": 3, "batch_size": 21, "learning_rate": 1e-3, "optimizer": "adamw", "clip_norm": 0.5},
        "hardware": {"device": "cpu", "precision": "fp32", "micro_batch_tokens": 50},
        "sweep": {"variants": models},
    }
    (tmp_path / "recipe.yaml").write_text(to_yaml(recipe))
    command = [sys.executable, "-c", MAIN_WITH_AOT_EAGER, "run", tmp_path / "recipe.yaml", "--out", tmp_path / "ranks"]
    command += ["hardware.compile=true", "sweep.hardware.shard=[false, true]"]
    port = free_port()
    environments = [Ranks(rank, 2, rank, 2, "127.0.0.1", port).environment() for rank in (0, 1)]
    with started([(command, env | {"GLOO_SOCKET_IFNAME": "lo"}) for env in environments]) as ranks:
        spanloom.run(recipe, out=tmp_path / "eager")
        for rank in ranks:
            stderr = rank.communicate(timeout=600)[1]
            assert rank.returncode == 0 and "captured a graph" in stderr, stderr
    for model in models:
        for shard in (False, True):
            run = tmp_path / f"ranks/{model}_shard-{str(shard).lower()}"
            record = json.loads((run / "run.json").read_text())
            assert (record["hardware"]["compile"], record["hardware"]["processes"], record["shard"]) == (True, 2, shard)
            torch.testing.assert_close(curve(run), curve(tmp_path / "eager" / model), rtol=1e-4, atol=0)
