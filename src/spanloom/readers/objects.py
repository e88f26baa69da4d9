"""From a JSON object to a row. `a.b` or `a.0` names a value inside another."""

import json
from pathlib import Path
from typing import Any

from spanloom.errors import InputError
from spanloom.readers.rows import Row, Wanted, clean, joined_words, matching, missing_column

ABSENT = object()
_MOST_DIGITS = 18  # `int` raises on thousands of them.


def object_row(cells: dict[str, Any], wanted: Wanted, path: Path, line: int, unit: str, original: str = "") -> Row:
    fields: dict[str, str] = {}
    lists: dict[str, list[str]] = {}
    row = Row(fields, cells, path, line, original, lists, unit)
    for name in wanted:
        value = find(cells, name)
        if value is ABSENT:
            if name in wanted.required:
                raise missing_column(row.place, name, cells)
        elif name in wanted.words and _is_plain_list(value):
            fields[name] = joined_words(map(_text, value))
        elif name in wanted.lists and _is_plain_list(value):
            lists[name] = [_text(item) for item in value]
            fields[name] = lists[name][0] if value else ""
        elif isinstance(value, dict | list):
            inside = next(iter(value), "key") if isinstance(value, dict) else 0
            raise InputError(f"{row.place}: {name!r} is not text. Name a value inside it, such as {{{name}.{inside}}}.")
        else:
            fields[name] = _text(value)
    return row


def find(value: Any, name: str) -> Any:
    """What `name` stands for in `value`, or ABSENT. In a list of objects, a key gives its value in each."""
    if isinstance(value, dict):
        if name in value:
            return value[name]
        if found := matching(name, list(value)):
            return list(value.values())[found[0]]
    elif isinstance(value, list) and "." not in name:
        if name.isdecimal():
            return value[at] if (at := position(name, len(value))) is not None else ABSENT if value else None
        inner = [find(item, name) for item in value]
        return ABSENT if any(item is ABSENT for item in inner) else inner
    outer, dot, rest = name.partition(".")
    return find(find(value, outer), rest) if dot else ABSENT


def position(name: str, length: int) -> int | None:
    """The item that `name` numbers in a list of that length, if any."""
    return int(name) if name.isdecimal() and len(name) <= _MOST_DIGITS and int(name) < length else None


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, dict | list) for item in value)


def _text(value: Any) -> str:
    return "" if value is None else clean(value) if isinstance(value, str) else json.dumps(value)
