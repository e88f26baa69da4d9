"""Parses the character spans in a cell, as annotation tools and SQuAD write them, and finds them in their text."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from spanloom.errors import quote
from spanloom.readers.literals import parse_literal
from spanloom.readers.offsets import code_point_offsets
from spanloom.readers.rows import OffsetUnit, clean_cell

_OFFSET = re.compile(r"\d{1,12}(\.0*)?")
# Where spaCy writes both, `start` counts tokens and `start_char` characters.
_OFFSET_KEYS = ("{}_char", "{}_offset", "{}Offset", "{}")
_TYPE_KEYS = ("label", "labels", "type", "tag", "entity", "entity_group")
READ_AS_UTF16 = "have offsets that count UTF-16 units, and were converted"
UNIT_UNKNOWN = (
    "follow an emoji or the like, and fit both ways of counting it. They are read as code points. "
    "If they are from a browser tool such as doccano, set `format: {offsets: utf16}`"
)
MOVED = "are not at their offsets, and were moved to the nearest place that has their text"


class Annotation(NamedTuple):
    start: int
    end: int
    type: str = ""
    text: str | None = None  # what the file says that the span covers


def parse_entities(value: Any) -> list[Annotation]:
    """Return the entities in a cell or a JSON value. Raise ValueError if it holds something else."""
    if isinstance(value, str):
        parsed = parse_literal(value) if value.strip() else []
        value = value if parsed is None else parsed
    if isinstance(value, dict) and "entities" in value:  # spaCy's training examples
        value = value["entities"]
    if not isinstance(value, list | None):
        raise ValueError(f"{quote(str(value))} is not a list of entities")
    items = value or []
    if items and all(isinstance(item, dict) and isinstance(item.get("result"), list) for item in items):
        # Label Studio lists each annotator's results, among which are relations and choices.
        results: list[Any] = next((item["result"] for item in items if not item.get("was_cancelled")), [])
        values = [result.get("value") for result in results if isinstance(result, dict)]
        items = [value for value in values if isinstance(value, dict) and "start" in value and "labels" in value]
    return list(map(_parse_entity, items))


def _parse_entity(item: Any) -> Annotation:
    start = end = type_ = text = None
    if isinstance(item, list) and len(item) >= 3:
        start, end, type_ = item[:3]
    elif isinstance(item, dict):
        start, end = (_first(item, [key.format(bound) for key in _OFFSET_KEYS]) for bound in ("start", "end"))
        type_ = _first(item, _TYPE_KEYS)
        type_ = type_[0] if isinstance(type_, list) and type_ else type_
        text = item.get("text")
    start, end = _offset(start), _offset(end)
    if start is None or end is None or not isinstance(type_, str) or not type_.strip():
        raise ValueError(f"{quote(str(item))} is not an entity with a start, an end and a type")
    return Annotation(start, end, clean_cell(type_), text if isinstance(text, str) and text.strip() else None)


def parse_answers(value: Any, start: Any = None) -> list[Annotation]:
    """Return the answers in a cell or a JSON value. One without a start has -1. Raise ValueError for other content."""
    if isinstance(value, str) and (parsed := parse_literal(value)) is not None:
        is_data = "answer_start" in value or re.match(r"""\s*\[\s*['"\]]""", value)  # An answer may be "[1]".
        value = parsed if is_data else value
    if isinstance(value, dict) and "text" in value:
        return parse_answers(value["text"], _first(value, ["answer_start", "start"]))
    if isinstance(value, list):
        starts = start[: len(value)] if isinstance(start, list) else []
        return [answer for pair in zip_longest(value, starts) for answer in parse_answers(*pair)]
    if not isinstance(value, str | None):
        raise ValueError(
            f"{quote(str(value))} is not an answer: give its text, or an object with text and answer_start"
        )
    if not value or not value.strip():
        return []
    offset = _offset(start)
    return [Annotation(-1, -1, text=value) if offset is None else Annotation(offset, offset + len(value), text=value)]


def _first(item: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)


def _offset(value: Any) -> int | None:
    return int(float(value)) if _OFFSET.fullmatch(str(value)) else None


def locate_entities(
    entities: Sequence[Annotation], text: str, unit: OffsetUnit | None
) -> tuple[list[Annotation], list[str]]:
    """Return the entities with offsets in code points, and a note for each oddity.

    If `unit` is None, it is the one in which more of the entities cover their own text, or else whole words.
    Raises ValueError for an entity that is outside the text.
    """
    notes = []
    if unit != "code_points" and entities and max(text, default="") > "\uffff":
        offsets = code_point_offsets(text)
        converted = [e._replace(start=offsets.get(e.start, -1), end=offsets.get(e.end, -1)) for e in entities]
        changed = sum(old != new for old, new in zip(entities, converted, strict=True))
        gain = sum(_fit(entity, text) for entity in converted) - sum(_fit(entity, text) for entity in entities)
        if unit is None and gain >= 0:
            notes += [READ_AS_UTF16 if gain else UNIT_UNKNOWN] * changed
        entities = converted if unit or gain > 0 else entities
    located = []
    for entity in entities:
        if entity.text and text[entity.start : entity.end].strip() != entity.text.strip():
            start = nearest_occurrence(entity.text, text, entity.start)
            if start >= 0:
                entity = entity._replace(start=start, end=start + len(entity.text))
                notes.append(MOVED)
        if not 0 <= entity.start < entity.end <= len(text) or text[entity.start : entity.end].isspace():
            raise ValueError(
                f"the {entity.type} entity from {entity.start} to {entity.end} covers no part of the text, or ends "
                f"after it. The text has {len(text):,} characters, and an end is the offset after the last character"
            )
        located.append(entity)
    return located, notes


def _fit(entity: Annotation, text: str) -> int:
    """Return how plausible the offsets are."""
    start, end = entity[:2]
    if not 0 <= start < end <= len(text):
        return -10
    if entity.text == text[start:end]:
        return 10
    splits_word = sum(0 < bound < len(text) and text[bound - 1 : bound + 1].isalnum() for bound in (start, end))
    return (
        text[start].isalnum()
        + text[end - 1].isalnum()
        - text[start].isspace()
        - text[end - 1].isspace()
        - 2 * splits_word
    )


def nearest_occurrence(part: str, text: str, offset: int) -> int:
    """Return the start of `part` in `text` that is nearest to `offset`, or -1."""
    offset = max(0, offset)
    starts = text.rfind(part, 0, offset + len(part)), text.find(part, offset)
    return min((start for start in starts if start >= 0), key=lambda start: abs(start - offset), default=-1)
