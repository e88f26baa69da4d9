"""Metrics of entities that are character spans. A target or a prediction is a JSON list of [start, end, type, text]."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from spanloom.metrics.counts import Tally, tally_labels
from spanloom.metrics.label_sets import NO_LABELS
from spanloom.metrics.outcomes import Outcomes


class Entity(NamedTuple):
    start: int
    end: int
    type: str


def join_entities(entities: Iterable[Entity], text: str) -> str:
    items = [[*entity, text[entity.start : entity.end]] for entity in sorted(entities)]
    return json.dumps(items, ensure_ascii=False) if items else NO_LABELS


def split_entities(joined: str) -> list[Entity]:
    return [] if joined in ("", NO_LABELS) else [Entity(*item[:3]) for item in json.loads(joined)]


def tally(outcomes: Outcomes) -> Tally:
    """Tally the entities by type. One is correct if its type, start and end all are."""
    targets, predictions = (list(map(split_entities, side)) for side in (outcomes.targets, outcomes.predictions))
    correct = [sorted({*actual} & {*predicted}) for actual, predicted in zip(targets, predictions, strict=True)]
    actual, predicted, right = ([[e.type for e in row] for row in side] for side in (targets, predictions, correct))
    return tally_labels(actual, predicted, right, outcomes)


def pooled_tally(outcomes: Outcomes) -> Tally:
    """Tally all entities as class 0."""
    return tally(outcomes).pooled()
