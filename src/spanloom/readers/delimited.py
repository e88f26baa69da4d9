"""Reads CSV and TSV. Every cell is text, and no row is ever silently merged with another or dropped."""

import csv
import re
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Any, Literal

from spanloom.errors import InputError
from spanloom.readers.bad_rows import BrokenCells
from spanloom.readers.files import MAX_LINE_LENGTH, TextFile
from spanloom.readers.grid import Grid, filled_width, grid_rows
from spanloom.readers.headers import MAX_TITLE_LINES, Header, best_header, log_skipped_title
from spanloom.readers.rows import ColumnSpec, Table, TableFormat

_MAX_HEADER_LENGTH = 2**18  # in characters
_CTRL_Z = "\x1a"  # Old tools end a file with it.
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


def read_delimited(file: TextFile, wanted: ColumnSpec, format: TableFormat) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    delimiters = format.delimiter or ("\t,;|" if file.suffix in (".tsv", ".tab") else ",;\t|")
    if format.columns:
        found = None
        first_line = next((line for line in file.lines() if line.strip()), "")
        delimiter = next((d for d in delimiters if first_line.count(d) + 1 >= len(format.columns)), delimiters[0])
    else:
        found, delimiter = _find_header(file, wanted, delimiters)
    start = found.line if found else 1
    is_quoted = format.quoting != "none"
    if format.quoting == "auto" and delimiter == "\t":
        is_quoted = _is_quoted_tsv(file, start)

    # Offsets count the spaces that a cell begins with, unless the header shows that a space follows each delimiter.
    header_line = next(islice(file.lines(), start - 1, None), "") if found and wanted.has_offsets else ""
    keeps_spaces = wanted.has_offsets and f"{delimiter} " not in header_line
    read_grid = _read_whole_grid if wanted.keeps_bad_rows else _read_grid
    grid = read_grid(file, start, delimiter, is_quoted, keeps_spaces)
    header = found.names(next(grid)[1]) if found else format.columns or []
    if any(line.strip() for line in islice(file.lines(), start - 1)):
        log_skipped_title(file.path, start)
    hint = "Put quotes around a cell that holds the delimiter or a line break."
    if delimiter == "\t":
        hint = "Look for a missing tab, or for a tab or line break inside a cell."
    rows = grid_rows(file.path, start, header, grid, wanted, hint, delimiter if is_quoted else " ")
    return Table(rows, header, delimiter, is_quoted, header_line=start)


def _read_grid(file: TextFile, start: int, delimiter: str, is_quoted: bool, keeps_spaces: bool = False) -> Grid:
    """Yield the non-empty rows from line `start` on."""
    reader = _csv_reader(islice(file.lines(), start - 1, None), delimiter, is_quoted, keeps_spaces)
    line = start
    try:
        for row in reader:
            if "".join(row).strip().strip(_CTRL_Z):
                yield line, row
            line = start + reader.line_num
    except csv.Error as error:
        hint = 'Write a quote inside a cell as "", or set `format: {quoting: none}` if quotes are plain text here.'
        raise file.error(line, f"a quoted cell does not close properly ({error}). {hint}") from None


def _read_whole_grid(file: TextFile, start: int, delimiter: str, is_quoted: bool, keeps_spaces: bool) -> Grid:
    """Yield empty rows too. A line whose quotes don't close is a broken row, and the next line starts a new one."""
    lines = islice(file.row_lines(), start - 1, None)
    returned: deque[str] = deque()  # lines that a broken row has swallowed
    taken: list[str] = []  # those of the row that is being read

    def take_line() -> str | None:
        text = returned.popleft() if returned else next(lines, None)
        if text is not None:
            taken.append(text)
        return text

    has_doubled_endings = b"\r\r\n" in file.head  # as Python's csv module writes on Windows, unless told otherwise
    line = start
    while True:
        try:
            for row in _csv_reader(iter(take_line, None), delimiter, is_quoted, keeps_spaces):
                if row != [_CTRL_Z] and (row or not has_doubled_endings):
                    yield line, row
                line += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            problem = file.error(line, f'a quoted cell does not close properly ({error}). Write a quote in one as "".')
            cells = BrokenCells(taken[0].rstrip("\r\n").split(delimiter), str(problem))
            if line == start:
                raise problem from None
            yield line, cells
            returned.extendleft(reversed(taken[1:]))
            taken.clear()
            line += 1


def _csv_reader(lines: Iterable[str], delimiter: str, is_quoted: bool, keeps_spaces: bool) -> Any:
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    skips_spaces = delimiter in ",;|" and not keeps_spaces
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=skips_spaces)


def _find_header(file: TextFile, wanted: ColumnSpec, delimiters: str) -> tuple[Header, str]:
    """Return the header and the delimiter that give the most wanted columns, or else rows of one width."""
    lines = [line[:_MAX_HEADER_LENGTH] for line in islice(file.lines(), MAX_TITLE_LINES + 1)]
    candidates = []
    for order, delimiter in enumerate(delimiters):
        rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines)
        if top_rows := [(number, row) for number, row in enumerate(rows, 1) if filled_width(row)]:
            header = best_header(top_rows, wanted)
            is_even = _has_even_rows(lines[header.line - 1 :], delimiter)
            is_tabbed = is_even and delimiter == "\t"  # Text may well have a comma in every line, but hardly a tab.
            rank = header.score.wanted_names, is_even, is_tabbed, header.score, -order
            candidates.append((rank, header, delimiter))
    if not candidates:
        raise InputError(f"{file.path} is empty.")
    return max(candidates)[1:]


def _has_even_rows(lines: list[str], delimiter: str) -> bool:
    """Return whether the lines split into rows of one width, of at least two cells."""
    quoting: Literal[0, 3] = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=delimiter != "\t")
    widths = [len(row) for row in rows if filled_width(row)]
    return len(widths) > 2 and widths[0] > 1 and len(set(widths[:-1])) == 1  # The last row may be incomplete.


def _is_quoted_tsv(file: TextFile, start: int) -> bool:
    """Return whether a TSV uses CSV quoting, as spreadsheets and pandas write it. Otherwise quotes are plain text."""
    header: list[str] = []
    has_ragged_row = False
    has_stray_quote = False
    has_clear_quoting = False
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
