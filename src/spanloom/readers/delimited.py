"""CSV and TSV. Every cell is text, and no row is ever merged with another or dropped in silence."""

import csv
import re
from itertools import islice
from typing import Literal

from spanloom.errors import InputError
from spanloom.readers.files import LONGEST_ROW, TextFile
from spanloom.readers.grid import LINES_ABOVE_HEADER, Cells, grid_rows, likeliest_header, note_title, width
from spanloom.readers.rows import Table, TableFormat, Wanted

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


def read_delimited(file: TextFile, wanted: Wanted, format: TableFormat) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    delimiters = format.delimiter or ("\t,;|" if file.suffix in (".tsv", ".tab") else ",;\t|")
    if format.columns:
        first = next((line for line in file.lines() if line.strip()), "")
        fitting = (mark for mark in delimiters if first.count(mark) + 1 >= len(format.columns))
        start, delimiter = 1, next(fitting, delimiters[0])
    else:
        start, delimiter = _find_header(file, wanted, delimiters)
    quoted = format.quoting != "none"
    if format.quoting == "auto" and delimiter == "\t":
        quoted = _tabs_are_quoted(file, start)

    cells = _cells(file, start, delimiter, quoted)
    header = format.columns or next(cells)[1]
    if any(line.strip() for line in islice(file.lines(), start - 1)):
        note_title(file.path, start)
    hint = "Put quotes around a cell that holds the delimiter or a line break."
    if delimiter == "\t":
        hint = "Look for a missing tab, or for a tab or line break inside a cell."
    return Table(grid_rows(file.path, start, header, cells, wanted, hint), header, delimiter, quoted)


def _cells(file: TextFile, start: int, delimiter: str, quoted: bool) -> Cells:
    """The rows from line `start` on, empty ones left out."""
    lines = islice(file.lines(), start - 1, None)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=delimiter in ",;|")
    line = start
    try:
        for row in reader:
            if any(cell.strip().strip("\x1a") for cell in row):  # Old tools end a file with Ctrl-Z.
                yield line, row
            line = start + reader.line_num
    except csv.Error as error:
        raise file.error(
            line,
            f'a quoted cell does not close properly ({error}). Write a quote inside a cell as "", or set '
            "`format: {quoting: none}` if quotes in this file are plain text.",
        ) from None


def _find_header(file: TextFile, wanted: Wanted, delimiters: str) -> tuple[int, str]:
    """The line and delimiter under which most of the wanted columns appear, which passes over a title."""
    lines, candidates = list(enumerate(islice(file.lines(), LINES_ABOVE_HEADER + 1), 1)), []
    for order, delimiter in enumerate(delimiters):
        rows = (
            (n, next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])) for n, line in lines
        )
        if top := [(number, names) for number, names in rows if width(names)]:
            merit, number = likeliest_header(top, wanted)
            candidates.append(((*merit, -order), number, delimiter))
    if not candidates:
        raise InputError(f"{file.path} is empty.")
    return max(candidates)[1:]


def _tabs_are_quoted(file: TextFile, start: int) -> bool:
    """Whether a TSV was written with CSV's quotes, as spreadsheets and pandas do. Otherwise a quote is just text."""
    header, is_even, proof, stray = list[str](), True, False, False
    commas = set[tuple[bool, bool]]()  # for cells with either: whether one is in quotes, and whether it has a comma
    for line, row in _cells(file, start, "\t", quoted=False):
        header = header or row
        is_even &= len(row) == len(header) or width(row) <= width(header) <= len(row)
        for cell in row:
            if '"' in cell or "," in cell:
                whole = _QUOTED_CELL.fullmatch(cell) is not None
                stray |= '"' in cell and not whole
                proof |= whole and (line == start or '""' in cell[1:-1])
                commas.add((whole, "," in cell))
    if is_even or not stray:
        return not stray and (proof or commas == {(True, True)})  # Excel quotes just the cells with a comma.
    # Lines of unequal width are either broken, or cells that hold line breaks between quotes. A cell that holds
    # tabs as well is more likely rows that a stray quote has swallowed.
    try:
        rows = (row for _, row in _cells(file, start, "\t", quoted=True))
        return all(
            len(row) == len(header) and not any("\t" in c and len(c.splitlines()) > 1 for c in row) for row in rows
        )
    except InputError:
        return False
