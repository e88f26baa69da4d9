"""Every family trains, resumes and predicts on a GPU as it does on the CPU. None of this needs the network."""

import pytest
import torch

import spanloom
from spanloom.errors import Stopped
from tests.encoder_decoders import FAMILIES, write_family
from tests.helpers import TINY_ENCODERS, json_lines, sentences, stop_at, write_csv, write_tiny_bert

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
COMPILED = ("t5-1.1", "bert", "modernbert")  # Compiling takes most of the time, so only one family of each kind does.


@pytest.mark.parametrize(
    ("family", "compiled"),
    [(name, False) for name in (*FAMILIES, *TINY_ENCODERS)] + [(name, True) for name in COMPILED],
)
def test_a_resumed_run_on_a_gpu_has_the_losses_and_probabilities_of_the_cpu(family, compiled, tmp_path, monkeypatch):
    model = (write_family if family in FAMILIES else write_tiny_bert)(tmp_path / "model", family)
    rows = sentences(60)
    task = {"train": write_csv(tmp_path / "rows.csv", ["text", "kind"], rows), "validation": 0.3}
    task |= {"input": "{text}", "target": "{kind}", "labels": ["animal", "fruit", "tool"], "scoring": "likelihood"}
    train = {"steps": 6, "batch_size": 16, "optimizer": "adamw", "learning_rate": 1e-4}
    recipe = {"model": {"from": model, "dropout_rate": 0}, "tasks": {"kinds": task}, "train": train}
    recipe |= {"checkpoints": {"every": 6}, "hardware": {"device": "cpu", "precision": "fp32"}}
    spanloom.run(recipe, out=tmp_path / "cpu")

    overrides = {"hardware.device": DEVICE, "hardware.compile": compiled}
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 3)
        spanloom.run(recipe, overrides, out=tmp_path / "gpu")
    spanloom.run(recipe, overrides, out=tmp_path / "gpu")

    def column(run, file, key):
        return [line[key] for line in json_lines(tmp_path / run / file)]

    assert column("gpu", "train.jsonl", "loss") == pytest.approx(column("cpu", "train.jsonl", "loss"), rel=2e-3)
    actual, expected = (column(run, "eval/validation/kinds-000006.jsonl", "probabilities") for run in ("gpu", "cpu"))
    assert actual == [pytest.approx(row, abs=5e-3) for row in expected]
