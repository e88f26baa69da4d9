"""Files with a word on each line and a blank line after each sentence: CoNLL and CoNLL-U. A row is a sentence."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice

from spanloom.errors import quote
from spanloom.readers.files import LONGEST_ROW, TextFile
from spanloom.readers.objects import object_row
from spanloom.readers.rows import Row, Table, TableFormat, Wanted, clean

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_CONLLU = ("id", "words", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_LOOKED_AT = 200  # lines
_NO_WORD = re.compile(r"\d+[-.]\d+")  # a range of words, or an empty node

Line = tuple[int, str, list[str]]  # its number, its text, and its cells if it holds a word


def read_conll(file: TextFile, wanted: Wanted, format: TableFormat) -> Table:
    return Table(_rows(file, wanted, format), by_word=True)


def holds_a_word_to_a_line(file: TextFile, tags: Collection[str]) -> bool:
    """For a file whose name does not say, and that may as well have a sentence to a line."""
    lines = [line.strip() for line in islice(file.lines(), _LOOKED_AT)]
    words = [cells for line in lines if line and not line.startswith("# ") and (cells := _cells(line, None))]
    if len({len(cells) for cells in words}) != 1:
        return False
    if len(words[0]) == 1:
        return "" in lines[:-1]
    return "upos" in _names(words[0]) or 2 * sum(cells[-1] in tags for cells in words) > len(words)


def with_tags(row: Row, tags: str) -> Iterator[str]:
    """The sentence's lines as they came, with one more column."""
    pending = iter(tags.split())
    for number, line in enumerate(row.original):
        gap = "\t" if "\t" in line else " "
        yield f"{line}{gap}{next(pending, '_')}" if number in row.word_lines else line
    yield ""


def _rows(file: TextFile, wanted: Wanted, format: TableFormat) -> Iterator[Row]:
    names = format.columns or []
    for lines in _sentences(file, format):
        words = [line for line in lines if line[2]]
        names = names or _names(words[0][2])
        for number, text, cells in words:
            if len(cells) != len(names) or not cells[names.index("words") if "words" in names else 0]:
                count = sum(map(bool, cells))
                raise file.error(number, f"{quote(text)} fills {count} of the {len(names)} columns of this file.")
        columns = {name: [cells[at] or "_" for _, _, cells in words] for at, name in enumerate(names)}
        if not format.columns and "upos" in columns:
            columns |= {"form": columns["words"], "tags": columns["upos"]}
        # CoNLL-U writes an underscore for what is not known.
        known = {name: [] if name != "words" and set(own) == {"_"} else own for name, own in columns.items()}
        row = object_row(known, replace(wanted, words=list(wanted)), file.path, words[0][0], "line")
        places = frozenset(at for at, line in enumerate(lines) if line[2])
        yield row._replace(original=[text for _, text, _ in lines], word_lines=places)


def _names(first: list[str]) -> list[str]:
    if len(first) == len(_CONLLU) and first[0].isdecimal():
        return list(_CONLLU)
    return ["words", *(f"column{number}" for number in range(2, len(first))), "tags"][: len(first)]


def _sentences(file: TextFile, format: TableFormat) -> Iterator[list[Line]]:
    """Comments and marks between documents stay with the sentence that follows them."""
    lines, size, has_words = list[Line](), 0, False
    for number, line in enumerate(file.lines(), 1):
        text = line.rstrip(" \t\r\n\x1a")
        if text:
            is_comment = file.suffix == ".conllu" and text.startswith("#")
            lines.append((number, text, cells := [] if is_comment else _cells(text, format.delimiter)))
            size, has_words = size + len(text), has_words or bool(cells)
            if size > LONGEST_ROW:
                raise file.error(lines[0][0], "this sentence never ends. Put a blank line after each.")
        elif has_words:
            yield lines
            lines, size, has_words = [], 0, False
        elif lines:
            lines.append((number, "", []))
    if has_words:
        yield lines


def _cells(text: str, delimiter: str | None) -> list[str]:
    delimiter = delimiter or ("\t" if "\t" in text else None)
    cells = [clean(cell) for cell in (text.split(delimiter) if delimiter else re.split(" +", text.strip(" ")))]
    # A hashtag is a word, and so is `#` itself in CoNLL-2003.
    is_comment = text.startswith("#") and "\t" not in text and ("=" in text or text.startswith(("# new", "#begin")))
    is_no_word = len(cells) == len(_CONLLU) and _NO_WORD.fullmatch(cells[0])
    return [] if is_comment or is_no_word or cells[0] == "-DOCSTART-" else cells
