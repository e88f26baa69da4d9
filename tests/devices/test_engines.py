"""Compiled training, on the CPU and on a GPU, against the plain loop."""

import pytest
import torch

import spanloom
from spanloom.batching.order import DataOrder
from spanloom.batching.packed import Packed
from spanloom.devices.engines import engine_for
from spanloom.devices.hardware import Hardware
from spanloom.devices.settings import HardwareSettings
from spanloom.evaluation.search import beam_search, greedy
from spanloom.models.dropout import dropout, dropout_keys
from spanloom.models.weights import fresh_model, named_tensors
from spanloom.runs.position import Position
from spanloom.training.batches import new_phase
from spanloom.training.loop import train
from spanloom.training.optimizers import new_optimizer
from spanloom.training.settings import TrainSettings
from tests.helpers import (
    CPU,
    PLAIN,
    TINY,
    TINY_1_1,
    as_examples,
    assert_near,
    json_lines,
    mixed_examples,
    sentences,
    write_csv,
)

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")
# Wide enough for Adafactor to factor the feed-forward matrices.
CONFIG = TINY_1_1.changed(d_model=128, d_ff=128)


def trained(hardware, config=CONFIG, steps=6, tokens=400, seed=0, **keys):
    """The loss and gradient norm of each step, and the last weights."""
    keys = {"learning_rate": {"peak": 1e-3, "start": 5e-4, "warmup": 3}, "clip_norm": 2, "z_loss": 1e-3} | keys
    settings = TrainSettings(task="t", steps=steps, batch_size=24, label_smoothing=0.1, **keys)
    model = fresh_model(config, 0, hardware.device)
    order = DataOrder({"t": as_examples(mixed_examples(200))}, {"t": 1}, 0)
    optimizer = new_optimizer(named_tensors(model), settings.optimizer)
    phase = new_phase(settings, order, hardware, tokens)
    results = train(model, optimizer, phase, engine_for(hardware), seed, Position())
    return torch.tensor([(result.loss, result.gradient_norm) for result in results]), named_tensors(model)


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that torch.compile captures. They are traced for both passes, but no kernel is generated."""
    captured, compile = [], torch.compile

    def backend(graph, inputs):
        captured.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **keys: compile(function, **keys, backend=backend))
    return captured


@pytest.mark.slow
def test_the_traced_packed_loop_equals_the_plain_one(graphs):
    curve, weights = trained(Hardware(CPU, "fp32", compile=True))
    expected_curve, expected = trained(PLAIN)
    assert graphs
    torch.testing.assert_close(curve, expected_curve, rtol=1e-5, atol=0)
    assert_near(weights, expected, 1e-3)  # Adafactor gives a gradient that is all rounding a step of full size.


@pytest.mark.slow
def test_the_packed_forward_pass_is_one_graph_for_every_batch(graphs):
    model = fresh_model(TINY.changed(dropout_rate=0.1, num_layers=1), 0, CPU)
    compiled, packed = torch.compile(model, fullgraph=True, dynamic=False), Packed(4, 64, 24)
    for step in range(200):
        for batch in packed(mixed_examples(1 + step % 20, seed=step)):
            compiled(batch, dropout_keys(step, model.dropout_sites))["text"].backward()
    assert len(graphs) == 1


@gpu
@pytest.mark.parametrize("optimizer", ["adafactor", "adamw"])
@pytest.mark.parametrize("compile", [False, True], ids=["ragged", "graphs"])
def test_gpu_training_equals_the_cpu(compile, optimizer):
    curve, weights = trained(Hardware(CUDA, "fp32", compile), optimizer=optimizer)
    expected_curve, expected = trained(PLAIN, optimizer=optimizer)
    torch.testing.assert_close(curve, expected_curve, rtol=1e-4, atol=0)
    assert_near(weights, expected, 1e-3)


@gpu
@pytest.mark.parametrize("compile", [False, True], ids=["ragged", "graphs"])
def test_gpu_bf16_stays_close_to_fp32(compile):
    curve, _ = trained(Hardware(CUDA, "bf16", compile), TINY)
    torch.testing.assert_close(curve, trained(PLAIN, TINY)[0], rtol=0.02, atol=0)


@gpu
@pytest.mark.parametrize("compile", [False, True], ids=["ragged", "graphs"])
def test_gpu_dropout_follows_the_seed_on_every_step(compile):
    hardware, config = Hardware(CUDA, "fp32", compile), TINY.changed(dropout_rate=0.3)
    first, again, other = (trained(hardware, config, seed=seed, learning_rate=1e-9)[0] for seed in (0, 0, 1))
    torch.testing.assert_close(first, again, rtol=1e-5, atol=0)
    assert ((first - other).abs().amax(1) > 1e-3).all()


@gpu
def test_gpu_compiled_masks_equal_the_plain_hash():
    x, key = torch.ones(300, 700, device=CUDA), dropout_keys(1, 1).to(CUDA)[0]
    mask = torch.compile(dropout, fullgraph=True)(x, 0.1, key)
    assert torch.equal(mask, dropout(x, 0.1, key))
    assert (mask == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)


@gpu
@torch.no_grad()
def test_gpu_decoding_equals_the_cpu():
    inputs, outputs = [example.input for example in mixed_examples(20)], []
    for device in (CPU, CUDA):
        model, banned = fresh_model(TINY_1_1, 0, device), torch.arange(12, 128, device=device)
        outputs.append(
            (greedy(model.make_decoder(), inputs, 12, banned), beam_search(model.make_decoder(), inputs, 12, banned, 3))
        )
    assert outputs[0] == outputs[1]


@gpu
def test_gpu_run_learns_and_moves_to_the_cpu(recipe, tmp_path):
    out, auto = tmp_path / "run", ["hardware.device=auto", "hardware.precision=auto", "checkpoints.every=100"]
    results = spanloom.run(recipe, [*auto, "train.steps=300", "train.batch_size=16"], out=out)
    assert Hardware.choose(HardwareSettings()).device == CUDA
    assert results["scores"][-1]["value"] > 80
    spanloom.run(out, ["train.steps=305", "hardware.device=cpu"])
    assert json_lines(out / "train.jsonl")[-1]["loss"] < 0.5


@gpu
def test_gpu_pretraining_equals_the_cpu(corpus, tmp_path):
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 3, "num_layers": 2, "norm": "layer"}
    recipe = {"model": {"preset": "t5-small"} | sizes, "train": {"steps": 8}, "checkpoints": {"every": 4}}
    recipe |= {"tasks": {"text": {"corpus": corpus, "input_length": 24, "documents": "apart"}}}
    runs = (
        spanloom.run(recipe | {"hardware": {"device": own, "precision": "fp32"}}, out=tmp_path / own)
        for own in ("cuda", "cpu")
    )
    ours, expected = (results["scores"][0]["value"] for results in runs)
    assert ours == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.slow
def test_a_compiled_bert_equals_the_plain_one_through_its_phases(device, tiny_bert, bert_corpus, tmp_path, request):
    if device == "cpu":
        request.getfixturevalue("graphs")
    rows = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(60))
    tasks = {"text": {"corpus": bert_corpus, "input_length": 32}}
    tasks["kinds"] = {"train": rows, "input": "{text}", "target": "{kind}"}
    phases = [{"task": "text", "steps": 4, "batch_size": 8, "learning_rate": 5e-4}, {"task": "kinds"}]
    recipe = {
        "model": {"from": tiny_bert, "dropout_rate": 0},
        "tasks": tasks,
        "train": phases,
        "evaluate": {"limit": 4},
    }
    curves = []
    for name, hardware in {"plain": {"device": "cpu"}, "compiled": {"device": device, "compile": True}}.items():
        spanloom.run(recipe | {"hardware": hardware | {"precision": "fp32"}}, out=tmp_path / name)
        curves.append([(line["loss"], line["gradient_norm"]) for line in json_lines(tmp_path / name / "train.jsonl")])
    torch.testing.assert_close(*map(torch.tensor, curves), rtol=1e-4, atol=0)
