"""JSON Lines, arrays, and objects that wrap their rows. Numbers keep their spelling."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from spanloom.errors import InputError
from spanloom.readers.files import LONGEST_ROW, TextFile
from spanloom.readers.objects import ABSENT, find, object_row
from spanloom.readers.rows import Row, Table, Wanted

DEEPEST = 64
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_BETWEEN_ITEMS = re.compile(r"\s*+,?\s*+")
_LINE_BREAK = re.compile(r"[\r\n][ \t\r\n]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_json_rows(file: TextFile, wanted: Wanted) -> Table:
    if file.first_character == "[":
        return Table(json_row(file, line, text, wanted) for line, text in _in_array(file))
    if file.suffix == ".json" and not _has_a_row_a_line(file):
        return Table(_in_object(file, wanted))
    lines = enumerate(map(str.strip, file.lines()), 1)
    return Table(json_row(file, line, text, wanted) for line, text in lines if text.strip("\x1a"))


def json_row(file: TextFile, line: int, text: str, wanted: Wanted, unit: str = "line") -> Row:
    if len(text) > LONGEST_ROW:
        raise InputError(f"{file.path}, {unit} {line}: it is longer than the limit of {LONGEST_ROW:,} characters.")
    with _explained(file, line):
        cells = _DECODER.decode(text)
        _check(cells, DEEPEST)
    if not isinstance(cells, dict):
        raise file.error(line, 'a row must be an object, such as {"text": "…", "label": "…"}.')
    return object_row(cells, wanted, file.path, line, unit, text)


def _has_a_row_a_line(file: TextFile) -> bool:
    lines = list(islice(filter(None, map(str.strip, file.lines(whole=True))), 2))
    return not lines or (len(lines) == 2 and lines[0].endswith("}") and lines[1].startswith("{"))


def _in_array(file: TextFile) -> Iterator[tuple[int, str]]:
    """The first line and the text, on one line, of each item of a file that is one array."""
    text = "".join(file.lines(whole=True))
    with _explained(file, 1):
        _DECODER.decode(text)
    end, line = text.index("[") + 1, 1 + text.count("\n", 0, text.index("["))
    while (gap := _BETWEEN_ITEMS.match(text, end)) and text[gap.end()] != "]":
        line += gap[0].count("\n")
        _, end = _DECODER.raw_decode(text, gap.end())
        item = text[gap.end() : end]
        yield line, _LINE_BREAK.sub(" ", item)  # Valid JSON has no line break inside a string.
        line += item.count("\n")


def _in_object(file: TextFile, wanted: Wanted) -> Iterator[Row]:
    """The rows of a file that is one object: SQuAD's questions, its one list of objects, or the object itself."""
    text = "".join(file.lines(whole=True))
    with _explained(file, 1):
        whole = _DECODER.decode(text)
        _check(whole, DEEPEST)
    values = whole.items() if isinstance(whole, dict) else ()
    lists = {key: own for key, own in values if isinstance(own, list) and own and isinstance(own[0], dict)}
    if not lists or (wanted.required and all(find(whole, name) is not ABSENT for name in wanted.required)):
        _refuse_columns(file, whole, wanted)
        yield json_row(file, 1, _LINE_BREAK.sub(" ", text.strip()), wanted)
        return
    if "data" not in lists and len(lists) > 1:
        raise InputError(f"{file.path} holds several lists of rows: {', '.join(lists)}. Save each to its own file.")
    items = lists.get("data") or next(iter(lists.values()))
    if isinstance(find(items[0], "paragraphs.0.qas"), list):
        items = _squad_questions(file, items)
    for number, item in enumerate(items, 1):
        yield json_row(file, number, json.dumps(item, ensure_ascii=False), wanted, "row")


def _refuse_columns(file: TextFile, whole: Any, wanted: Wanted) -> None:
    if wanted.required and all(isinstance(find(whole, name), dict | list) for name in wanted.required):
        raise InputError(
            f"{file.path} holds a list for each column, not an object for each row. With pandas, save it by "
            'to_json(path, orient="records").'
        )


def _squad_questions(file: TextFile, articles: list[Any]) -> list[dict[str, Any]]:
    """A row for each question, with the columns that SQuAD has on the hub."""
    try:
        return [
            {"title": article.get("title"), "context": paragraph["context"]}
            | question
            | {"answers": {key: [own.get(key) for own in question["answers"]] for key in ("text", "answer_start")}}
            for article in articles
            for paragraph in article["paragraphs"]
            for question in ({"answers": []} | own for own in paragraph["qas"])
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file.path} begins like a SQuAD file, but departs from that layout ({error!r}).") from None


@contextmanager
def _explained(file: TextFile, line: int) -> Iterator[None]:
    """For the parsing of a text that begins on `line`."""
    try:
        yield
    except json.JSONDecodeError as error:
        problem = f"it is not valid JSON ({error.msg}, at column {error.colno})."
        raise file.error(line + error.lineno - 1, f"{problem} Give one object a line, or one array of them.") from None
    except RecursionError:
        raise file.error(line, f"it is nested deeper than the limit of {DEEPEST} levels.") from None
    except UnicodeError:
        raise file.error(line, "it holds half of a \\uD800-style pair, as when an emoji is cut in two.") from None


def _check(value: Any, levels: int) -> None:
    if isinstance(value, str) and _SURROGATE.search(value):
        raise UnicodeError
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            _check(inner, levels - 1)
