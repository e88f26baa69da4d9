"""Reads line-aligned text files, such as the two sides of a translation corpus."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest

from spanloom.errors import InputError
from spanloom.readers.files import TextFile
from spanloom.readers.objects import object_row
from spanloom.readers.rows import ColumnSpec, Row


def read_aligned(files: Mapping[str, TextFile], wanted: ColumnSpec) -> Iterator[Row]:
    """Yield a row for each line number, with a column for each file. Lines that are empty in all files are skipped."""
    path = next(iter(files.values())).path
    for number, lines in enumerate(zip_longest(*(file.lines(lf_only=True) for file in files.values())), 1):
        texts = [(line or "").strip().rstrip("\x1a") for line in lines]
        if not any(texts):
            continue
        if None in lines:
            counts = (f"{file.path} has {sum(1 for _ in file.lines(lf_only=True)):,}" for file in files.values())
            raise InputError(f"Aligned files must have the same number of lines, but {' and '.join(counts)}.")
        yield object_row(dict(zip(files, texts, strict=True)), wanted, path, number, "line")
