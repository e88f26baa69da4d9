"""What every kind of table is read into, and how a template's names find their columns."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from spanloom.errors import InputError, suggest
from spanloom.readers.files import known_encoding
from spanloom.settings import Settings

_INNER_SPACE = "\u202f"


class TableFormat(Settings):
    """Each of these is found from the file unless it is given."""

    encoding: str | None = None
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    quoting: Literal["auto", "none", "csv"] = "auto"
    columns: list[str] | None = None  # for a file with no header
    sheet: str | None = None
    conll: bool | None = None  # a word to a line

    @field_validator("delimiter", mode="before")
    @classmethod
    def _named_tab(cls, delimiter: Any) -> Any:
        if delimiter in ('"', "\n", "\r"):
            raise ValueError("a quote or a line end can't be the delimiter.")
        return "\t" if delimiter in ("tab", "\\t") else delimiter

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        return encoding and known_encoding(encoding)


class Row(NamedTuple):
    fields: dict[str, str]  # the columns that were asked for, under the names by which they were
    cells: dict[str, Any]  # the whole row, under the file's own names
    path: Path
    line: int
    original: Sequence[str] | str  # the cells in order, or the JSON text: for writing the row back unchanged
    lists: Mapping[str, list[str]] = MappingProxyType({})  # those of `Wanted.lists` that hold several values
    unit: str = "line"  # or "row", in a file that has no lines to count
    word_lines: frozenset[int] = frozenset()  # in CoNLL, whose `original` is lines: those that hold a word

    @property
    def place(self) -> str:
        return f"{self.path}, {self.unit} {self.line}"


@dataclass(frozen=True)
class Table:
    rows: Iterator[Row]
    header: list[str] | None = None  # None for JSON
    delimiter: str = ""
    quoted: bool = True
    by_word: bool = False


@dataclass(frozen=True)
class Wanted:
    """The columns to read. A file may lack the `optional` ones, as test sets lack their labels."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    lists: Sequence[str] = ()  # those among them whose cell may be a list
    words: Sequence[str] = ()  # those whose cell may be a list that stands for its items with spaces between them
    hints: Sequence[str] = ()  # columns that are not read, but help to find the header

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.required, *self.optional]))


def clean(cell: str) -> str:
    """A cell as it was meant: no spaces around it, and one spelling for spaces, line ends and accents."""
    return unicodedata.normalize("NFC", cell.strip().replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " "))


def joined_words(words: Iterable[str]) -> str:
    """A space within a word, as in "10 000", becomes one that `word_spans` does not part at."""
    return " ".join(re.sub(r"[ \t\r\n]+", _INNER_SPACE, word) or "\ufffd" for word in words)


def word_spans(text: str) -> list[tuple[int, int]]:
    return [found.span() for found in re.finditer(r"[^ \t\r\n]+", text)]


@lru_cache(4096)
def folded(name: str) -> str:
    """A column's name without regard to case, or to spaces, hyphens and underscores between its words."""
    visible = "".join(c for c in unicodedata.normalize("NFKC", name) if unicodedata.category(c) != "Cf")
    return re.sub(r"[\s_-]+", " ", visible).strip().casefold()


def matching(name: str, columns: Sequence[str]) -> list[int]:
    """Where `name` stands among `columns`. The exact spelling wins over others."""
    exact = [index for index, column in enumerate(columns) if column.strip() == name]
    return exact or [index for index, column in enumerate(columns) if folded(column) == folded(name)]


def missing_column(place: str, name: str, columns: Iterable[str]) -> InputError:
    names = [column.strip()[:40] for column in columns if column.strip()]
    advice = " If the file has a word to a line, set `predicts: tags`." if name in ("words", "tags") else ""
    return InputError(f"{place}: there is no column {name!r}. {suggest(name, names)}".strip() + advice)
