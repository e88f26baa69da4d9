"""Keyed dropout: its rate, the independence of its masks, and its gradient."""

import pytest
import torch

from spanloom.models.dropout import _hashed_bits, draw_dropout_keys, dropout

KEYS = draw_dropout_keys(0, 4)
SHAPE = torch.Size([999, 501])


def dropout_mask(key, part=0):
    return dropout(torch.ones(SHAPE), 0.5, key, part) > 0


def hashed_mask(key, part=0):
    return _hashed_bits(SHAPE, key, part) >= 2**15


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_the_stated_fraction_is_dropped_and_the_rest_is_rescaled(rate):
    result = dropout(torch.ones(SHAPE), rate, KEYS[0])
    assert (result == 0).float().mean().item() == pytest.approx(rate, abs=0.003)
    assert result.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert (_hashed_bits(SHAPE, KEYS[0], 0) < rate * 2**16).float().mean().item() == pytest.approx(rate, abs=0.003)


@pytest.mark.parametrize("make_mask", [dropout_mask, hashed_mask])
def test_a_mask_depends_only_on_its_key_and_shows_no_pattern(make_mask):
    first = make_mask(KEYS[0])
    torch.manual_seed(1)
    assert torch.equal(make_mask(KEYS[0]), first)
    others = [
        make_mask(KEYS[1]),
        make_mask(KEYS[0] + 1),
        make_mask(KEYS[0], 1),
        *(first.flatten().roll(n) for n in (1, 2, 512, 2**16)),
    ]
    for other in others:
        assert (other.flatten() == first.flatten()).float().mean().item() == pytest.approx(0.5, abs=0.004)


def test_the_gradient_passes_through_the_same_mask():
    x = torch.randn(30, 7).T.requires_grad_()
    result = dropout(x, 0.25, KEYS[0])
    upstream = torch.randn(7, 30)
    result.backward(upstream)
    torch.testing.assert_close(result, x * (result != 0) / 0.75)
    torch.testing.assert_close(x.grad, upstream * (result != 0) / 0.75)


def test_without_a_key_or_a_rate_nothing_is_dropped():
    x = torch.ones(5)
    assert dropout(x, 0.5, None) is x and dropout(x, 0.0, KEYS[0]) is x
