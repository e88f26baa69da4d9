"""Reads a table whose task is not known yet: finds out whether it has a header, and describes its columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from spanloom.errors import InputError
from spanloom.progress import Progress
from spanloom.readers.files import TextFile, find_files
from spanloom.readers.headers import is_header
from spanloom.readers.rows import ColumnSpec, Row, TableFormat
from spanloom.readers.tables import read_table
from spanloom.readers.xlsx import split_sheet
from spanloom.tasks.columns import MAX_CELL_LENGTH, Column, describe_columns

_MAX_SAMPLE_ROWS = 40_000
_MAX_SAMPLE_CHARACTERS = 2**24
_ROWS_FOR_HEADER = 200
_ANY_COLUMNS = ColumnSpec([], is_survey=True)


@dataclass(frozen=True)
class Survey:
    pattern: str  # the file or glob, without a sheet
    files: list[TextFile]
    format: TableFormat  # what a recipe must state to read the same rows
    num_rows: int = 0
    columns: tuple[Column, ...] = ()  # described from rows spread evenly over the files

    def rows(self, wanted: ColumnSpec = _ANY_COLUMNS) -> Iterator[Row]:
        return (row for file in self.files for row in read_table(file, wanted, self.format).rows)


def survey_table(pattern: str, format: TableFormat, has_header: bool | None, progress: Progress) -> Survey:
    """Read every row of the files that match `pattern`. If `has_header` is None, their first rows decide."""
    pattern, format = split_sheet(pattern, format)
    files = [TextFile(path, format.encoding) for path in find_files(pattern)]
    survey = Survey(pattern, files, _complete_format(files[0], format, has_header))
    sample = []
    stride = 1
    num_rows = 0
    characters = 0
    with progress.bar(f"read {files[0].path.name}", 0) as bar:
        for num_rows, row in enumerate(survey.rows(), 1):
            if (num_rows - 1) % stride == 0:
                sample.append({name: _shortened(cell) for name, cell in row.cells.items()})
                characters += sum(len(str(cell)) + 4 for cell in sample[-1].values())
                bar(num_rows)
                if len(sample) > _MAX_SAMPLE_ROWS or (characters > _MAX_SAMPLE_CHARACTERS and len(sample) > 200):
                    sample = sample[::2]
                    stride *= 2
                    characters //= 2
    columns = describe_columns(sample)
    if len(columns) < 2:
        raise InputError(
            f"{files[0].path} needs rows with at least two columns: an input and a target. "
            "To pre-train on plain text, see `spanloom corpus --help`."
        )
    return replace(survey, num_rows=num_rows, columns=tuple(columns))


def _complete_format(file: TextFile, format: TableFormat, has_header: bool | None) -> TableFormat:
    """Add the sheet that was chosen and, for a table without a header, names for its columns."""
    table = read_table(file, _ANY_COLUMNS, format)
    if table.header is None or table.header_line is None:
        return format
    format = format.model_copy(update={"sheet": format.sheet or table.sheet})
    if has_header is None:
        words = (word for row in table.rows for word in row.word_rows or [row])
        has_header = is_header(table.header, [row.original for row in islice(words, _ROWS_FOR_HEADER)]) is not False
    if has_header:
        return format
    names = [f"column{number}" for number in range(1, len(table.header) + 1)]
    is_implied = table.delimiter == ("\t" if file.suffix in (".tsv", ".tab") else ",")
    return format.model_copy(update={"columns": names, "delimiter": None if is_implied else table.delimiter})


def _shortened(cell: object) -> object:
    return cell[:MAX_CELL_LENGTH] if isinstance(cell, str) and not cell.startswith("[") else cell
