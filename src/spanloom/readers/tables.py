"""Chooses the reader for a table, and writes a table back with more columns. A new file format is a row in READERS."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import NamedTuple

from spanloom.errors import InputError
from spanloom.readers import conll, delimited, fasttext, json_rows, parquet, xlsx
from spanloom.readers.bad_rows import mark_undecodable, without_final_blank_lines
from spanloom.readers.column_names import name_meanings
from spanloom.readers.files import PARQUET_MAGIC, ZIP_MAGIC, TextFile
from spanloom.readers.rows import ColumnSpec, Row, Table, TableFormat, find_columns
from spanloom.readers.word_rows import join_sentences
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
    "fasttext": Reader(fasttext.read_fasttext),
    "parquet": Reader(parquet.read_parquet, (".parquet",), magic=(PARQUET_MAGIC,)),
    "xlsx": Reader(xlsx.read_xlsx, magic=(ZIP_MAGIC,), has_sheets=True),
}
_JSON_START = re.compile(r'[\s\[]*(\{\s*"|[\[{]\s*$)')
_FORMULA = re.compile(
    r"\s*(?![+-][\d.,]*$)[=+@＝＋－＠-]"
)  # text that a spreadsheet would run; a signed number is safe


def detect_format(file: TextFile) -> str | None:
    """Return the key in READERS that matches the file's first bytes, or else its suffix, or None."""
    by_magic = [name for name, reader in READERS.items() if file.head.startswith(reader.magic)]
    by_suffix = [name for name in by_magic or READERS if file.suffix in READERS[name].suffixes]
    return next(iter(by_suffix or by_magic), None)


def is_table(file: TextFile) -> bool:
    return detect_format(file) is not None


def read_table(file: TextFile, wanted: ColumnSpec, format: TableFormat) -> Table:
    """Read the wanted columns of a table. If some are words to tag, a row is a sentence however the file has them."""
    name = _choose_reader(file, wanted, format)
    if format.sheet is not None and not READERS[name].has_sheets:
        raise InputError(f"{file.path} is not a workbook, so it has no sheet {format.sheet!r}.")
    table = READERS[name].read(file, wanted, format)
    if wanted.keeps_bad_rows:
        table = replace(table, rows=without_final_blank_lines(mark_undecodable(table.rows, file)))
    if (wanted.words or wanted.is_survey) and not table.is_conll:
        rows_at_hand = file.lines_at_hand and max(1, file.lines_at_hand - (table.header_line or 0))
        return replace(table, rows=join_sentences(table.rows, wanted, rows_at_hand))
    return table


def _choose_reader(file: TextFile, wanted: ColumnSpec, format: TableFormat) -> str:
    """Return a key of READERS. The content decides for a text file whose suffix is unknown or fits several formats."""
    name = detect_format(file)
    if format.conll:
        return "conll"
    if name not in (None, "delimited", "conll"):
        return name
    first_line = next((line for line in file.lines(any_length=True) if line.strip()), "")[:65536]
    if name != "delimited" and _JSON_START.match(first_line):
        return "json"
    if name is None and not format.columns and fasttext.looks_like_fasttext(first_line):
        return "fasttext"
    if format.conll is None and not _names_columns(first_line, wanted):
        is_expected = name == "conll" or (name is None and wanted.words)
        if is_expected or ((wanted.words or wanted.is_survey) and conll.has_tagged_words(file)):
            return "conll"
    return "json" if name != "delimited" and file.first_character in ("{", "[") else "delimited"


def _names_columns(line: str, wanted: ColumnSpec) -> bool:
    """Return whether a line is a header, which a CoNLL file does not have."""
    names = [name.strip('" \r\n') for name in re.split("[\t,;|]", line)]
    if wanted.is_survey:
        return sum(bool(name_meanings(name)) for name in names) > 1
    return len(names) > 1 and bool(wanted.words) and all(find_columns(name, names) for name in wanted.required)


def append_columns(
    table: Table,
    rows: Iterable[Row],
    names: Sequence[str],
    values: Iterable[Sequence[str | float]],
    after: Row | None = None,
) -> Iterator[str]:
    """Yield the table's lines with new columns added. Values that a spreadsheet would run as formulas are escaped.

    With `after`, the lines continue those that ended with that row.
    """
    if table.header is not None and after is None:
        yield format_line(table, table.header, names)
    next_line = after.word_rows[-1].line + 1 if after and after.word_rows else 0
    for row, added in zip(rows, values, strict=True):
        if table.is_conll:
            yield from conll.append_tags(row, str(added[0]))
        elif row.word_rows:
            if next_line and row.line > next_line:  # Keep the empty line between two sentences.
                yield ""
            next_line = row.word_rows[-1].line + 1
            tags = chain(str(added[0]).split(), repeat(""))
            yield from (format_row(table, word, names, [next(tags)]) for word in row.word_rows)
        else:
            yield format_row(table, row, names, added)


def format_row(table: Table, row: Row, names: Sequence[str], added: Sequence[str | float]) -> str:
    if table.header is None:  # The new members go in before the closing brace of the original JSON.
        assert isinstance(row.original, str)
        return f"{row.original[:-1]}{', ' if row.cells else ''}{json_line(dict(zip(names, added, strict=True)))[1:]}"
    cells = [*row.original, *[""] * len(table.header)][: len(table.header)]
    return format_line(table, cells, [escape_formula(str(cell)) for cell in added])


def escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def format_line(table: Table, cells: Sequence[str], added: Sequence[str]) -> str:
    if not table.is_quoted:
        return table.delimiter.join([*cells, *(re.sub(f"[\r\n{re.escape(table.delimiter)}]", " ", x) for x in added)])
    text = io.StringIO()
    csv.writer(text, delimiter=table.delimiter).writerow([*cells, *added])
    return text.getvalue().removesuffix("\r\n")
