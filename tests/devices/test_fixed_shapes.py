"""Runs the code paths for GPUs and TPUs on the CPU, and compares them with the default ones."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import spanloom
from spanloom.batching.packed import Packed
from spanloom.batching.ragged import Ragged
from spanloom.devices.engines import Engine
from spanloom.devices.hardware import Hardware
from spanloom.evaluation.generation import Seq2SeqRunner
from spanloom.models import attention
from spanloom.models.dropout import draw_dropout_keys
from spanloom.models.weights import fresh_model
from spanloom.tasks.examples import Example, HeadTargets
from tests.helpers import CPU, PLAIN, TINY_1_1, TINY_BERT, assert_near, loss_and_gradients, mixed_examples

BERT = TINY_BERT.changed(heads={"masked_lm": True}, vocab_size=100)


def examples_for(config):
    examples = mixed_examples(20)
    masked = [Example(e.input, head_targets={"masked_lm": HeadTargets(np.arange(1), e.target[:1])}) for e in examples]
    return masked if config.model_type == "bert" else examples


def gradients(model, batches, keys=None):
    """Return the gradients by name, except those of the attention keys' biases, which are only rounding error."""
    _, by_name = loss_and_gradients(model, batches, keys)
    return {name: gradient for name, gradient in by_name.items() if "key.bias" not in name}


@pytest.mark.parametrize("config", [TINY_1_1, BERT], ids=["t5", "bert"])
def test_sdpa_with_a_dense_bias_gives_the_same_gradients(config, monkeypatch):
    model = fresh_model(config, 0, CPU)
    examples = examples_for(config)
    expected = gradients(model, Ragged(999)(examples))
    sdpa = Mock(wraps=attention.F.scaled_dot_product_attention)
    monkeypatch.setattr(attention, "FUSED_ON", ("cpu",))
    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", sdpa)
    assert_near(gradients(model, Packed(4, 64, 24, tuple(examples[:1]))(examples)), expected, 1e-4)
    assert sdpa.called


@pytest.mark.parametrize("config", [TINY_1_1, BERT], ids=["t5", "bert"])
def test_activation_checkpointing_saves_memory_and_changes_no_gradient_with_dropout_on(config):
    model = fresh_model(config.changed(dropout_rate=0.2), 0, CPU)

    def gradients_and_saved_size(activation_checkpointing):
        sizes = []

        def record_size(tensor):
            sizes.append(tensor.numel())
            return tensor

        Engine(PLAIN, activation_checkpointing).wrap_model(model)
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            result = gradients(model, Ragged(300)(examples_for(config)), draw_dropout_keys(1, model.dropout_sites))
        return result, sum(sizes)

    expected, full_size = gradients_and_saved_size(False)
    actual, checkpointed_size = gradients_and_saved_size(True)
    assert_near(actual, expected, 1e-6)
    assert checkpointed_size < full_size / 2


def test_decoding_with_a_static_cache_gives_the_same_outputs(tokenizer):
    model = fresh_model(TINY_1_1, 3, CPU)
    inputs = [example.input for example in mixed_examples(11)]
    with torch.no_grad():
        model.head("text").output.weight[1] *= 3  # This makes outputs end at different steps.
    dynamic = Seq2SeqRunner(model, tokenizer, replace(PLAIN, is_static=False))
    static = Seq2SeqRunner(model, tokenizer, replace(PLAIN, is_static=True))
    for beams in (1, 3):
        outputs = static.generate(inputs, 12, beams)
        assert outputs == dynamic.generate(inputs, 12, beams)
    assert len({len(output) for output in outputs}) > 1
    actual = static.probabilities(inputs, ["fruit", "old tool"], False)
    expected = dynamic.probabilities(inputs, ["fruit", "old tool"], False)
    for actual_row, expected_row in zip(actual, expected, strict=True):
        assert actual_row == pytest.approx(expected_row, abs=1e-5)


@torch.no_grad()
def test_the_matmuls_of_every_decoding_step_have_the_same_shapes():
    shapes_by_step = []

    class RecordShapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if "mm" in str(function) or "softmax" in str(function):
                shapes_by_step[-1].append([x.shape for x in arguments if isinstance(x, torch.Tensor)])
            return function(*arguments, **keywords or {})

    model = fresh_model(TINY_1_1, 0, CPU)
    for count in (9, 14):
        inputs = [example.input for example in mixed_examples(count, count, (60, 1))]
        state = model.make_decoder(static_shapes=True).start(inputs, 6)
        for rows in range(count, count - 6, -1):
            state.keep(list(range(rows)))
            shapes_by_step.append([])
            with RecordShapes():
                state.step(torch.zeros(rows, dtype=torch.int64))
    assert shapes_by_step[0]
    assert all(shapes == shapes_by_step[0] for shapes in shapes_by_step)


def test_labels_and_held_out_losses_are_the_same_in_fixed_shapes(
    recipe, tiny_bert, bert_corpus, tiny_model, corpus, tmp_path, monkeypatch
):
    spanloom.run(recipe, [f"model={tiny_bert}", "train.learning_rate=1e-3"], out=tmp_path / "run")

    def scores():
        results = [spanloom.evaluate(tmp_path / "run", "kinds", split="train")]
        for model, folder in ((tiny_bert, bert_corpus), (tiny_model, corpus)):
            results.append(spanloom.evaluate(model, recipe={"tasks": {"text": {"corpus": folder, "input_length": 40}}}))
        return [score["value"] for result in results for score in result["scores"]]

    expected = scores()
    monkeypatch.setattr(Hardware, "choose", lambda *_: replace(PLAIN, is_static=True))
    assert scores() == pytest.approx(expected, rel=1e-4)
