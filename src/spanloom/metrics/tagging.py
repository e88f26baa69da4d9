"""Sequence tagging metrics. A target or a prediction is one tag per word, separated by spaces."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from spanloom.metrics.outcomes import Outcomes, Statistic, Weights

_BILOU_TO_BIOES = {"L": "E", "U": "S"}


def word_statistic(metric: Callable[[Outcomes], Statistic], outcomes: Outcomes) -> Statistic:
    """Apply a classification metric to the words. They are still resampled by sentence."""
    targets, predictions = _split_tags(outcomes)
    sentence_ids = np.repeat(np.arange(len(targets)), [len(tags) for tags in targets])
    words = Outcomes([[tag] for tag in chain(*targets)], list(chain(*predictions)), sentence_ids, outcomes.labels)
    statistic = metric(words)
    return lambda weights: statistic(weights[sentence_ids])


def entity_statistic(measure: str, outcomes: Outcomes) -> Statistic:
    """Score the "precision", "recall" or "f1" of entities. An entity is correct if its type, start and end all are."""
    targets, predictions = _split_tags(outcomes)
    pairs = zip(map(_find_entities, targets), map(_find_entities, predictions), strict=True)
    counts = np.array([(len(actual), len(predicted), len(actual & predicted)) for actual, predicted in pairs], float)

    def statistic(weights: Weights) -> float:
        actual, predicted, correct = weights @ counts
        total = {"precision": predicted, "recall": actual, "f1": (actual + predicted) / 2}[measure]
        return float(100 * correct / total) if total else 0.0

    return statistic


def _find_entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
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
