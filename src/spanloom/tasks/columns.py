"""Describes what each column of a table holds. `init`, the loader and the checks before training all rely on this."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product
from typing import Any

from spanloom.metrics.tagging import is_entity_tag
from spanloom.readers.annotations import parse_entities
from spanloom.readers.column_names import name_meanings
from spanloom.readers.literals import as_list, parse_literal
from spanloom.readers.objects import cell_text
from spanloom.readers.rows import fold_name, word_spans
from spanloom.tasks.column_kinds import Kind, Reading, count_mean_words, describe_values, unique_share
from spanloom.tasks.label_spelling import fold_label, split_cell, without_tag_commas
from spanloom.tasks.labels import FLAGS

BRACES_IN_NAME = "a template can't name it, so take the braces out of its name"
MAX_CELL_LENGTH = 2**14  # The rest of a cell is not looked at.
_MAX_CHOICES = 10
_MAX_SEQUENCES = 20  # how many columns are compared in the search for words and tags
_MAX_TAGS = 500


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
        return count_mean_words(Counter(" ".join(items) for items in self.items if items))

    @cached_property
    def is_flag(self) -> bool:
        """Whether it says yes or no for each row, as the column of one label among several does."""
        fold = fold_label.__wrapped__  # The cells may be whole texts, which the cache would keep alive.
        others = sum(count for value, count in self.counts.items() if fold(value) not in FLAGS)
        return not self.is_list and others < self.counts.total() / 30

    @property
    def filled_share(self) -> float:
        return sum(map(bool, self.cells)) / len(self.cells)


def describe_columns(rows: Sequence[Mapping[str, Any]]) -> list[Column]:
    """Describe each column of `rows` that has anything in it. Nested values are columns with dotted names."""
    cells_by_name: dict[str, list[Any]] = {}
    spellings: dict[str, str] = {}  # Files may spell one name differently.
    for index, row in enumerate(rows):
        for key, value in row.items():
            first_spelling = spellings.setdefault(fold_name(key), key)
            for name, cell in _flatten((key if first_spelling in row else first_spelling).strip(), value):
                if name not in cells_by_name:
                    cells_by_name[name] = [""] * len(rows)
                cells_by_name[name][index] = cell
    columns = []
    for name, cells in cells_by_name.items():
        if {"{", "}"} & set(name):
            columns.append(Column(name, [""] * len(rows), Reading(Kind.IDENTIFIER, BRACES_IN_NAME)))
        elif name and (any(cells) or "label" in name_meanings(name)):
            columns.append(_describe_cells(name, cells))
    return _find_answers(_find_tags(columns))


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and cell of each value inside `value`. A list of spans is yielded as a tuple."""
    value = as_list(without_tag_commas(value) if isinstance(value, str) else value)
    # An object in a cell may be text to generate. Only SQuAD's answers are certain to be data.
    if isinstance(value, str) and "answer_start" in value:
        value = parse_literal(value) or value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(f"{name}.{key}", item)
    elif not isinstance(value, list):
        yield name, cell_text(value[:MAX_CELL_LENGTH] if isinstance(value, str) else value)
    elif not any(isinstance(item, dict | list) for item in value):
        yield name, [cell_text(item) for item in value]
    elif "answer" not in name and _are_entities(value):
        yield name, tuple(value)
    elif all(isinstance(item, dict) for item in value):
        for key in value[0]:
            if not any(isinstance(item.get(key), dict | list) for item in value):
                yield f"{name}.{key}", [cell_text(item.get(key)) for item in value]


def _are_entities(items: list[Any]) -> bool:
    try:
        entities = parse_entities(items)
    except ValueError:
        return False
    return bool(entities) and not any(entity.end <= entity.start for entity in entities)


def _describe_cells(name: str, cells: list[Any]) -> Column:
    if any(isinstance(cell, tuple) for cell in cells):
        return Column(name, [""] * len(cells), Reading(Kind.SPANS, "each item has a start, an end and a type"))
    lists = [cell for cell in cells if isinstance(cell, list)]
    if len(lists) <= sum(map(bool, cells)) / 10:  # A text may look like a list by chance.
        texts = [cell if isinstance(cell, str) else ", ".join(cell) for cell in cells]
        reading = _describe_row_numbers(name, texts) or describe_values(name, Counter(filter(None, texts)))
        return Column(name, texts, reading)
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
    elif is_named_class or (unique_share(column.counts) <= 0.2 and len(sizes) > 1 and max(sizes) <= _MAX_CHOICES):
        reading = Reading(Kind.CLASSES, f"its lists hold {len(column.counts):,} different values")
    elif (len(sizes) == 1 and max(sizes) <= _MAX_CHOICES) or count_mean_words(column.counts) > 1.5:
        reading = Reading(Kind.TEXT, "each row lists several texts")
    else:
        reading = Reading(Kind.WORDS, "it holds long lists, or lists of many different values")
    return replace(column, reading=reading)


def _describe_row_numbers(name: str, cells: list[str]) -> Reading | None:
    if len(cells) < 4 or name_meanings(name) or not all(cell.isdecimal() and len(cell) < 20 for cell in cells):
        return None
    steps = {int(second) - int(first) for first, second in pairwise(cells)}  # A sample takes every nth row.
    is_counter = len(steps) == 1 and min(steps).bit_count() == 1
    return Reading(Kind.IDENTIFIER, "it numbers the rows") if is_counter and min(steps) > 0 else None


def _find_tags(columns: list[Column]) -> list[Column]:
    """Find a column of words, and describe anew each column that has an item for each of them."""
    sequences = [column for column in columns if not column.is_flag and max(map(len, column.items)) > 1]
    sequences = sorted(sequences[:_MAX_SEQUENCES], key=_how_wordlike, reverse=True)
    for must_fit, words in product((True, False), sequences):
        others = [column for column in sequences if column is not words]
        if must_fit:
            aligned = [column for column in others if _is_aligned(column, words)]
        else:  # Entity tags can be nothing else. The loader names the rows in which they don't fit the words.
            aligned = [column for column in others if has_entity_tags(column) and not has_entity_tags(words)]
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
    if words.is_list and count_mean_words(words.counts) > 1.5:  # Its items are choices or messages, and not words.
        return False
    if len(set(map(tuple, column.items))) == 1:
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
