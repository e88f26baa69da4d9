"""Turns the rows of a table into records: the inputs, targets and references of a task, as text."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from spanloom.errors import quote, suggest
from spanloom.readers.rows import ColumnSpec, Row, clean_cell, missing_column_error
from spanloom.tasks.explanations import join_explanations
from spanloom.tasks.labels import Labels
from spanloom.tasks.outputs.base import render_all
from spanloom.tasks.settings import TaskSettings, Templates
from spanloom.tasks.template import Template, Text

_MAX_VALUES_TO_SUGGEST = 1000


class Record(NamedTuple):
    input: Text
    target: str  # the full text that the model should write, or "" if that is not known
    references: list[str]  # the correct answers, without explanations; an unlabelled row has none
    explanations: list[str]
    group: str | None  # the row's `group_by` value
    cells: dict[str, Any]
    location: str  # the file and line
    is_trained: bool = True
    is_scored: bool = True


class RecordMaker:
    """Applies a task's `where` filter, templates and labels to rows."""

    def __init__(self, settings: TaskSettings) -> None:
        self._settings = settings
        self._labels = Labels(settings.labels or [])
        self._input = Template(settings.input)
        self._target = Template(settings.target)
        self._candidate = Template(settings.candidate) if settings.candidate else None
        self._references = _parse_templates(settings.references)
        self._explanations = _parse_templates(settings.explanation)
        self._list_columns = [name for template in self._references + self._explanations for name in template.fields]
        where = settings.where or {}
        self._allowed_values = {column: {clean_cell(value).casefold() for value in where[column]} for column in where}
        self._seen_values: dict[str, set[str]] = {column: set() for column in where}

    def column_spec(self, labels_optional: bool) -> ColumnSpec:
        """Return the columns that the task reads."""
        columns = [*self._input.fields, *self._allowed_values, *filter(None, [self._settings.group_by])]
        columns += self._candidate.fields if self._candidate else []
        answers = self._target.fields + self._list_columns
        lists = self._list_columns + (self._target.fields if self._settings.output.target_is_list else [])
        words = self._input.fields + self._target.fields if self._settings.output.per_word else []
        required, optional = (columns, answers) if labels_optional else (columns + answers, [])
        return ColumnSpec(required, optional, lists, words)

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

    def records(self, row: Row) -> Iterator[Record]:
        """Yield the row's record. With `train_on_references`, each further reference gets one too."""
        target = self._settings.output.read_target(row, self._input, self._target, self._labels)
        for column in self._list_columns:
            if target and column not in row.fields:  # Only an unlabelled row may lack these columns.
                raise missing_column_error(row.location, column, row.cells)
        alternatives = (self._labels.target(text, row) for text in render_all(self._references, row))
        references = list(dict.fromkeys(filter(None, [target, *alternatives]))) if target else []
        explanations = list(render_all(self._explanations, row))
        group = (row.fields[self._settings.group_by] or None) if self._settings.group_by else None
        record = Record(self._input.render(row.fields), "", references, explanations, group, row.cells, row.location)
        if self._candidate:
            # If the candidate is wrong, what the model should write is not known, so the row can only be scored.
            candidate = self._candidate.render(row.fields).string.strip()
            yield record._replace(target=candidate, is_trained=target == self._settings.label_names[1])
        elif references:
            for index, text in enumerate(references if self._settings.train_on_references else references[:1]):
                yield record._replace(target=join_explanations(text, explanations[:1]), is_scored=index == 0)
        else:
            yield record


def _parse_templates(sources: Templates | None) -> list[Template]:
    return [Template(source) for source in ([sources] if isinstance(sources, str) else sources or [])]
