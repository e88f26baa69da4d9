"""Finds the header in a grid of cells, and turns the rest into rows. Delimited files and workbooks share this."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from spanloom.errors import InputError
from spanloom.readers.rows import ColumnSpec, Row, clean_cell, find_columns, missing_column_error

log = logging.getLogger(__name__)
MAX_TITLE_LINES = 30  # how many lines may come before the header

Grid = Iterator[tuple[int, list[str]]]  # the first line number and the cells of each non-empty row


class HeaderScore(NamedTuple):
    """How much a row looks like the header. Scores compare field by field, and the greatest wins."""

    wanted_names: int
    is_plausible: bool  # It has a wanted name, or it has several cells and is not a title.
    negated_line: int
    filled_cells: int


def best_header(top_rows: Sequence[tuple[int, list[str]]], wanted: ColumnSpec) -> tuple[HeaderScore, int]:
    """Return the score and line number of the row that is most likely the header."""
    candidates = []
    for index, (line, names) in enumerate(top_rows):
        found = sum(bool(find_columns(name, names)) for name in {*wanted, *wanted.hints})
        filled = sum(bool(name.strip()) for name in names)
        is_title = False
        if index + 2 < len(top_rows):
            # A title stands above two adjacent rows of one width. It is narrower, or as wide but set off by a gap.
            (first_line, first), (second_line, second) = top_rows[index + 1 : index + 3]
            is_above_table = first_line + 1 == second_line and len(first) == len(second)
            widest_title = len(first) if first_line > line + 1 else len(first) - 1
            is_title = is_above_table and len(names) <= widest_title
        candidates.append((HeaderScore(found, found > 0 or (filled > 1 and not is_title), -line, filled), line))
    return max(candidates)


def log_skipped_title(path: Path, header_line: int) -> None:
    log.info("%s: the header is on line %d, and the lines above it are skipped.", path, header_line)


def grid_rows(
    path: Path, header_line: int, header: list[str], grid: Grid, wanted: ColumnSpec, hint: str
) -> Iterator[Row]:
    """Check the header now, and each row as it is read. `hint` tells the user how to fix a row of the wrong width."""
    location = f"{path}, line {header_line}"
    column_indices = {}
    for name in wanted:
        found = find_columns(name, header)
        if len(found) > 1:
            raise InputError(f"{location}: {len(found)} columns are named {name!r}. Rename all but one.")
        if found:
            column_indices[name] = found[0]
        elif name in wanted.required:
            raise missing_column_error(location, name, header)

    def rows() -> Iterator[Row]:
        width = filled_width(header)
        for line, row in grid:
            if row == header:  # Concatenated files repeat the header.
                continue
            # Spreadsheets add empty cells at the ends of rows, the header included.
            if len(row) != len(header) and not filled_width(row) <= width <= len(row):
                raise InputError(f"{path}, line {line}: it has {len(row)} fields, and the header has {width}. {hint}")
            fields = {name: clean_cell(row[index]) for name, index in column_indices.items()}
            yield Row(fields, dict(zip(header, row, strict=False)), path, line, row)

    return rows()


def filled_width(row: list[str]) -> int:
    """Return the number of cells up to the last non-empty one."""
    count = len(row)
    while count and not row[count - 1].strip():
        count -= 1
    return count
