"""Reads fastText's format, in which each line is a text whose labels are the words that start with `__label__`."""

import re
from collections.abc import Iterator

from spanloom.readers.files import TextFile
from spanloom.readers.objects import object_row
from spanloom.readers.rows import ColumnSpec, Row, Table, TableFormat

_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


def looks_like_fasttext(first_line: str) -> bool:
    return _LABEL.search(first_line) is not None


def read_fasttext(file: TextFile, wanted: ColumnSpec, format: TableFormat) -> Table:
    """Read the columns `text` and `label`. Several labels are joined with commas."""

    def rows() -> Iterator[Row]:
        for number, line in enumerate(file.row_lines(), 1):
            if line := line.strip().rstrip("\x1a"):
                cells = {"text": _LABEL.sub("", line), "label": ", ".join(_LABEL.findall(line))}
                yield object_row(cells, wanted, file.path, number, "line", list(cells.values()))

    return Table(rows(), ["text", "label"])
