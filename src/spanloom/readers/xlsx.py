"""Reads Excel workbooks. A cell is read as the text that Excel displays."""

import datetime
import io
import re
import warnings
from itertools import chain, islice
from typing import Any

from spanloom.errors import InputError, suggest
from spanloom.readers.files import TextFile
from spanloom.readers.grid import Grid, filled_width, find_wanted_columns, grid_rows
from spanloom.readers.headers import MAX_TITLE_LINES, best_header, log_skipped_title
from spanloom.readers.rows import ColumnSpec, Table, TableFormat

_WITH_SHEET = re.compile(r"(.+\.xls[xm])#(.+)", re.IGNORECASE)
_MERGED_RANGE = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
_FORMULA = re.compile(rb"<(\w+:)?f[ >/]")
_FIXED_DIGITS = re.compile(r"(0+)(?:\.(0+))?")  # the number formats that display 7 as 007, and 1.5 as 1.50


def split_sheet(pattern: str, format: TableFormat) -> tuple[str, TableFormat]:
    """Split `FILE#SHEET` into FILE and a copy of `format` that selects SHEET. Other patterns are left as they are."""
    match = _WITH_SHEET.fullmatch(pattern)
    return (match[1], format.model_copy(update={"sheet": match[2]})) if match else (pattern, format)


def read_xlsx(file: TextFile, wanted: ColumnSpec, format: TableFormat) -> Table:
    """Read the sheet that `format` names, or else the one with the most wanted columns."""
    sheets = {sheet.title: sheet for sheet in _open_workbook(file, saved_values=True).worksheets}
    if format.sheet is not None and format.sheet not in sheets:
        raise InputError(f"{file.path} has no sheet {format.sheet!r}. {suggest(format.sheet, sheets)}")

    headers = {}  # each sheet's best header
    heights = {}
    for title in [format.sheet] if format.sheet is not None else sheets:
        if top_rows := list(islice(_read_grid(file, sheets[title]), MAX_TITLE_LINES + 1)):
            headers[title] = best_header(top_rows, wanted)
            heights[title] = len(top_rows)
    if not headers:
        raise InputError(f"{file.path} is empty.")
    most_names = max(header.score.wanted_names for header in headers.values())
    titles = [title for title in headers if format.columns or headers[title].score.wanted_names == most_names]
    if len(titles) > 1 and (most_names or format.columns):
        raise InputError(f"{file.path}: the sheets {', '.join(titles)} all fit. Choose with FILE#SHEET, or --sheet.")

    title = max(titles, key=lambda title: (headers[title].score.is_plausible, heights[title]))  # not a cover note
    grid = _read_grid(file, sheets[title])
    start = 0 if format.columns else headers[title].line
    header = format.columns
    if not header:
        first_row = next(grid)
        if first_row[0] < start:
            log_skipped_title(file.path, start)
        header = headers[title].names(next(row for line, row in chain([first_row], grid) if line == start))
    used_columns = find_wanted_columns(f"{file.path}, line {start or 1}", header, wanted).values()
    _require_saved_values(file, sheets[title], start + 1, set(used_columns or range(len(header))))
    if wanted.keeps_bad_rows:
        grid = _with_empty_rows(grid, start + 1)
    padded = ((line, row + [""] * (len(header) - len(row))) for line, row in grid)
    hint = "Give every column a name, or clear the cells beside the table."
    rows = grid_rows(file.path, start or 1, header, padded, wanted, hint)
    return Table(rows, header, header_line=start or 1, sheet=title if len(headers) > 1 else None)


def _open_workbook(file: TextFile, saved_values: bool) -> Any:
    """Open a workbook in which a cell with a formula gives either its saved value or the formula."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles and extensions, which are unused.
            return openpyxl.load_workbook(io.BytesIO(file.read_bytes()), read_only=True, data_only=saved_values)
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise _workbook_error(file, error) from None


def _require_saved_values(file: TextFile, sheet: Any, first_line: int, columns: set[int]) -> None:
    """Raise InputError for a formula in `columns` that no spreadsheet program has computed, as in a script's output."""
    try:
        with sheet._get_source() as source:
            if not _FORMULA.search(source.read()):
                return
        formulas = _open_workbook(file, saved_values=False)[sheet.title]
        formulas.reset_dimensions()
        rows = zip(formulas.iter_rows(first_line), sheet.iter_rows(first_line), strict=True)
        pairs = (pair for row in rows for pair in zip(*row, strict=True) if pair[0].data_type == "f")
        results = {cell.coordinate: saved for cell, saved in pairs if cell.column - 1 in columns}
        needs_recalculation = b'fullCalcOnLoad="1"' in sheet.parent._archive.read("xl/workbook.xml")
    except Exception as error:
        raise _workbook_error(file, error) from None
    unsaved = [name for name, saved in results.items() if saved.value is None and saved.data_type != "str"]
    if needs_recalculation and all(saved.value == 0 for saved in results.values()):
        unsaved = list(results)  # XlsxWriter, which pandas uses, saves 0 for every formula.
    if unsaved:
        others = f", like {len(unsaved) - 1:,} more" if len(unsaved) > 1 else ""
        raise InputError(
            f"{file.path}: cell {unsaved[0]} of the sheet {sheet.title!r} has a formula with no saved value{others}. "
            "Open the workbook in Excel or LibreOffice, recalculate it and save it, or replace the formulas by values."
        )


def _read_grid(file: TextFile, sheet: Any) -> Grid:
    """Yield a sheet's non-empty rows. A cell that is merged downwards is repeated in each row that it covers."""
    sheet.reset_dimensions()  # Some writers declare too few rows, and openpyxl would stop there.
    above: dict[int, str] = {}  # the latest text in each column
    try:
        merged = _find_merged_cells(sheet)
        for line, row in enumerate(sheet.iter_rows(), 1):
            texts = dict(enumerate(map(_display_text, row)))
            merged_columns = merged.get(line, [])
            above |= {column: text for column, text in texts.items() if text or column not in merged_columns}
            if any(texts.values()):
                texts |= {column: above.get(column, "") for column in merged_columns}
            cells = [texts.get(column, "") for column in range(max(texts, default=-1) + 1)]
            if width := filled_width(cells):
                yield line, cells[:width]
    except Exception as error:
        raise _workbook_error(file, error) from None


def _with_empty_rows(grid: Grid, next_line: int) -> Grid:
    for line, row in grid:
        yield from ((empty_line, []) for empty_line in range(next_line, line))
        yield line, row
        next_line = line + 1


def _find_merged_cells(sheet: Any) -> dict[int, list[int]]:
    """Map each line to the columns that continue a merged cell above. Read-only openpyxl does not report merges."""
    from openpyxl.utils import column_index_from_string

    merged: dict[int, list[int]] = {}
    with sheet._get_source() as source:
        for letters, first, last in _MERGED_RANGE.findall(source.read()):
            for line in range(int(first) + 1, int(last) + 1):
                merged.setdefault(line, []).append(column_index_from_string(letters.decode()) - 1)
    return merged


def _display_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if digits := _FIXED_DIGITS.fullmatch(cell.number_format or ""):
            return f"{value:0{len(digits[0])}.{len(digits[2] or '')}f}"
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else str(value)


def _workbook_error(file: TextFile, error: Exception) -> InputError:
    return InputError(f"{file.path} is not an .xlsx workbook that can be read ({error}). Save it again, or as CSV.")
