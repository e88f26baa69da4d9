"""Runs with `model.lora` or `model.freeze`: their checkpoints, resuming, ranks, estimates and errors."""

import json
import shutil

import pytest
import torch

import spanloom
from spanloom import InputError, Stopped
from spanloom.models.lora import is_adapter_tensor
from spanloom.models.tensor_files import open_tensor_files, open_weights
from spanloom.recipe.loading import to_yaml
from spanloom.runs.checkpoints import Checkpoint
from spanloom.sources.model_source import find_model
from tests.helpers import TINY, assert_near, json_lines, stop_at, weights_bytes, write_tiny_model

LORA = ["model.lora={rank: 2, dropout: 0.1}", "train.steps=4", "checkpoints.every=2", "checkpoints.keep.last=2"]


def weights(folder):
    return {name: read() for name, read in open_weights(folder).items()}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["tiny_model", "tiny_bert"])
def test_a_lora_run_saves_only_what_trains_resumes_to_the_bit_and_exports_merged(
    family, recipe, tmp_path, monkeypatch, request
):
    base = request.getfixturevalue(family)
    overrides = [f"model.from={base}", *LORA]
    results = spanloom.run(recipe, overrides, out=tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 2)
        spanloom.run(recipe, overrides, out=tmp_path / "run")
    spanloom.run(tmp_path / "run")
    assert weights_bytes(tmp_path / "run", 4) == weights_bytes(tmp_path / "whole", 4)

    checkpoint = Checkpoint(tmp_path / "run/checkpoints/4")
    saved = weights(checkpoint.path).keys()
    assert all(is_adapter_tensor(name) or name.startswith(("classifier.", "bert.pooler.")) for name in saved)
    assert {name.rpartition(".")[0] for name in checkpoint.optimizer_tensors() if name != "steps"} == saved
    original = weights(base)
    exported = weights(tmp_path / "run/model")
    changed = {name for name in exported if name in original and not torch.equal(exported[name], original[name])}
    assert changed == {name.replace(".lora_A", "") for name in saved if ".lora_A" in name}

    rows = [{"text": "the old apple"}, {"text": "a fox"}]
    assert spanloom.load(tmp_path / "run").predict(rows) == spanloom.load(tmp_path / "run/model").predict(rows)
    shutil.rmtree(tmp_path / "run/eval")
    scores = spanloom.evaluate(tmp_path / "run", split="test", out=tmp_path / "scores")["scores"]
    assert [row["value"] for row in scores] == [row["value"] for row in results["scores"] if row["split"] == "test"]


def test_an_earlier_checkpoint_is_scored_with_its_own_adapters(recipe, tiny_bert, tmp_path):
    overrides = [f"model.from={tiny_bert}", *LORA, "train.learning_rate=0.02"]
    spanloom.run(recipe, overrides, out=tmp_path / "run")
    (file,) = (tmp_path / "run/eval").glob("*validation/*-0*2.jsonl")
    expected = json_lines(file)
    shutil.rmtree(tmp_path / "run/eval")
    (tmp_path / "run/results.json").unlink()
    spanloom.run(tmp_path / "run")
    assert json_lines(file) == expected


@pytest.mark.slow
def test_a_changed_or_missing_base_is_an_error_and_a_moved_one_can_be_named(recipe, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    run = tmp_path / "run"
    spanloom.run(recipe, [f"model.from={base}", *LORA], out=run)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"its base, .*base, can't be loaded.*model\.from in .*recipe\.yaml"):
        spanloom.export(run, out=tmp_path / "export")
    write_tiny_model(base, seed=1)
    with pytest.raises(InputError, match="has other weights than it had in training"):
        spanloom.run(run, ["train.steps=5"])
    spanloom.run(run, [f"model.from={moved}", "train.steps=5"])
    spanloom.export(run, checkpoint=4, out=tmp_path / "export")
    assert torch.equal(weights(tmp_path / "export")["shared.weight"], weights(moved)["shared.weight"])


def test_a_run_that_is_a_base_is_pinned_at_its_step_and_gives_way_to_other_labels(recipe, tiny_bert, tmp_path):
    first = tmp_path / "first"
    spanloom.run(recipe, [f"model.from={tiny_bert}", *LORA, "evaluate.select=last"], out=first)
    name = "bert.encoder.layer.0.output.dense.weight"
    expected = weights(first / "model")[name]
    overrides = [
        f"model.from={first}",
        "model.freeze=body",
        "train.steps=1",
        "tasks.kinds.labels=[tool,fruit,animal,x]",
    ]
    spanloom.run(recipe, overrides, out=tmp_path / "second")
    spanloom.run(first, ["train.steps=5"])
    source = find_model(tmp_path / "second")
    tensors = source.tensors(source.config)
    assert torch.equal(tensors[name](), expected)
    assert len(tensors["classifier.bias"]()) == 4


def test_a_preset_keeps_its_frozen_weights_in_its_checkpoints(recipe, tiny_model, tmp_path, log_text):
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 4, "num_heads": 2, "num_layers": 1}
    model = to_yaml({"preset": "t5-small", "tokenizer": str(tiny_model)} | sizes, one_line=True)
    spanloom.run(recipe, [f"model={model}", *LORA], out=tmp_path / "run")
    spanloom.run(tmp_path / "run", ["train.steps=5"])
    assert "stay random" in log_text()
    assert "shared.weight" in weights(tmp_path / "run/checkpoints/5")


def test_added_tokens_train_under_lora_once_the_embeddings_do(recipe, tmp_path):
    overrides = [*LORA, "tokenizer.add=αβγδεζηθικλμνξοπρστυφχψωабвгдежзийклмнопрстуфхцчшщ"]
    with pytest.raises(InputError, match=r"model\.freeze\.embeddings=false"):
        spanloom.run(recipe, overrides, out=tmp_path / "run")
    spanloom.run(recipe, [*overrides, "model.freeze.embeddings=false"], out=tmp_path / "run")
    spanloom.run(tmp_path / "run", ["train.steps=5"])
    assert len(weights(tmp_path / "run/model")["shared.weight"]) > TINY.vocab_size


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        (["model.lora.targets=query"], "no layer that trains has a matrix named 'query'.*SelfAttention.q"),
        (["model.lora=0"], "model.lora"),
        (["model.freeze=5"], "only 4 layers"),
        (["model.freeze=all"], "write `body`"),
        (["model.freeze=body"], "nothing to train"),
        (["model.freeze=body", "model.lora=2"], "no layer for model.lora"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(overrides, problem, recipe, tmp_path):
    with pytest.raises(InputError, match=problem):
        spanloom.run(recipe, overrides, out=tmp_path / "run")


@pytest.mark.parametrize("change", ["model.lora=8", "model.freeze=1"])
def test_a_run_cannot_begin_to_freeze_weights_on_resume(change, recipe, tmp_path):
    spanloom.run(recipe, ["train.steps=1"], out=tmp_path / "run")
    with pytest.raises(InputError, match="can't be replaced"):
        spanloom.run(tmp_path / "run", [change, "train.steps=2"])


@pytest.mark.parametrize(("key", "rate"), [("lora=2", 3e-4), ("freeze=body", 1e-3), ("freeze=1", 3e-5)])
def test_the_default_rate_suits_what_trains(key, rate, recipe, tiny_bert, tmp_path, log_text):
    overrides = [f"model.from={tiny_bert}", f"model.{key}", "train={steps: 2}"]
    spanloom.run(recipe, overrides, out=tmp_path / "run")
    assert f"adamw at {rate:g} " in log_text()
    assert "is far from" not in log_text()


def test_the_plan_counts_less_memory_and_the_disk_space_that_the_run_takes(recipe, tmp_path):
    common = ["train.steps=2", "train.optimizer=adamw"]
    full = spanloom.plan(recipe, common, measure=False)
    lora = spanloom.plan(recipe, [*common, "model.lora=2"], measure=False)
    assert lora["parameters"] == full["parameters"]
    assert lora["memory"]["bytes"] < full["memory"]["bytes"] - 10 * full["parameters"]
    assert lora["train"]["flops"] < 0.9 * full["train"]["flops"]
    spanloom.run(recipe, [*common, "model.lora=2"], out=tmp_path / "run")
    used = sum(read().nbytes for file in tmp_path.rglob("*.safetensors") for read in open_tensor_files([file]).values())
    assert lora["disk"]["bytes"] == pytest.approx(used, abs=8)


@pytest.mark.long
def test_two_ranks_train_adapters_as_one_does_and_resume_to_the_bit(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    overrides = [*LORA, "model.lora.dropout=0", "model.dropout_rate=0", "model.freeze=1"]
    spanloom.run(recipe, overrides, out=tmp_path / "single")
    for shard in (False, True):
        run = tmp_path / f"shard-{shard}"
        spanloom.run(recipe, [*overrides, "hardware.devices=2", f"hardware.shard={shard}"], out=run)
        assert json.loads((run / "results.json").read_text())["devices"] == 2
        assert_near(weights(run / "checkpoints/4"), weights(tmp_path / "single/checkpoints/4"), 1e-3)
    expected = weights(run / "checkpoints/4")
    shutil.rmtree(run / "checkpoints/4")
    (run / "results.json").unlink()
    spanloom.run(run)
    assert_near(weights(run / "checkpoints/4"), expected, 0)
