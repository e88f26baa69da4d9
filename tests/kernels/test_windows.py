"""Local attention on every path, against a dense mask in fp64."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from spanloom.batching.packed import Packed
from spanloom.batching.ragged import ragged_batch, ragged_layout
from spanloom.kernels.attention import SequenceOffsets, attention
from spanloom.models.attention import attend, attention_pattern, example_means
from spanloom.models.dropout import _hashed_bits
from tests.helpers import random_examples
from tests.kernels.test_kernels import KEY, _seed_torch, assert_matches  # noqa: F401

LENGTHS = [1, 17, 301, 3, 96, 200]


def layout_and_segments(path, lengths=LENGTHS):
    """Return a layout, and the example of each of its flat tokens."""
    examples = random_examples([(length, 1) for length in lengths])
    layout = (Packed(2, 320, 8)(examples)[0] if "packed" in path else ragged_batch(examples)).inputs.layout
    return layout, layout.segments if layout.slot_of_token is None else layout.segments[layout.slot_of_token]


def one_example(length):
    return ragged_layout(np.array([length]), [np.arange(1)])


@pytest.mark.parametrize(
    ("window", "causal", "width"),
    [(0, False, 4), (5, False, 80), (64, False, 5), (20, True, 4), (2**40, False, 4), (None, False, 4)],
)
@pytest.mark.parametrize("path", ["kernel", "plain", "plain-fused", "packed", "packed-fused"])
def test_a_window_equals_a_mask(path, window, causal, width, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", "1" if path == "kernel" else "0")
    layout, segments = layout_and_segments(path)
    offsets = torch.arange(len(segments)) - torch.arange(len(segments))[:, None]
    hidden = segments != segments[:, None]
    if window is not None:
        hidden |= offsets.abs() > window
    if causal:
        hidden |= offsets > 0

    def windowed(q, k, v, bias=None):
        pattern = attention_pattern(layout, layout, q, causal, "fused" in path).for_layer(bias, window)
        assert bool(pattern.offsets) == (path == "kernel")
        return attend(q, k, v, pattern, 0, None)[segments > 0]

    def masked(q, k, v, bias=None):
        scores = torch.einsum("qhe,khe->hqk", q, k)
        if bias is not None:
            scores = scores + bias[:, (offsets + layout.longest - 1).clamp(0, bias.shape[1] - 1)]
        weights = scores.masked_fill(hidden, -torch.inf).softmax(2)
        return torch.einsum("hqk,khe->qhe", weights, v).flatten(1)[segments > 0]

    inputs = list(torch.randn(3, len(segments), 2, width) / width**0.25)
    if window == 0:  # The queries and keys have no gradient to compare.
        torch.testing.assert_close(windowed(*inputs), masked(*inputs))
        return
    if window == 5:
        inputs.append(torch.randn(2, 2 * layout.longest - 1))
    assert_matches(windowed, masked, *inputs, tolerance=5e-6)


def test_the_kernel_drops_the_same_weights_within_a_window():
    pattern = attention_pattern(one_example(300), one_example(300), torch.ones(1)).for_layer(window=9)
    kept = (_hashed_bits(torch.Size([300, 2, 300]), KEY, 0) >= 2**14) / 0.75
    hidden = (torch.arange(300) - torch.arange(300)[:, None, None]).abs() > 9

    def masked(q, k, v):
        weights = torch.einsum("qhe,khe->qhk", q, k).masked_fill(hidden, -torch.inf).softmax(2)
        return torch.einsum("qhk,khe->qhe", weights * kept, v).flatten(1)

    assert_matches(lambda *qkv: attend(*qkv, pattern, 0.25, KEY), masked, *torch.randn(3, 300, 2, 16) / 2)


def test_the_kernel_never_reads_distant_keys():
    """A mask would multiply them by zero, and so spread a NaN to every query."""
    q, k, v = torch.randn(3, 1000, 1, 8)
    k[[0, -1]] = v[[0, -1]] = torch.nan
    pattern = attention_pattern(one_example(1000), one_example(1000), q).for_layer(window=8)
    output = attend(q.requires_grad_(), k, v, pattern, 0, None)
    output.sum().backward()
    assert output[0].isnan().all() and output[200:800].isfinite().all() and q.grad[200:800].isfinite().all()


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_arithmetic_of_torch_is_linear_in_the_length(is_packed, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    flops = []
    for length in (256, 1024):
        layout = one_example(length)
        if is_packed:
            layout = layout._replace(token_of_slot=None, slot_of_token=None)
        x = torch.randn(length, 1, 4)
        with FlopCounterMode(display=False) as counter:
            attend(x, x, x, attention_pattern(layout, layout, x).for_layer(window=32), 0, None)
        flops.append(counter.get_total_flops())
    assert flops[1] == 4 * flops[0] > 0


def test_a_window_across_two_sequences_is_refused():
    q, k = torch.ones(8, 1, 4).split([5, 3])
    offsets = SequenceOffsets(torch.tensor([0, 5]), torch.tensor([0, 3]), 3, False, window=1)
    with pytest.raises(ValueError, match="points outside"):
        attention(q, k, k, None, offsets, 0, 0)


@pytest.mark.parametrize("path", ["ragged", "packed"])
def test_each_token_gets_the_mean_of_its_example(path):
    layout, segments = layout_and_segments(path)

    def plain(x):
        return torch.stack([x[segments == segment].mean(0) for segment in range(1, 7)])[segments[segments > 0] - 1]

    assert_matches(lambda x: example_means(x, layout)[segments > 0], plain, torch.randn(len(segments), 5))
