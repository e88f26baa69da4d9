"""Compares each C kernel with plain torch in fp64."""

import itertools
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from spanloom.batching.ragged import group_by_length, ragged_layout
from spanloom.kernels import library, pointwise
from spanloom.kernels import matmul as matmul_module
from spanloom.kernels.matmul import linear, matmul
from spanloom.kernels.packed import Fp32Matrix, PackedMatrices
from spanloom.models.attention import attend, attention_pattern
from spanloom.models.dropout import _hashed_bits
from spanloom.models.t5.model import _ACTIVATIONS

KEY = torch.tensor(12345, dtype=torch.int32)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def assert_matches(kernel, reference, *inputs, tolerance=2e-6):
    """Compare the output and every gradient. The tolerance is relative to the largest element of each."""
    kernel_inputs = [x.detach().requires_grad_() for x in inputs]
    reference_inputs = [x.detach().double().requires_grad_() for x in inputs]
    output = kernel(*kernel_inputs)
    reference_output = reference(*reference_inputs)
    grad_output = torch.randn(output.shape).to(output.dtype)
    grads = torch.autograd.grad(output, kernel_inputs, grad_output)
    reference_grads = torch.autograd.grad(reference_output, reference_inputs, grad_output.double())
    for actual, expected in zip([output, *grads], [reference_output, *reference_grads], strict=True):
        atol = tolerance * float(expected.detach().abs().max())
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=atol)


def test_matmul_for_every_shape_and_memory_layout():
    for rows, depth, columns in itertools.product((1, 7, 101), (1, 37, 830), (1, 50, 300)):
        x = torch.randn(rows, depth)
        weight = torch.randn(columns, depth)
        bias = torch.randn(columns)
        assert_matches(linear, F.linear, x, weight, bias, tolerance=1e-5)
        expected = (x.double() @ weight.T.double()).float()
        torch.testing.assert_close(matmul(x.T.contiguous().T, weight.T), expected, rtol=0, atol=2e-4)
        both = PackedMatrices(torch.stack([weight.T, -weight.T]))(x.repeat(1, 2), add_to=torch.ones(rows, 2 * columns))
        torch.testing.assert_close(both, 1 + torch.cat([expected, -expected], 1), rtol=0, atol=2e-4)
        torch.testing.assert_close(Fp32Matrix(weight)(x, bias=bias), expected + bias, rtol=0, atol=2e-4)
        assert torch.equal(Fp32Matrix(weight).unpacked(), weight)
    tall = torch.randn(1601, 9)
    torch.testing.assert_close(matmul(tall, tall[:3].T), tall @ tall[:3].T)


@pytest.mark.parametrize("frozen", ["x", "weight"])
def test_linear_skips_the_gradient_of_a_frozen_tensor(frozen, monkeypatch):
    tensors = {"x": torch.randn(5, 3), "weight": torch.randn(7, 3)}
    (trained,) = (tensor.requires_grad_() for name, tensor in tensors.items() if name != frozen)
    output = linear(*tensors.values())
    spy = Mock(wraps=matmul)
    monkeypatch.setattr(matmul_module, "matmul", spy)
    output.sum().backward()
    assert spy.call_count == 1
    torch.testing.assert_close(trained.grad, torch.autograd.grad(F.linear(*tensors.values()).sum(), trained)[0])


def test_no_bit_depends_on_the_threads_or_on_the_other_rows():
    x = torch.randn(300, 600)
    weight = torch.randn(200, 600)
    previous_threads = torch.get_num_threads()
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append([matmul(x, weight.T), matmul(x.T, x), *pointwise.GradientSquares(x).sums()])
    torch.set_num_threads(previous_threads)
    assert all(map(torch.equal, *results))
    assert torch.equal(matmul(x[5:6], weight.T), results[0][0][5:6])
    packed = PackedMatrices(weight.T[None])
    assert torch.equal(packed(x[5:6]), packed(x)[5:6])


def layout(lengths, groups):
    return ragged_layout(np.array(lengths), groups)


@pytest.mark.parametrize("width", [5, 80])
@pytest.mark.parametrize("kind", ["bidirectional", "causal", "cross"])
def test_attention(kind, width):
    key_lengths = [1, 17, 200, 3, 96]
    query_lengths = [4, 1, 100, 20, 2] if kind == "cross" else key_lengths
    groups = group_by_length(np.array(key_lengths), np.array(query_lengths))

    def attention(q, k, v, bias=None):
        layouts = layout(query_lengths, groups), layout(key_lengths, groups)
        pattern = attention_pattern(*layouts, q, kind == "causal").for_layer(bias)
        assert bool(pattern.offsets) == (q.dtype == torch.float32)  # Only fp32 runs on the kernel.
        return attend(q, k, v, pattern, 0, None)

    inputs = [
        torch.randn(sum(lengths), 3, width) / width**0.25 for lengths in (query_lengths, key_lengths, key_lengths)
    ]
    if kind != "cross":
        inputs.append(torch.randn(399, 3).T)  # the relative position bias
    assert_matches(attention, attention, *inputs)


def test_attention_drops_the_same_weights_in_the_backward_pass():
    tokens = layout([120], [np.arange(1)])
    pattern = attention_pattern(tokens, tokens, torch.ones(1))
    q, k, v = torch.randn(3, 120, 2, 16) / 2
    mask = (_hashed_bits(torch.Size([120, 2, 120]), KEY, 0) >= 2**14) / 0.75

    def plain(q, k, v):
        return torch.einsum("qhk,khe->qhe", torch.einsum("qhe,khe->qhk", q, k).softmax(2) * mask, v).flatten(1)

    assert_matches(lambda *qkv: attend(*qkv, pattern, 0.25, KEY), plain, q, k, v)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", pointwise.ACTIVATIONS)
def test_activations_with_a_gate_dropout_and_a_residual(name, dtype):
    x, gate = (3 * torch.randn(2, 301, 77)).to(dtype)
    x[0, :3] = torch.tensor([0, -20, 20])
    mask = (_hashed_bits(x.shape, KEY, 0) >= 2**14) / 0.75
    plain = _ACTIVATIONS.get(name, lambda x: x)
    tolerance = 1e-6 if dtype == torch.float32 else 4e-3
    assert_matches(lambda x: pointwise.activate(x, None, None, name, 0, 0), plain, x, tolerance=tolerance)
    assert_matches(
        lambda *inputs: pointwise.activate(*inputs, name, int(KEY), 2**14),
        lambda x, gate, residual: plain(x) * gate * mask + residual,
        x,
        gate,
        torch.randn(x.shape),
        tolerance=tolerance,
    )
    assert pointwise.activate(x * torch.nan, None, None, name, 0, 0).isnan().all()


def test_rms_norm_and_weighted_softmax():
    x = torch.randn(300, 70)
    assert_matches(lambda x, w: pointwise.rms_norm(x, w, 1e-3), lambda x, w: F.rms_norm(x, [70], w, 1e-3), x, x[0])
    logits = 30 * x
    weights = torch.rand(300, 1)
    log_z = logits.logsumexp(1, keepdim=True)
    softmax = logits.softmax(1)
    torch.testing.assert_close(pointwise.weighted_softmax(logits, weights, 0.01), log_z)
    torch.testing.assert_close(logits, softmax * weights * (1 + 0.02 * log_z))
    x[:, 9] = torch.nan
    assert pointwise.weighted_softmax(x, weights, 0.0).isnan().all()


def test_torch_is_used_if_the_kernels_do_not_compile(monkeypatch, log_text):
    monkeypatch.setattr(library, "TARGET", library.TARGET.replace("native", "x86-64").replace("haswell", "core2"))
    assert not library.kernels_support(torch.ones(1)) and "The kernels need AVX2" in log_text()
    assert linear(torch.ones(1, 2), torch.ones(1, 2)).item() == 2
