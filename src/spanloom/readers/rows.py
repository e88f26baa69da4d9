"""The types that every table reader takes and returns, and the rules for cleaning cells and matching column names."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field, field_validator

from spanloom.errors import InputError, suggest
from spanloom.readers.files import check_encoding
from spanloom.settings import Free, Settings


class TableFormat(Settings):
    """A task's `format` section. Whatever is left unset is detected from the file."""

    encoding: Free[Annotated[str | None, AfterValidator(lambda name: name and check_encoding(name))]] = None
    delimiter: Free[Annotated[str, Field(min_length=1, max_length=1)] | None] = None
    quoting: Free[Literal["auto", "none", "csv"]] = "auto"
    columns: Free[list[str] | None] = None  # the column names of a file with no header
    sheet: Free[str | None] = None
    conll: Free[bool | None] = None  # whether the file has one word on each line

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


@dataclass(frozen=True)
class ColumnSpec:
    """The columns to read from a table. Iterating gives the name of each required or optional column once."""

    required: Sequence[str]
    optional: Sequence[str] = ()  # A file may lack these, as test sets lack their labels.
    lists: Sequence[str] = ()  # columns whose cells may be lists, which go into `Row.lists`
    words: Sequence[str] = ()  # columns whose cells may be lists of words, which are joined with spaces
    hints: Sequence[str] = ()  # columns that are not read, but help to find the header

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.required, *self.optional]))


def clean_cell(cell: str) -> str:
    """Strip a cell, and normalize its line endings, no-break spaces and accents (NFC)."""
    return unicodedata.normalize("NFC", cell.strip().replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " "))


def join_words(words: Iterable[str]) -> str:
    """Join words with spaces. A space inside one, as in "10 000", becomes U+202F, where `word_spans` does not split."""
    return " ".join(re.sub(r"[ \t\r\n]+", "\u202f", word) or "\ufffd" for word in words)


def word_spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in re.finditer(r"[^ \t\r\n]+", text)]


@lru_cache(4096)
def fold_name(name: str) -> str:
    """Normalize a column name, so that case, invisible characters and the separators of its words don't matter."""
    visible = "".join(c for c in unicodedata.normalize("NFKC", name) if unicodedata.category(c) != "Cf")
    return re.sub(r"[\s_-]+", " ", visible).strip().casefold()


def find_columns(name: str, columns: Sequence[str]) -> list[int]:
    """Return the indices of the columns called `name`. Other spellings count only if there is no exact match."""
    exact = [index for index, column in enumerate(columns) if column.strip() == name]
    return exact or [index for index, column in enumerate(columns) if fold_name(column) == fold_name(name)]


def missing_column_error(location: str, name: str, columns: Iterable[str]) -> InputError:
    names = [column.strip()[:40] for column in columns if column.strip()]
    hint = " If the file has one word on each line, set `predicts: tags`." if name in ("words", "tags") else ""
    return InputError(f"{location}: there is no column {name!r}. {suggest(name, names)}".strip() + hint)
