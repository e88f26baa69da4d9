"""The types that every table reader takes and returns, and the rules for cleaning cells and matching column names."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field, field_validator

from spanloom.errors import InputError, suggest
from spanloom.readers.files import check_encoding
from spanloom.settings import Free, Settings

OffsetUnit = Literal["code_points", "utf16"]
BLANK_WORD = "\ufffd"  # stands for a word that is only whitespace, such as a no-break space


class TableFormat(Settings):
    """A task's `format` section. Whatever is left unset is detected from the file."""

    encoding: Free[Annotated[str | None, AfterValidator(lambda name: name and check_encoding(name))]] = None
    delimiter: Free[Annotated[str, Field(min_length=1, max_length=1)] | None] = None
    quoting: Free[Literal["auto", "none", "csv"]] = "auto"
    columns: Free[list[str] | None] = None  # the column names of a file with no header
    sheet: Free[str | None] = None
    conll: Free[bool | None] = None  # whether the file has one word on each line
    strip_end_token: Free[bool | None] = None  # whether to drop a </s> at the end of an input or a target
    decimal: Free[Literal["point", "comma"] | None] = None
    offsets: Free[OffsetUnit | None] = None  # what the offsets of entities count

    @field_validator("delimiter", mode="before")
    @classmethod
    def _parse_delimiter(cls, delimiter: Any) -> Any:
        if delimiter in ('"', "\n", "\r"):
            raise ValueError("a quote or a line end can't be the delimiter.")
        return "\t" if delimiter in ("tab", "\\t") else delimiter


class Row(NamedTuple):
    fields: dict[str, str]  # the wanted columns, cleaned, under the names that the caller used
    cells: dict[str, Any]  # all columns, under the file's names
    path: Path
    line: int
    original: Sequence[str] | str  # the cells, CoNLL lines or JSON text, for writing the row back unchanged
    lists: Mapping[str, list[str]] = MappingProxyType({})  # all items of those wanted columns that hold a list
    unit: str = "line"  # what `line` counts: "line", or "row" in a file without lines
    word_lines: frozenset[int] = frozenset()  # for CoNLL, the indices of the lines in `original` that hold a word
    word_rows: Sequence["Row"] = ()  # for a sentence that a table spreads over several rows, those rows
    problem: str = ""  # why the fields are empty, for a row that is only there because of `ColumnSpec.keeps_bad_rows`

    @property
    def location(self) -> str:
        return f"{self.path}, {self.unit} {self.line}"


@dataclass(frozen=True)
class Table:
    """A file's rows, and the layout in which to write them back."""

    rows: Iterator[Row]
    header: list[str] | None = None  # None for JSON and CoNLL
    delimiter: str = ","
    is_quoted: bool = True
    is_conll: bool = False
    header_line: int | None = None  # in a delimited file or a workbook
    sheet: str | None = None  # the one that was chosen, in a workbook with several


@dataclass(frozen=True)
class ColumnSpec:
    """The columns to read from a table. Iterating gives the name of each required or optional column once."""

    required: Sequence[str]
    optional: Sequence[str] = ()  # A file may lack these, as test sets lack their labels.
    lists: Sequence[str] = ()  # columns whose cells may be lists, which go into `Row.lists`
    words: Sequence[str] = ()  # columns whose cells may be lists of words, which are joined with spaces
    hints: Sequence[str] = ()  # columns that are not read, but help to find the header
    texts: Sequence[str] = ()  # columns whose cells may be lists in JSON, which are joined with spaces
    nested: Sequence[str] = ()  # columns that may hold any value, which the caller takes from `Row.cells`
    has_offsets: bool = False  # Offsets point into a cell, so `Row.cells` must have all of its characters.
    is_survey: bool = False  # The task is not known yet, so any column may be read, and may hold words to tag.
    keeps_bad_rows: bool = False  # An empty row is not skipped, and an unreadable one is no error.

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.required, *self.optional]))


def clean_cell(cell: str) -> str:
    """Strip a cell, and normalize its line endings, no-break spaces and accents (NFC)."""
    if cell.isascii() and "\r" not in cell:
        return cell.strip()
    return unicodedata.normalize("NFC", cell.strip().replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " "))


def join_words(words: Iterable[str]) -> str:
    """Join words with spaces. A space inside one, as in "10 000", becomes U+202F, where `word_spans` does not split."""
    return " ".join(re.sub(r"[ \t\r\n]+", "\u202f", word) or BLANK_WORD for word in words)


def word_spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in re.finditer(r"[^ \t\r\n]+", text)]


@lru_cache(2**14)
def fold_name(name: str) -> str:
    """Normalize a column name, so that case, invisible characters and the separators of its words don't matter."""
    visible = "".join(c for c in unicodedata.normalize("NFKC", name) if unicodedata.category(c) != "Cf")
    return re.sub(r"[\s_-]+", " ", visible).strip().casefold()


def find_columns(name: str, columns: Sequence[str]) -> list[int]:
    """Return the indices of the columns called `name`. Other spellings count only if there is no exact match."""
    return column_finder(columns)(name)


def column_finder(columns: Sequence[str]) -> Callable[[str], list[int]]:
    """Return `find_columns` for these columns. A call takes the same time however many there are."""
    by_folded_name: dict[str, list[int]] = {}
    for index, column in enumerate(columns):
        by_folded_name.setdefault(fold_name(column), []).append(index)

    def find(name: str) -> list[int]:
        similar = by_folded_name.get(fold_name(name), [])
        return [index for index in similar if columns[index].strip() == name] or similar

    return find


def missing_column_error(location: str, name: str, columns: Iterable[str]) -> InputError:
    names = [column.strip()[:40] for column in columns if column.strip()]
    hint = ""
    if name in ("words", "tags"):
        hint = " If the file has one word on each line and no header, set `format: {conll: true}`."
    return InputError(f"{location}: there is no column {name!r}. {suggest(name, names)}".strip() + hint)
