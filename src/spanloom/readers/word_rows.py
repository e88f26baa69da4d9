"""Joins the rows of a table that has one word in each row into sentences, for tagging."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice, pairwise

from spanloom.readers.bad_rows import EMPTY
from spanloom.readers.column_names import name_meanings
from spanloom.readers.objects import object_row
from spanloom.readers.rows import ColumnSpec, Row

log = logging.getLogger(__name__)
_SAMPLE_ROWS = 2000
_SENTENCE_NAME = re.compile(r"sent(ence)?(?!i)|^s_?id$", re.IGNORECASE)
_ENTITY_TAG = re.compile(r"O|[BIES]-\S+")

Boundary = Callable[[Row, Row], bool]  # Says whether a row begins a new sentence, given the row before it.


def join_sentences(rows: Iterator[Row], wanted: ColumnSpec, at_hand: int | None = None) -> Iterator[Row]:
    """Yield a row for each sentence if the table has one for each word. Otherwise yield the rows as they are.

    That is decided from the first rows, and from no more than `at_hand` of them.
    """
    sample = list(islice(rows, min(_SAMPLE_ROWS, at_hand or _SAMPLE_ROWS)))
    found = _find_boundary([row for row in sample if not row.problem], wanted)
    if found is None:
        yield from chain(sample, rows)
        return
    description, begins_sentence = found
    log.info("%s has a word in each row. A sentence begins %s.", sample[0].path, description)
    words: list[Row] = []
    for row in chain(sample, rows):
        if row.problem == EMPTY:  # In such a table it separates sentences.
            continue
        if words and (row.problem or words[-1].problem or begins_sentence(words[-1], row)):
            yield _sentence(words, wanted)
            words = []
        words.append(row)
    yield _sentence(words, wanted)


def _sentence(words: list[Row], wanted: ColumnSpec) -> Row:
    first = words[0]
    if first.problem:  # An unreadable row stands alone.
        return first._replace(word_rows=words)
    columns = {name: [word.cells.get(name) or "" for word in words] for name in first.cells}
    row = object_row(columns, replace(wanted, words=list(wanted)), first.path, first.line, first.unit)
    # A column that is not tagged, such as the one for `group_by`, has one value for the whole sentence.
    others = {name: cell for name, cell in first.fields.items() if name not in wanted.words}
    unlabelled = {name: "" for name in row.fields if not any(word.fields.get(name) for word in words)}
    return row._replace(fields=row.fields | unlabelled | others, word_rows=words)


def _find_boundary(sample: list[Row], wanted: ColumnSpec) -> tuple[str, Boundary] | None:
    """Return where sentences begin, in words and as a function, or None if the rows are not single words."""
    if len(sample) < 2 or any(not isinstance(cell, str | None) for cell in sample[0].cells.values()):
        return None
    columns = {name: [str(row.cells.get(name) or "").strip() for row in sample] for name in sample[0].cells}
    has_entity_tags = any(all(map(_ENTITY_TAG.fullmatch, cells)) for cells in columns.values())
    if wanted.words:
        has_phrases = _has_phrases([row.fields.get(name, "") for row in sample for name in wanted.words])
    else:  # Beside tags, a column may repeat the sentence's text.
        has_phrases = any(
            _has_phrases(cells) and not (has_entity_tags and _has_runs(cells)) for cells in columns.values()
        )
    if has_phrases or len(columns) < 2:
        return None

    gaps = sum(row.line > previous.line + 1 for previous, row in pairwise(sample))
    if len(sample) / 100 <= gaps <= len(sample) / 2 and gaps > 1:
        return "after each empty line", lambda previous, row: row.line > previous.line + 1
    tagged = [[row.fields.get(name) for row in sample] for name in wanted.words]
    runs = [name for name, cells in columns.items() if cells not in tagged and _has_runs(cells)]
    # A sorted list of words has runs too. So a name has to mark them as sentences, unless the words are to be tagged.
    is_tagging = bool(wanted.words) or has_entity_tags or any(map(_is_running_text, columns.values()))
    numbered = [name for name in runs if _has_digits(columns[name]) and not name_meanings(name) & {"label", "class"}]
    ids = [name for name in runs if _SENTENCE_NAME.search(name)]
    ids += [name for name in numbered if name not in ids and (ids or is_tagging)]
    if any(_SENTENCE_NAME.search(name) or len({*columns[name]}) > 1 for name in ids):
        return f"where {' or '.join(map(repr, ids))} changes", lambda previous, row: any(
            _begins_run(previous.cells.get(name), row.cells.get(name)) for name in ids
        )
    if counters := [name for name, cells in columns.items() if _counts_words(cells)]:
        name = counters[0]
        first = columns[name][0]
        return f"where {name!r} is {first}", lambda _, row: str(row.cells.get(name)).strip() == first
    if wanted.words and len(sample) > 4:
        advice = "Put an empty line after each sentence, or add a column sentence_id."
        log.warning("%s has a word in each row, and each is taken for a sentence. %s", sample[0].path, advice)
    return None


def _begins_run(previous: object, cell: object) -> bool:
    return bool(cell) and cell != previous


def _has_runs(cells: Sequence[str]) -> bool:
    """Return whether each value marks a run of several rows, by filling the run or only its first row."""
    runs = [cell for cell, _ in groupby(filter(None, cells))]
    # Numbered tags form runs by chance, but keep coming back. A sentence's number comes back in each document at most.
    is_random = (
        any(a == c != b for a, b, c in zip(runs, runs[1:], runs[2:], strict=False)) and len(runs) > len(cells) / 6
    )
    return bool(cells[0]) and len(runs) <= len(cells) / 2 and not is_random


def _counts_words(cells: Sequence[str]) -> bool:
    """Return whether the cells count upwards from 0 or 1, and start again after runs of different lengths."""
    if cells[0] not in ("0", "1") or not all(cell.isdecimal() and len(cell) < 6 for cell in cells):
        return False
    steps = all(cell == cells[0] or int(cell) == int(previous) + 1 for previous, cell in pairwise(cells))
    return steps and len({previous for previous, cell in pairwise(cells) if cell == cells[0]}) > 1 and "3" in cells


def _is_running_text(cells: Sequence[str]) -> bool:
    """Return whether the cells are as in prose, where most distinct words occur once and a few occur all the time."""
    counts = sorted(Counter(cells).values())
    return len(counts) > 100 and counts[len(counts) // 2] == 1 and counts[-1] > max(3, len(cells) / 100)


def _has_digits(cells: Sequence[str]) -> bool:
    return all(re.search(r"\d", cell) for cell in cells if cell)


def _has_phrases(cells: Sequence[str]) -> bool:
    return sum(" " in cell for cell in cells) > len(cells) / 20
