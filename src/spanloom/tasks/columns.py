"""Describes what each column of a table holds. `init`, the loader and the checks before training all rely on this."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from spanloom.metrics.tagging import is_entity_tag
from spanloom.readers.column_names import name_meanings
from spanloom.readers.literals import parse_literal
from spanloom.readers.numbers import read_number
from spanloom.readers.objects import cell_text, is_span
from spanloom.readers.rows import word_spans
from spanloom.tasks.label_spelling import are_label_sets, find_weak_separator, fold_label, split_cell
from spanloom.tasks.labels import FLAGS

MISSING_NUMBERS = {"", "-", "?", "na", "n/a", "nan", "null", "none", "#n/a"}  # in lower case
_CODE = re.compile(r"\S*\d\S*|\S+@\S+|\w+://\S+|\d{4}-\d\d-\d\d[ T][\d:.+Z-]+")
MAX_CELL_LENGTH = 2**14  # The rest of a cell is not looked at.
_MAX_CHOICES = 10
_MAX_SEQUENCES = 20  # how many columns are compared in the search for words and tags
_MAX_TAGS = 500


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


Cell = str | list[str]


@dataclass(frozen=True, eq=False)
class Column:
    """A column's cells in a sample of rows, and what they were taken for."""

    name: str  # as a template refers to it
    cells: Sequence[Cell]  # one for each row, which is "" where the row has nothing
    reading: Reading
    partner: str | None = None  # for tags, the column of their words; for an answer, the text that holds it

    @property
    def kind(self) -> Kind:
        return self.reading.kind

    @property
    def meanings(self) -> frozenset[str]:
        """What the column's name suggests. Of a nested value such as `answers.text`, every part of the name counts."""
        return frozenset().union(*map(name_meanings, self.name.split(".")))

    @cached_property
    def is_list(self) -> bool:
        return any(isinstance(cell, list) for cell in self.cells)

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each value occurs. Each item of a list counts."""
        return Counter(item for cell in self.cells for item in (cell if isinstance(cell, list) else [cell]) if item)

    @cached_property
    def items(self) -> list[list[str]]:
        """Each cell as a list. Text is split into words."""
        return [c if isinstance(c, list) else [c[start:end] for start, end in word_spans(c)] for c in self.cells]

    @cached_property
    def mean_words(self) -> float:
        return _mean_words(Counter(" ".join(items) for items in self.items if items))

    @cached_property
    def is_flag(self) -> bool:
        """Whether it says yes or no for each row, as the column of one label among several does."""
        return not self.is_list and bool(self.counts) and all(fold_label(value) in FLAGS for value in self.counts)


def describe_columns(rows: Sequence[Mapping[str, Any]]) -> list[Column]:
    """Describe each column of `rows` that has anything in it. Nested values are columns with dotted names."""
    flat_rows = [dict(pair for name, value in row.items() for pair in _flatten(name.strip(), value)) for row in rows]
    columns = []
    for name in dict.fromkeys(name for row in flat_rows for name in row):
        cells = [row.get(name, "") for row in flat_rows]
        if any(cells) and name and not {"{", "}"} & set(name):
            columns += _describe_cells(name, cells)
    return _find_answers(_find_tags(columns))


def describe_values(name: str, counts: Counter[str]) -> Reading:
    """Describe a column of single values, from its name and from how often each value that is not empty occurs."""
    meanings = name_meanings(name.rpartition(".")[2])
    is_named_class = bool(meanings & {"label", "class"})
    if "identifier" in meanings and not is_named_class:
        return Reading(Kind.IDENTIFIER, "its name says so")
    numbers = Counter({value: count for value, count in counts.items() if value.lower() not in MISSING_NUMBERS})
    if numbers and all(map(read_number, numbers)):
        return _describe_numbers(meanings, numbers)
    if "text" in meanings and not is_named_class:
        return Reading(Kind.TEXT, "its name says so")
    if reading := _describe_label_sets(counts):
        return reading
    folded = Counter(map(fold_label, counts.elements()))
    share_unique = _share_unique(folded)
    mean_words = _mean_words(counts)
    summary = f"{len(folded):,} different values in {counts.total():,} rows"
    if share_unique <= 0.2 and (
        mean_words <= 3 or is_named_class or (len(folded) <= 12 and not _are_sentences(folded))
    ):
        return Reading(Kind.CLASS, summary)
    are_codes = 5 * sum(value.isascii() and bool(_CODE.fullmatch(value)) for value in counts) >= 4 * len(counts)
    if share_unique > 0.9 and are_codes and not meanings & {"label", "output"}:
        return Reading(Kind.IDENTIFIER, "nearly every row has another code, date or address")
    if share_unique <= 0.6 and mean_words <= 4 and is_named_class:
        return Reading(Kind.CLASS, summary)
    if share_unique <= 0.4 and mean_words <= 6 and not _are_sentences(folded):
        return Reading(Kind.CLASS, summary, alternative=Kind.TEXT)
    return Reading(Kind.TEXT, f"{summary}, of {mean_words:.0f} words on average")


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and cell of each value inside `value`. A list of spans is yielded as a tuple."""
    if isinstance(value, str) and (literal := parse_literal(value)) is not None:
        # An object in a cell may be text to generate. Only SQuAD's answers are certain to be data.
        value = literal if isinstance(literal, list) or "answer_start" in literal else value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(f"{name}.{key}", item)
    elif not isinstance(value, list):
        yield name, cell_text(value[:MAX_CELL_LENGTH] if isinstance(value, str) else value)
    elif not any(isinstance(item, dict | list) for item in value):
        yield name, [cell_text(item) for item in value]
    elif all(map(is_span, value)) and "answer" not in name:
        yield name, tuple(value)
    elif all(isinstance(item, dict) for item in value):
        for key in value[0]:
            if not any(isinstance(item.get(key), dict | list) for item in value):
                yield f"{name}.{key}", [cell_text(item.get(key)) for item in value]


def _describe_cells(name: str, cells: list[Any]) -> list[Column]:
    """Return one column, or one for each position of a list that always holds the same number of texts."""
    if any(isinstance(cell, tuple) for cell in cells):
        return [Column(name, [""] * len(cells), Reading(Kind.SPANS, "each item has a start and an end"))]
    lists = [cell for cell in cells if isinstance(cell, list)]
    if len(lists) <= sum(map(bool, cells)) / 10:  # A text may look like a list by chance.
        texts = [cell if isinstance(cell, str) else ", ".join(cell) for cell in cells]
        reading = _describe_row_numbers(name, texts) or describe_values(name, Counter(filter(None, texts)))
        return [Column(name, texts, reading)]
    column = Column(
        name, [cell if isinstance(cell, list) else split_cell(cell) for cell in cells], Reading(Kind.TEXT, "")
    )
    sizes = {len(items) for items in column.items}
    is_named_class = bool(column.meanings & {"label", "class"})
    if "identifier" in name_meanings(name.rpartition(".")[2]) and not is_named_class:
        reading = Reading(Kind.IDENTIFIER, "its name says so")
    elif _is_named_answer(column):
        reading = Reading(Kind.ANSWER, "its name says so, and each row lists its right answers")
    elif sizes <= {0, 1} and len(lists) == sum(cell != "" for cell in cells):
        return _describe_cells(f"{name}.0", ["".join(items) for items in column.items])
    elif len(set(map(tuple, column.items))) == 1:
        reading = Reading(Kind.IDENTIFIER, "it is the same in every row")
    elif "words" in column.meanings:
        reading = Reading(Kind.WORDS, "its name says so")
    elif is_named_class or (_share_unique(column.counts) <= 0.2 and len(sizes) > 1 and max(sizes) <= _MAX_CHOICES):
        reading = Reading(Kind.CLASSES, f"its lists hold {len(column.counts):,} different values")
    elif len(sizes) == 1 and max(sizes) <= _MAX_CHOICES:
        positions = enumerate(zip(*column.items, strict=True))
        return [part for index, items in positions for part in _describe_cells(f"{name}.{index}", list(items))]
    else:
        reading = Reading(Kind.WORDS, "it holds long lists, or lists of many different values")
    return [replace(column, reading=reading)]


def _describe_row_numbers(name: str, cells: list[str]) -> Reading | None:
    if len(cells) < 4 or name_meanings(name) or not all(cell.isdecimal() and len(cell) < 20 for cell in cells):
        return None
    steps = {int(second) - int(first) for first, second in pairwise(cells)}  # A sample takes every nth row.
    is_counter = len(steps) == 1 and min(steps).bit_count() == 1
    return Reading(Kind.IDENTIFIER, "it numbers the rows") if is_counter and min(steps) > 0 else None


def _describe_numbers(meanings: frozenset[str], counts: Counter[str]) -> Reading:
    is_named_class = bool(meanings & {"label", "class"}) and "number" not in meanings
    values: Counter[float] = Counter()
    for cell, count in counts.items():
        values[float(read_number(cell) or 0)] += count
    summary = f"{len(values):,} different numbers from {min(values):g} to {max(values):g}"
    if _may_be_id_pairs(counts) and "number" not in meanings:
        return Reading(Kind.CLASSES, "a cell such as 0,1 may be two classes or one number", alternative=Kind.NUMBER)
    is_recurring = _share_unique(values) <= (0.5 if is_named_class else 0.2)
    if len(values) <= 2 and is_recurring:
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
    if _mean_words(counts) > 20:
        return None
    cells = [split_cell(value) for value in counts]
    labels = Counter(label for value, count in counts.items() for label in split_cell(value) * count)
    is_list = are_label_sets(cells, is_weak=False)
    separator = "commas or the like"
    if is_list is False and (weak := find_weak_separator(labels)):
        labels = Counter(label for value, count in counts.items() for label in split_cell(value, weak.text) * count)
        is_list = weak.is_certain or None
        separator = "spaces" if weak.text == " " else repr(weak.text)
        if not is_list and (_are_sentences(counts) or _share_unique(counts) > 0.5):
            return None
    if is_list is False or _share_unique(labels) > 0.2 or _mean_words(labels) > 5:
        return None
    reason = f"{len(labels):,} values occur in {len(counts):,} combinations, separated by {separator}"
    return Reading(Kind.CLASSES, reason, None if is_list else Kind.CLASS)


def _find_tags(columns: list[Column]) -> list[Column]:
    """Find a column of words, and describe anew each column that has an item for each of them."""
    sequences = [column for column in columns if not column.is_flag and max(map(len, column.items)) > 1]
    sequences = sorted(sequences[:_MAX_SEQUENCES], key=_how_wordlike, reverse=True)
    for words in sequences:
        aligned = [column for column in sequences if column is not words and _is_aligned(column, words)]
        described = {
            column.name: replace(column, reading=_describe_aligned(column, words), partner=words.name)
            for column in aligned
        }
        if tags := [column for column in described.values() if column.kind is Kind.TAGS]:
            described[words.name] = replace(words, reading=Reading(Kind.WORDS, f"{tags[0].name!r} has a tag for each"))
            return [described.get(column.name, column) for column in columns]
    return columns


def _how_wordlike(column: Column) -> tuple[bool, int]:
    """Return a sort key. A name counts for little, as the first column of a CoNLL file is always called `words`."""
    has_letters = any(not item.isdecimal() for items in column.items for item in items)
    may_be_words = has_letters and not _counts_upwards(column) and not has_entity_tags(column)
    return may_be_words, _vocabulary(column) * (2 if "words" in column.meanings else 1)


def _is_aligned(column: Column, words: Column) -> bool:
    sizes = [(len(items), len(others)) for items, others in zip(column.items, words.items, strict=True) if items]
    if sum(first == second for first, second in sizes) <= 0.9 * len(sizes) or words.kind is Kind.ANSWER:
        return False
    if has_entity_tags(column) or (column.is_list and words.is_list):
        return True
    # Two texts can be equally long, as a sentence and its correction are. Tags have a smaller vocabulary.
    return words.kind in (Kind.TEXT, Kind.WORDS) and len(set(sizes)) > 1 and _has_few_values(column, words)


def _describe_aligned(column: Column, words: Column) -> Reading:
    is_named_tags = bool(column.meanings & {"label", "class"})
    if _counts_upwards(column) or ("identifier" in column.meanings and not is_named_tags):
        return Reading(Kind.IDENTIFIER, "it numbers the words or the sentences")
    if is_named_tags or has_entity_tags(column) or _has_few_values(column, words):
        return Reading(Kind.TAGS, f"each word of {words.name!r} has one of its {_vocabulary(column):,} values")
    return Reading(Kind.WORDS, f"it has many different values for the words of {words.name!r}")


def has_entity_tags(column: Column) -> bool:
    tags = {tag for items in column.items for tag in items}
    return len(tags) > 1 and all(tag.upper() == "O" or (is_entity_tag(tag.upper()) and len(tag) > 1) for tag in tags)


def _has_few_values(column: Column, words: Column) -> bool:
    return _vocabulary(column) <= min(_MAX_TAGS, _vocabulary(words) / 2)


def _counts_upwards(column: Column) -> bool:
    """Return whether its lists number their words, or repeat the number of their sentence."""
    lists = [items for items in column.items if items]
    numbers_words = all(items in ([str(n + start) for n in range(len(items))] for start in (0, 1)) for items in lists)
    return numbers_words or (all(len(set(items) - {""}) == 1 for items in lists) and _vocabulary(column) >= len(lists))


def _find_answers(columns: list[Column]) -> list[Column]:
    """Describe as an answer each column that is named so, and whose cells are found in a longer text."""
    texts = [column for column in columns if column.kind is Kind.TEXT and not column.is_list]
    passage = max(texts, key=lambda column: column.mean_words, default=None)
    described = []
    for column in columns:
        if passage and column is not passage and _is_named_answer(column) and column.kind is not Kind.IDENTIFIER:
            answers = ["".join(cell[:1]) if isinstance(cell, list) else cell for cell in column.cells]
            found = [answer in text for answer, text in zip(answers, passage.cells, strict=True) if answer]
            if sum(found) > 0.8 * len(found) and column.reading.kind is not Kind.NUMBER:
                reading = Reading(Kind.ANSWER, f"it is found in {passage.name!r}")
                column = replace(column, reading=reading, partner=passage.name)
        described.append(column)
    return described


def _is_named_answer(column: Column) -> bool:
    return "output" in column.meanings and "answer" in column.name.lower() and not column.is_flag


def _vocabulary(column: Column) -> int:
    return len({item for items in column.items for item in items})


def _is_numeric(column: Column) -> bool:
    return all(item.isdecimal() for items in column.items for item in items)


def _share_unique(counts: Counter[Any]) -> float:
    """Return the share of rows whose value occurs only once, which estimates the chance that a new row's is new."""
    return sum(count == 1 for count in counts.values()) / max(1, counts.total())


def _are_sentences(counts: Counter[str]) -> bool:
    return 2 * sum(value.endswith((".", "?", "!", "。", "؟")) for value in counts) > len(counts)


def _mean_words(counts: Counter[str]) -> float:
    """Return the mean number of words in a value. For scripts without spaces, it is estimated from the length."""

    def words(value: str) -> float:
        return max(len(value.split()), 0 if value.isascii() or " " in value else len(value) / 4)

    return sum(count * words(value) for value, count in counts.items()) / max(1, counts.total())
