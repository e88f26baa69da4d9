"""T5 against `transformers`, and its batch layouts, dropout, precision and initialization."""

import math

import pytest
import torch
import transformers

from spanloom.batching.packed import Packed
from spanloom.batching.ragged import Ragged, ragged_batch
from spanloom.kernels import pointwise
from spanloom.kernels.library import kernels_available
from spanloom.models import attention, dropout
from spanloom.models.architectures import ARCHITECTURES
from spanloom.models.dropout import draw_dropout_keys
from spanloom.models.loss import DEFAULT_LOSS
from spanloom.models.weights import fresh_model, named_tensors, parameter_count
from spanloom.tasks.examples import Example
from spanloom.tokenization.tokenizer import Tokenizer
from tests.encoder_decoders import assert_equals_transformers
from tests.helpers import (
    CPU,
    TINY,
    TINY_1_1,
    assert_near,
    load_spanloom,
    load_transformers,
    loss_and_gradients,
    mixed_examples,
    padded,
    random_examples,
)

TEXTS = [
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("cola sentence: Them went.", "unacceptable"),
    (
        "summarize: " + "The river rose through the night, and by morning the low road was shut. " * 10,
        "River shuts road.",
    ),
]


@pytest.mark.slow
def test_released_models_equal_transformers(released):
    tokenizer = Tokenizer.load(released)
    examples = [Example(*(torch.tensor([*e.ids, 1]).numpy() for e in tokenizer.encode(pair))) for pair in TEXTS]
    # In fp32 the reference's gradients are off by 1e-4, so it runs in fp64.
    assert_equals_transformers(load_spanloom(released), load_transformers(released).double(), examples, 5e-5)


@pytest.mark.parametrize(
    ("family", "tied", "keys"),
    [
        ("t5", True, {}),
        ("t5", True, {"feed_forward_proj": "gelu", "num_decoder_layers": 1, "relative_attention_num_buckets": 8}),
        ("t5", True, {"feed_forward_proj": "gated-silu", "relative_attention_max_distance": 20}),
        ("t5", False, {"feed_forward_proj": "gated-gelu"}),
        ("umt5", True, {"feed_forward_proj": "relu"}),
    ],
)
def test_tiny_random_models_equal_transformers(tmp_path, family, tied, keys):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 3, "num_layers": 2}
    config = transformers.AutoConfig.for_model(
        family, **sizes, **keys, tie_word_embeddings=tied, decoder_start_token_id=0
    )
    reference = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    if not tied:  # transformers ties a fresh model whatever its config says.
        reference.lm_head.weight = torch.nn.Parameter(torch.randn(128, 32) / 32**0.5)
    with torch.no_grad():
        for name, tensor in reference.named_parameters():
            tensor += 0.2 * torch.randn_like(tensor) * ("layer_norm" in name or "bias" in name)
    reference.save_pretrained(tmp_path)

    model = load_spanloom(tmp_path)
    assert (model.config.tie_word_embeddings, model.config.scale_decoder_outputs) == (tied, tied)
    assert_equals_transformers(model, reference, random_examples([(1, 1), (7, 3), (200, 2), (9, 150), (8, 4)]), 2e-5)


@pytest.mark.parametrize("config", [TINY, TINY_1_1], ids=["1.0", "1.1"])
@pytest.mark.parametrize(
    "layout",
    [Ragged(10**6), Ragged(300), Ragged(1), Packed(100, 128, 40), Packed(2, 104, 40)],
    ids=["ragged", "micro-batches", "one each", "packed", "packed micro-batches"],
)
def test_a_batch_equals_its_examples_run_alone(config, layout):
    model = fresh_model(config, 0, CPU)
    examples = mixed_examples(40, longest=(100, 40))
    expected_loss, expected = loss_and_gradients(model, [ragged_batch([example]) for example in examples])
    loss, gradients = loss_and_gradients(model, layout(examples))
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_near(gradients, expected, 1e-5)


def test_linear_layers_see_no_padding(monkeypatch):
    examples = mixed_examples(20)
    rows = set()
    linear = torch.nn.functional.linear
    monkeypatch.setattr("spanloom.models.layers.linear", lambda x, w, b: rows.add(x.shape[:-1].numel()) or linear(x, w))
    fresh_model(TINY, 0, CPU)(ragged_batch(examples))
    assert rows == {sum(len(e.input) for e in examples), sum(len(e.target) for e in examples)}


def test_dropout_is_applied_where_transformers_applies_it(monkeypatch):
    examples = random_examples([(7, 5)])  # One example has no padding, so both models' tensors have the same sizes.
    config = TINY_1_1.changed(dropout_rate=0.1)
    reference_keys = config.model_dump(exclude={"model_type"}, exclude_none=True)
    reference_config = transformers.T5Config(**reference_keys, attn_implementation="eager")
    reference = transformers.T5ForConditionalGeneration(reference_config)
    expected_sizes = []
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, *_, **__: expected_sizes.append(x.numel()) or x)
    reference.train()(**padded(examples))

    sizes = []
    keys = set()

    def record_mask(shape, key, part, threshold, random_mask=dropout._random_mask):
        sizes.append(shape.numel())
        keys.add((key, part))
        return random_mask(shape, key, part, threshold)

    monkeypatch.setattr(dropout, "_random_mask", record_mask)
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    model = fresh_model(config, 0, CPU)
    model(ragged_batch(examples), draw_dropout_keys(0, model.dropout_sites))
    assert sizes == expected_sizes
    assert len(keys) == len(sizes)  # No key is used twice.

    monkeypatch.delenv("SPANLOOM_KERNELS")  # The kernels use the same keys, each once.
    kernel_keys = []
    for module, name in ((attention, "attention"), (pointwise, "activate"), (dropout, "activate")):
        kernel = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, kernel=kernel: kernel_keys.append(args[-2]) or kernel(*args))
    model(ragged_batch(examples), draw_dropout_keys(0, model.dropout_sites))
    assert sorted(kernel_keys) == sorted(key for key, _ in keys if kernels_available())


def test_recomputing_a_block_changes_no_gradient_with_dropout_on():
    model = fresh_model(TINY.changed(dropout_rate=0.3), 0, CPU)
    batches = [ragged_batch(mixed_examples(8))]
    keys = draw_dropout_keys(5, model.dropout_sites)
    _, expected = loss_and_gradients(model, batches, keys)
    for block in (*model.encoder.blocks, *model.decoder.blocks):
        block.forward = lambda *x, run=block.forward: torch.utils.checkpoint.checkpoint(run, *x, use_reentrant=False)
    assert_near(loss_and_gradients(model, batches, keys)[1], expected, 1e-6)


def test_bf16_autocast_stays_close_to_fp32():
    model = fresh_model(TINY_1_1, 0, CPU)
    batches = [ragged_batch(mixed_examples(8))]
    expected_loss, expected = loss_and_gradients(model, batches)
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(batches[0])["text"]
    loss.backward()
    assert loss.dtype == torch.float32 and loss.item() != expected_loss
    assert loss.item() == pytest.approx(expected_loss, rel=5e-3)
    assert_near({name: tensor.grad for name, tensor in named_tensors(model).items()}, expected, 0.05)


def test_presets_have_the_published_parameter_counts():
    assert {name: parameter_count(config) for name, config in ARCHITECTURES["t5"].presets.items()} == {
        "t5-small": 60_506_624,
        "t5-base": 222_903_552,
        "t5-large": 737_668_096,
        "t5-3b": 2_851_598_336,
        "t5-11b": 11_307_321_344,
        "t5-1.1-small": 76_961_152,
        "t5-1.1-base": 247_577_856,
        "t5-1.1-large": 783_150_080,
        "t5-1.1-xl": 2_849_757_184,
        "t5-1.1-xxl": 11_135_332_352,
    }


@pytest.mark.parametrize("width", [64, 512])
def test_a_fresh_untied_model_starts_near_the_uniform_loss(width):
    examples = mixed_examples(16)
    model = fresh_model(TINY_1_1.changed(d_model=width, vocab_size=4096), 0, CPU)
    loss = model(ragged_batch(examples))["text"] / DEFAULT_LOSS.counts(examples)["text"]
    assert abs(loss.item() - math.log(4096)) < 1


def test_fresh_tensors_have_the_standard_deviations_of_t5x_and_depend_only_on_seed_and_name():
    config = TINY_1_1.changed(d_model=256, d_ff=1024, d_kv=16, num_heads=8, vocab_size=512)
    tensors = named_tensors(fresh_model(config, 1, CPU))
    block = "decoder.block.1.layer"
    for name, deviation in {
        "shared.weight": 1,
        "lm_head.weight": 256**-0.5,
        f"{block}.0.SelfAttention.q.weight": (256 * 16) ** -0.5,
        f"{block}.1.EncDecAttention.k.weight": 256**-0.5,
        f"{block}.1.EncDecAttention.o.weight": 128**-0.5,
        f"{block}.2.DenseReluDense.wi_1.weight": 256**-0.5,
        f"{block}.2.DenseReluDense.wo.weight": 1024**-0.5,
    }.items():
        assert tensors[name].std().item() == pytest.approx(deviation, rel=0.02), name
    deeper = named_tensors(fresh_model(config.changed(num_layers=3), 1, CPU))
    assert all(torch.equal(deeper[name], tensor) for name, tensor in tensors.items())
    assert not torch.equal(named_tensors(fresh_model(config, 2, CPU))["shared.weight"], tensors["shared.weight"])
