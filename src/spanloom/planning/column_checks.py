"""Warns if a task reads a column as something else than what it holds, or if its labels look like mistakes."""

import logging
import re
from collections import Counter

from spanloom.errors import quote
from spanloom.readers.rows import fold_name
from spanloom.tasks.column_kinds import Kind
from spanloom.tasks.columns import Column, describe_columns
from spanloom.tasks.label_spelling import find_likely_typos
from spanloom.tasks.labels import MISSING_VALUES
from spanloom.tasks.record_store import Split
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.template import Template

log = logging.getLogger(__name__)
_SAMPLE_ROWS = 1000
_MAX_LISTED = 5
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE)!)")
_PREDICTS = {Kind.CLASSES: "labels", Kind.NUMBER: "number", Kind.TAGS: "tags"}


def check_columns(name: str, settings: TaskSettings, rows: Split) -> None:
    """Compare the task with the description that `spanloom init` would give of its columns."""
    if settings.dataset:
        return
    inputs = Template(settings.input).fields
    targets = Template(settings.target).fields
    used = {fold_name(field.partition(".")[0]) for field in inputs + targets}
    records = [rows[row] for row in range(0, len(rows), max(1, len(rows) // _SAMPLE_ROWS))]
    columns = describe_columns(
        [{key: cell for key, cell in r.cells.items() if fold_name(key.partition(".")[0]) in used} for r in records]
    )
    for column in columns:
        if any(_reads(field, column) for field in targets):
            if problem := _target_problem(settings, column):
                log.warning(
                    "%s: the target's column %r holds %s (%s). %s",
                    name,
                    column.name,
                    column.kind,
                    column.reading.reason,
                    problem,
                )
        elif column.kind in (Kind.IDENTIFIER, Kind.TAGS) and len(inputs) == 1 and _reads(inputs[0], column):
            log.warning(
                "%s: the input's column %r holds %s (%s), not text.",
                name,
                column.name,
                column.kind,
                column.reading.reason,
            )
    if settings.predicts or settings.labels:
        labels = Counter(label for r in records for label in settings.output.labels_in("".join(r.references[:1])))
        warn_of_odd_labels(name, labels, declared=bool(settings.labels))


def warn_of_odd_labels(subject: str, counts: Counter[str], declared: bool = False) -> None:
    """Warn of labels that are a spreadsheet's errors and, unless the user has `declared` them, of likely typos."""
    if errors := " ".join(sorted(filter(_SPREADSHEET_ERROR.fullmatch, counts))):
        log.warning("%s has error cells, which would be learned as answers: %s. Clear them.", subject, errors)
    if "-100" in counts:
        log.warning("%s has the label -100. Other tools skip it, but here it is learned like any other.", subject)
    markers = [label for label in counts if label.lower() in MISSING_VALUES - {"#n/a"}]
    markers += ["-1"] if "-1" in counts and "2" in counts and "-2" not in counts else []
    if markers and not declared:
        message = "%s has the label %s. If that marks a missing one, list only the others as `labels`."
        log.warning(message, subject, quote(markers[0]))
    if not declared and (typos := list(find_likely_typos(counts).items())[:_MAX_LISTED]):
        pairs = "; ".join(
            f"{quote(rare)} ({counts[rare]:,}) and {quote(usual)} ({counts[usual]:,})" for rare, usual in typos
        )
        log.warning(
            "%s has rare labels that resemble common ones: %s. If they are the same, correct the file.", subject, pairs
        )


def _reads(field: str, column: Column) -> bool:
    return fold_name(re.sub(r"(\.\d+)+$", "", field)) == fold_name(column.name)


def _target_problem(settings: TaskSettings, column: Column) -> str | None:
    if column.kind is Kind.SPANS and not settings.has_spans:
        return "It is read as text. To find such spans, set `predicts: entities`."
    if column.kind is Kind.WORDS and settings.predicts in ("label", "tags"):
        return "Are the input and the target swapped?"
    is_plausible = settings.labels or column.reading.alternative or settings.needs_numbers
    predicts = _PREDICTS.get(column.kind)
    if settings.predicts == "label" and predicts and not is_plausible:
        return (
            f'It is read as one class. If that is wrong, set `predicts: {predicts}` and `target: "{{{column.name}}}"`.'
        )
    return None
