"""Finds the header among the first rows of a grid, below any titles, and tells a header from a row of data."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from spanloom.readers.column_names import name_meanings
from spanloom.readers.numbers import read_number
from spanloom.readers.rows import ColumnSpec, fold_name

log = logging.getLogger(__name__)
MAX_TITLE_LINES = 30  # how many lines may come before the header
_MAX_COMPARED_COLUMNS = 50
_LIST_SEPARATOR = re.compile("[,;|]")

TopRows = Sequence[tuple[int, list[str]]]  # the line number and the cells of the first non-empty rows


class HeaderScore(NamedTuple):
    """How much a row looks like the header. Scores compare field by field, and the greatest wins."""

    wanted_names: int
    is_plausible: bool  # It has a wanted name, or it has several cells and is not a title.
    is_not_group_row: bool
    negated_line: int
    filled_cells: int


class Header(NamedTuple):
    score: HeaderScore
    line: int
    names_above: list[str]  # in a header of two rows, the upper one; its names stand in for empty cells

    def names(self, cells: list[str]) -> list[str]:
        return [
            cell if cell.strip() else above or cell
            for cell, above in zip_longest(cells, self.names_above, fillvalue="")
        ]


def best_header(top_rows: TopRows, wanted: ColumnSpec) -> Header:
    """Return the row that is most likely the header."""
    wanted_names = {fold_name(name) for name in (*wanted, *wanted.hints)}
    candidates = []
    names_above: list[str] = []
    for index, (line, cells) in enumerate(top_rows):
        header = Header(HeaderScore(0, False, False, 0, 0), line, names_above)
        found = len(wanted_names.intersection(map(fold_name, header.names(cells))))
        filled = sum(bool(cell.strip()) for cell in cells)
        is_group_row = _is_above_fuller_header(cells, [row for _, row in top_rows[index + 1 :]])
        is_plausible = found > 0 or (filled > 1 and not _is_narrow_title(top_rows[index:]))
        candidates.append(header._replace(score=HeaderScore(found, is_plausible, not is_group_row, -line, filled)))
        is_upper_half = is_group_row and filled > 1 and top_rows[index + 1][0] == line + 1
        names_above = cells if is_upper_half else []
    return max(candidates)


def log_skipped_title(path: Path, header_line: int) -> None:
    log.info("%s: the header is on line %d, and the lines above it are skipped.", path, header_line)


def is_header(cells: Sequence[str], rows_below: Sequence[Sequence[str]]) -> bool | None:
    """Return whether `cells` name the columns of the rows below, or are data like them, or None if nothing shows."""
    cells = [cell.strip() for cell in cells[:_MAX_COMPARED_COLUMNS]]
    if list(filter(None, cells)) == [str(number) for number in range(sum(map(bool, cells)))] and len(cells) > 1:
        return True  # pandas numbers the columns that have no names.
    rows_below = [row for row in rows_below if [cell.strip() for cell in row[: len(cells)]] != cells]
    votes = [
        _is_column_name(cell, [row[index].strip() for row in rows_below if index < len(row) and row[index].strip()])
        for index, cell in enumerate(cells)
        if cell
    ]
    if True in votes or False in votes:
        return votes.count(True) >= votes.count(False)
    return False if any(len(cell.split()) > 6 or cell.endswith((".", "!", "。")) for cell in cells) else None


def _is_column_name(cell: str, column: list[str]) -> bool | None:
    if not column:
        return None
    if all(map(read_number, column)):
        return not read_number(cell)
    items = {item.strip() for value in column for item in _LIST_SEPARATOR.split(value)}
    if cell in column or all(item.strip() in items for item in _LIST_SEPARATOR.split(cell)):
        return False
    if name_meanings(cell) and len(cell.split()) <= 2 and cell[-1] not in ".!?":
        return True
    counts = Counter(column)
    if len(counts) <= len(column) / 4 and min(counts.values()) > 1:  # All values recur, and the cell is none of them.
        return True
    return True if len(cell.split()) == 1 and all(len(value.split()) > 2 for value in column) else None


def _is_narrow_title(rows: TopRows) -> bool:
    """A title stands above two adjacent rows of one width. It is narrower, or as wide but set off by a gap."""
    if len(rows) < 3:
        return False
    (line, cells), (first_line, first), (second_line, second) = rows[:3]
    is_above_table = first_line + 1 == second_line and len(first) == len(second)
    return is_above_table and len(cells) <= (len(first) if first_line > line + 1 else len(first) - 1)


def _is_above_fuller_header(cells: list[str], rows_below: list[list[str]]) -> bool:
    """Return whether the row has gaps or repeats, as group names and titles do, and a header soon follows."""
    names = {cell.strip() for cell in cells} - {""}
    for index, row in enumerate(rows_below[:3]):
        names_below = {cell.strip() for cell in row} - {""}
        fills_gap = any(below.strip() and not above.strip() for above, below in zip_longest(cells, row, fillvalue=""))
        if len(names_below) > len(names) or (index == 0 and fills_gap):
            return not any(map(read_number, names_below)) and is_header(row, rows_below[index + 1 :]) is True
    return False
