"""The models' extension points: a replaced Linear, another loss, and per-layer attention terms."""

import numpy as np
import pytest
import torch

from spanloom.batching.packed import Packed
from spanloom.batching.ragged import ragged_batch
from spanloom.evaluation.generation import Seq2SeqRunner
from spanloom.evaluation.search import log_likelihoods
from spanloom.models.attention import attend, attention_pattern
from spanloom.models.config import Heads
from spanloom.models.layers import Linear, replace_linears
from spanloom.models.loss import DEFAULT_LOSS
from spanloom.models.t5 import native_decoder
from spanloom.models.t5.decoder import TorchDecoder
from spanloom.models.weights import fresh_model
from spanloom.tasks.examples import Example, HeadTargets
from tests.helpers import CPU, PLAIN, TINY_1_1, TINY_BERT, mixed_examples, text_logits

ALIGNED = TINY_1_1.changed(d_kv=16)  # The C decoder needs widths that are multiples of 16.


class ScaledLinear(Linear):
    """A stand-in for LoRA: its output depends on more than its `weight`."""

    def __init__(self, base):
        super().__init__(1, 1, bias=False)
        self.weight = base.weight

    def forward(self, x):
        return super().forward(x) * 1.25

    def merged_weight(self):
        return self.weight * 1.25


@pytest.mark.parametrize("kernels", ["0", "1"])
@torch.no_grad()
def test_a_replaced_linear_is_used_in_training_and_by_every_decoder(kernels, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", kernels)
    replaced = fresh_model(ALIGNED, 0, CPU)
    replace_linears(replaced, lambda path: not path.endswith(".k"), ScaledLinear)
    merged = fresh_model(ALIGNED, 0, CPU)
    for path, module in merged.named_modules():
        if isinstance(module, Linear) and not path.endswith(".k"):
            module.weight *= 1.25
    batch = ragged_batch(mixed_examples(4))
    torch.testing.assert_close(text_logits(replaced, batch), text_logits(merged, batch), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(replaced(batch), merged(batch))

    arguments = [example.input for example in mixed_examples(4)], [[5, 1], [7, 9, 1]]
    expected = log_likelihoods(TorchDecoder(merged), *arguments)
    for decoder in (replaced.make_decoder(), TorchDecoder(replaced), replaced.make_decoder(static_shapes=True)):
        torch.testing.assert_close(log_likelihoods(decoder, *arguments), expected, atol=1e-4, rtol=1e-4)


def test_the_native_decoder_packs_its_weights_once_for_all_batches(tokenizer, monkeypatch):
    model = fresh_model(ALIGNED, 0, CPU)
    if not native_decoder.NativeDecoder.supports(model):
        pytest.skip("needs the C kernels")
    packed = []
    pack = native_decoder._pack
    monkeypatch.setattr(native_decoder, "_pack", lambda *linears: packed.append(linears) or pack(*linears))
    monkeypatch.setattr("spanloom.evaluation.generation._MAX_ROWS", 2)
    Seq2SeqRunner(model, tokenizer, PLAIN).generate([example.input for example in mixed_examples(8)], 3)
    assert len(packed) == 7 * ALIGNED.num_layers


def test_another_loss_function_can_weight_the_classes():
    class_weights = torch.tensor([0.2, 1.0, 3.0])

    def weighted(features, head, targets):
        return DEFAULT_LOSS(features, head, targets._replace(weights=targets.weights * class_weights[targets.labels]))

    model = fresh_model(TINY_BERT.changed(heads=Heads(classifier={"kind": "label", "labels": list("abc")})), 0, CPU)
    labels = [0, 2, 2, 1]
    targets = [{"classifier": HeadTargets(np.array([0]), np.array([label]))} for label in labels]
    batch = ragged_batch([Example(np.arange(3 + i), head_targets=target) for i, target in enumerate(targets)])
    logits = model.head("classifier")(model.features(batch)["classifier"])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), class_weights, reduction="sum")
    torch.testing.assert_close(model(batch, None, weighted)["classifier"], expected)


@pytest.mark.parametrize(
    "terms",
    [{"bias"}, {"window"}, {"score_term"}, {"bias", "window", "score_term"}],
    ids=lambda terms: "+".join(sorted(terms)),
)
@pytest.mark.parametrize("path", ["kernels", "plain", "packed"])
def test_a_layer_adds_its_bias_window_and_score_term(path, terms, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", "1" if path == "kernels" else "0")
    examples = mixed_examples(5, longest=(30, 2))
    layout = (Packed(5, 40, 8)(examples)[0] if path == "packed" else ragged_batch(examples)).inputs.layout
    segments = layout.segments if layout.slot_of_token is None else layout.segments[layout.slot_of_token]
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, len(segments), 2, 8, generator=generator)
    bias = torch.randn(2, 2 * layout.longest - 1, generator=generator)
    additions = {"bias": bias, "window": 3, "score_term": lambda queries, keys: queries.tanh() @ keys.mT}
    pattern = attention_pattern(layout, layout, q).for_layer(**{name: additions[name] for name in terms})
    result = attend(q, k, v, pattern, 0.0, None)

    for segment in range(1, len(examples) + 1):
        queries, keys, values = (x[segments == segment].transpose(0, 1) for x in (q, k, v))
        offsets = torch.arange(keys.shape[1]) - torch.arange(keys.shape[1])[:, None]
        scores = queries @ keys.mT
        if "bias" in terms:
            scores += bias[:, offsets + layout.longest - 1]
        if "score_term" in terms:
            scores += queries.tanh() @ keys.mT
        if "window" in terms:
            scores[:, offsets.abs() > 3] = -torch.inf
        torch.testing.assert_close(result[segments == segment], (scores.softmax(2) @ values).transpose(0, 1).flatten(1))
