"""The way in to users' tables, and the way back out with more columns."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from spanloom.errors import InputError
from spanloom.readers import conll
from spanloom.readers.delimited import read_delimited
from spanloom.readers.files import PARQUET, ZIP, TextFile
from spanloom.readers.json_rows import read_json_rows
from spanloom.readers.parquet import read_parquet
from spanloom.readers.rows import Row, Table, TableFormat, Wanted
from spanloom.readers.xlsx import read_xlsx
from spanloom.storage.files import json_line

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
_FORMULA = re.compile(r"\s*(?![+-][\d.,]*$)[=+@-]")


def is_table(file: TextFile) -> bool:
    """As opposed to lines of text."""
    return file.suffix in _JSON_SUFFIXES + _DELIMITED_SUFFIXES + conll.SUFFIXES or file.head.startswith((ZIP, PARQUET))


def read_table(file: TextFile, wanted: Wanted, format: TableFormat) -> Table:
    # Words are asked for in tagging, whose files are often named .txt.
    has_words = bool(wanted.words) and not is_table(file) and not _looks_like_json(file)
    if format.conll or (format.conll is None and (file.suffix in conll.SUFFIXES or has_words)):
        return conll.read_conll(file, wanted, format)
    if file.head.startswith(ZIP):
        return read_xlsx(file, wanted, format)
    if format.sheet is not None:
        raise InputError(f"{file.path} is not a workbook, so it has no sheet {format.sheet!r}.")
    if file.head.startswith(PARQUET) or file.suffix == ".parquet":
        return read_parquet(file, wanted)
    if file.suffix in _JSON_SUFFIXES or (file.suffix not in _DELIMITED_SUFFIXES and file.first_character in ("{", "[")):
        return read_json_rows(file, wanted)
    return read_delimited(file, wanted, format)


def with_columns(
    table: Table, rows: Iterable[Row], names: Sequence[str], values: Iterable[Sequence[str | float]]
) -> Iterator[str]:
    """The table's rows as they came, each with its values added. A value is never left to run as a formula."""
    if table.header is not None:
        yield _joined(table, table.header, names)
    for row, own in zip(rows, values, strict=True):
        if table.by_word:
            yield from conll.with_tags(row, str(own[0]))
        elif table.header is None:
            assert isinstance(row.original, str)
            yield f"{row.original[:-1]}{', ' if row.cells else ''}{json_line(dict(zip(names, own, strict=True)))[1:]}"
        else:
            cells = [*row.original, *[""] * len(table.header)][: len(table.header)]
            yield _joined(table, cells, [f"'{text}" if _FORMULA.match(text) else text for text in map(str, own)])


def _looks_like_json(file: TextFile) -> bool:
    return re.match(rb'\W*?\{\s*"', file.head) is not None


def _joined(table: Table, cells: Sequence[str], added: Sequence[str]) -> str:
    if not table.quoted:
        return table.delimiter.join([*cells, *(re.sub(f"[\r\n{re.escape(table.delimiter)}]", " ", x) for x in added)])
    text = io.StringIO()
    csv.writer(text, delimiter=table.delimiter).writerow([*cells, *added])
    return text.getvalue().removesuffix("\r\n")
