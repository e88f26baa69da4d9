"""The head for answer spans against `transformers`, in both layouts."""

import numpy as np
import pytest
import torch
import transformers

import spanloom
from spanloom.batching.packed import Packed
from spanloom.batching.ragged import ragged_batch
from spanloom.models.config import Heads
from spanloom.models.huggingface import read_config
from spanloom.models.loss import DEFAULT_LOSS
from spanloom.sources.model_source import find_model
from spanloom.tasks.examples import Example, HeadTargets
from spanloom.tasks.outputs.span import BEGINS_WINDOW, ENDS_ANSWER, STARTS_ANSWER
from tests.helpers import TINY_ENCODERS, loss_and_gradients, save_model
from tests.models.test_encoders import load_reference, perturbed_model

WINDOWS = [(9, 3, 5), (30, 0, 0), (4, 2, 2), (17, 1, 16)]  # length, start, end


def example(length, start, end):
    labels = np.zeros(length, np.int64)
    for position, bit in ((0, BEGINS_WINDOW), (start, STARTS_ANSWER), (end, ENDS_ANSWER)):
        labels[position] |= bit
    targets = {"classifier": HeadTargets(np.arange(length), labels, predictions=1)}
    return Example(np.random.default_rng(length).integers(5, 100, length), head_targets=targets)


@pytest.mark.parametrize("family", TINY_ENCODERS)
def test_the_loss_and_gradients_are_those_of_transformers_on_each_window_alone(family, tmp_path):
    heads = Heads(classifier={"kind": "span", "labels": ["start", "end"]})
    model = perturbed_model(TINY_ENCODERS[family].changed(vocab_size=100, heads=heads))
    save_model(model, tmp_path)
    assert read_config(tmp_path) == model.config
    reference = load_reference(tmp_path)
    examples = [example(*window) for window in WINDOWS]
    expected = 0
    for row, (_, start, end) in zip(examples, WINDOWS, strict=True):
        bounds = {"start_positions": torch.tensor([start]), "end_positions": torch.tensor([end])}
        expected += reference(torch.from_numpy(row.input)[None], **bounds).loss
    expected.backward()
    reference_tensors = dict(reference.named_parameters(remove_duplicate=False))
    assert DEFAULT_LOSS.counts(examples) == {"classifier": len(WINDOWS)}

    packed = Packed(1, 40, 40, tuple(examples[:1]))(examples)
    for batches in ([ragged_batch(examples)], [*packed, packed[0].as_padding()]):
        loss, gradients = loss_and_gradients(model, batches)
        assert loss == pytest.approx(expected.item(), rel=1e-5)
        for name, gradient in gradients.items():
            torch.testing.assert_close(gradient, reference_tensors[name].grad, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_released_model_gives_the_answer_of_transformers():
    folder = find_model("distilbert/distilbert-base-cased-distilled-squad").folder
    row = {"question": "Where did the ferry land?", "context": "Zoë's ferry left Köln at noon 😀 and landed in Bonn."}
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*row.values(), return_tensors="pt")
    outputs = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)(inputs.input_ids)
    start = inputs.token_to_chars(int(outputs.start_logits.argmax())).start
    end = inputs.token_to_chars(int(outputs.end_logits.argmax())).end
    (found,) = spanloom.load(folder).predict([row])
    assert (found["start"], found["end"], found["answer"]) == (start, end, "Bonn")
