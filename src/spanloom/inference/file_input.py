"""Reads the rows to predict for, from lines of text or from a table. Empty and unreadable rows keep their places."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

from spanloom.errors import InputError
from spanloom.inference.rows import Fields, RowPredictor, RowRequest, missing_fields_error
from spanloom.readers import conll, parquet
from spanloom.readers.bad_rows import mark_undecodable
from spanloom.readers.files import SAMPLE_BYTES, TextFile, find_one_file
from spanloom.readers.objects import original_text
from spanloom.readers.pipes import open_pipe
from spanloom.readers.rows import ColumnSpec, Row, Table, TableFormat, clean_cell, find_columns
from spanloom.readers.tables import detect_format, is_table, read_table

FileName = str | os.PathLike[str]


@contextmanager
def open_input(file: TextFile | FileName, encoding: str | None = None, whole: bool = False) -> Iterator[TextFile]:
    """Yield the file of that name, glob or URL. With `whole`, even a named pipe can be read more than once."""
    if isinstance(file, TextFile):
        yield file
        return
    path = find_one_file(file)
    if path.is_fifo():
        with path.open("rb", buffering=0) as pipe, open_pipe(pipe.fileno(), path, encoding, whole) as piped:
            yield piped
    else:
        yield TextFile(path, encoding)


class FileInput:
    """A file, and how it is read for a model and a request."""

    def __init__(self, file: TextFile, predictor: RowPredictor, request: RowRequest, raw: bool) -> None:
        chooser = predictor.chooser
        self.file = file = file.lenient()
        self.format = detect_format(file)
        self._prompt = request.prompt
        self._fields = request.template.fields
        self._gives_spans = chooser.gives_spans(request.prompt)
        self._has_template = bool(predictor.source.provenance.tasks) and not raw
        tags = chooser.classifier.labels if chooser.classifier else chooser.trained_labels
        may_be_conll = request.prompt.output.per_word and (file.suffix == ".tsv" or not is_table(file))
        self._is_conll = conll.looks_like_conll(file, tags) if may_be_conll else None
        has_columns = self._is_conll or is_table(file) or len(self._fields) != 1 or _has_header(file, self._fields[0])
        self.is_lines = not has_columns

    def read(self) -> Table:
        """Start reading. Lines of text are a table with one column, which is named after the template's field."""
        if self.is_lines:
            return Table(mark_undecodable(self._line_rows(), self.file), self._fields)
        words = self._fields if self._prompt.output.per_word else ()
        texts = self._fields if self._prompt.has_spans else ()
        columns = ColumnSpec(self._fields, words=words, texts=texts, has_offsets=self._prompt.has_spans)
        try:
            return read_table(self.file, replace(columns, keeps_bad_rows=True), TableFormat(conll=self._is_conll))
        except InputError as error:
            raise self.error(str(error)) from None

    def fields(self, row: Row) -> Fields:
        """Return what the model reads of a row. Offsets point into the text as the user wrote it."""
        if self._gives_spans and not row.problem:
            return {field: original_text(row, field) for field in self._fields}
        return row.fields

    def error(self, problem: str) -> InputError:
        """Return the error for a file that can't be read for this model, which says what the model needs."""
        if self.is_lines:
            return InputError(problem)
        if not self._has_template:
            names = " and ".join(f"`{field}`" for field in self._fields)
            columns = "columns" if len(self._fields) > 1 else "column"
            return InputError(f"{problem} With no template, a table's inputs are taken from its {columns} {names}.")
        if self.format or self._gives_spans:
            return InputError(f"{problem} The model's template is {self._prompt.input!r}.")
        return missing_fields_error(self._fields, "give a table with those columns", "--raw")

    @cached_property
    def length(self) -> int:
        """The number of lines, or of Parquet's rows. It is 0 for a pipe, and where that says nothing of the rows."""
        file = self.file
        if self.format == "parquet":
            return parquet.count_rows(file)
        if file.lines_at_hand or self.format == "xlsx" or file.suffix == ".json":
            return 0
        if not self.is_lines and file.first_character == "[":
            return 0
        count = 0
        block = b"\n"
        with file.open() as binary:
            for block in iter(partial(binary.read, SAMPLE_BYTES), b""):
                count += block.count(b"\n")
        return count + (not block.endswith(b"\n")) if count and b"\0" not in file.head else 0

    def _line_rows(self) -> Iterator[Row]:
        (field,) = self._fields
        for number, line in enumerate(self.file.row_lines(), 1):
            text = line.rstrip("\r\n")
            yield Row({field: clean_cell(text)}, {field: text}, self.file.path, number, [text])


def _has_header(file: TextFile, field: str) -> bool:
    """Return whether a file without a suffix, such as standard input, starts like a table with the column `field`."""
    first_line = next(file.lines(), "")
    cells = re.split("[,;\t]", first_line.replace('"', ""))
    is_json = first_line.startswith('{"') and f'"{field}"' in first_line
    return not file.suffix and (is_json or (len(cells) > 1 and bool(find_columns(field, cells))))
