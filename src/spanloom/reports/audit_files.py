"""Lays out an audit as a table, and writes it as CSV or xlsx. No cell of either is a formula."""

import csv
import io
import json
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

from spanloom.errors import InputError
from spanloom.readers.tables import escape_formula
from spanloom.reports.label_errors import Audit
from spanloom.storage.files import atomic_file

_FIRST_COLUMNS = ["row", "given", "suggested", "score"]
_MAX_SHEET_ROWS = 2**20 - 1


class AuditTable(NamedTuple):
    columns: list[str]
    rows: list[dict[str, Any]]  # Each has all the columns.


def audit_table(audits: list[Audit]) -> AuditTable:
    """Put the row's own columns after the first four. One whose name is taken gets the suffix `_column`."""
    suspects = [(audit.task, suspect) for audit in audits for suspect in audit.suspects]
    last_columns = ["reason"]
    last_columns += ["file"] if len({file for audit in audits for file in audit.files}) > 1 else []
    last_columns += ["task"] if len(audits) > 1 else []
    own_names = dict.fromkeys(name for _, suspect in suspects for name in suspect.cells)
    own_columns: dict[str, str] = {}
    for name in own_names:
        column = name
        while column in (*_FIRST_COLUMNS, *last_columns) or (column != name and column in own_names):
            column += "_column"
        own_columns[column] = name
    rows = []
    for task, suspect in sorted(suspects, key=lambda pair: -pair[1].score):
        fields = suspect._asdict() | {"task": task}
        row = {column: fields[column] for column in _FIRST_COLUMNS}
        row |= {column: suspect.cells.get(name) for column, name in own_columns.items()}
        rows.append(row | {column: fields[column] for column in last_columns})
    return AuditTable([*_FIRST_COLUMNS, *own_columns, *last_columns], rows)


def format_csv(table: AuditTable) -> str:
    text = io.StringIO()
    lines = ([escape_formula(cell) if isinstance(cell, str) else cell for cell in line] for line in _lines(table))
    csv.writer(text).writerows(lines)
    return text.getvalue()


def check_audit_path(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise InputError(f"--out {path}: name a file that ends in {' or '.join(_WRITERS)}.")


def write_audit(table: AuditTable, path: Path, data_files: Iterable[str]) -> None:
    """Write a new file, or replace an earlier audit. Any other file may be the user's data, and is refused."""
    if path.exists():
        is_data = any(Path(file).exists() and path.samefile(file) for file in data_files)
        if is_data or (path.stat().st_size and _first_cells(path) != _FIRST_COLUMNS):
            problem = "holds the run's training rows" if is_data else "exists, and is not an earlier audit"
            raise InputError(f"{path} {problem}. Choose another --out.")
    with atomic_file(path) as partial:
        _WRITERS[path.suffix.lower()](table, partial)


def _lines(table: AuditTable) -> Iterable[list[Any]]:
    yield table.columns
    for row in table.rows:
        yield [json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else cell for cell in row.values()]


def _write_csv(table: AuditTable, path: Path) -> None:
    path.write_text(format_csv(table), encoding="utf-8", newline="")


def _write_xlsx(table: AuditTable, path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    if len(table.rows) > _MAX_SHEET_ROWS:
        raise InputError(f"A sheet holds {_MAX_SHEET_ROWS:,} rows, and there are {len(table.rows):,}. Write a .csv.")
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("audit")
    sheet.freeze_panes = "A2"

    def to_cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        cell.data_type = "s"  # Otherwise text that begins with = is a formula.
        return cell

    for line in _lines(table):
        sheet.append(list(map(to_cell, line)))
    workbook.save(path)


_WRITERS: dict[str, Callable[[AuditTable, Path], None]] = {".csv": _write_csv, ".xlsx": _write_xlsx}


def _first_cells(path: Path) -> list[Any]:
    """Return the first four cells of a file that this module may have written, or nothing if it can't be read."""
    if path.suffix.lower() == ".csv":
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.readline(100).split(",")[:4]
    from openpyxl import load_workbook

    with suppress(BadZipFile, LookupError, ValueError), closing(load_workbook(path, read_only=True)) as workbook:
        return list(next(workbook.worksheets[0].iter_rows(max_col=4, values_only=True), ()))
    return []
