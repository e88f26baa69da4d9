"""Stand-ins for the empty and unreadable rows of a table, for callers whose output must line up with their input."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from spanloom.readers.files import UNDECODABLE, TextFile
from spanloom.readers.rows import ColumnSpec, Row

EMPTY = "empty"  # the `problem` of a row without text


class BrokenCells(list[str]):
    """The cells of a line of a grid that could not be parsed, as well as they can be told apart."""

    def __init__(self, cells: Iterable[str], problem: str) -> None:
        super().__init__(cells)
        self.problem = problem


def bad_row(
    problem: str, wanted: ColumnSpec, cells: dict[str, Any], path: Path, line: int, original: Sequence[str] | str
) -> Row:
    return Row(dict.fromkeys(wanted, ""), cells, path, line, original, problem=problem)


def mark_undecodable(rows: Iterable[Row], file: TextFile) -> Iterator[Row]:
    """Empty the fields of each row with bytes that are not valid in the file's encoding."""
    for row in rows:
        if UNDECODABLE in (row.original if isinstance(row.original, str) else "".join(row.original)):
            problem = f"{row.location}: it is not valid {file.encoding}. If the file is not, name its --encoding."
            yield row._replace(fields=dict.fromkeys(row.fields, ""), problem=problem)
        else:
            yield row


def without_final_blank_lines(rows: Iterable[Row]) -> Iterator[Row]:
    """Drop the blank lines after the last row. Many files end with one."""
    blank = None  # the first of those that are held back
    count = 0
    for row in rows:
        if row.problem == EMPTY and not row.cells:
            blank = blank or row
            count += 1
            continue
        if blank:
            yield from (blank._replace(line=blank.line + offset) for offset in range(count))
            blank = None
            count = 0
        yield row
