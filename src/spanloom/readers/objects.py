"""Turns a JSON object into a row. A column name such as `a.b` or `a.0` selects a nested value."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spanloom.errors import InputError
from spanloom.readers.literals import as_list, parse_literal
from spanloom.readers.rows import ColumnSpec, Row, clean_cell, find_columns, join_words, missing_column_error

MISSING = object()  # what `lookup` returns for a name that is not there, since None is a JSON value
_MAX_INDEX_DIGITS = 18  # `int` raises an error on thousands of digits.


def object_row(
    cells: dict[str, Any], wanted: ColumnSpec, path: Path, line: int, unit: str, original: Sequence[str] | str = ""
) -> Row:
    """Build a row whose fields are the wanted values of `cells`, as text."""
    fields: dict[str, str] = {}
    lists: dict[str, list[str]] = {}
    row = Row(fields, cells, path, line, original, lists, unit)
    for name in wanted:
        value = lookup(cells, name)
        if name in wanted.words or name in wanted.lists:
            value = items if _is_flat_list(items := as_list(value)) else value
        if value is MISSING:
            if name in wanted.required:
                raise missing_column_error(row.location, name, cells)
        elif name in wanted.nested:
            fields[name] = ""
        elif name in wanted.words and _is_flat_list(value):
            fields[name] = join_words(map(cell_text, value))
        elif name in wanted.lists and _is_flat_list(value):
            lists[name] = [cell_text(item) for item in value]
            fields[name] = lists[name][0] if value else ""
        elif name in wanted.texts and _is_flat_list(value):
            fields[name] = " ".join(map(cell_text, value))
        elif isinstance(value, dict | list):
            raise InputError(f"{row.location}: {name!r} {_why_not_text(name, value)}")
        else:
            fields[name] = cell_text(value)
    return row


def lookup(value: Any, name: str) -> Any:
    """Return the value at a dotted name, or MISSING. In a list of objects, a key gives its value in each of them."""
    if isinstance(value, dict):
        if name in value:
            return value[name]
        if found := find_columns(name, list(value)):
            return list(value.values())[found[0]]
    elif isinstance(value, list) and "." not in name:
        if not name.isdecimal():
            values = [lookup(item, name) for item in value]
            return MISSING if MISSING in values else values
        if (index := parse_index(name, len(value))) is not None:
            return value[index]
        return MISSING if value else None  # An empty list is an empty cell, as for a question with no answer.
    elif isinstance(value, str):  # A CSV holds a list or an object as text.
        return lookup(parse_literal(value), name) if value.strip() else None
    outer, dot, rest = name.partition(".")
    return lookup(lookup(value, outer), rest) if dot else MISSING


def original_text(row: Row, name: str) -> str:
    """Return a wanted cell as the file has it, before cleaning. A list of words is returned as it was joined."""
    value = lookup(row.cells, name)
    return value if isinstance(value, str) and clean_cell(value) == row.fields[name] else row.fields[name]


def parse_index(name: str, length: int) -> int | None:
    """Parse `name` as an index into a list of that length. Return None if it is no number or is out of range."""
    return int(name) if name.isdecimal() and len(name) <= _MAX_INDEX_DIGITS and int(name) < length else None


def is_span(value: Any) -> bool:
    """Return whether a value marks a stretch of text, as [start, end, type] or as an object with a start and an end."""
    if isinstance(value, dict):
        return all(any(str(key).lower().startswith(bound) for key in value) for bound in ("start", "end"))
    return isinstance(value, list) and len(value) > 2 and all(str(offset).isdecimal() for offset in value[:2])


def _why_not_text(name: str, value: dict[str, Any] | list[Any]) -> str:
    if isinstance(value, list) and value and is_span(value[0]):
        return "holds character spans. Set `predicts: entities`, or `predicts: span` for the answer to a question."
    if "answer_start" in str(value):
        return f"holds answers. Set `predicts: span`, or name the text of one, such as {{{name}.text.0}}."
    if _is_flat_list(value):
        return f"is a list. Set `predicts: labels` or `predicts: tags`, or name one item, such as {{{name}.0}}."
    while isinstance(value, dict | list):
        key = next(iter(value), "key") if isinstance(value, dict) else "0"
        name += f".{key}"
        value = lookup(value, key)
    return f"is not text. Name a value inside it, such as {{{name}}}."


def _is_flat_list(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, dict | list) for item in value)


def cell_text(value: Any) -> str:
    """Return a JSON scalar as the text of a cell."""
    if isinstance(value, str):
        return clean_cell(value)
    return "" if value is None else json.dumps(value)
