"""Turns the lines of a grid of cells into rows. Delimited files and workbooks share this."""

from collections.abc import Iterator
from pathlib import Path

from spanloom.errors import InputError
from spanloom.readers.bad_rows import EMPTY, BrokenCells, bad_row
from spanloom.readers.objects import object_row
from spanloom.readers.rows import ColumnSpec, Row, clean_cell, column_finder, missing_column_error

Grid = Iterator[tuple[int, list[str]]]  # the first line number and the cells of each non-empty row


def find_wanted_columns(location: str, header: list[str], wanted: ColumnSpec) -> dict[str, int]:
    """Return the index of each wanted column. For `a.b`, that may be the column `a`, whose cells then hold objects."""
    find = column_finder(header)
    indices = {}
    for name in wanted:
        found = find(name) or find(name.partition(".")[0] or name)
        if len(found) > 1:
            raise InputError(f"{location}: {len(found)} columns are named {name!r}. Rename all but one.")
        if found:
            indices[name] = found[0]
        elif name in wanted.required:
            raise missing_column_error(location, name, header)
    return indices


def grid_rows(
    path: Path,
    header_line: int,
    header: list[str],
    grid: Grid,
    wanted: ColumnSpec,
    hint: str,
    separator: str = " ",
) -> Iterator[Row]:
    """Check the header now, and each row as it is read. `hint` tells the user how to fix a row of the wrong width.

    If such a row is kept, its surplus cells are joined to the last column with `separator`.
    """
    indices = find_wanted_columns(f"{path}, line {header_line}", header, wanted)
    has_structure = bool(wanted.lists or wanted.words) or not all(map(column_finder(header), indices))

    width = filled_width(header)
    columns = list(indices.items())

    def parse(line: int, row: list[str]) -> Row:
        if isinstance(row, BrokenCells):
            raise InputError(row.problem)
        # Spreadsheets add empty cells at the ends of rows, the header included.
        if len(row) != len(header) and not filled_width(row) <= width <= len(row):
            raise InputError(f"{path}, line {line}: it has {len(row)} fields, and the header has {width}. {hint}")
        cells = dict(zip(header, row, strict=False))
        if has_structure:
            return object_row(cells, wanted, path, line, "line", row)
        return Row({name: clean_cell(row[index]) for name, index in columns}, cells, path, line, row)

    def parse_or_keep(line: int, row: list[str]) -> Row:
        problem = EMPTY
        if filled_width(row):
            try:
                return parse(line, row)
            except InputError as error:
                problem = str(error)
        if filled_width(row) > len(header):
            row = [*row[: len(header) - 1], separator.join(row[len(header) - 1 :])]
        return bad_row(problem, wanted, dict(zip(header, row, strict=False)), path, line, row)

    parse_row = parse_or_keep if wanted.keeps_bad_rows else parse
    return (parse_row(line, row) for line, row in grid if row != header)  # Concatenated files repeat the header.


def filled_width(row: list[str]) -> int:
    """Return the number of cells up to the last non-empty one."""
    count = len(row)
    while count and not row[count - 1].strip():
        count -= 1
    return count
