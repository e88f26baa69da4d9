"""From the values in a file to the labels that a model writes."""

import re

from spanloom.errors import InputError, quote, suggest
from spanloom.metrics.label_sets import join_labels, split_labels
from spanloom.readers.rows import Row, clean_cell

_NO_LABEL = ("", "-", "-1")  # How benchmarks mark a hidden label, or a row on which people disagreed.
_FLAGS = {"0": False, "1": True, "false": False, "true": True}
_WHOLE_NUMBER = re.compile(r"(-?\d{1,9})(\.0+)?")


class Labels:
    """Maps a rendered target to its label."""

    def __init__(self, given: list[str] | dict[str, str]) -> None:
        pairs = given.items() if isinstance(given, dict) else [(name, name) for name in given]
        self._declared = {clean_cell(value): clean_cell(label) for value, label in pairs}
        self._exact, self._in_order = dict(self._declared), list(self._declared) if isinstance(given, list) else []
        if isinstance(given, list) and not any(_WHOLE_NUMBER.fullmatch(name) for name in given):
            self._exact |= {str(index): clean_cell(name) for index, name in enumerate(given)}
        loose: dict[str, set[str]] = {}
        for value, label in self._exact.items():
            loose.setdefault(self._loosely(value), set()).add(label)
        self._loose = {value: next(iter(labels)) for value, labels in loose.items() if len(labels) == 1}

    def target(self, text: str, row: Row) -> str | None:
        if not self._declared:
            return text or None
        label = self._exact.get(text) or self._loose.get(self._loosely(text))
        if label is None and self._loosely(text) not in _NO_LABEL:
            advice = suggest(text, self._declared)
            raise InputError(f"{row.location}: {quote(text)} is not among the task's `labels`. {advice}")
        return label

    def several(self, items: list[str], row: Row) -> str:
        """From a row's labels; or from a 0 or 1 for each of those that are listed."""
        flags = [_FLAGS.get(self._loosely(item)) for item in items]
        if len(items) > 1 and None not in flags:
            if len(items) == len(self._in_order):
                return join_labels(label for label, flag in zip(self._in_order, flags, strict=True) if flag)
            if len(set(flags)) < len(flags):
                raise InputError(
                    f"{row.location}: this is a 0 or 1 for each of {len(items)} labels. List them as `labels`."
                )
        labels = list(filter(None, (self.target(item, row) for item in items)))
        for label in (label for label in labels if len(split_labels(label)) > 1):
            raise InputError(
                f"{row.location}: {quote(label)} holds a character that parts labels. Rename it with `labels`."
            )
        return join_labels(labels)

    @staticmethod
    def _loosely(value: str) -> str:
        """Spreadsheets turn True into TRUE, and pandas turns 1 into 1.0."""
        whole = _WHOLE_NUMBER.fullmatch(value)
        return whole[1] if whole else " ".join(value.casefold().replace("’", "'").split())
