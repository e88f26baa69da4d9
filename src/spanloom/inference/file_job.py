"""Predicts for a file a chunk at a time, so that memory does not grow with the file."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from spanloom.devices.hardware import return_free_memory
from spanloom.errors import InputError
from spanloom.inference.chunks import ChunkLimits, chunks_as_they_come, full_chunks
from spanloom.inference.file_input import FileInput
from spanloom.inference.rows import RowPredictor, RowRequest, RowResult
from spanloom.inference.tally import Tally
from spanloom.inference.word_checks import warn_of_unsplit_words
from spanloom.progress import Bar
from spanloom.readers.rows import Row, Table
from spanloom.readers.tables import append_columns
from spanloom.storage.files import json_line

# A chunk is also the work that a killed job loses, and generating takes longer than classifying.
ENCODER_CHUNK = ChunkLimits(rows=4096, characters=2**21)
GENERATOR_CHUNK = ChunkLimits(rows=1024, characters=2**19)


class Predictions(NamedTuple):
    outputs: list[Any]  # texts; with `n_best`, lists of texts; or, for spans, what JSON can hold
    probabilities: list[dict[str, float]]  # one for each output, or an empty list if no labels were compared

    @classmethod
    def of(cls, results: Sequence[RowResult]) -> "Predictions":
        has_probabilities = any(result.probabilities is not None for result in results)
        probabilities = [result.probabilities or {} for result in results] if has_probabilities else []
        return cls([list(result.n_best) or result.output for result in results], probabilities)


class FileJob:
    """One request for all rows of one file."""

    def __init__(self, predictor: RowPredictor, source: FileInput, request: RowRequest, probabilities: bool) -> None:
        """`probabilities` says whether the user has asked for them. A table gets those of labels in any case."""
        self.predictor = predictor
        self.source = source
        self.request = request
        self.tally = Tally(request.prompt, predictor.chooser.generates)
        self.gives_spans = predictor.chooser.gives_spans(request.prompt)
        self._shows_probabilities = probabilities
        self._lists_candidates = probabilities and not request.labels  # for each [MASK], so they vary by row
        self.new_columns = ["prediction"]
        self.new_columns += [f"prediction:{rank}" for rank in range(2, (request.generation.n_best or 1) + 1)]
        self.new_columns += ["probabilities"] * self._lists_candidates
        self.probability_columns = [f"probability:{label}" for label in request.labels]
        self.new_columns += self.probability_columns

    def new_cells(self, result: RowResult) -> list[Any]:
        """Return a value for each of `new_columns`. A row that the model did not see has None for a probability."""
        probabilities = {label: round(value, 6) for label, value in (result.probabilities or {}).items()}
        cells = list(result.n_best or [result.output])
        return cells + ([probabilities] if self._lists_candidates else [*map(probabilities.get, self.request.labels)])

    def printed(self) -> Iterator[tuple[list[RowResult], list[str]]]:
        """Yield each chunk's results, with the lines to print for it."""
        table = self.source.read()
        is_table = not (self.source.is_lines or self.gives_spans)
        previous = None
        for rows, results in self.run(table, adds_columns=is_table):
            if is_table:
                values = ([as_cell(value) for value in self.new_cells(result)] for result in results)
                yield results, list(append_columns(table, rows, self.new_columns, values, after=previous))
            else:
                yield results, list(map(self._line, results))
            previous = rows[-1]
        if is_table and previous is None:
            yield [], list(append_columns(table, [], self.new_columns, []))

    def run(self, table: Table, adds_columns: bool, skip: int = 0) -> Iterator[tuple[list[Row], list[RowResult]]]:
        """Yield the chunks of rows after the first `skip`, with their results. Warn of all problems at the end."""
        is_live = self.source.file.lines_at_hand is not None
        limits = GENERATOR_CHUNK if self.predictor.chooser.generates else ENCODER_CHUNK
        checks_words = self.request.prompt.output.per_word and not table.is_conll  # CoNLL says what its words are.
        position = max((row.line for row in islice(table.rows, skip)), default=0)
        with self.predictor.progress.bar("predict", self.source.length, position) as bar:
            for rows in (chunks_as_they_come if is_live else full_chunks)(table.rows, limits):
                if adds_columns:
                    self._check_new_columns(rows)
                if checks_words:
                    checks_words = not warn_of_unsplit_words(text for row in rows for text in row.fields.values())
                self.tally.add_rows(rows)
                if not is_live:  # A pipe's first chunk may be a single row, which says little of the rest.
                    self._check_is_readable()
                results = self.predictor.predict(
                    list(map(self.source.fields, rows)), self.request, partial(self._report, bar, rows)
                )
                self.tally.add(results)
                if not is_live:
                    self.tally.check_masks()
                self._report(bar, rows, len(rows))
                yield rows, results
                if self.tally.counts["rows"] % limits.rows < len(rows):  # not after each line of a pipe
                    return_free_memory()
        self._check_is_readable()
        self.tally.warn()

    def _report(self, bar: Bar, rows: list[Row], done: int) -> None:
        line = rows[max(done, 1) - 1].line
        bar(min(line, self.source.length or line))

    def _check_is_readable(self) -> None:
        if self.tally.counts["unreadable"] and not self.tally.counts["readable"]:
            raise self.source.error(self.tally.first_problem)

    def _check_new_columns(self, rows: list[Row]) -> None:
        for name in set(self.new_columns).intersection(name for row in rows for name in row.cells):
            path = self.source.file.path
            raise InputError(f"{path} has a column {name!r} already. Rename it, so that both are kept.")

    def _line(self, result: RowResult) -> str:
        if not isinstance(result.output, str):
            return json_line(result.output)
        cells = list(result.n_best or [result.output])
        if self._shows_probabilities:
            cells += [f"{label}={value:.6f}" for label, value in (result.probabilities or {}).items()]
        return "\t".join(" ".join(cell.splitlines()) for cell in cells)


def as_cell(value: Any) -> Any:
    """Return what a table's cell can hold: a list or an object becomes its JSON, and None is empty."""
    if value is None:
        return ""
    return json_line(value) if isinstance(value, list | dict) else value
