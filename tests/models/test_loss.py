"""The sliced cross-entropy against a plain one that computes all logits at once."""

import pytest
import torch

from spanloom.batching.batch import HeadBatch
from spanloom.models import cross_entropy
from spanloom.models.cross_entropy import LossOptions, SlicedCrossEntropy


def sliced_loss(states, head, targets, weights, options):
    return SlicedCrossEntropy()(states, head, None, HeadBatch(None, targets, weights), options)


def plain_loss(states, head, targets, weights, options):
    logits = states @ head.T
    smoothing = options.label_smoothing
    smoothed = torch.full_like(logits, smoothing / (len(head) - 1)).scatter(1, targets[:, None], 1 - smoothing)
    divergence = (torch.xlogy(smoothed, smoothed) - smoothed * logits.log_softmax(1)).sum(1)
    return (weights * (divergence + options.z_loss * logits.logsumexp(1) ** 2)).sum()


def random_inputs(tokens=50, vocabulary=37):
    """Return hidden states, an output matrix, targets, and weights that leave out every fifth token."""
    generator = torch.Generator().manual_seed(0)
    states, head = (torch.randn(n, 8, generator=generator, dtype=torch.float64) for n in (tokens, vocabulary))
    targets = torch.randint(vocabulary, (tokens,), generator=generator)
    return (3 * states).requires_grad_(), head.requires_grad_(), targets, (torch.arange(tokens) % 5 > 0).double()


@pytest.mark.parametrize("options", [LossOptions(), LossOptions(1e-2, 0), LossOptions(0, 0.1), LossOptions(1e-2, 0.3)])
@pytest.mark.parametrize("rows", [7, 256])
def test_sliced_loss_equals_the_plain_one(monkeypatch, options, rows):
    monkeypatch.setattr(cross_entropy, "_LOGITS_ON_CPU", 1)
    monkeypatch.setattr(cross_entropy, "_MIN_ROWS", rows)
    arguments = random_inputs()
    results = []
    for function in (sliced_loss, plain_loss):
        loss = function(*arguments, options) / 3
        results.append([loss, *torch.autograd.grad(loss, arguments[:2])])
    torch.testing.assert_close(*results)


def test_a_large_batch_never_has_all_its_logits_at_once():
    states, head, targets, weights = (x.float() if x.is_floating_point() else x for x in random_inputs(2000, 32128))
    with torch.profiler.profile(profile_memory=True) as profile:
        sliced_loss(states, head, targets, weights, LossOptions()).backward()
    assert 2**24 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * 2**24 < 2000 * 32128 * 4 / 3


def test_a_frozen_output_layer_costs_no_gradient(monkeypatch):
    states, head, targets, weights = random_inputs()
    (expected,) = torch.autograd.grad(sliced_loss(states, head, targets, weights, LossOptions()), states)
    shapes = []
    monkeypatch.setattr(cross_entropy, "matmul", lambda a, b, **_: shapes.append((len(a), b.shape[1])) or a @ b)
    sliced_loss(states, head.detach(), targets, weights, LossOptions()).backward()
    assert shapes == [(50, 37), (50, 8)]  # the logits, and the gradient of the states
    assert torch.equal(states.grad, expected)
