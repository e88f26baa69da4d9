"""What a GPU and a TPU do differently, held against the plain forms on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import spanloom
from spanloom.batching.packed import Packed
from spanloom.batching.ragged import Ragged
from spanloom.devices.engines import Engine
from spanloom.devices.hardware import Hardware
from spanloom.evaluation.generation import Generator
from spanloom.models import attention
from spanloom.models.dropout import dropout_keys
from spanloom.models.weights import fresh_model
from spanloom.tasks.examples import Example, HeadTargets
from tests.helpers import CPU, PLAIN, TINY_1_1, TINY_BERT, assert_near, loss_and_gradients, mixed_examples

BERT = TINY_BERT.changed(heads={"masked_lm": True}, vocab_size=100)


def examples_for(config):
    examples = mixed_examples(20)
    masked = [Example(e.input, head_targets={"masked_lm": HeadTargets(np.arange(1), e.target[:1])}) for e in examples]
    return masked if config.model_type == "bert" else examples


def gradients(model, batches, keys=None):
    # A key's bias has no gradient but rounding.
    return {name: own for name, own in loss_and_gradients(model, batches, keys)[1].items() if "key.bias" not in name}


@pytest.mark.parametrize("config", [TINY_1_1, BERT], ids=["t5", "bert"])
def test_sdpa_with_a_dense_bias_gives_the_plain_gradients(config, monkeypatch):
    model, examples, calls = fresh_model(config, 0, CPU), examples_for(config), []
    expected, sdpa = gradients(model, Ragged(999)(examples)), attention.F.scaled_dot_product_attention
    monkeypatch.setattr(attention, "FUSED_ON", ("cpu",))
    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or sdpa(*a, **k))
    assert_near(gradients(model, Packed(4, 64, 24, tuple(examples[:1]))(examples)), expected, 1e-4)
    assert calls


@pytest.mark.parametrize("config", [TINY_1_1, BERT], ids=["t5", "bert"])
def test_activation_checkpointing_keeps_less_and_changes_no_gradient_with_dropout_on(config):
    model, results = fresh_model(config.changed(dropout_rate=0.2), 0, CPU), []
    for recompute in (False, True):
        kept = []
        Engine(PLAIN, recompute).wrap_model(model)
        with torch.autograd.graph.saved_tensors_hooks(lambda x, kept=kept: kept.append(x.numel()) or x, lambda x: x):
            results.append(
                (gradients(model, Ragged(300)(examples_for(config)), dropout_keys(1, model.dropout_sites)), sum(kept))
            )
    assert_near(results[1][0], results[0][0], 1e-6)
    assert results[1][1] < results[0][1] / 2


def test_decoding_with_a_fixed_cache_gives_the_same_outputs(tokenizer):
    model, inputs = fresh_model(TINY_1_1, 3, CPU), [example.input for example in mixed_examples(11)]
    with torch.no_grad():
        model.head("text").output.weight[1] *= 3  # so that outputs end at different steps
    plain, fixed = (Generator(model, tokenizer, replace(PLAIN, is_static=own)) for own in (False, True))
    for beams in (1, 3):
        assert (outputs := fixed.generate(inputs, 12, beams)) == plain.generate(inputs, 12, beams)
    assert len({*map(len, outputs)}) > 1
    for ours, theirs in zip(
        *(own.probabilities(inputs, ["fruit", "old tool"], False) for own in (fixed, plain)), strict=True
    ):
        assert ours == pytest.approx(theirs, abs=1e-5)


@torch.no_grad()
def test_no_product_of_a_decoding_step_ever_has_another_shape():
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if "mm" in str(function) or "softmax" in str(function):
                seen[-1].append([own.shape for own in arguments if isinstance(own, torch.Tensor)])
            return function(*arguments, **keywords or {})

    model, seen = fresh_model(TINY_1_1, 0, CPU), []
    for count in (9, 14):
        decoder = model.make_decoder(static_shapes=True).start(
            [example.input for example in mixed_examples(count, count, (60, 1))], 6
        )
        for rows in range(count, count - 6, -1):
            decoder.keep(list(range(rows)))
            seen.append([])
            with Shapes():
                decoder.step(torch.zeros(rows, dtype=torch.int64))
    assert seen[0] and all(own == seen[0] for own in seen)


def test_labels_and_held_out_losses_are_the_same_in_fixed_shapes(
    recipe, tiny_bert, bert_corpus, tiny_model, corpus, tmp_path, monkeypatch
):
    spanloom.run(recipe, [f"model={tiny_bert}", "train.learning_rate=1e-3"], out=tmp_path / "run")

    def scores():
        results = [spanloom.evaluate(tmp_path / "run", "kinds", split="train")]
        for model, own in ((tiny_bert, bert_corpus), (tiny_model, corpus)):
            results.append(spanloom.evaluate(model, recipe={"tasks": {"text": {"corpus": own, "input_length": 40}}}))
        return [score["value"] for own in results for score in own["scores"]]

    expected = scores()
    monkeypatch.setattr(Hardware, "choose", lambda *_: replace(PLAIN, is_static=True))
    assert scores() == pytest.approx(expected, rel=1e-4)
