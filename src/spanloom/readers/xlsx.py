"""Excel workbooks. A cell is read as the text that it shows."""

import datetime
import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from spanloom.errors import InputError, suggest
from spanloom.readers.files import TextFile
from spanloom.readers.grid import LINES_ABOVE_HEADER, Cells, grid_rows, likeliest_header, note_title, width
from spanloom.readers.rows import Table, TableFormat, Wanted

WITH_SHEET = re.compile(r"(.+\.xls[xm])#(.+)", re.IGNORECASE)
_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
_FIXED_DIGITS = re.compile(r"(0+)(?:\.(0+))?")  # the number formats that show 7 as 007, and 1.5 as 1.50


def read_xlsx(file: TextFile, wanted: Wanted, format: TableFormat) -> Table:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are of no use here
            book = openpyxl.load_workbook(file.as_bytes(), read_only=True, data_only=True)
    except Exception as error:  # The library lets whatever its zip and XML readers raise through.
        raise _unreadable(file, error) from None
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if format.sheet is not None and format.sheet not in sheets:
        raise InputError(f"{file.path} has no sheet {format.sheet!r}. {suggest(format.sheet, sheets)}")

    headers = {}  # for each sheet, the merit and the line of its likeliest header
    for title in [format.sheet] if format.sheet is not None else sheets:
        if top := list(islice(_cells(file, sheets[title]), LINES_ABOVE_HEADER + 1)):
            headers[title] = likeliest_header(top, wanted)
    if not headers:
        raise InputError(f"{file.path} is empty.")
    most = max(merit[0] for merit, _ in headers.values())
    fitting = [title for title, (merit, _) in headers.items() if format.columns or merit[0] == most]
    if len(fitting) > 1 and (most or format.columns):
        raise InputError(f"{file.path}: the sheets {', '.join(fitting)} all fit. Choose with FILE#SHEET, or --sheet.")

    fitting.sort(key=lambda title: not (format.columns or headers[title][0][1]))  # a table before a cover note
    cells = _cells(file, sheets[fitting[0]])
    if format.columns:
        start, header = 1, format.columns
    else:
        start, first = headers[fitting[0]][1], next(cells)
        if first[0] < start:
            note_title(file.path, start)
        header = next(row for line, row in chain([first], cells) if line == start)
    padded = ((line, row + [""] * (len(header) - len(row))) for line, row in cells)
    rows = grid_rows(
        file.path, start, header, padded, wanted, "Give every column a name, or clear the cells beside it."
    )
    return Table(rows, header, ",")


def _cells(file: TextFile, sheet: Any) -> Cells:
    sheet.reset_dimensions()  # Some writers state too few rows, and the library would believe them.
    rows: Iterator[Any] = sheet.iter_rows()
    try:
        merged, above = _merged_downwards(sheet), dict[int, str]()
        for line, row in enumerate(rows, 1):
            texts = dict(enumerate(map(_shown, row)))
            own = merged.get(line, []) if any(texts.values()) else []
            above |= {column: text for column, text in texts.items() if text or column not in merged.get(line, [])}
            texts |= {column: above.get(column, "") for column in own}
            if count := width(shown := [texts.get(column, "") for column in range(max(texts, default=-1) + 1)]):
                yield line, shown[:count]
    except Exception as error:
        raise _unreadable(file, error) from None


def _merged_downwards(sheet: Any) -> dict[int, list[int]]:
    """For each line, the columns in which it shows the cell above. A sheet that is only read does not tell."""
    from openpyxl.utils import column_index_from_string

    merged: dict[int, list[int]] = {}
    with sheet._get_source() as source:
        for letters, first, last in _MERGED.findall(source.read()):
            for line in range(int(first) + 1, int(last) + 1):
                merged.setdefault(line, []).append(column_index_from_string(letters.decode()) - 1)
    return merged


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if digits := _FIXED_DIGITS.fullmatch(cell.number_format or ""):
            return f"{value:0{len(digits[0])}.{len(digits[2] or '')}f}"
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _unreadable(file: TextFile, error: Exception) -> InputError:
    return InputError(f"{file.path} is not an .xlsx workbook that can be read ({error}). Save it again, or as CSV.")
