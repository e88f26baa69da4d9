"""Maps the values in a file to the labels that a model predicts."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from spanloom.errors import InputError, quote, suggest
from spanloom.metrics.label_sets import join_labels, split_labels
from spanloom.readers.numbers import DecimalMark, read_number
from spanloom.readers.rows import Row, clean_cell
from spanloom.tasks.label_spelling import WEAK_SEPARATORS, LabelMatcher, fold_label, split_at

MISSING_VALUES = frozenset({"na", "n/a", "nan", "null", "#n/a"})  # as R, pandas, SQL and Excel write them
# Unless `labels` lists it, each of these marks a row without a label. Benchmarks use - and -1 for a hidden one.
NO_LABEL = MISSING_VALUES | {"", "-", "-1"}
# How a column for one label says whether a row has it. Spreadsheets translate TRUE and FALSE.
_YES = "1 true t yes y x ✓ wahr ja vrai oui verdadero sí sim истина да 是 نعم"
_NO = "0 false f no n falsch nein faux non falso não ложь нет 否 لا"
FLAGS = dict.fromkeys(_YES.split(), True) | dict.fromkeys(["", *_NO.split()], False)
_INTEGER = re.compile(r"-?\d{1,9}")


class Spelling(NamedTuple):
    """How one file departs from the plain spelling of a task's targets. `tasks/target_spelling.py` finds that out."""

    respelled: Mapping[str, str] = {}  # from a value to the label that it stands for
    separator: str | None = None  # one of `WEAK_SEPARATORS`, if that separates the labels in a cell
    decimal: DecimalMark | None = None  # If set, the targets are numbers that Python can't read as they are.


class Labels:
    """Applies a task's `labels`, which is a list or a mapping from the file's values, or else a file's `Spelling`."""

    def __init__(self, labels: list[str] | dict[str, str], spelling: Spelling) -> None:
        mapping = labels if isinstance(labels, dict) else {label: label for label in labels}
        self._declared = {clean_cell(value): clean_cell(label) for value, label in mapping.items()}
        self._listed = list(self._declared) if isinstance(labels, list) else []
        self._spelling = spelling
        by_value = dict(self._declared)
        if not any(_INTEGER.fullmatch(fold_label(label)) for label in self._listed):  # A value may then be an index.
            by_value |= {str(index): clean_cell(label) for index, label in enumerate(self._listed and labels)}
        self._matcher = LabelMatcher(by_value)

    def target(self, value: str, row: Row) -> str | None:
        """Return the label for `value`, or None if it marks a row without one. With no `labels`, any text is valid."""
        if self._spelling.decimal:
            return read_number(value, self._spelling.decimal) or value or None
        if not self._declared:
            return self._spelling.respelled.get(value, value) or None
        label = self._matcher.find(value)
        if label is None and fold_label(value) not in NO_LABEL:
            hint = suggest(value, self._declared)
            raise InputError(f"{row.location}: {quote(value)} is not among the task's `labels`. {hint}")
        return label

    def multi_label_target(self, values: list[str], row: Row) -> str:
        """Return a row's labels as one text. `values` either name them, or are a flag for each listed label."""
        if len(values) == 1 and re.fullmatch(r"[01]( [01])+", values[0]):
            values = values[0].split()
        flags = [FLAGS.get(fold_label(value)) for value in values]
        if len(flags) > 1 and None not in flags:
            words = list(filter(str.isalpha, values))
            names_labels = bool(words) and all(map(self._matcher.find, words))  # Labels may be called x and y.
            if len(flags) == len(self._listed) and not names_labels:
                return join_labels(label for label, flag in zip(self._listed, flags, strict=True) if flag)
            filled = list(filter(None, values))
            if len(set(filled)) < len(filled):
                raise InputError(
                    f"{row.location}: found a 0 or 1 for each of {len(flags)} labels. List their names as `labels`."
                )
        parts = (part for value in values for part in self._split(value))
        labels = list(filter(None, (self.target(part, row) for part in parts)))
        for label in labels:
            if len(split_labels(label)) > 1:
                raise InputError(f"{row.location}: {quote(label)} contains a label separator. Rename it with `labels`.")
        return join_labels(labels)

    def _split(self, value: str) -> list[str]:
        """Split a value such as "billing delivery", unless it is one label."""
        if not self._declared or self._matcher.find(value):
            return split_at(value, self._spelling.separator)
        candidates = (split_at(value, separator) for separator in WEAK_SEPARATORS)
        return next((parts for parts in candidates if all(map(self._matcher.find, parts))), [value])
