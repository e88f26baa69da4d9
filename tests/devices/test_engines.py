"""Compares compiled training, on the CPU and on a GPU, with eager training on the CPU."""

import pytest
import torch

import spanloom
from spanloom.batching.order import DataOrder
from spanloom.batching.packed import Packed
from spanloom.devices.engines import engine_for
from spanloom.devices.hardware import Hardware
from spanloom.devices.settings import HardwareSettings
from spanloom.evaluation.search import beam_search, greedy
from spanloom.models.dropout import draw_dropout_keys, dropout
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

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")
# Wide enough for Adafactor to factor the feed-forward matrices.
CONFIG = TINY_1_1.changed(d_model=128, d_ff=128)


def run_training(hardware, config=CONFIG, steps=6, tokens=400, seed=0, **keys):
    """Return the loss and gradient norm of each step, and the final weights."""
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
    """Collect the graphs that torch.compile captures. Both passes are traced, but no kernel is generated."""
    captured = []
    real_compile = torch.compile

    def backend(graph, inputs):
        captured.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **keys: real_compile(function, **keys, backend=backend))
    return captured


@pytest.mark.slow
def test_compiled_training_on_packed_batches_equals_eager_training(graphs, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")  # Compiled code uses none, and their rounding varies by processor.
    curve, weights = run_training(Hardware(CPU, "fp32", compile=True))
    expected_curve, expected_weights = run_training(PLAIN)
    assert graphs
    torch.testing.assert_close(curve, expected_curve, rtol=1e-5, atol=0)
    # The tolerance is wide because Adafactor takes a full-size step even on a gradient that is only rounding error.
    assert_near(weights, expected_weights, 1e-3)


@pytest.mark.slow
def test_the_packed_forward_pass_is_one_graph_for_every_batch(graphs):
    model = fresh_model(TINY.changed(dropout_rate=0.1, num_layers=1), 0, CPU)
    compiled = torch.compile(model, fullgraph=True, dynamic=False)
    packed = Packed(4, 64, 24)
    for step in range(200):
        for batch in packed(mixed_examples(1 + step % 20, seed=step)):
            compiled(batch, draw_dropout_keys(step, model.dropout_sites))["text"].backward()
    assert len(graphs) == 1


@needs_gpu
@pytest.mark.parametrize("optimizer", ["adafactor", "adamw"])
@pytest.mark.parametrize("compile", [False, True], ids=["ragged", "graphs"])
def test_gpu_training_equals_the_cpu(compile, optimizer):
    curve, weights = run_training(Hardware(CUDA, "fp32", compile), optimizer=optimizer)
    expected_curve, expected_weights = run_training(PLAIN, optimizer=optimizer)
    torch.testing.assert_close(curve, expected_curve, rtol=1e-4, atol=0)
    assert_near(weights, expected_weights, 1e-3)


@needs_gpu
@pytest.mark.parametrize("compile", [False, True], ids=["ragged", "graphs"])
def test_gpu_bf16_stays_close_to_fp32(compile):
    curve, _ = run_training(Hardware(CUDA, "bf16", compile), TINY)
    torch.testing.assert_close(curve, run_training(PLAIN, TINY)[0], rtol=0.02, atol=0)


@needs_gpu
@pytest.mark.parametrize("compile", [False, True], ids=["ragged", "graphs"])
def test_gpu_dropout_follows_the_seed_on_every_step(compile):
    hardware = Hardware(CUDA, "fp32", compile)
    config = TINY.changed(dropout_rate=0.3)
    curves = [run_training(hardware, config, seed=seed, learning_rate=1e-9)[0] for seed in (0, 0, 1)]
    first, same_seed, other_seed = curves
    torch.testing.assert_close(first, same_seed, rtol=1e-5, atol=0)
    assert ((first - other_seed).abs().amax(1) > 1e-3).all()


@needs_gpu
def test_gpu_compiled_dropout_masks_equal_the_eager_ones():
    x = torch.ones(300, 700, device=CUDA)
    key = draw_dropout_keys(1, 1).to(CUDA)[0]
    mask = torch.compile(dropout, fullgraph=True)(x, 0.1, key)
    assert torch.equal(mask, dropout(x, 0.1, key))
    assert (mask == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)


@needs_gpu
@torch.no_grad()
def test_gpu_decoding_equals_the_cpu():
    inputs = [example.input for example in mixed_examples(20)]
    outputs = []
    for device in (CPU, CUDA):
        model = fresh_model(TINY_1_1, 0, device)
        banned = torch.arange(12, 128, device=device)
        greedy_outputs = greedy(model.make_decoder(), inputs, 12, banned)
        beam_outputs = beam_search(model.make_decoder(), inputs, 12, banned, 3)
        outputs.append((greedy_outputs, beam_outputs))
    assert outputs[0] == outputs[1]


@needs_gpu
def test_gpu_run_learns_and_resumes_on_the_cpu(recipe, tmp_path):
    out = tmp_path / "run"
    overrides = ["hardware.device=auto", "hardware.precision=auto", "checkpoints.every=100"]
    results = spanloom.run(recipe, [*overrides, "train.steps=300", "train.batch_size=16"], out=out)
    assert Hardware.choose(HardwareSettings()).device == CUDA
    assert results["scores"][-1]["value"] > 80
    spanloom.run(out, ["train.steps=305", "hardware.device=cpu"])
    assert json_lines(out / "train.jsonl")[-1]["loss"] < 0.5


@needs_gpu
def test_gpu_pretraining_equals_the_cpu(corpus, tmp_path):
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 3, "num_layers": 2, "norm": "layer"}
    recipe = {"model": {"preset": "t5-small"} | sizes, "train": {"steps": 8}, "checkpoints": {"every": 4}}
    recipe |= {"tasks": {"text": {"corpus": corpus, "input_length": 24, "documents": "apart"}}}
    scores = {}
    for device in ("cuda", "cpu"):
        results = spanloom.run(recipe | {"hardware": {"device": device, "precision": "fp32"}}, out=tmp_path / device)
        scores[device] = results["scores"][0]["value"]
    assert scores["cuda"] == pytest.approx(scores["cpu"], rel=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.slow
def test_compiled_bert_equals_eager_bert_over_two_phases(device, tiny_bert, bert_corpus, tmp_path, request):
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
    for name, hardware in {"eager": {"device": "cpu"}, "compiled": {"device": device, "compile": True}}.items():
        spanloom.run(recipe | {"hardware": hardware | {"precision": "fp32"}}, out=tmp_path / name)
        curves.append([(line["loss"], line["gradient_norm"]) for line in json_lines(tmp_path / name / "train.jsonl")])
    torch.testing.assert_close(*map(torch.tensor, curves), rtol=1e-4, atol=0)
