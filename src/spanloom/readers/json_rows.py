"""Reads JSON Lines, JSON arrays, and JSON objects that wrap a list of rows. Numbers keep their spelling."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from spanloom.errors import InputError
from spanloom.readers.bad_rows import EMPTY, bad_row
from spanloom.readers.files import MAX_LINE_LENGTH, TextFile
from spanloom.readers.objects import MISSING, lookup, object_row
from spanloom.readers.rows import ColumnSpec, Row, Table, TableFormat

_MAX_DEPTH = 64
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_ITEM_SEPARATOR = re.compile(r"\s*+,?\s*+")
_LINE_BREAK = re.compile(r"[\r\n][ \t\r\n]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_json_rows(file: TextFile, wanted: ColumnSpec, format: TableFormat) -> Table:
    if file.first_character == "[":
        return Table(parse_row(file, line, text, wanted) for line, text in _array_items(file))
    if file.suffix == ".json" and not _is_json_lines(file):
        return Table(_read_object(file, wanted))
    return Table(_read_lines(file, wanted))


def _read_lines(file: TextFile, wanted: ColumnSpec) -> Iterator[Row]:
    for line, text in enumerate(map(str.strip, file.row_lines()), 1):
        if text.strip("\x1a"):
            yield parse_row(file, line, text, wanted)
        elif wanted.keeps_bad_rows:
            yield bad_row(EMPTY, wanted, {}, file.path, line, "{}")


def parse_row(file: TextFile, line: int, text: str, wanted: ColumnSpec, unit: str = "line") -> Row:
    """Parse the text of one JSON object. `unit` says whether `line` counts lines or rows."""
    if len(text) > MAX_LINE_LENGTH:
        raise InputError(f"{file.path}, {unit} {line}: it is longer than the limit of {MAX_LINE_LENGTH:,} characters.")
    cells = None
    try:
        cells, text = _parse_object(file, line, text)
        return object_row(cells, wanted, file.path, line, unit, text)
    except InputError as error:
        if not wanted.keeps_bad_rows:
            raise
        if cells is None:
            cells = {"unreadable": text}
            text = json.dumps(cells, ensure_ascii=False)
        return bad_row(str(error), wanted, cells, file.path, line, text)._replace(unit=unit)


def _parse_object(file: TextFile, line: int, text: str) -> tuple[dict[str, Any], str]:
    cells = _parse(file, line, text)
    match cells:
        case [str(string), {"entities": entities}]:  # one of spaCy's training examples
            cells = {"text": string, "entities": entities}
            text = json.dumps(cells, ensure_ascii=False)
    if not isinstance(cells, dict):
        raise file.error(line, 'a row must be an object, such as {"text": "…", "label": "…"}.')
    return cells, text


def _is_json_lines(file: TextFile) -> bool:
    lines = list(islice(filter(None, map(str.strip, file.lines(any_length=True))), 2))
    return not lines or (len(lines) == 2 and lines[0].endswith("}") and lines[1].startswith("{"))


def _array_items(file: TextFile) -> Iterator[tuple[int, str]]:
    """Yield the first line number and the text, joined into one line, of each item of a file that is one array."""
    text = "".join(file.row_lines(any_length=True))
    _parse(file, 1, text, check_values=False)  # The values are checked row by row, where the line is known.
    end = text.index("[") + 1
    line = 1 + text.count("\n", 0, end)
    while (separator := _ITEM_SEPARATOR.match(text, end)) and text[separator.end()] != "]":
        line += separator[0].count("\n")
        _, end = _DECODER.raw_decode(text, separator.end())
        item = text[separator.end() : end]
        yield line, _LINE_BREAK.sub(" ", item)  # Valid JSON has no line break inside a string.
        line += item.count("\n")


def _read_object(file: TextFile, wanted: ColumnSpec) -> Iterator[Row]:
    """Yield the rows of a file that is one object: SQuAD's questions, its one list of objects, or the object itself."""
    text = "".join(file.row_lines(any_length=True))
    root = _parse(file, 1, text)
    members = root.items() if isinstance(root, dict) else ()
    lists = {key: value for key, value in members if isinstance(value, list) and value and isinstance(value[0], dict)}
    required = [lookup(root, name) for name in wanted.required]
    if not lists or (required and MISSING not in required):
        columns = required or [value for _, value in members if wanted.is_survey]
        if columns and all(isinstance(value, dict | list) for value in columns):
            hint = 'With pandas, save it with to_json(path, orient="records").'
            raise InputError(f"{file.path} holds a list for each column, not an object for each row. {hint}")
        yield parse_row(file, 1, _LINE_BREAK.sub(" ", text.strip()), wanted)
        return
    if "data" not in lists and len(lists) > 1:
        raise InputError(f"{file.path} holds several lists of rows: {', '.join(lists)}. Save each to its own file.")
    items = lists.get("data") or next(iter(lists.values()))
    if isinstance(lookup(items[0], "paragraphs.0.qas"), list):
        try:
            items = list(_squad_questions(items))
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file.path} begins like a SQuAD file, but breaks that layout ({error!r}).") from None
    for number, item in enumerate(items, 1):
        yield parse_row(file, number, json.dumps(item, ensure_ascii=False), wanted, "row")


def _squad_questions(articles: list[Any]) -> Iterator[dict[str, Any]]:
    """Yield a row for each question, with the columns that SQuAD has on the Hugging Face Hub."""
    for article in articles:
        for paragraph in article["paragraphs"]:
            for question in paragraph["qas"]:
                row = {"title": article.get("title"), "context": paragraph["context"], "answers": []} | question
                row["answers"] = {key: [x.get(key) for x in row["answers"]] for key in ("text", "answer_start")}
                yield row


def _parse(file: TextFile, line: int, text: str, check_values: bool = True) -> Any:
    """Parse JSON text that begins on `line` of the file, and raise any problem as an InputError with its line."""
    try:
        value = _DECODER.decode(text)
        if check_values:
            _check_value(value, _MAX_DEPTH)
        return value
    except json.JSONDecodeError as error:
        problem = f"it is not valid JSON ({error.msg}, at column {error.colno})."
        raise file.error(line + error.lineno - 1, f"{problem} Give one object a line, or one array of them.") from None
    except RecursionError:
        raise file.error(line, f"it is nested deeper than the limit of {_MAX_DEPTH} levels.") from None
    except UnicodeError:
        raise file.error(line, "it holds half of a \\uD800-style pair, as when an emoji is cut in two.") from None


def _check_value(value: Any, max_depth: int) -> None:
    """Raise a UnicodeError for a lone surrogate, and a RecursionError for nesting deeper than `max_depth`."""
    if isinstance(value, str) and _SURROGATE.search(value):
        raise UnicodeError
    if isinstance(value, dict | list):
        if not max_depth:
            raise RecursionError
        for child in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_value(child, max_depth - 1)
