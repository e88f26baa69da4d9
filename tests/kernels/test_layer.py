"""Packed models against the plain ones that they replace."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from spanloom.batching.ragged import ragged_batch
from spanloom.evaluation.search import log_likelihoods
from spanloom.kernels.attention import SequenceOffsets
from spanloom.kernels.layer import Affine, EncoderLayer, LayerTensors
from spanloom.kernels.packed import Fp32Matrix
from spanloom.models import packing
from spanloom.models.t5 import native_decoder
from spanloom.models.weights import fresh_model
from spanloom.tasks.examples import MASKED_LM, Example, HeadTargets
from tests.helpers import CPU, TINY, TINY_1_1, TINY_ENCODERS, mixed_examples

BERT = TINY_ENCODERS["bert"]
MODERNBERT = TINY_ENCODERS["modernbert"]
ENCODERS = TINY_ENCODERS | {
    "long": MODERNBERT.changed(max_position_embeddings=600, attention_bias=True, mlp_bias=True, norm_bias=True),
    "odd widths": BERT.changed(hidden_size=36, num_attention_heads=3, intermediate_size=801),
    **{name: BERT.changed(hidden_act=name) for name in ("relu", "silu", "gelu_new")},
}
ENCODER_DECODERS = [TINY, TINY.changed(d_kv=16), TINY_1_1.changed(d_kv=16)]


@pytest.fixture(autouse=True)
def _pack_narrow_models(monkeypatch):
    monkeypatch.setattr(packing, "MIN_WIDTH", 0)


def perturbed_model(config):
    """Fresh biases are zeros and fresh norms are ones, which would hide a mix-up."""
    model = fresh_model(config, 0, CPU)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize(
    "read", [lambda n: [0], lambda n: [n // 2, 0], lambda n: range(n)], ids=["first", "some", "all"]
)
@torch.no_grad()
def test_a_packed_encoder_gives_the_same_states(name, read):
    model = perturbed_model(ENCODERS[name].changed(vocab_size=100, heads={"masked_lm": True}))
    lengths = [1, 530, 9, 130] if name == "long" else [1, 2, 17, 25, 33] + [60] * 8  # more than one chunk of tokens
    examples = []
    for length in lengths:
        positions = np.array(read(length))
        ids = np.random.default_rng(length).integers(5, 100, length)
        examples.append(Example(ids, head_targets={MASKED_LM: HeadTargets(positions, positions)}))
    batch = ragged_batch(examples)
    (expected,) = model.states(batch)
    packing.pack_in_fp32(model)
    assert any(isinstance(module, packing.PackedLayer) for module in model.modules()) != ("deberta" in name)
    torch.testing.assert_close(model.states(batch)[0], expected, rtol=0, atol=2e-5)


@torch.no_grad()
def likelihoods_before_and_after(pack, config):
    model = perturbed_model(config)
    arguments = [example.input for example in mixed_examples(4)], [[5, 6, 1], [7]]
    before = log_likelihoods(model.make_decoder(), *arguments)
    pack(model)
    return before, log_likelihoods(model.make_decoder(), *arguments)


@pytest.mark.parametrize("config", ENCODER_DECODERS)
def test_a_packed_encoder_decoder_gives_the_same_likelihoods(config):
    expected, actual = likelihoods_before_and_after(packing.pack_in_fp32, config)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ENCODERS)
@torch.no_grad()
def test_an_encoder_that_is_packed_in_bf16_is_near_fp32_and_not_the_same(name):
    model = perturbed_model(ENCODERS[name].changed(vocab_size=100, heads={"masked_lm": True}))
    examples = [
        Example(ids, head_targets={MASKED_LM: HeadTargets(ids[:1] * 0, ids[:1])}) for ids, *_ in mixed_examples(6)
    ]
    batch = ragged_batch(examples)
    (expected,) = model.states(batch)
    packing.pack_in_bf16(model)
    assert 1e-4 < (model.states(batch)[0] - expected).norm() / expected.norm() < 0.01


@pytest.mark.parametrize("config", ENCODER_DECODERS)
def test_an_encoder_decoder_that_is_packed_in_bf16_is_near_fp32_and_not_the_same(config):
    expected, actual = likelihoods_before_and_after(packing.pack_in_bf16, config)
    assert 1e-5 < (actual - expected).norm() / expected.norm() < 0.01


def test_packing_does_not_hide_the_size_of_a_decoder_that_is_too_large_to_copy(monkeypatch):
    model = fresh_model(TINY.changed(d_kv=16), 0, CPU)
    size = sum(parameter.numel() for parameter in model.decoder.parameters())
    packing.pack_in_fp32(model)
    for limit, is_supported in [(size, True), (0.9 * size, False)]:
        monkeypatch.setattr(native_decoder, "_MAX_PARAMETERS", limit)
        assert native_decoder.NativeDecoder.supports(model) == is_supported


def test_gelu_is_as_exact_as_fp32_everywhere_and_a_wrong_position_is_refused():
    """In this layer the norm gives its bias, and the feed-forward part only applies the activation to that."""
    inputs = torch.cat([torch.linspace(-8, 8, 636), torch.tensor([-1e4, -50, 50, 1e4])])
    width = len(inputs)
    identity = Affine(torch.eye(width), None)
    zeros = Affine(torch.zeros(width, width), None)
    norm = Affine(torch.zeros(width), inputs)
    tensors = LayerTensors(Affine(torch.zeros(3 * width, width), None), zeros, identity, None, identity, None, norm)
    layer = EncoderLayer(tensors, Fp32Matrix, 1, "gelu", 1e-5, is_pre_norm=True)
    offsets = SequenceOffsets(torch.tensor([0, 1]), torch.tensor([0, 1]), 1, causal=False)
    (actual,) = layer(torch.zeros(1, width), offsets)
    assert ((actual - F.gelu(inputs.double())).abs() <= 3e-7 * inputs.abs().clamp(max=8)).all()
    for position in (-1, 1):
        with pytest.raises(ValueError, match="points outside"):
            layer(torch.zeros(1, width), offsets, torch.tensor([position]))
