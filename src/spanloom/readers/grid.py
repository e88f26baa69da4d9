"""From a grid of cells with a header to rows. Delimited files and spreadsheets share it."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from spanloom.errors import InputError
from spanloom.readers.rows import Row, Wanted, clean, matching, missing_column

log = logging.getLogger(__name__)
LINES_ABOVE_HEADER = 30

Cells = Iterator[tuple[int, list[str]]]  # each row that holds anything, with the number of its first line


def likeliest_header(top: Sequence[tuple[int, list[str]]], wanted: Wanted) -> tuple[tuple[int, ...], int]:
    """Its merit and its line: the most wanted names, or else the first row of several cells that is no title."""

    def merit(index: int) -> tuple[int, ...]:
        (line, names), below = top[index], top[index + 1 : index + 3]
        found = sum(bool(matching(name, names)) for name in {*wanted, *wanted.hints})
        filled = sum(bool(name.strip()) for name in names)
        stands_over_a_table = (
            len(below) == 2 and below[0][0] + 1 == below[1][0] and len(below[0][1]) == len(below[1][1])
        )
        is_title = stands_over_a_table and len(below[0][1]) + (below[0][0] > line + 1) > len(names)
        return found, bool(found) or (filled > 1 and not is_title), -line, filled

    return max((merit(index), line) for index, (line, _) in enumerate(top))


def note_title(path: Path, header_line: int) -> None:
    log.info("%s: the header is on line %d, and what is above it is passed over.", path, header_line)


def grid_rows(
    path: Path, header_line: int, header: list[str], cells: Cells, wanted: Wanted, hint: str
) -> Iterator[Row]:
    """The header is checked at once, and each row when it is read. `hint` says how to mend one of the wrong width."""
    places = {}
    for name in wanted:
        found = matching(name, header)
        if len(found) > 1:
            raise InputError(
                f"{path}, line {header_line}: {len(found)} columns are named {name!r}. Rename all but one."
            )
        if found:
            places[name] = found[0]
        elif name in wanted.required:
            raise missing_column(f"{path}, line {header_line}", name, header)

    def rows() -> Iterator[Row]:
        for line, row in cells:
            if row == header:  # Files joined end to end repeat it.
                continue
            # Spreadsheets add empty cells at the ends of rows, the header included.
            if not width(row) <= width(header) <= len(row) and len(row) != len(header):
                raise InputError(
                    f"{path}, line {line}: it has {len(row)} fields, and the header has {width(header)}. {hint}"
                )
            fields = {name: clean(row[place]) for name, place in places.items()}
            yield Row(fields, dict(zip(header, row, strict=False)), path, line, row)

    return rows()


def width(row: list[str]) -> int:
    """The number of cells up to the last that holds anything."""
    count = len(row)
    while count and not row[count - 1].strip():
        count -= 1
    return count
