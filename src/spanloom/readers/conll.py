"""Reads CoNLL and CoNLL-U: a word on each line, and a blank line after each sentence. A sentence becomes a row."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

from spanloom.errors import InputError, quote
from spanloom.readers.bad_rows import bad_row
from spanloom.readers.column_names import name_meanings
from spanloom.readers.files import MAX_LINE_LENGTH, TextFile
from spanloom.readers.objects import object_row
from spanloom.readers.rows import BLANK_WORD, ColumnSpec, Row, Table, TableFormat, clean_cell

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_CONLLU_COLUMNS = ("id", "words", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_SAMPLE_LINES = 200
_RANGE_OR_EMPTY_NODE = re.compile(r"\d+[-.]\d+")  # CoNLL-U ids such as 1-2 and 5.1, which are not words


class _Line(NamedTuple):
    number: int
    text: str
    cells: list[str]  # empty unless the line holds a word


def read_conll(file: TextFile, wanted: ColumnSpec, format: TableFormat) -> Table:
    return Table(_read_rows(file, wanted, format), is_conll=True)


def looks_like_conll(file: TextFile, tags: Collection[str]) -> bool:
    """Guess from its first lines whether a file has one word on each line, as opposed to one sentence."""
    lines = [line.strip() for line in islice(file.lines(), _SAMPLE_LINES)]
    words = list(filter(None, (_split_line(line, None) for line in lines if line and not line.startswith("# "))))
    if len({len(cells) for cells in words}) != 1:
        return False
    if len(words[0]) == 1:
        return "" in lines[:-1]
    return "upos" in _default_columns(words[0]) or 2 * sum(cells[-1] in tags for cells in words) > len(words)


def has_tagged_words(file: TextFile) -> bool:
    """Return whether the file's first lines have a word and its tags each, with blank lines after the sentences."""
    lines = [line.strip(" \t\r\n") for line in islice(file.lines(), 5 * _SAMPLE_LINES)]
    words = list(filter(None, (_split_line(line, None) for line in lines if line and line[:2] != "# ")))
    sentences = sum(not line and bool(previous) for previous, line in pairwise(lines))
    if not 1 <= sentences <= len(words) / 2 or len(words[0]) < 2:
        return False
    regular = [cells for cells in words if len(cells) == len(words[0])]
    has_phrases = sum(" " in cells[0] or " " in cells[-1] for cells in regular) > len(words) / 10
    has_tags = any(len(set(column)) <= max(3, len(words) / 2) for column in zip(*regular, strict=True))
    is_short = len(words) / sentences < 200
    return len(regular) > 0.95 * len(words) and has_tags and is_short and not has_phrases


def append_tags(row: Row, tags: str) -> Iterator[str]:
    """Yield the sentence's original lines, with the space-separated `tags` as a new last column."""
    remaining = iter(tags.split())
    for index, line in enumerate(row.original):
        separator = "\t" if "\t" in line else " "
        yield f"{line}{separator}{next(remaining, '_')}" if index in row.word_lines else line
    yield ""


def _read_rows(file: TextFile, wanted: ColumnSpec, format: TableFormat) -> Iterator[Row]:
    names = format.columns or []
    for lines in _read_sentences(file, format):
        lines = _without_leading_notes(lines, may_have_header=not names)
        words = [line for line in lines if line.cells]
        names = names or _default_columns(words[0].cells)
        original = [line.text for line in lines]
        try:
            row = _sentence_row(file, words, names, wanted, format)
        except InputError as error:
            if not wanted.keeps_bad_rows:
                raise
            row = bad_row(str(error), wanted, {"unreadable": original}, file.path, words[0].number, original)
        yield row._replace(original=original, word_lines=frozenset(i for i, line in enumerate(lines) if line.cells))


def _sentence_row(file: TextFile, words: list[_Line], names: list[str], wanted: ColumnSpec, format: TableFormat) -> Row:
    for number, text, cells in words:
        if len(cells) != len(names) or not cells[names.index("words") if "words" in names else 0]:
            filled = sum(map(bool, cells))
            raise file.error(number, f"{quote(text)} fills {filled} of the {len(names)} columns of this file.")
    columns = {name: [word.cells[i] or "_" for word in words] for i, name in enumerate(names)}
    if not format.columns and "upos" in columns:
        columns |= {"form": columns["words"], "tags": columns["upos"]}
    # CoNLL-U writes an underscore for a missing value, so a column of nothing else is empty.
    columns = {name: [] if name != "words" and set(cells) == {"_"} else cells for name, cells in columns.items()}
    return object_row(columns, replace(wanted, words=list(wanted)), file.path, words[0].number, "line")


def _without_leading_notes(lines: list[_Line], may_have_header: bool) -> list[_Line]:
    """Clear the cells of a header, and of comments before the first word that the words' layout gives away."""
    lines = list(lines)
    for index, line in enumerate(lines[:-1]):
        is_header = may_have_header and len(line.cells) > 1 and all(map(name_meanings, line.cells))
        is_odd = len(line.cells) != len(lines[-1].cells) or " " in "".join(line.cells[:1])
        if is_header or (line.text.startswith("#") and is_odd):
            lines[index] = line._replace(cells=[])
        elif line.cells:
            break
    return lines


def _default_columns(cells: list[str]) -> list[str]:
    if len(cells) == len(_CONLLU_COLUMNS) and cells[0].isdecimal():
        return list(_CONLLU_COLUMNS)
    return ["words", *(f"column{number}" for number in range(2, len(cells))), "tags"][: len(cells)]


def _read_sentences(file: TextFile, format: TableFormat) -> Iterator[list[_Line]]:
    """Yield each sentence's lines. Comments and document markers stay with the sentence that follows them."""
    lines: list[_Line] = []
    size = 0
    word_count = 0
    for number, line in enumerate(file.row_lines(), 1):
        if text := line.rstrip(" \t\r\n\x1a"):
            is_comment = file.suffix == ".conllu" and text.startswith("#")
            lines.append(_Line(number, text, [] if is_comment else _split_line(text, format.delimiter)))
            size += len(text)
            word_count += bool(lines[-1].cells)
            if size > MAX_LINE_LENGTH:
                raise file.error(lines[0].number, "this sentence never ends. Put a blank line after each sentence.")
        elif word_count:
            yield lines
            lines = []
            size = 0
            word_count = 0
        elif lines:
            lines.append(_Line(number, "", []))
    if word_count:
        yield lines


def _split_line(text: str, delimiter: str | None) -> list[str]:
    """Return a line's cells, or an empty list if the line holds no word."""
    delimiter = delimiter or ("\t" if "\t" in text else None)
    parts = text.split(delimiter) if delimiter else re.split(" +", text.strip(" "))
    cells = [clean_cell(part) or (BLANK_WORD if part else "") for part in parts]
    # A hashtag is a word, and so is `#` itself in CoNLL-2003.
    is_comment = text.startswith("#") and "\t" not in text and ("=" in text or text.startswith(("# new", "#begin")))
    is_comment |= text.startswith(("#\thttp", "# text = ", "# sent_id"))
    is_range_or_node = len(cells) == len(_CONLLU_COLUMNS) and _RANGE_OR_EMPTY_NODE.fullmatch(cells[0])
    return [] if is_comment or is_range_or_node or cells[0] == "-DOCSTART-" else cells
