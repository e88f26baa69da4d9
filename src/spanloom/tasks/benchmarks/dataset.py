"""What is known about a data set."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from spanloom.errors import InputError
from spanloom.readers.files import TextFile
from spanloom.readers.objects import object_row
from spanloom.readers.rows import Row, TableFormat, Wanted, folded
from spanloom.readers.tables import read_table

Cells = dict[str, Any]


class Copy(NamedTuple):
    """One way in which a split can lie in the data folder. All of its files, which may be globs, must be there."""

    files: Sequence[str]
    note: str = ""  # for a copy that is not the real split: how it differs. It is reported with every score.


class Published(NamedTuple):
    """A file from the publisher. A zip archive's files are put into the folder `place`."""

    url: str
    place: str
    sha256: str


class OnHub(NamedTuple):
    """Parquet files in a repository on the hub. They are put into `folder` as they lie there."""

    repository: str
    pattern: str
    folder: str
    revision: str | None = None

    @property
    def copy(self) -> Copy:
        return Copy([f"{self.folder}/{self.pattern}"])


class ModelSource(NamedTuple):
    """Where a split is found. The first copy that is there is read."""

    copies: Sequence[Copy]
    published: Sequence[Published]  # together they make the first copy
    hub: OnHub

    @property
    def layouts(self) -> list[Copy]:
        """The real split in any form comes before a stand-in."""
        return sorted([*self.copies, self.hub.copy], key=lambda copy: bool(copy.note))


class Tables(NamedTuple):
    """Reads files as tables. The benchmarks' own need no settings; a user's bring theirs."""

    formats: Mapping[TextFile, TableFormat] = MappingProxyType({})
    likely_columns: Sequence[str] = ()

    def __call__(self, files: Sequence[TextFile], columns: list[str] | None = None) -> Iterator[Row]:
        for file in files:
            # No benchmark's TSV quotes its cells, and several have quotes that would seem to.
            format = self.formats.get(file) or TableFormat(quoting="none" if file.suffix == ".tsv" else "auto")
            format = format.model_copy(update={"columns": format.columns or columns})
            yield from read_table(file, Wanted([], hints=self.likely_columns), format).rows


def renamed(**names: str) -> Callable[[Cells], Iterable[Cells]]:
    """Gives each column `new="Old"` its name on the hub, in the layouts that have the old one."""
    return lambda cells: [cells | {new: cells[old] for new, old in names.items() if old in cells}]


@dataclass(frozen=True)
class Dataset:
    title: str  # with its authors
    splits: Mapping[str, ModelSource]
    convert: Callable[[Cells], Iterable[Cells]] = lambda cells: [cells]  # a row of any layout to the common rows
    read: Callable[[Sequence[TextFile], Tables], Iterable[Row]] = lambda files, tables: tables(files)
    divide: Callable[[Iterable[Row], str, int], Iterable[Row]] | None = None  # if all splits share one file

    def rows(self, files: Sequence[TextFile], wanted: Wanted, split: str, seed: int) -> Iterator[Row]:
        rows = self.read(files, Tables())
        for row in self.divide(rows, split, seed) if self.divide else rows:
            for cells in self._converted(row, row.cells):
                yield object_row(cells, wanted, row.path, row.line, row.unit)

    def own_rows(self, formats: Mapping[TextFile, TableFormat], wanted: Wanted) -> Iterator[Row]:
        """Of a user's files in one of the data set's layouts, with any further columns, and names in any case."""
        for row in self.read(list(formats), Tables(formats, list(wanted))):
            plain = {folded(name).replace(" ", "_"): value for name, value in row.cells.items()}
            for cells in self._converted(row, plain | row.cells):
                yield object_row(row.cells | cells, wanted, row.path, row.line, row.unit)

    def _converted(self, row: Row, cells: Cells) -> list[Cells]:
        try:
            return list(self.convert(cells))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else f"a value is not of its kind ({error})"
            raise InputError(f"{row.place} is not a row of {self.title}: {fault}.") from None
