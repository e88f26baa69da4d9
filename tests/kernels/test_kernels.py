"""Each kernel against plain torch in fp64."""

from itertools import product as combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from spanloom.batching.ragged import group_by_length, ragged_layout
from spanloom.kernels import library, pointwise
from spanloom.kernels.matmul import PackedMatrices, linear, matmul
from spanloom.models.attention import attend, pattern
from spanloom.models.dropout import _hashed_words
from spanloom.models.t5 import _ACTIVATIONS

KEY = torch.tensor(12345, dtype=torch.int32)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_same(native, plain, *inputs, tolerance=2e-6):
    """In the result and in every gradient, relative to the largest element of each."""
    ours, theirs = ([x.detach().to(kind or x.dtype).requires_grad_() for x in inputs] for kind in (None, torch.float64))
    result, expected = native(*ours), plain(*theirs)
    slope = torch.randn(result.shape).to(result.dtype)
    ours, theirs = (
        [own, *torch.autograd.grad(own, given, slope.to(own.dtype))]
        for own, given in ((result, ours), (expected, theirs))
    )
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(a.double(), b, rtol=0, atol=tolerance * float(b.detach().abs().max()))


def test_products_of_every_shape_and_order():
    for rows, depth, columns in combinations((1, 7, 101), (1, 37, 530), (1, 50, 300)):
        x, weight, bias = torch.randn(rows, depth), torch.randn(columns, depth), torch.randn(columns)
        assert_same(linear, F.linear, x, weight, bias, tolerance=1e-5)
        expected = (x.double() @ weight.T.double()).float()
        torch.testing.assert_close(matmul(x.T.contiguous().T, weight.T), expected, rtol=0, atol=2e-4)
        both = PackedMatrices(torch.stack([weight.T, -weight.T]))(x.repeat(1, 2), add_to=torch.ones(rows, 2 * columns))
        torch.testing.assert_close(both, 1 + torch.cat([expected, -expected], 1), rtol=0, atol=2e-4)


def test_no_bit_depends_on_the_threads_or_on_the_other_rows():
    x, weight, before = torch.randn(300, 600), torch.randn(200, 600), torch.get_num_threads()
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append([matmul(x, weight.T), matmul(x.T, x), *pointwise.GradientSquares(x).sums()])
    torch.set_num_threads(before)
    assert all(map(torch.equal, *results)) and torch.equal(matmul(x[5:6], weight.T), results[0][0][5:6])


def layout(lengths, groups):
    return ragged_layout(np.array(lengths), groups)


@pytest.mark.parametrize("width", [5, 80])
@pytest.mark.parametrize("kind", ["both ways", "causal", "cross"])
def test_attention(kind, width):
    asked = [1, 17, 200, 3, 96]
    asking = [4, 1, 100, 20, 2] if kind == "cross" else asked
    groups = group_by_length(np.array(asked), np.array(asking))

    def attention(q, k, v, diagonals=None):
        own = pattern(layout(asking, groups), layout(asked, groups), q, diagonals, kind == "causal")
        assert bool(own.spans) == (q.dtype == torch.float32)
        return attend(q, k, v, own, 0, None)

    inputs = [torch.randn(sum(own), 3, width) / width**0.25 for own in (asking, asked, asked)]
    assert_same(attention, attention, *inputs, *[torch.randn(399, 3).T] * (kind != "cross"))


def test_attention_drops_the_same_weights_on_the_way_back():
    own = pattern(*[layout([120], [np.arange(1)])] * 2, torch.ones(1))
    q, k, v = torch.randn(3, 120, 2, 16) / 2
    kept = (_hashed_words(torch.Size([120, 2, 120]), KEY, 0) >= 2**14) / 0.75

    def plain(q, k, v):
        return torch.einsum("qhk,khe->qhe", torch.einsum("qhe,khe->qhk", q, k).softmax(2) * kept, v).flatten(1)

    assert_same(lambda *own_inputs: attend(*own_inputs, own, 0.25, KEY), plain, q, k, v)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", pointwise.ACTIVATIONS)
def test_activations_with_a_gate_dropout_and_a_residual(name, dtype):
    x, gate = (3 * torch.randn(2, 301, 77)).to(dtype)
    x[0, :3] = torch.tensor([0, -20, 20])
    kept, plain = (_hashed_words(x.shape, KEY, 0) >= 2**14) / 0.75, _ACTIVATIONS.get(name, lambda x: x)
    tolerance = 1e-6 if dtype == torch.float32 else 4e-3
    assert_same(lambda x: pointwise.activate(x, None, None, name, 0, 0), plain, x, tolerance=tolerance)
    assert_same(
        lambda *own: pointwise.activate(*own, name, int(KEY), 2**14),
        lambda x, gate, rest: plain(x) * gate * kept + rest,
        *(x, gate, torch.randn(x.shape)),
        tolerance=tolerance,
    )
    assert pointwise.activate(x * torch.nan, None, None, name, 0, 0).isnan().all()


def test_the_norm_and_the_softmax():
    x = torch.randn(300, 70)
    assert_same(lambda *own: pointwise.rms_norm(*own, 1e-3), lambda x, w: F.rms_norm(x, [70], w, 1e-3), x, x[0])
    logits, weights = 30 * x, torch.rand(300, 1)
    expected = logits.logsumexp(1, keepdim=True), logits.softmax(1)
    torch.testing.assert_close(pointwise.weighted_softmax(logits, weights, 0.01), expected[0])
    torch.testing.assert_close(logits, expected[1] * weights * (1 + 0.02 * expected[0]))
    x[:, 9] = torch.nan
    assert pointwise.weighted_softmax(x, weights, 0.0).isnan().all()


def test_without_a_working_compiler_the_plain_code_serves(monkeypatch, said):
    monkeypatch.setattr(library, "TARGET", library.TARGET.replace("native", "x86-64").replace("haswell", "core2"))
    assert not library.kernels_support(torch.ones(1)) and "The kernels need AVX2" in said()
    assert linear(torch.ones(1, 2), torch.ones(1, 2)).item() == 2
