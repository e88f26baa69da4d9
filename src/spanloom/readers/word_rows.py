"""Joins the rows of a table that has one word in each row into sentences, for tagging."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice, pairwise

from spanloom.readers.objects import object_row
from spanloom.readers.rows import ColumnSpec, Row

log = logging.getLogger(__name__)
_SAMPLE_ROWS = 2000
_SENTENCE_NAME = re.compile(r"sent(ence)?(?!i)|^s_?id$", re.IGNORECASE)

Boundary = Callable[[Row, Row], bool]  # Says whether a row begins a new sentence, given the row before it.


def join_sentences(rows: Iterator[Row], wanted: ColumnSpec) -> Iterator[Row]:
    """Yield a row for each sentence if the table has one for each word. Otherwise yield the rows as they are."""
    sample = list(islice(rows, _SAMPLE_ROWS))
    found = _find_boundary(sample, wanted)
    if found is None:
        yield from chain(sample, rows)
        return
    description, begins_sentence = found
    log.info("%s has a word in each row. A sentence begins %s.", sample[0].path, description)
    words = [sample[0]]
    for previous, row in pairwise(chain(sample, rows)):
        if begins_sentence(previous, row):
            yield _sentence(words, wanted)
            words = []
        words.append(row)
    yield _sentence(words, wanted)


def _sentence(words: list[Row], wanted: ColumnSpec) -> Row:
    first = words[0]
    columns = {name: [word.cells.get(name) or "" for word in words] for name in first.cells}
    row = object_row(columns, replace(wanted, words=list(wanted)), first.path, first.line, first.unit)
    # A column that is not tagged, such as the one for `group_by`, has one value for the whole sentence.
    others = {name: cell for name, cell in first.fields.items() if name not in wanted.words}
    unlabelled = {name: "" for name in row.fields if not any(word.fields.get(name) for word in words)}
    return row._replace(fields=row.fields | unlabelled | others, word_rows=words)


def _find_boundary(sample: list[Row], wanted: ColumnSpec) -> tuple[str, Boundary] | None:
    """Return where sentences begin, in words and as a function, or None if the rows are not single words."""
    if len(sample) < 4 or any(not isinstance(cell, str | None) for cell in sample[0].cells.values()):
        return None
    columns = {name: [str(row.cells.get(name) or "").strip() for row in sample] for name in sample[0].cells}
    if wanted.words:
        cells = [row.fields.get(name, "") for row in sample for name in wanted.words]
        if sum(" " in cell for cell in cells) > len(cells) / 20:
            return None
    elif any(_share_of_phrases(cells) > 0.05 and not _numbers_sentences(cells) for cells in columns.values()):
        return None

    gaps = sum(row.line > previous.line + 1 for previous, row in pairwise(sample))
    if len(sample) / 100 <= gaps <= len(sample) / 2 and gaps > 1:
        return "after each empty line", lambda previous, row: row.line > previous.line + 1
    tagged = [[row.fields.get(name) for row in sample] for name in wanted.words]
    ids = [name for name, cells in columns.items() if cells not in tagged and _numbers_sentences(cells)]
    # Sorted labels form runs too, but they neither have such a name nor count upwards.
    ids = [name for name in ids if _SENTENCE_NAME.search(name) or (len(columns) > 2 and _has_digits(columns[name]))]
    if ids:
        name = max(ids, key=lambda name: len(set(columns[name])))  # A document's id changes less often.
        return f"where {name!r} changes", lambda previous, row: _begins_run(
            previous.cells.get(name), row.cells.get(name)
        )
    if counters := [name for name, cells in columns.items() if _counts_words(cells)]:
        name = counters[0]
        first = columns[name][0]
        return f"where {name!r} is {first}", lambda _, row: str(row.cells.get(name)).strip() == first
    return None


def _begins_run(previous: object, cell: object) -> bool:
    return bool(cell) and cell != previous


def _numbers_sentences(cells: Sequence[str]) -> bool:
    """Return whether each value marks one run of rows, by filling the run or only its first row."""
    runs = [cell for cell, _ in groupby(filter(None, cells))]
    return bool(cells[0]) and len(runs) == len(set(runs)) and max(2, len(cells) / 200) <= len(runs) <= len(cells) / 2


def _counts_words(cells: Sequence[str]) -> bool:
    """Return whether the cells count upwards from 0 or 1, and start again after runs of different lengths."""
    if cells[0] not in ("0", "1") or not all(cell.isdecimal() and len(cell) < 6 for cell in cells):
        return False
    steps = all(cell == cells[0] or int(cell) == int(previous) + 1 for previous, cell in pairwise(cells))
    return steps and len({previous for previous, cell in pairwise(cells) if cell == cells[0]}) > 1 and "3" in cells


def _has_digits(cells: Sequence[str]) -> bool:
    return all(re.search(r"\d", cell) for cell in cells if cell)


def _share_of_phrases(cells: Sequence[str]) -> float:
    return sum(" " in cell for cell in cells) / len(cells)
