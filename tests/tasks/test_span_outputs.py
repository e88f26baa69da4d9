"""The targets and the decoding of answers and entities, with each kind of tokenizer."""

import numpy as np
import pytest

from spanloom.evaluation.no_answer import ALWAYS_ANSWER, apply_threshold, tune_threshold
from spanloom.metrics.answers import best_f1, squad_tokenize
from spanloom.metrics.entities import Entity, join_entities
from spanloom.sources.lookup import find_tokenizer
from spanloom.tasks.answer import Answer
from spanloom.tasks.encoder_inputs import encode_as_arrays
from spanloom.tasks.outputs.base import Decoding, Prediction
from spanloom.tasks.outputs.span import ENDS_ANSWER, STARTS_ANSWER
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.template import Template
from spanloom.tokenization.word_cache import WordCache

ENTITIES = Prompt(input="find: {text}", predicts="entities", input_length=24)
ANSWERS = Prompt(input=["{question}", "in: {text}"], predicts="span", input_length=48)
TEXT = "the old 👩\u200d🚒 fox,  (zebra) is in\nمُحَمَّد and q\u0301uick 北京 here today, a very old whale."


@pytest.fixture(params=["tiny_bert", "tiny_roberta", "tiny_model"])
def encode(request):
    """WordPiece, byte-level BPE and SentencePiece. The offsets of the last two include a word's leading space."""
    tokenizer = find_tokenizer(request.getfixturevalue(request.param))

    def encode(prompt, text=TEXT):
        texts = [Template(prompt.input).render({"question": "a fox?", "text": text})]
        return encode_as_arrays(texts, prompt, tokenizer, WordCache(tokenizer)).encodings[0]

    return encode


def entity_targets(encoding, entities):
    target = join_entities(entities, encoding.text)
    label_ids = {}
    tags, notes = ENTITIES.output.targets(Answer(target, (target,)), encoding, label_ids)
    decoded = ENTITIES.output.decode(np.eye(len(label_ids))[tags], encoding, Decoding(list(label_ids)))
    return [encoding.text[span.start : span.end] for span in decoded.spans], notes


def test_the_targets_of_entities_decode_to_the_same_characters(encode):
    parts = ["the", "old 👩\u200d🚒", "fox", "zebra", "مُحَمَّد", "q\u0301uick", "北京", "very old whale"]
    entities = [Entity(TEXT.index(part), TEXT.index(part) + len(part), "X") for part in parts]
    encoding = encode(ENTITIES)
    assert len(encoding.window_sizes) > 1
    assert entity_targets(encoding, entities) == (parts, [])


def test_entities_that_overlap_or_split_a_word_are_noted(encode):
    entities = [Entity(0, 7, "X"), Entity(4, 7, "Y"), Entity(8, 11, "X")]
    found, notes = entity_targets(encode(ENTITIES, "the old zebra"), entities)
    assert found == ["the old", "zebra"]
    assert sorted(note.split()[0] for note in notes) == ["overlap", "split"]


@pytest.mark.parametrize("answer", ["the old", "fox", "zebra", "مُحَمَّد", "old whale"])
def test_the_targets_of_an_answer_decode_to_the_same_characters(encode, answer):
    encoding = encode(ANSWERS, f"{TEXT} {'here ' * 30}".strip())
    labels, notes = ANSWERS.output.targets(Answer(answer, (answer,), start=TEXT.index(answer)), encoding, {})
    logits = np.stack([np.array(labels) & bit > 0 for bit in (STARTS_ANSWER, ENDS_ANSWER)], 1).astype(float)
    assert logits.sum(0).tolist() == [len(encoding.window_sizes)] * 2
    assert logits[encoding.windows()[-1].start].all()  # The last window lacks the answer.
    prediction = ANSWERS.output.decode(logits, encoding, Decoding([]))
    assert (prediction.output, prediction.no_answer_margin, notes) == (answer, -2, [])


def test_the_best_span_is_that_of_a_search_over_all_pairs(encode):
    encoding = encode(ANSWERS, "the old fox is here, and a new zebra is there. " * 3 + "today")
    offsets = encoding.offsets
    for seed in range(10):
        logits = np.random.default_rng(seed).normal(size=(len(offsets), 2))
        score, start, end = max(
            (logits[first, 0] + logits[last, 1], offsets[first, 0], offsets[last, 1])
            for window in encoding.windows()
            for first in range(window.start, window.stop)
            for last in range(first, min(first + 30, window.stop))
            if offsets[first, 1] and offsets[last, 1]
        )
        null_score = min(logits[window.start].sum() for window in encoding.windows())
        prediction = ANSWERS.output.decode(logits, encoding, Decoding([]))
        assert prediction.spans[0][:2] == (start, end)
        assert prediction.no_answer_margin == pytest.approx(null_score - score)


def test_no_threshold_scores_better_than_the_tuned_one():
    generator = np.random.default_rng(0)
    references = [[str(answer)] for answer in generator.choice(["fox", "old fox", "unanswerable"], 60)]
    margins = [round(generator.normal() + (answers == ["unanswerable"]), 1) for answers in references]
    predictions = [Prediction("fox", no_answer_margin=margin) for margin in margins]

    def f1(threshold):
        outputs = [apply_threshold(prediction, threshold).output for prediction in predictions]
        return sum(best_f1(squad_tokenize, *pair) for pair in zip(references, outputs, strict=True))

    tuned = f1(tune_threshold(predictions, references, squad_tokenize))
    assert tuned == pytest.approx(max(map(f1, [-9, *margins]))) and tuned > f1(ALWAYS_ANSWER)
    assert tune_threshold(predictions, [["zebra"]] * 60, squad_tokenize) == ALWAYS_ANSWER
