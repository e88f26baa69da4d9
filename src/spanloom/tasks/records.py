"""Turns the rows of a table into records: the inputs, targets and references of a task, as text."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from spanloom.errors import InputError, quote, suggest
from spanloom.readers.rows import ColumnSpec, Row, clean_cell, missing_column_error
from spanloom.tasks.answer import Answer as Answer
from spanloom.tasks.column_kinds import MISSING_NUMBERS
from spanloom.tasks.explanations import join_explanations
from spanloom.tasks.labels import Labels, Spelling
from spanloom.tasks.outputs.base import SpanColumns, SpanOutputType, render_all
from spanloom.tasks.settings import TaskSettings, Templates
from spanloom.tasks.template import Template, Text

_MAX_VALUES_TO_SUGGEST = 1000
_MAX_COUNTED_TARGETS = 50_000  # distinct values in a file
_MAX_LABEL_LENGTH = 200
MAX_REUSED_ANSWERS = 4096


class Record(NamedTuple):
    """One row of a task, as text. The fields after `input` are those of `Answer`, and where the row came from."""

    input: Text
    target: str
    references: list[str]
    explanations: list[str]
    group: str | None
    cells: dict[str, Any]
    location: str  # the file and line


class RecordMaker:
    """Applies a task's `where` filter, templates and labels to rows."""

    def __init__(self, settings: TaskSettings, spellings: Mapping[Path, Spelling]) -> None:
        self._settings = settings
        plain_labels = Labels(settings.labels or [], Spelling())
        self._labels = defaultdict(lambda: plain_labels, {path: Labels([], spellings[path]) for path in spellings})
        self._skips_missing_numbers = settings.skip_unlabelled and settings.needs_numbers
        self._counts_targets = settings.has_implicit_spelling and not spellings
        self.target_counts: defaultdict[Path, Counter[str]] = defaultdict(Counter)  # for `find_spellings`
        parse = partial(Template, strips_end=bool(settings.format.strip_end_token))
        self.input = parse(settings.input)
        self._target = parse(settings.target)
        self._candidate = parse(settings.candidate) if settings.candidate else None
        self._references = list(map(parse, _as_list(settings.references)))
        self._explanations = list(map(parse, _as_list(settings.explanation)))
        self._list_columns = [name for template in self._references + self._explanations for name in template.fields]
        where = settings.where or {}
        self._allowed_values = {column: {clean_cell(value).casefold() for value in where[column]} for column in where}
        self._seen_values: dict[str, set[str]] = {column: set() for column in where}
        self.has_filter = bool(where)
        self.empty_target = settings.output.empty_target
        # The answers to recent cells, which spare most rows of a classification task all work on their target.
        self._answers: dict[object, tuple[list[Answer], list[str]]] = {}
        self._path: Path | None = None  # the file of the latest row
        self._counts: Counter[str] = Counter()  # that file's entry in `target_counts`
        self._answer_columns = [*self._target.fields, *filter(None, [settings.group_by])]
        self._reuses_answers = not (self._list_columns or self._candidate or settings.output.per_word)
        self._span_output = settings.output if isinstance(settings.output, SpanOutputType) else None
        span_targets = self._target.fields + self._list_columns
        self._span_columns = SpanColumns(self.input.last_field, span_targets, settings.format.offsets)

    def column_spec(self, labels_optional: bool) -> ColumnSpec:
        """Return the columns that the task reads."""
        columns = [*self.input.fields, *self._allowed_values, *filter(None, [self._settings.group_by])]
        columns += self._candidate.fields if self._candidate else []
        answers = self._target.fields + self._list_columns
        if self._span_output:
            labels_optional |= self._span_output.target_is_list  # Some tools leave an empty list out.
            required, optional = (columns, answers) if labels_optional else (columns + answers, [])
            return ColumnSpec(required, optional, texts=self.input.fields, nested=answers, has_offsets=True)
        lists = self._list_columns + (self._target.fields if self._settings.output.target_is_list else [])
        words = self.input.fields + self._target.fields if self._settings.output.per_word else []
        required, optional = (columns, answers) if labels_optional else (columns + answers, [])
        return ColumnSpec(required, optional, lists, words, texts=self.input.fields)

    def passes_filter(self, row: Row) -> bool:
        """Return whether `where` keeps the row, and remember the row's values for `filter_warnings`."""
        values = {column: row.fields[column].casefold() for column in self._allowed_values}
        for column, value in values.items():
            if len(self._seen_values[column]) < _MAX_VALUES_TO_SUGGEST or value in self._allowed_values[column]:
                self._seen_values[column].add(value)
        return all(value in self._allowed_values[column] for column, value in values.items())

    def filter_warnings(self) -> list[str]:
        """Return a warning for each value of `where` that no row so far has had."""
        return [
            f"no row has {quote(value)} as its {column!r}. {suggest(value, sorted(seen), 8)}"
            for column, seen in self._seen_values.items()
            for value in sorted(self._allowed_values[column] - seen)
        ]

    def empty_target_column(self, row: Row) -> str:
        return next((name for name in self._target.fields if not row.fields.get(name)), self._target.fields[0])

    def answers(self, row: Row) -> list[Answer]:
        """Return the answer of each of the row's records. There are several only with `train_on_references`."""
        if self._span_output:
            return [self._span_answer(row, self._span_output)]
        if row.path is not self._path:  # Each file has its own spelling.
            self._path = row.path
            self._counts = self.target_counts[row.path]
            self._answers.clear()
        key = tuple(map(row.fields.get, self._answer_columns))
        found = self._answers.get(key) if self._reuses_answers and not row.lists else None
        if found is None:
            target = self._read_target(row)
            counted = self._settings.output.labels_in(target) if target and self._counts_targets else []
            found = list(self._make_answers(row, target)), [label[:_MAX_LABEL_LENGTH] for label in counted]
            if len(self._answers) >= MAX_REUSED_ANSWERS:
                self._answers.clear()
            if self._reuses_answers and not row.lists:
                self._answers[key] = found
        if len(self._counts) < _MAX_COUNTED_TARGETS:
            for label in found[1]:
                self._counts[label] += 1
        return found[0]

    def _span_answer(self, row: Row, output: SpanOutputType) -> Answer:
        try:
            answer = output.read_answer(row, self._span_columns, self._labels[row.path])
        except ValueError as error:
            raise InputError(f"{row.location}: {error}.") from None
        return answer._replace(group=self._group(row))

    def _group(self, row: Row) -> str | None:
        return (row.fields[self._settings.group_by] or None) if self._settings.group_by else None

    def _read_target(self, row: Row) -> str | None:
        target = self._settings.output.read_target(row, self.input, self._target, self._labels[row.path])
        return None if target and self._skips_missing_numbers and target.lower() in MISSING_NUMBERS else target

    def _make_answers(self, row: Row, target: str | None) -> Iterator[Answer]:
        if not target and all(name in row.fields for name in self._target.fields):
            target = self._settings.default_target
        for column in self._list_columns:
            if target and column not in row.fields:  # Only an unlabelled row may lack these columns.
                raise missing_column_error(row.location, column, row.cells)
        alternatives = (self._labels[row.path].target(text, row) for text in render_all(self._references, row))
        references = tuple(dict.fromkeys(filter(None, [target, *alternatives]))) if target else ()
        explanations = tuple(render_all(self._explanations, row))
        answer = Answer("", references, explanations, self._group(row))
        if self._candidate:
            # If the candidate is wrong, what the model should write is not known, so the row can only be scored.
            candidate = self._candidate.render(row.fields).string.strip()
            yield answer._replace(target=candidate, is_trained=target == self._settings.label_names[1])
        elif references:
            for index, text in enumerate(references if self._settings.train_on_references else references[:1]):
                yield answer._replace(target=join_explanations(text, explanations[:1]), is_scored=index == 0)
        else:
            yield answer


def _as_list(templates: Templates | None) -> list[str]:
    return [templates] if isinstance(templates, str) else templates or []
