"""Writes an input's rows with their predictions as CSV, JSON Lines, Parquet or a workbook, a few rows at a time."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from spanloom.errors import InputError
from spanloom.inference.file_job import FileJob, as_cell
from spanloom.readers import parquet
from spanloom.readers.rows import Row, Table
from spanloom.readers.tables import escape_formula, format_line, format_row
from spanloom.storage.files import json_line

XLSX_ROWS = 2**20 - 1  # below the header
_XLSX_COLUMNS = 2**14
_XLSX_CELL_LENGTH = 32_767
_XLSX_DIGITS = 15
# What XML can't hold, and an underscore that Excel would take for the start of the escape for such a character.
_XLSX_ESCAPED = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_ROW_GROUP = 8192
_OTHER_FORMAT = "Write CSV, JSON Lines or Parquet."

Cells = list[Any]
Records = Iterator[tuple[Row, Cells]]  # each row of the input, and its new cells


class Writer(NamedTuple):
    write: Callable[[Path, FileJob, Table, Records], None]
    check: Callable[[FileJob], None] = lambda job: None  # refuses an input that won't fit, before the model runs


def records_of(job: FileJob, rows: Iterable[Row], new_cells: Iterable[Cells]) -> Records:
    """Pair rows with their new cells. A sentence that has a row for each word is taken apart again."""
    next_line = 0
    for row, cells in zip(rows, new_cells, strict=True):
        if row.word_rows and not isinstance(row.word_rows[0].original, str):
            if next_line and row.line > next_line:  # Keep the empty row between two sentences.
                yield row.word_rows[0]._replace(original=[]), [None] * len(cells)
            next_line = row.word_rows[-1].line + 1
        if not row.word_rows:
            yield row, cells
        elif job.gives_spans:  # The sentence's entities go with its first word.
            yield from zip(row.word_rows, chain([cells], repeat([None])), strict=False)
        else:
            yield from zip(row.word_rows, ([tag] for tag in chain(cells[0].split(), repeat(""))), strict=False)


class _LongInteger:
    """Stands for the type of an integer that a double can't hold."""


class _InputColumns:
    """The input's columns. A file without a header is read once more, for the names and types in all its rows."""

    def __init__(self, job: FileJob, table: Table) -> None:
        self._table = table
        self.types: dict[str, set[type]] = {}
        if table.header is None:
            for row in _single_rows(job.source.read().rows):
                for name, value in _members(row).items():
                    is_long = isinstance(value, int) and abs(value) > 2**53
                    self.types.setdefault(name, set()).add(_LongInteger if is_long else type(value))
        self.names = list(self.types) if table.header is None else table.header

    def cells(self, row: Row) -> Cells:
        if self._table.header is None:
            return list(map(_members(row).get, self.names))
        return [*row.original, *[""] * len(self.names)][: len(self.names)]


def _write_delimited(path: Path, job: FileJob, table: Table, records: Records) -> None:
    """The cells of a CSV or TSV come back as they are. Any other text that would become a formula is escaped."""
    columns = _InputColumns(job, table)
    is_unchanged = table.header_line is not None and job.source.format != "xlsx"
    delimiter = "\t" if path.suffix == ".tsv" else ";" if table.delimiter == ";" else ","
    keeps_quoting = is_unchanged and delimiter == table.delimiter
    layout = Table(iter(()), delimiter=delimiter, is_quoted=table.is_quoted or not keeps_quoting)

    def line(cells: Cells, new_cells: Cells) -> str:
        return format_line(layout, cells if is_unchanged else _safe_texts(cells), _safe_texts(new_cells)) + "\n"

    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(line(columns.names, job.new_columns))
        file.writelines(line(columns.cells(row), new_cells) for row, new_cells in records)


def _write_json_lines(path: Path, job: FileJob, table: Table, records: Records) -> None:
    names = _distinct(table.header or [])
    with path.open("w", encoding="utf-8", newline="") as file:
        for row, new_cells in records:
            if table.header is None and not table.is_conll:
                line = format_row(table, row, job.new_columns, new_cells)
            else:
                members = (
                    row.cells if table.is_conll else dict(zip(names, chain(row.original, repeat("")), strict=False))
                )
                line = json_line(members | dict(zip(job.new_columns, new_cells, strict=True)))
            file.write(line + "\n")


def _write_parquet(path: Path, job: FileJob, table: Table, records: Records) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    new_fields = [pa.field(name, "double" if name in job.probability_columns else "string") for name in job.new_columns]

    def arrays(rows: list[Cells], fields: Sequence[Any]) -> list[Any]:
        return [
            pa.array(
                [_text(cell) if cell is not None and field.type == "string" else cell for cell in column], field.type
            )
            for column, field in zip(zip(*rows, strict=True), fields, strict=True)
        ]

    def copied_columns(source: Any) -> Iterator[list[Any]]:
        for batch in source.iter_batches(_ROW_GROUP, use_threads=False):
            yield batch.columns + arrays([cells for _, cells in islice(records, batch.num_rows)], new_fields)

    def built_columns(columns: _InputColumns) -> Iterator[list[Any]]:
        while rows := [columns.cells(row) + cells for row, cells in islice(records, _ROW_GROUP)]:
            yield arrays(rows, schema)

    if job.source.format == "parquet":  # Its columns keep their types.
        source = parquet.open_parquet(job.source.file)
        schema = pa.schema([*source.schema_arrow, *new_fields], source.schema_arrow.metadata)
        row_groups = copied_columns(source)
    else:
        columns = _InputColumns(job, table)
        types = [_arrow_type(columns.types.get(name, {str})) for name in columns.names]
        schema = pa.schema([*map(pa.field, _distinct(columns.names), types), *new_fields])
        row_groups = built_columns(columns)
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for group in row_groups:
            writer.write_batch(pa.record_batch(group, schema=schema))


def _write_xlsx(path: Path, job: FileJob, table: Table, records: Records) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    columns = _InputColumns(job, table)
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("predictions")

    def cell(value: Any, location: str) -> Any:
        if isinstance(value := _xlsx_value(value, location), str):
            value = WriteOnlyCell(sheet, value)
            value.data_type = "s"  # Otherwise openpyxl takes text that starts with = for a formula.
        return value

    sheet.append([cell(name, "The header") for name in columns.names + job.new_columns])
    for row, new_cells in records:
        sheet.append([cell(value, row.location) for value in columns.cells(row) + new_cells])
    workbook.save(path)


def _check_xlsx(job: FileJob) -> None:
    source = job.source
    too_long = InputError(
        f"{source.file.path} has more rows than the {XLSX_ROWS:,} that a sheet holds. {_OTHER_FORMAT}"
    )
    if (source.is_lines or source.format in ("json", "parquet")) and source.length > XLSX_ROWS + 1:
        raise too_long
    table = source.read()
    names = set(table.header or ())
    for count, row in enumerate(_single_rows(table.rows), 1):
        if count > XLSX_ROWS:
            raise too_long
        if table.header is None:
            names.update(row.cells)
        for value in row.cells.values() if table.header is None else row.original:
            if not isinstance(value, str) or len(value) > _XLSX_CELL_LENGTH // len("_x0000_"):
                _xlsx_value(value, row.location)
    if max(len(names), len(table.header or ())) + len(job.new_columns) > _XLSX_COLUMNS:
        raise InputError(f"The output has more columns than the {_XLSX_COLUMNS:,} that a sheet holds. {_OTHER_FORMAT}")


WRITERS = {
    ".csv": Writer(_write_delimited),
    ".tsv": Writer(_write_delimited),
    ".jsonl": Writer(_write_json_lines),
    ".parquet": Writer(_write_parquet),
    ".xlsx": Writer(_write_xlsx, _check_xlsx),
}


def _xlsx_value(value: Any, location: str) -> Any:
    """Return a number that Excel keeps exactly, or else text."""
    if value is None or value == "":
        return None
    if (isinstance(value, float) and math.isfinite(value)) or (
        isinstance(value, int) and abs(value) < 10**_XLSX_DIGITS
    ):
        return value
    text = _XLSX_ESCAPED.sub(lambda match: f"_x{ord(match[0]):04X}_", _text(value))
    if len(text) > _XLSX_CELL_LENGTH:
        raise InputError(
            f"{location}: a workbook's cell holds at most {_XLSX_CELL_LENGTH:,} characters. {_OTHER_FORMAT}"
        )
    return text


def _single_rows(rows: Iterable[Row]) -> Iterator[Row]:
    return (single for row in rows for single in row.word_rows or [row])


def _members(row: Row) -> dict[str, Any]:
    """Return the values of a row without a header. Unlike in `Row.cells`, the numbers of JSON are numbers."""
    return json.loads(row.original, parse_int=_parse_int) if isinstance(row.original, str) else row.cells


def _parse_int(digits: str) -> int | str:
    return int(digits) if len(digits) <= 20 and abs(int(digits)) < 2**63 else digits  # Parquet has no larger ones.


def _arrow_type(types: set[type]) -> str:
    present = types - {type(None)}
    fitting: dict[str, set[type]] = {"bool": {bool}, "int64": {int, _LongInteger}, "double": {int, float}}
    return next((name for name, allowed in fitting.items() if present and present <= allowed), "string")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json_line(value)


def _safe_texts(cells: Cells) -> list[str]:
    return [escape_formula(cell) if isinstance(cell, str) else _text(as_cell(cell)) for cell in cells]


def _distinct(names: Sequence[str]) -> list[str]:
    """Number the repeats of a name as pandas does: `a`, `a.1`."""
    distinct: dict[str, None] = {}
    for name in names:
        candidates = chain([name], (f"{name}.{number}" for number in range(1, len(names) + 1)))
        distinct[next(candidate for candidate in candidates if candidate not in distinct)] = None
    return list(distinct)
