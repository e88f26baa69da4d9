"""From a table's rows to inputs, targets and references as text."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from spanloom.errors import quote, suggest
from spanloom.readers.rows import ColumnSpec, Row, clean_cell, missing_column_error
from spanloom.tasks.explanations import join_explanations
from spanloom.tasks.labels import Labels
from spanloom.tasks.outputs.base import render_all
from spanloom.tasks.settings import TaskSettings, Templates
from spanloom.tasks.template import Template, Text

_VALUES_TO_SUGGEST = 1000


class Record(NamedTuple):
    input: Text
    target: str  # all that the model should write; empty if that is not known
    references: list[str]  # the right answers, without explanations; none in a row without a label
    explanations: list[str]
    group: str | None  # the row's `group_by` value
    cells: dict[str, Any]
    location: str  # its file and line
    is_trained: bool = True
    is_scored: bool = True


class RecordMaker:
    """Applies a task's filter, templates and labels."""

    def __init__(self, settings: TaskSettings) -> None:
        self._settings, self._labels = settings, Labels(settings.labels or [])
        self._input, self._target = Template(settings.input), Template(settings.target)
        self._candidate = Template(settings.candidate) if settings.candidate else None
        self._references, self._explanations = _templates(settings.references), _templates(settings.explanation)
        self._where = {
            column: {clean_cell(x).casefold() for x in values} for column, values in (settings.where or {}).items()
        }
        self._seen: dict[str, set[str]] = {column: set() for column in self._where}
        self._lists = [name for template in (*self._references, *self._explanations) for name in template.fields]

    def wanted(self, may_be_unlabelled: bool) -> ColumnSpec:
        columns = [*self._input.fields, *self._where, *filter(None, [self._settings.group_by])]
        columns += self._candidate.fields if self._candidate else []
        answers, lists = [*self._target.fields, *self._lists], self._lists
        lists = [*lists, *self._target.fields] if self._settings.output.target_is_list else lists
        words = [*self._input.fields, *self._target.fields] if self._settings.output.per_word else []
        required, optional = (columns, answers) if may_be_unlabelled else (columns + answers, [])
        return ColumnSpec(required, optional, lists, words)

    def keeps(self, row: Row) -> bool:
        values = {column: row.fields[column].casefold() for column in self._where}
        for column, value in values.items():
            if len(self._seen[column]) < _VALUES_TO_SUGGEST or value in self._where[column]:
                self._seen[column].add(value)
        return all(value in self._where[column] for column, value in values.items())

    def unmatched(self) -> list[str]:
        """A sentence for each value of `where` that no row so far has had."""
        absent = (
            (column, value) for column, values in self._where.items() for value in sorted(values - self._seen[column])
        )
        return [
            f"no row has {quote(x)} as its {column!r}. {suggest(x, sorted(self._seen[column]), 8)}"
            for column, x in absent
        ]

    def lacking_column(self, row: Row) -> str:
        """Why a row has no target."""
        return next((name for name in self._target.fields if not row.fields.get(name)), self._target.fields[0])

    def records(self, row: Row) -> Iterator[Record]:
        """The row's record; and one more for each further reference, if those are trained on."""
        target = self._settings.output.read_target(row, self._input, self._target, self._labels)
        for name in (name for name in self._lists if target and name not in row.fields):
            raise missing_column_error(
                row.location, name, row.cells
            )  # Only a row without its label may lack these too.
        others = (self._labels.target(text, row) for text in render_all(self._references, row))
        references = list(dict.fromkeys(filter(None, [target, *others]))) if target else []
        explanations = list(render_all(self._explanations, row))
        group = row.fields[self._settings.group_by] or None if self._settings.group_by else None
        record = Record(self._input.render(row.fields), "", references, explanations, group, row.cells, row.location)
        if self._candidate:
            # Where the candidate is wrong, what the model should have written is not known.
            written = self._candidate.render(row.fields).string.strip()
            yield record._replace(target=written, is_trained=target == self._settings.label_names[1])
            return
        for number, text in enumerate(references[: None if self._settings.train_on_references else 1]):
            yield record._replace(target=join_explanations(text, explanations[:1]), is_scored=not number)
        if not references:
            yield record


def _templates(sources: Templates | None) -> list[Template]:
    return [Template(source) for source in ([sources] if isinstance(sources, str) else sources or [])]
