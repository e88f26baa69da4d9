import numpy as np
import pytest
import torch

from spanloom.training import optimizers
from spanloom.training.optimizers import new_optimizer
from spanloom.training.settings import OptimizerSettings

SHAPES = {"small": (3, 4), "vector": (5,), "factored": (128, 160), "narrow": (200, 8)}


def random_tensors(seed, scale=1.0):
    generator = np.random.default_rng(seed)
    return {name: (scale * generator.standard_normal(shape)).astype(np.float32) for name, shape in SHAPES.items()}


def optimize(settings, gradients, lr, order=tuple(SHAPES)):
    """Return the parameters after one optimizer step for each item of `gradients`."""
    parameters = {name: torch.tensor(random_tensors(0)[name], requires_grad=True) for name in order}
    optimizer = new_optimizer(parameters, OptimizerSettings.model_validate(settings))
    for step in gradients:
        for name, parameter in parameters.items():
            parameter.grad = torch.tensor(step[name])
        optimizer.step(torch.tensor(lr))
    return {name: parameter.detach().numpy() for name, parameter in parameters.items()}


def reference_adafactor(parameter, gradients, lr, scale_parameter):
    def rms(x):
        return np.sqrt(np.mean(x**2))

    parameter = parameter.astype(float)
    rows = columns = unfactored = 0
    for step, gradient in enumerate(gradients, 1):
        beta = 1 - step**-0.8
        squares = gradient.astype(float) ** 2 + 1e-30
        if parameter.ndim == 2 and min(parameter.shape) >= 128:
            rows = beta * rows + (1 - beta) * squares.mean(1)
            columns = beta * columns + (1 - beta) * squares.mean(0)
            estimate = np.outer(rows, columns) / rows.mean()
        else:
            estimate = unfactored = beta * unfactored + (1 - beta) * squares
        update = gradient / np.sqrt(estimate)
        parameter -= lr * (max(rms(parameter), 1e-3) if scale_parameter else 1) * update / max(1, rms(update))
    return parameter


@pytest.mark.parametrize("scale_parameter", [False, True])
def test_adafactor_equals_the_formulas(scale_parameter):
    # Growing gradients trigger the clipping. A row and a column whose gradient is always zero test the epsilon.
    gradients = [random_tensors(step + 1, scale) for step, scale in enumerate([1e-3, 1, 0.1, 30, 1])]
    for step in gradients:
        step["factored"][5] = 0
        step["factored"][:, 7] = 0
        step["vector"][0] = 0
    actual = optimize({"name": "adafactor", "scale_parameter": scale_parameter}, gradients, 0.05)
    for name, start in random_tensors(0).items():
        expected = reference_adafactor(start, [step[name] for step in gradients], 0.05, scale_parameter)
        np.testing.assert_allclose(actual[name], expected, atol=2e-6, err_msg=name)


@pytest.mark.parametrize("name", ["adafactor", "adamw"])
def test_a_tensor_whose_gradient_is_zero_stays_finite(name):
    result = optimize({"name": name}, [random_tensors(1, 0.0)] * 2, 1e-3)
    np.testing.assert_allclose(result["factored"], random_tensors(0)["factored"], rtol=1e-4)


def test_the_order_of_the_parameters_does_not_matter():
    settings = {"name": "adafactor", "scale_parameter": True}
    gradients = [random_tensors(1), random_tensors(2)]
    forwards = optimize(settings, gradients, 0.1)
    backwards = optimize(settings, gradients, 0.1, list(SHAPES)[::-1])
    assert all(np.array_equal(forwards[name], backwards[name]) for name in SHAPES)


def test_doubling_the_rate_doubles_the_first_update():
    once, twice = (optimize("adafactor", [random_tensors(1)], rate) for rate in (0.1, 0.2))
    for name, start in random_tensors(0).items():
        np.testing.assert_allclose(twice[name] - start, 2 * (once[name] - start), atol=1e-6)


@pytest.mark.parametrize(("name", "torch_optimizer"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)])
def test_adam_equals_torch(name, torch_optimizer):
    gradients = [random_tensors(step + 1) for step in range(6)]
    actual = optimize({"name": name, "weight_decay": 0.1, "beta2": 0.98, "eps": 1e-3}, gradients, 0.01)
    for key, start in random_tensors(0).items():
        parameter = torch.tensor(start, requires_grad=True)
        optimizer = torch_optimizer(
            [parameter], lr=0.01, betas=(0.9, 0.98), eps=1e-3, weight_decay=0.1 * (start.ndim > 1)
        )
        for step in gradients:
            parameter.grad = torch.tensor(step[key])
            optimizer.step()
        np.testing.assert_allclose(actual[key], parameter.detach().numpy(), atol=2e-6)


def test_scaled_adam_moves_each_tensor_in_proportion_to_its_rms():
    plain, scaled = (
        optimize({"name": "adam", "scale_parameter": scale}, [random_tensors(1)], 0.1) for scale in (False, True)
    )
    for name, start in random_tensors(0).items():
        np.testing.assert_allclose(scaled[name] - start, (plain[name] - start) * np.sqrt(np.mean(start**2)), atol=1e-6)


def test_bert_adam_has_no_bias_correction_and_does_not_decay_vectors():
    gradients = [random_tensors(step + 1) for step in range(4)]
    actual = optimize("bert_adam", gradients, 0.01)
    for name, expected in random_tensors(0).items():
        mean = squares = 0
        for step in gradients:
            mean = 0.9 * mean + 0.1 * step[name]
            squares = 0.999 * squares + 0.001 * step[name] ** 2
            expected = expected - 0.01 * (mean / (np.sqrt(squares) + 1e-6) + 0.01 * expected * (expected.ndim > 1))
        np.testing.assert_allclose(actual[name], expected, atol=2e-6)


@pytest.mark.parametrize("name", ["adam", "adamw", "adamw_scaled", "bert_adam"])
def test_the_fused_adam_equals_the_plain_one(name, monkeypatch):
    settings = {"name": name, "weight_decay": 0.1}
    gradients = [random_tensors(step + 1) for step in range(4)]
    fused = optimize(settings, gradients, 0.01)
    monkeypatch.setattr(optimizers, "_should_use_fused_adam", lambda *_: False)
    for key, expected in optimize(settings, gradients, 0.01).items():
        np.testing.assert_allclose(fused[key], expected, atol=2e-6)


def test_muon_equals_torch_on_the_matrices_of_layers_and_is_adamw_elsewhere():
    names = {
        "factored": "layers.0.wi.weight",
        "narrow": "layers.1.wo.weight",
        "small": "block.0.relative_attention_bias.weight",
        "vector": "layers.0.norm.weight",
    }
    gradients = [random_tensors(step + 1) for step in range(3)]
    parameters = {names[key]: torch.tensor(start, requires_grad=True) for key, start in random_tensors(0).items()}
    optimizer = new_optimizer(parameters, OptimizerSettings.model_validate({"name": "muon", "weight_decay": 0.1}))
    for step in gradients:
        for key, gradient in step.items():
            parameters[names[key]].grad = torch.tensor(gradient)
        optimizer.step(torch.tensor(0.01))

    adamw = optimize({"name": "adamw", "weight_decay": 0.1}, gradients, 0.01)
    for key in ("small", "vector"):
        np.testing.assert_array_equal(parameters[names[key]].detach().numpy(), adamw[key])
    for key in ("factored", "narrow"):
        start = torch.tensor(random_tensors(0)[key])
        expected = start.clone().requires_grad_()
        reference = torch.optim.Muon([expected], 0.01, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
        for step in gradients:
            expected.grad = torch.tensor(step[key])
            reference.step()
        assert (parameters[names[key]] - expected).norm() < 0.03 * (expected - start).norm()  # torch iterates in bf16.
