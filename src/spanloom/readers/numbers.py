"""Reads numbers as people write them: with a decimal point or comma, grouped digits, a currency or a percent sign."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Literal, NamedTuple

DecimalMark = Literal["point", "comma"]
_OTHER_SIGNS = str.maketrans({"−": "-", "٫": ".", "٬": " ", "’": " ", "'": " ", "\u2009": " ", "\u202f": " "})
_CURRENCY = re.compile(
    r" ?([$€£¥₹₽₩₺₪₫円元원]|[A-Z]{1,2}\$|EUR|USD|GBP|CHF|JPY|CNY|INR|RUB|руб\.?|zł|Kč|kr\.?|Rs\.?) ?"
)
_NUMBERS = {
    name: re.compile(
        rf"([+-]?)(?=[{mark}]?\d)"
        rf"((?!0)\d{{1,3}}(?:[{group} ]\d\d)*(?:[{group} ]\d{{3}})+|\d*)"  # India groups all but the last three by two.
        rf"([{mark}]\d*)?([eE][+-]?\d{{1,2}})?( ?%)?"
    )
    for name, mark, group in (("point", ".", ","), ("comma", ",", "."))
}
_SUPERSCRIPTS = frozenset("⁰¹²³⁴⁵⁶⁷⁸⁹")  # Normalizing would turn 10² into 102.
_MAX_LENGTH = 40


class DecimalEvidence(NamedTuple):
    mark: DecimalMark | None  # None if no cell shows it, or if cells of both kinds occur
    ambiguous: list[str]  # the cells, such as 1,234, whose value depends on it


def read_number(cell: str, mark: DecimalMark | None = None) -> str | None:
    """Return the number as Python writes it, with the same digits, or None if the cell is no number.

    `mark` decides only the cells that can be read both ways. By default it is the point.
    """
    return _read_with(cell, mark or "point") or _read_with(cell, "point" if mark == "comma" else "comma")


def find_decimal_mark(cells: Iterable[str]) -> DecimalEvidence:
    """Infer a column's decimal mark from those of its cells that can be read in only one way."""
    marks: set[DecimalMark] = set()
    ambiguous = []
    for cell in cells:
        with_point = _read_with(cell, "point")
        with_comma = _read_with(cell, "comma")
        if with_point and with_comma and with_point != with_comma:
            ambiguous.append(cell)
        elif with_point != with_comma:
            marks.add("point" if with_point else "comma")
    return DecimalEvidence(marks.pop() if len(marks) == 1 else None, ambiguous)


def describe_readings(cell: str, setting: str) -> str:
    """Name both values of an ambiguous cell, each with the `setting` that selects it, such as `--decimal `."""
    with_point = f"{read_number(cell, 'point')} with a decimal point ({setting}point)"
    return f"{cell!r} is {with_point}, and {read_number(cell, 'comma')} with a decimal comma ({setting}comma)."


def _read_with(cell: str, mark: DecimalMark) -> str | None:
    if len(cell) > _MAX_LENGTH or not any(map(str.isdecimal, cell)) or not _SUPERSCRIPTS.isdisjoint(cell):
        return None
    cell = _CURRENCY.sub("", unicodedata.normalize("NFKC", cell).translate(_OTHER_SIGNS), count=1)
    cell = re.sub(r"^\((.*)\)$", r"-\1", re.sub("[.,][-–]$", "", cell))  # Accountants write (5) for -5, and 5,- for 5.
    match = _NUMBERS[mark].fullmatch(cell)
    if not match:
        return None
    sign, whole, fraction, exponent, percent = match.groups("")
    number = sign + re.sub("[., ]", "", whole) + fraction.replace(",", ".") + exponent
    return f"{Decimal(number).scaleb(-2):f}" if percent else number
