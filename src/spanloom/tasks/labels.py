"""Maps the values in a file to the labels that a model predicts."""

import re

from spanloom.errors import InputError, quote, suggest
from spanloom.metrics.label_sets import join_labels, split_labels
from spanloom.readers.rows import Row, clean_cell

_NO_LABEL = ("", "-", "-1")  # Benchmarks mark a hidden label, or a row on which annotators disagreed, with these.
_BOOLEANS = {"0": False, "1": True, "false": False, "true": True}
_INTEGER = re.compile(r"(-?\d{1,9})(\.0+)?")


class Labels:
    """A task's `labels` setting: a list of labels, or a mapping from the file's values to labels."""

    def __init__(self, labels: list[str] | dict[str, str]) -> None:
        mapping = labels if isinstance(labels, dict) else {label: label for label in labels}
        self._declared = {clean_cell(value): clean_cell(label) for value, label in mapping.items()}
        self._listed = list(self._declared) if isinstance(labels, list) else []
        self._by_value = dict(self._declared)
        if isinstance(labels, list) and not any(map(_INTEGER.fullmatch, labels)):  # A value may then be a list index.
            self._by_value |= {str(index): clean_cell(label) for index, label in enumerate(labels)}
        matches: dict[str, set[str]] = {}
        for value, label in self._by_value.items():
            matches.setdefault(_normalize(value), set()).add(label)
        self._by_normalized_value = {value: found.pop() for value, found in matches.items() if len(found) == 1}

    def target(self, value: str, row: Row) -> str | None:
        """Return the label for `value`, or None if it marks a row without one. With no `labels`, any text is valid."""
        if not self._declared:
            return value or None
        label = self._by_value.get(value) or self._by_normalized_value.get(_normalize(value))
        if label is None and _normalize(value) not in _NO_LABEL:
            hint = suggest(value, self._declared)
            raise InputError(f"{row.location}: {quote(value)} is not among the task's `labels`. {hint}")
        return label

    def multi_label_target(self, values: list[str], row: Row) -> str:
        """Return a row's labels as one text. `values` either name them, or are a 0 or 1 for each listed label."""
        flags = [_BOOLEANS.get(_normalize(value)) for value in values]
        if len(flags) > 1 and None not in flags:
            if len(flags) == len(self._listed):
                return join_labels(label for label, flag in zip(self._listed, flags, strict=True) if flag)
            if len(set(flags)) < len(flags):
                raise InputError(f"{row.location}: found a 0 or 1 for each of {len(flags)} labels. List the `labels`.")
        labels = list(filter(None, (self.target(value, row) for value in values)))
        for label in labels:
            if len(split_labels(label)) > 1:
                raise InputError(f"{row.location}: {quote(label)} contains a label separator. Rename it with `labels`.")
        return join_labels(labels)


def _normalize(value: str) -> str:
    """Undo what tools do to a value: spreadsheets turn True into TRUE, and pandas turns 1 into 1.0."""
    integer = _INTEGER.fullmatch(value)
    return integer[1] if integer else " ".join(value.casefold().replace("’", "'").split())
