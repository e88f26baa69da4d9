"""Whole models and searches, with the kernels and without."""

import pytest
import torch

from spanloom.batching.ragged import Ragged
from spanloom.evaluation.generation import Generator
from spanloom.evaluation.search import beam_search, greedy, log_likelihoods, top_k
from spanloom.models.t5 import native_decoder
from spanloom.models.t5.decoder import DynamicState, TorchDecoder
from spanloom.models.t5.native_decoder import NativeDecoder, NativeState
from spanloom.models.weights import fresh_model
from spanloom.training.optimizers import new_optimizer
from spanloom.training.settings import OptimizerSettings
from tests.helpers import CPU, PLAIN, TINY, TINY_1_1, assert_near, loss_and_gradients, mixed_examples

FEW = torch.arange(8, 128)  # With these banned, a random model often picks the end token.


@pytest.mark.parametrize("config", [TINY, TINY_1_1], ids=["1.0", "1.1"])
def test_a_step_is_the_same(config, monkeypatch):
    results = []
    for switch in "10":
        monkeypatch.setenv("SPANLOOM_KERNELS", switch)
        model = fresh_model(config.changed(d_model=130, d_ff=140), 0, CPU)
        loss, gradients = loss_and_gradients(model, Ragged(300)(mixed_examples(20)))
        weights = {name: torch.zeros_like(own) for name, own in gradients.items()}
        for name, own in weights.items():
            own.grad = gradients[name] + 0.01
        new_optimizer(weights, OptimizerSettings()).step(torch.tensor(1.0))
        results.append((loss, gradients, {name: own for name, own in weights.items() if "DenseReluDense.wi" in name}))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-6)
    assert_near(results[0][1], results[1][1], 1e-5)
    assert_near(results[0][2], results[1][2], 1e-5)


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("config", [TINY, TINY_1_1], ids=["1.0", "1.1"])
@torch.no_grad()
def test_every_search_is_the_same(config, folded, monkeypatch):
    monkeypatch.setattr(NativeDecoder, "caches_cross_attention", lambda *_: not folded)
    monkeypatch.setattr(native_decoder, "_ENCODER_CHUNK_TOKENS", 100)
    model, inputs = fresh_model(config.changed(d_kv=16, d_model=80), 1, CPU), [own.input for own in mixed_examples(11)]
    assert NativeDecoder.supports(model) and not NativeDecoder.supports(fresh_model(config, 0, CPU))

    def searches(decoder, kind):
        step = kind.step  # Outputs end at many lengths, so that rows leave the batch.
        monkeypatch.setattr(kind, "step", lambda own, ids: step(own, ids) + torch.eye(128)[1] * (0.5 * own._length - 3))
        chances = log_likelihoods(decoder, inputs, [[5, 1], [7, 9, 3, 1], [4]])
        return greedy(decoder, inputs, 20, FEW), beam_search(decoder, inputs, 20, FEW, 3), chances

    ours, plain = searches(NativeDecoder(model), NativeState), searches(TorchDecoder(model), DynamicState)
    assert ours[:2] == plain[:2] and len({*map(len, ours[0])}) > 1
    torch.testing.assert_close(ours[2], plain[2], rtol=1e-5, atol=0)


def test_the_largest_scores_are_those_of_topk():
    scores = torch.randn(9, 32128, generator=torch.Generator().manual_seed(0))
    scores[0, 500:508] += 10
    assert all(map(torch.equal, top_k(scores, 8), scores.topk(8)))


def test_a_caller_s_autocast_does_not_reach_the_decoder(tokenizer):
    generator = Generator(fresh_model(TINY.changed(d_kv=16), 0, CPU), tokenizer, PLAIN)
    expected = generator.generate(inputs := [own.input for own in mixed_examples(3)], 9, beams=32)
    with torch.autocast("cpu"):
        assert generator.generate(inputs, 9, beams=32) == expected
