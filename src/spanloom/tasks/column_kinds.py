"""The kinds of content that a column can have, and how its name and its values tell them apart."""

import re
from collections import Counter
from enum import StrEnum
from typing import Any, NamedTuple

from spanloom.errors import quote
from spanloom.readers.column_names import name_meanings
from spanloom.readers.numbers import read_number
from spanloom.tasks.label_spelling import are_label_sets, find_weak_separator, fold_label, split_cell
from spanloom.tasks.labels import MISSING_VALUES

MISSING_NUMBERS = MISSING_VALUES | {"", "-", "?", "none"}  # in lower case
_CODE = re.compile(r"\S*\d\S*|\S+@\S+|\w+://\S+")
_DATE_OR_TIME = re.compile(
    r"\d:\d\d|\d{4}[-./年]\d\d?[-./月]\d|\d[-./]\d\d?[-./]\d{4}|\d/\d\d?/\d\d|\d\d\.\d\d\.\d\d"
    r"|\d\.?[ -][^\W\d]{3,9}\.?[ -](19|20)?\d\d$|[^\W\d]{3} \d\d?, \d{4}"
)


class Kind(StrEnum):
    """What a column holds, in the words that messages use."""

    TEXT = "text"
    IDENTIFIER = "an identifier"
    CLASS = "a class"
    CLASSES = "a list of classes"
    NUMBER = "a number"
    WORDS = "a list of words"
    TAGS = "a list of tags"
    SPANS = "character spans"
    ANSWER = "an answer"


class Reading(NamedTuple):
    """A column's kind, and the evidence for it."""

    kind: Kind
    reason: str
    alternative: Kind | None = None  # another kind that is as plausible


def describe_values(name: str, counts: Counter[str]) -> Reading:
    """Describe a column of single values, from its name and from how often each value that is not empty occurs."""
    meanings = name_meanings(name.rpartition(".")[2])
    is_named_class = bool(meanings & {"label", "class"})
    if "identifier" in meanings and not is_named_class:
        return Reading(Kind.IDENTIFIER, "its name says so")
    numbers = Counter({value: count for value, count in counts.items() if value.lower() not in MISSING_NUMBERS})
    others = [value for value in numbers if not read_number(value)]
    if numbers and not others:
        return _describe_numbers(meanings, numbers)
    if len(numbers) - len(others) > 12 and sum(map(numbers.__getitem__, others)) <= numbers.total() / 5:
        return _describe_label_sets(counts) or Reading(
            Kind.NUMBER, f"most cells are numbers, though not {quote(others[0])}"
        )
    if counts and 5 * sum(map(_is_date, counts)) >= 4 * len(counts) and not meanings & {"label", "output", "class"}:
        return Reading(Kind.IDENTIFIER, "it holds dates or times")
    if "text" in meanings and not is_named_class:
        return Reading(Kind.TEXT, "its name says so")
    if reading := _describe_label_sets(counts):
        return reading
    folded = Counter(map(fold_label, counts.elements()))
    share_unique = unique_share(folded)
    mean_words = count_mean_words(counts)
    values = "one value" if len(folded) == 1 else f"{len(folded):,} different values"
    summary = f"{values} in {counts.total():,} rows"
    if share_unique <= 0.2 and (
        mean_words <= 3 or is_named_class or (len(folded) <= 12 and not _are_sentences(folded))
    ):
        is_doubtful = not is_named_class and len(folded) > max(50, counts.total() / 5)
        return Reading(Kind.CLASS, summary, Kind.TEXT if is_doubtful else None)
    are_codes = 5 * sum(value.isascii() and bool(_CODE.fullmatch(value)) for value in counts) >= 4 * len(counts)
    if share_unique > 0.9 and are_codes and not meanings & {"label", "output"}:
        return Reading(Kind.IDENTIFIER, "nearly every row has another code or address")
    if share_unique <= 0.6 and mean_words <= 4 and is_named_class:
        return Reading(Kind.CLASS, summary)
    if share_unique <= 0.4 and mean_words <= 6 and not _are_sentences(folded):
        return Reading(Kind.CLASS, summary, alternative=Kind.TEXT)
    return Reading(Kind.TEXT, f"{summary}, of {mean_words:.0f} words on average")


def _describe_numbers(meanings: frozenset[str], counts: Counter[str]) -> Reading:
    is_named_class = bool(meanings & {"label", "class"}) and "number" not in meanings
    values: Counter[float] = Counter()
    for cell, count in counts.items():
        values[float(read_number(cell) or 0)] += count
    summary = f"{len(values):,} different numbers from {min(values):g} to {max(values):g}"
    if _may_be_id_pairs(counts) and "number" not in meanings:
        return Reading(Kind.CLASSES, "a cell such as 0,1 may be two classes or one number", alternative=Kind.NUMBER)
    is_recurring = unique_share(values) <= (0.5 if is_named_class else 0.2)
    if is_recurring and (len(values) <= 2 or "code" in meanings):
        return Reading(Kind.CLASS, summary)
    if not all(value.is_integer() for value in values):
        return Reading(Kind.NUMBER, summary, Kind.CLASS if is_named_class and len(values) <= 5 else None)
    if not is_recurring:
        is_code = min(values) >= 1e9 and len(values) == values.total() and not meanings
        return (
            Reading(Kind.IDENTIFIER, "every row has another long number") if is_code else Reading(Kind.NUMBER, summary)
        )
    if is_named_class:
        return Reading(Kind.CLASS, summary)
    if "number" in meanings:
        return Reading(Kind.NUMBER, summary, Kind.CLASS if len(values) <= 11 and max(values) <= 10 else None)
    is_dense = max(values) - min(values) < 1.2 * len(values)
    is_scale = min(values) == 1 and max(values) in (5, 7, 10)
    if (is_dense and min(values) in (-1, 0, 1) and not is_scale) or (not is_dense and len(values) <= 5):
        return Reading(Kind.CLASS, summary)
    return Reading(Kind.NUMBER, summary, Kind.CLASS if is_dense or values.total() >= 5 * len(values) else None)


def _may_be_id_pairs(counts: Counter[str]) -> bool:
    """Return whether numbers with a decimal comma could as well be pairs of label ids."""
    cells = [value.split(",") for value in counts]
    are_ids = all(part.isdecimal() and part == str(int(part)) for parts in cells for part in parts)
    return (
        are_ids and all(len(set(parts)) == len(parts) for parts in cells) and bool(are_label_sets(cells, is_weak=True))
    )


def _describe_label_sets(counts: Counter[str]) -> Reading | None:
    if count_mean_words(counts) > 20:
        return None
    cells = [split_cell(value) for value in counts]
    labels = Counter(label for value, count in counts.items() for label in split_cell(value) * count)
    is_list = are_label_sets(cells, is_weak=False)
    separator = "commas or the like"
    if is_list is False and (weak := find_weak_separator(labels)):
        labels = Counter(label for value, count in counts.items() for label in split_cell(value, weak.text) * count)
        is_list = weak.is_certain or None
        separator = "spaces" if weak.text == " " else repr(weak.text)
        if not is_list and (_are_sentences(counts) or unique_share(counts) > 0.5):
            return None
    if is_list is False or unique_share(labels) > 0.2 or count_mean_words(labels) > 5:
        return None
    reason = f"{len(labels):,} values occur in {len(counts):,} combinations, separated by {separator}"
    return Reading(Kind.CLASSES, reason, None if is_list else Kind.CLASS)


def unique_share(counts: Counter[Any]) -> float:
    """Return the share of rows whose value occurs only once, which estimates the chance that a new row's is new."""
    return sum(count == 1 for count in counts.values()) / max(1, counts.total())


def _is_date(value: str) -> bool:
    return len(value) <= 40 and bool(_DATE_OR_TIME.search(value)) and len(re.findall(r"[^\W\d]{2,}", value)) <= 3


def _are_sentences(counts: Counter[str]) -> bool:
    return 2 * sum(value.endswith((".", "?", "!", "。", "؟")) for value in counts) > len(counts)


def count_mean_words(counts: Counter[str]) -> float:
    """Return the mean number of words in a value. For scripts without spaces, it is estimated from the length."""

    def words(value: str) -> float:
        return max(len(value.split()), 0 if value.isascii() or " " in value else len(value) / 4)

    return sum(count * words(value) for value, count in counts.items()) / max(1, counts.total())
