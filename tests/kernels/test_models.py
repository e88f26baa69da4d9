"""Training steps and searches give the same results with the C kernels and without them."""

import pytest
import torch

from spanloom.batching.ragged import Ragged
from spanloom.evaluation.generation import Seq2SeqRunner
from spanloom.evaluation.search import beam_search, greedy, log_likelihoods, top_k
from spanloom.models.t5 import native_decoder
from spanloom.models.t5.decoder import DynamicState, TorchDecoder
from spanloom.models.t5.native_decoder import NativeDecoder, NativeState
from spanloom.models.weights import fresh_model
from spanloom.training.optimizers import new_optimizer
from spanloom.training.settings import OptimizerSettings
from tests.helpers import CPU, PLAIN, TINY, TINY_1_1, assert_near, loss_and_gradients, mixed_examples

BANNED_IDS = torch.arange(8, 128)  # With so few ids left, a random model often picks the end token.


@pytest.mark.parametrize("config", [TINY, TINY_1_1], ids=["1.0", "1.1"])
def test_a_training_step_matches_pytorch(config, monkeypatch):
    def train_step(kernels):
        monkeypatch.setenv("SPANLOOM_KERNELS", kernels)
        model = fresh_model(config.changed(d_model=130, d_ff=140), 0, CPU)
        loss, gradients = loss_and_gradients(model, Ragged(300)(mixed_examples(20)))
        weights = {name: torch.zeros_like(gradient) for name, gradient in gradients.items()}
        for name, weight in weights.items():
            weight.grad = gradients[name] + 0.01
        new_optimizer(weights, OptimizerSettings()).step(torch.tensor(1.0))
        return loss, gradients, {name: weight for name, weight in weights.items() if "DenseReluDense.wi" in name}

    loss, gradients, updates = train_step("1")
    expected_loss, expected_gradients, expected_updates = train_step("0")
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_near(gradients, expected_gradients, 1e-5)
    assert_near(updates, expected_updates, 1e-5)


@pytest.mark.parametrize("caches_cross_attention", [True, False])
@pytest.mark.parametrize("config", [TINY, TINY_1_1], ids=["1.0", "1.1"])
@torch.no_grad()
def test_every_search_matches_pytorch(config, caches_cross_attention, monkeypatch):
    monkeypatch.setattr(NativeDecoder, "caches_cross_attention", lambda *_: caches_cross_attention)
    monkeypatch.setattr(native_decoder, "_ENCODER_CHUNK_TOKENS", 100)
    model = fresh_model(config.changed(d_kv=16, d_model=80), 1, CPU)
    inputs = [example.input for example in mixed_examples(11)]
    assert NativeDecoder.supports(model) and not NativeDecoder.supports(fresh_model(config, 0, CPU))

    def run_searches(decoder, state_class):
        step = state_class.step

        def step_with_growing_end_logit(state, ids):
            """Make outputs end at many different lengths, so that rows leave the batch."""
            return step(state, ids) + torch.eye(128)[1] * (0.5 * state._length - 3)

        monkeypatch.setattr(state_class, "step", step_with_growing_end_logit)
        likelihoods = log_likelihoods(decoder, inputs, [[5, 1], [7, 9, 3, 1], [4]])
        return greedy(decoder, inputs, 20, BANNED_IDS), beam_search(decoder, inputs, 20, BANNED_IDS, 3), likelihoods

    greedy_outputs, beam_outputs, likelihoods = run_searches(NativeDecoder(model), NativeState)
    expected_greedy, expected_beams, expected_likelihoods = run_searches(TorchDecoder(model), DynamicState)
    assert greedy_outputs == expected_greedy
    assert beam_outputs == expected_beams
    assert len(set(map(len, greedy_outputs))) > 1
    torch.testing.assert_close(likelihoods, expected_likelihoods, rtol=1e-5, atol=0)


def test_top_k_matches_pytorch():
    scores = torch.randn(9, 32128, generator=torch.Generator().manual_seed(0))
    scores[0, 500:508] += 10
    assert all(map(torch.equal, top_k(scores, 8), scores.topk(8)))


def test_an_enclosing_autocast_does_not_affect_the_decoder(tokenizer):
    generator = Seq2SeqRunner(fresh_model(TINY.changed(d_kv=16), 0, CPU), tokenizer, PLAIN)
    inputs = [example.input for example in mixed_examples(3)]
    expected = generator.generate(inputs, 9, beams=32)
    with torch.autocast("cpu"):
        assert generator.generate(inputs, 9, beams=32) == expected
