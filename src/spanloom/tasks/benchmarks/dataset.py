"""The description of a public data set: where each split's files are, and how to read them as rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spanloom.errors import InputError
from spanloom.readers.files import TextFile
from spanloom.readers.objects import object_row
from spanloom.readers.rows import ColumnSpec, Row, TableFormat, fold_name
from spanloom.readers.tables import read_table

Cells = dict[str, Any]  # A row's values by column name.


class FileLayout(NamedTuple):
    """One set of files that can hold a split. All the paths in this module are relative to the data folder."""

    globs: Sequence[str]  # Every one must match.
    note: str = ""  # For a stand-in, how it differs from the real split. It is reported with every score.


class Download(NamedTuple):
    """A file from the data set's publisher."""

    url: str
    path: str  # Where it is saved. A .zip is unpacked into this path's folder, and contains this file.
    sha256: str


class HubFiles(NamedTuple):
    """Parquet files in a Hugging Face repository. They are saved under `folder`, with their paths in the repository."""

    repository: str
    pattern: str
    folder: str
    revision: str | None = None


class SplitSource(NamedTuple):
    """The ways to get one split of a data set."""

    hub: HubFiles
    downloads: Sequence[Download] = ()  # Together they make up the split.
    other_layouts: Sequence[FileLayout] = ()  # These are read if present, but never downloaded.

    @property
    def layouts(self) -> list[FileLayout]:
        """Return the layouts in order of preference. The real split in any form comes before a stand-in."""
        published = [FileLayout([download.path for download in self.downloads])] if self.downloads else []
        layouts = [*published, *self.other_layouts, FileLayout([f"{self.hub.folder}/{self.hub.pattern}"])]
        return sorted(layouts, key=lambda layout: bool(layout.note))


class TableReader(NamedTuple):
    """Reads files as tables. A benchmark's files need no format settings, but a user's files come with theirs."""

    formats: Mapping[TextFile, TableFormat]
    likely_columns: Sequence[str] = ()

    def __call__(self, files: Sequence[TextFile], columns: list[str] | None = None) -> Iterator[Row]:
        for file in files:
            # No benchmark's TSV quotes its cells, and several contain quotes that would be misread as quoting.
            format = self.formats.get(file) or TableFormat(quoting="none" if file.suffix == ".tsv" else "auto")
            format = format.model_copy(update={"columns": format.columns or columns})
            yield from read_table(file, ColumnSpec([], hints=self.likely_columns), format).rows


@dataclass(frozen=True)
class Dataset:
    title: str  # Includes the citation.
    splits: Mapping[str, SplitSource]
    convert: Callable[[Cells], Iterable[Cells]] = lambda cells: [cells]  # From a row of any layout to standard rows.
    read: Callable[[Sequence[TextFile], TableReader], Iterable[Row]] = lambda files, read_tables: read_tables(files)
    aliases: Mapping[str, str] = field(default_factory=dict)  # From a column's name on the hub to its other name.
    select_split: Callable[[Iterable[Row], str, int], Iterable[Row]] | None = None  # If all splits share one file.
    convert_for_spans: Callable[[Cells], Iterable[Cells]] | None = None  # If `convert` changes the text.

    def rows(self, files: Sequence[TextFile], wanted: ColumnSpec, split: str, seed: int) -> Iterator[Row]:
        """Yield the standard rows of a split, from the data set's own files."""
        rows = self.read(files, TableReader({}))
        for row in self.select_split(rows, split, seed) if self.select_split else rows:
            for cells in self._convert_row(row, row.cells):
                yield object_row(cells, wanted, row.path, row.line, row.unit)

    def rows_from_user_files(self, formats: Mapping[TextFile, TableFormat], wanted: ColumnSpec) -> Iterator[Row]:
        """Read a user's files in one of the data set's layouts. Extra columns are kept, and names can have any case."""
        for row in self.read(list(formats), TableReader(formats, list(wanted))):
            snake_case = {fold_name(name).replace(" ", "_"): value for name, value in row.cells.items()}
            for cells in self._convert_row(row, snake_case | row.cells):
                yield object_row(row.cells | cells, wanted, row.path, row.line, row.unit)

    def _convert_row(self, row: Row, cells: Cells) -> list[Cells]:
        cells = cells | {name: cells[alias] for name, alias in self.aliases.items() if alias in cells}
        try:
            return list(self.convert(cells))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else f"a value is invalid ({error})"
            raise InputError(f"{row.location} is not a row of {self.title}: {reason}.") from None
