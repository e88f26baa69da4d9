"""Converts character offsets between a cell as the file has it and as `clean_cell` returns it, and from UTF-16."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

import regex

from spanloom.readers.rows import clean_cell


class CellOffsets:
    """Maps spans between a text and its cleaned form. One that splits a changed character grows to include it."""

    def __init__(self, original: str) -> None:
        self.original = original
        self.cleaned = clean_cell(original)
        stripped = original.strip()
        leading = len(original) - len(original.lstrip())
        # The offsets that correspond to each other.
        self._original: Sequence[int] = range(leading, leading + len(stripped) + 1)
        self._cleaned: Sequence[int] = range(len(stripped) + 1)
        if stripped != self.cleaned:
            clusters = regex.findall(r"\X", stripped)  # Neither composition nor a line ending crosses their bounds.
            lengths = (len(unicodedata.normalize("NFC", cluster.replace("\r\n", "\n"))) for cluster in clusters)
            self._original = list(accumulate(map(len, clusters), initial=leading))
            self._cleaned = list(accumulate(lengths, initial=0))

    def to_cleaned(self, start: int, end: int) -> tuple[int, int]:
        """Also leave out any spaces at the ends of the span."""
        start, end = _convert(start, end, self._original, self._cleaned)
        text = self.cleaned[start:end]
        start += len(text) - len(text.lstrip())
        return start, start + len(text.strip())

    def to_original(self, start: int, end: int) -> tuple[int, int]:
        return _convert(start, end, self._cleaned, self._original)


def _convert(start: int, end: int, source: Sequence[int], target: Sequence[int]) -> tuple[int, int]:
    return target[max(0, bisect_right(source, start) - 1)], target[min(len(source) - 1, bisect_left(source, end))]


def code_point_offsets(text: str) -> dict[int, int]:
    """Map each valid offset in UTF-16 units, where an emoji takes two, to the offset in code points."""
    units = accumulate((1 + (character > "\uffff") for character in text), initial=0)
    return {offset: index for index, offset in enumerate(units)}


def whole_characters(text: str, start: int, end: int) -> tuple[int, int]:
    """Widen a span so that it parts no letter from its combining marks, and no emoji sequence."""
    if text.isascii():
        return start, end
    bounds = list(accumulate(map(len, regex.findall(r"\X", text)), initial=0))
    return _convert(start, end, bounds, bounds)
