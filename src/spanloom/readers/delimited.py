"""Reads CSV and TSV. Every cell is text, and no row is ever silently merged with another or dropped."""

import csv
import re
from itertools import islice
from typing import Literal

from spanloom.errors import InputError
from spanloom.readers.files import MAX_LINE_LENGTH, TextFile
from spanloom.readers.grid import MAX_TITLE_LINES, Grid, best_header, filled_width, grid_rows, log_skipped_title
from spanloom.readers.rows import ColumnSpec, Table, TableFormat

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


def read_delimited(file: TextFile, wanted: ColumnSpec, format: TableFormat) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    delimiters = format.delimiter or ("\t,;|" if file.suffix in (".tsv", ".tab") else ",;\t|")
    if format.columns:
        start = 1
        first_line = next((line for line in file.lines() if line.strip()), "")
        delimiter = next((d for d in delimiters if first_line.count(d) + 1 >= len(format.columns)), delimiters[0])
    else:
        start, delimiter = _find_header(file, wanted, delimiters)
    is_quoted = format.quoting != "none"
    if format.quoting == "auto" and delimiter == "\t":
        is_quoted = _is_quoted_tsv(file, start)

    grid = _read_grid(file, start, delimiter, is_quoted)
    header = format.columns or next(grid)[1]
    if any(line.strip() for line in islice(file.lines(), start - 1)):
        log_skipped_title(file.path, start)
    hint = "Put quotes around a cell that holds the delimiter or a line break."
    if delimiter == "\t":
        hint = "Look for a missing tab, or for a tab or line break inside a cell."
    return Table(grid_rows(file.path, start, header, grid, wanted, hint), header, delimiter, is_quoted)


def _read_grid(file: TextFile, start: int, delimiter: str, is_quoted: bool) -> Grid:
    """Yield the non-empty rows from line `start` on."""
    lines = islice(file.lines(), start - 1, None)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=delimiter in ",;|")
    line = start
    try:
        for row in reader:
            if any(cell.strip().strip("\x1a") for cell in row):  # Old tools end a file with Ctrl-Z.
                yield line, row
            line = start + reader.line_num
    except csv.Error as error:
        hint = 'Write a quote inside a cell as "", or set `format: {quoting: none}` if quotes are plain text here.'
        raise file.error(line, f"a quoted cell does not close properly ({error}). {hint}") from None


def _find_header(file: TextFile, wanted: ColumnSpec, delimiters: str) -> tuple[int, str]:
    """Return the line number and delimiter that give the most wanted columns. Earlier delimiters win ties."""
    lines = [line[:65536] for line in islice(file.lines(), MAX_TITLE_LINES + 1)]
    candidates = []
    for order, delimiter in enumerate(delimiters):
        rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines)
        if top_rows := [(number, row) for number, row in enumerate(rows, 1) if filled_width(row)]:
            score, number = best_header(top_rows, wanted)
            candidates.append(((score, -order), number, delimiter))
    if not candidates:
        raise InputError(f"{file.path} is empty.")
    return max(candidates)[1:]


def _is_quoted_tsv(file: TextFile, start: int) -> bool:
    """Return whether a TSV uses CSV quoting, as spreadsheets and pandas write it. Otherwise quotes are plain text."""
    header: list[str] = []
    has_ragged_row = has_stray_quote = has_clear_quoting = False
    cell_kinds: set[tuple[bool, bool]] = set()  # (is quoted, has a comma), for cells with a quote or a comma
    for line, row in _read_grid(file, start, "\t", is_quoted=False):
        header = header or row
        has_ragged_row |= len(row) != len(header) and not filled_width(row) <= filled_width(header) <= len(row)
        for cell in row:
            if '"' in cell or "," in cell:
                is_quoted = _QUOTED_CELL.fullmatch(cell) is not None
                has_stray_quote |= '"' in cell and not is_quoted
                has_clear_quoting |= is_quoted and (line == start or '""' in cell[1:-1])
                cell_kinds.add((is_quoted, "," in cell))
    if not has_stray_quote:
        return has_clear_quoting or cell_kinds == {(True, True)}  # Excel quotes exactly the cells with a comma.
    # Ragged rows are either broken, or come from quoted cells that hold line breaks. If such a cell holds tabs too,
    # it is more likely several rows that a stray quote has joined.
    try:
        return has_ragged_row and all(
            len(row) == len(header) and not any("\t" in cell and len(cell.splitlines()) > 1 for cell in row)
            for _, row in _read_grid(file, start, "\t", is_quoted=True)
        )
    except InputError:
        return False
