"""Sequence tagging metrics. A target or a prediction is one tag per word, separated by spaces."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spanloom.metrics.counts import Occurrences, Tally, tally_labels
from spanloom.metrics.outcomes import Outcomes, Statistic

_BILOU_TO_BIOES = {"L": "E", "U": "S"}


def word_accuracy(outcomes: Outcomes) -> Statistic:
    tally = word_tally(outcomes)
    return lambda weights: 100 * float(weights[tally.correct.rows].sum() / weights[tally.actual.rows].sum())


def word_tally(outcomes: Outcomes) -> Tally:
    """Tally the tag of each word. A missing tag is wrong, and is no class even if the task lists no `labels`."""
    targets, predictions = _split_tags(outcomes)
    correct = [
        [tag for tag, predicted_tag in zip(actual, predicted, strict=True) if tag == predicted_tag]
        for actual, predicted in zip(targets, predictions, strict=True)
    ]
    labels = outcomes.labels or sorted({tag for tags in targets + predictions for tag in tags if tag})
    return tally_labels(targets, predictions, correct, replace(outcomes, labels=labels))


def entity_tally(outcomes: Outcomes) -> Tally:
    """Tally all entities as class 0. An entity is correct if its type, start and end all are."""
    targets, predictions = _split_tags(outcomes)
    pairs = zip(map(find_entities, targets), map(find_entities, predictions), strict=True)
    counts = np.array([(len(actual), len(predicted), len(actual & predicted)) for actual, predicted in pairs])
    sides = [np.repeat(np.arange(len(counts)), column) for column in counts.T]
    actual, predicted, correct = (Occurrences(rows, np.zeros_like(rows)) for rows in sides)
    return Tally(actual, predicted, correct, 2, outcomes.groups)


def tally_by_type(outcomes: Outcomes) -> Tally:
    """Tally whole entities by their type. Tags that mark none, such as parts of speech, are tallied by word."""
    targets, predictions = _split_tags(outcomes)
    tags = {tag for row in targets for tag in row} - {"O"}
    if not all(is_entity_tag(tag) and tag[2:] for tag in tags):
        return word_tally(outcomes)
    actual, predicted = (list(map(find_entities, side)) for side in (targets, predictions))
    correct = [found & expected for found, expected in zip(predicted, actual, strict=True)]
    sides = [[sorted(type_ for type_, _, _ in row) for row in side] for side in (actual, predicted, correct)]
    return tally_labels(sides[0], sides[1], sides[2], replace(outcomes, labels=(), classes=()))


def find_entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Return each entity's type, start and end. As in conlleval, an `I-` tag that continues nothing starts one."""
    entities = set()
    open_type = None  # The type of the entity being read, if any.
    start = 0
    previous_prefix = "O"
    for index, tag in enumerate([*tags, "O"]):
        prefix, entity_type = (_BILOU_TO_BIOES.get(tag[0], tag[0]), tag[2:]) if is_entity_tag(tag) else ("O", None)
        if entity_type != open_type or prefix in "BS" or previous_prefix in "ES":
            if open_type is not None:
                entities.add((open_type, start, index))
            open_type = entity_type
            start = index
        previous_prefix = prefix
    return entities


def is_entity_tag(tag: str) -> bool:
    return bool(tag) and tag[0] in "BIESLU" and tag[1:2] in ("", "-", "_")


def _split_tags(outcomes: Outcomes) -> tuple[list[list[str]], list[list[str]]]:
    """Return the target and predicted tags. Generated tags are cut, or padded with a wrong "", to the same length."""
    targets = [target.split() for target in outcomes.targets]
    pairs = zip(map(len, targets), outcomes.predictions, strict=True)
    return targets, [(prediction.split() + [""] * length)[:length] for length, prediction in pairs]
