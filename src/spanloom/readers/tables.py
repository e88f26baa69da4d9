"""Chooses the reader for a table, and writes a table back with more columns. A new file format is a row in READERS."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from spanloom.errors import InputError
from spanloom.readers import conll, delimited, json_rows, parquet, xlsx
from spanloom.readers.files import PARQUET_MAGIC, ZIP_MAGIC, TextFile
from spanloom.readers.rows import ColumnSpec, Row, Table, TableFormat
from spanloom.storage.files import json_line


class Reader(NamedTuple):
    read: Callable[[TextFile, ColumnSpec, TableFormat], Table]  # It builds its rows with `grid_rows` or `parse_row`.
    suffixes: tuple[str, ...] = ()
    magic: tuple[bytes, ...] = ()  # the bytes that such a file may begin with
    has_sheets: bool = False


READERS = {
    "delimited": Reader(delimited.read_delimited, (".csv", ".tsv", ".tab")),
    "json": Reader(json_rows.read_json_rows, (".jsonl", ".ndjson", ".json")),
    "conll": Reader(conll.read_conll, conll.SUFFIXES),
    "parquet": Reader(parquet.read_parquet, (".parquet",), magic=(PARQUET_MAGIC,)),
    "xlsx": Reader(xlsx.read_xlsx, magic=(ZIP_MAGIC,), has_sheets=True),
}
_JSON_OBJECT_START = re.compile(rb'\W*?\{\s*"')
_FORMULA = re.compile(r"\s*(?![+-][\d.,]*$)[=+@-]")  # text that a spreadsheet would run; a signed number is safe


def detect_format(file: TextFile) -> str | None:
    """Return the key in READERS that matches the file's first bytes, or else its suffix, or None."""
    by_magic = [name for name, reader in READERS.items() if file.head.startswith(reader.magic)]
    by_suffix = [name for name in by_magic or READERS if file.suffix in READERS[name].suffixes]
    return next(iter(by_suffix or by_magic), None)


def is_table(file: TextFile) -> bool:
    return detect_format(file) is not None


def read_table(file: TextFile, wanted: ColumnSpec, format: TableFormat) -> Table:
    """Read the wanted columns of a table. A file that no reader claims is taken for CoNLL, JSON or delimited text."""
    name = detect_format(file)
    if name is None and wanted.words and not _JSON_OBJECT_START.match(file.head):
        name = "conll"  # Only tagging tasks ask for words, and their files are often named .txt.
    if format.conll or (name == "conll" and format.conll is None):
        return conll.read_conll(file, wanted, format)
    if name is None or name == "conll":
        name = "json" if file.first_character in ("{", "[") else "delimited"
    if format.sheet is not None and not READERS[name].has_sheets:
        raise InputError(f"{file.path} is not a workbook, so it has no sheet {format.sheet!r}.")
    return READERS[name].read(file, wanted, format)


def append_columns(
    table: Table, rows: Iterable[Row], names: Sequence[str], values: Iterable[Sequence[str | float]]
) -> Iterator[str]:
    """Yield the table's lines with new columns added. Values that a spreadsheet would run as formulas are escaped."""
    if table.header is not None:
        yield _format_line(table, table.header, names)
    for row, added in zip(rows, values, strict=True):
        if table.is_conll:
            yield from conll.append_tags(row, str(added[0]))
        elif table.header is None:  # The new members go in before the closing brace of the original JSON.
            assert isinstance(row.original, str)
            yield f"{row.original[:-1]}{', ' if row.cells else ''}{json_line(dict(zip(names, added, strict=True)))[1:]}"
        else:
            cells = [*row.original, *[""] * len(table.header)][: len(table.header)]
            yield _format_line(table, cells, [f"'{text}" if _FORMULA.match(text) else text for text in map(str, added)])


def _format_line(table: Table, cells: Sequence[str], added: Sequence[str]) -> str:
    if not table.is_quoted:
        return table.delimiter.join([*cells, *(re.sub(f"[\r\n{re.escape(table.delimiter)}]", " ", x) for x in added)])
    text = io.StringIO()
    csv.writer(text, delimiter=table.delimiter).writerow([*cells, *added])
    return text.getvalue().removesuffix("\r\n")
