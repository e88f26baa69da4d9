"""Random tables of each kind of task, and the ways in which people spell and save them."""

import csv
import gzip
import io
import json
import random
import re
from itertools import chain

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet

from tests.helpers import FILLER, WORDS

TOPICS = ["billing", "delivery", "quality", "account"]
ODD_WORDS = ["café", "naïve,", '"big"', "it's", "a;b", "50%", "مرحبا", "中文", "NA", "x|y"]


def text(rng, odd=True):
    pool = [*FILLER * 3, *chain(*WORDS.values()), *(ODD_WORDS if odd else [])]
    return " ".join(["the", *rng.choices(pool, k=rng.randint(4, 11))])


def texts(count=60, seed=0):
    rng = random.Random(seed)
    return [text(rng, odd=False) for _ in range(count)]


def label_sets(rng, count=60):
    return [sorted(rng.sample(TOPICS, rng.choice([1, 1, 2, 3]))) for _ in range(count)]


def tagged_sentences(rng, count=40):
    """Return (words, tags) pairs."""
    sentences = []
    for _ in range(count):
        words = [*text(rng).split(), rng.choice([",", '"', "#", "."]), rng.choice(["Lyon", "Graz"])]
        sentences.append(
            (words, ["B-LOC" if word.istitle() else "B-ORG" if word in WORDS["tool"] else "O" for word in words])
        )
    return sentences


def delimited(header, rows, **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows([header, *rows] if header else rows)
    return out.getvalue()


def json_lines(header, rows):
    return "".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows)


def workbook(rows, merges=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(list(row))
    for cells in merges:
        book.active.merge_cells(cells)
    out = io.BytesIO()
    book.save(out)
    return out.getvalue()


def parquet(header, rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))), out)
    return out.getvalue()


def _with_groups(header, rows):
    groups = ["Details", *[""] * (len(header) - 2), "Values"] if len(header) > 2 else ["Details", ""]
    return [groups, header, *rows]


# Each saves a table of text cells. The key is the file's name.
CONTAINERS = {
    "plain.csv": delimited,
    "excel.csv": lambda header, rows: b"\xef\xbb\xbf" + delimited(header, rows, delimiter=";").encode(),
    "sep.csv": lambda header, rows: "sep=;\n" + delimited(header, rows, delimiter=";"),
    "quoted.csv": lambda header, rows: delimited(header, rows, quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "indexed.csv": lambda header, rows: delimited(["", *header], [(n, *row) for n, row in enumerate(rows)]),
    "titled.csv": lambda header, rows: delimited(["Export", *[""] * (len(header) - 1)], [header, *rows]),
    "grouped.csv": lambda header, rows: delimited(None, _with_groups(header, rows)),
    "unicode.txt": lambda header, rows: delimited(header, rows, delimiter="\t").encode("utf-16"),
    "packed.tsv.gz": lambda header, rows: gzip.compress(delimited(header, rows, delimiter="\t").encode()),
    "lines.jsonl": json_lines,
    "array.json": lambda header, rows: json.dumps([dict(zip(header, row, strict=True)) for row in rows], indent=2),
    "table.parquet": parquet,
    "book.xlsx": lambda header, rows: workbook([header, *rows]),
    "grouped.xlsx": lambda header, rows: workbook(_with_groups(header, rows), ["A1:B1"]),
}
# Each writes a list into one cell.
LIST_SPELLINGS = {
    "python": repr,
    "json": json.dumps,
    "numpy": lambda items: str(np.array(items)),
    "array": lambda items: repr(np.array(items, object)),
    "spaces": " ".join,
}
LABEL_SPELLINGS = LIST_SPELLINGS | {separator: separator.join for separator in (",", ", ", ";", " | ", "/", "+")}
LABEL_SPELLINGS |= {
    "tuple": lambda items: repr(tuple(items)),
    "set": lambda items: "{" + ", ".join(map(repr, items)) + "}",
    "r": lambda items: f"c({json.dumps(items)[1:-1]})",
    "unquoted": lambda items: f"[{', '.join(items)}]",
    "postgres": lambda items: "{" + ",".join(items) + "}",
    "choices": lambda items: json.dumps({"choices": items}) if len(items) > 1 else items[0],
    "angles": lambda items: "".join(f"<{item}>" for item in items),
    "hashtags": lambda items: " ".join(f"#{item}" for item in items),
}
NUMBER_SPELLINGS = {
    "point": "{:.2f}".format,
    "comma": lambda number: f"{number:.2f}".replace(".", ","),
    "english": "{:,.2f}".format,
    "german": lambda number: f"{number:,.2f}".translate(str.maketrans(",.", ".,")),
    "french": lambda number: f"{number:,.2f} €".translate(str.maketrans(",.-", "\u202f,−")),
    "swiss": lambda number: f"{number:,.2f}".replace(",", "’"),
    "dollars": lambda number: re.sub(r"^-?", r"\g<0>$", f"{number:,.2f}"),
}


def _word_rows(sentences, first_cell):
    return [
        (first_cell(n, i), *pair)
        for n, both in enumerate(sentences, 1)
        for i, pair in enumerate(zip(*both, strict=True))
    ]


def _conll(sentences, line="{word}\t{tag}"):
    blocks = (enumerate(zip(*both, strict=True), 1) for both in sentences)
    return "".join("".join(line.format(n=n, word=w, tag=t) + "\n" for n, (w, t) in block) + "\n" for block in blocks)


# Each saves (words, tags) pairs.
TAG_FILES = {
    "a.conll": _conll,
    "a.train": _conll,
    "a.tsv": _conll,
    "train": lambda sentences: "-DOCSTART- -X- O\n\n" + _conll(sentences, "{word} X {tag}"),
    "numbered.txt": lambda sentences: _conll(sentences, "{n}\t{word}\t{tag}"),
    "tag-first.bio": lambda sentences: _conll(sentences, "{tag}\t{word}"),
    "header.tsv": lambda sentences: "token\tlabel\n" + _conll(sentences),
    "header.txt": lambda sentences: "token\tlabel\n" + _conll(sentences),
    "lists.jsonl": lambda sentences: json_lines(
        ["id", "tokens", "ner_tags"], [(n, *s) for n, s in enumerate(sentences)]
    ),
    "lists.parquet": lambda sentences: parquet(["tokens", "ner_tags"], sentences),
    "ids.csv": lambda sentences: delimited(["sentence_id", "words", "labels"], _word_rows(sentences, lambda n, i: n)),
    "ids.jsonl": lambda sentences: json_lines(["sentence_id", "word", "tag"], _word_rows(sentences, lambda n, i: n)),
    "first.csv": lambda sentences: delimited(
        ["Sentence #", "Word", "Tag"], _word_rows(sentences, lambda n, i: "" if i else f"Sentence: {n}")
    ),
    "documents.csv": lambda sentences: delimited(
        ["doc_id", "sentence_id", "token", "tag"],
        [(n // 3, n % 3, *pair) for n, *pair in _word_rows(sentences, lambda n, i: n)],
    ),
    "comments.conll": lambda sentences: "".join(f"# Sentence {n}\n{_conll([s])}" for n, s in enumerate(sentences)),
    "named.txt": lambda sentences: "word tag\n" + _conll(sentences, "{word} {tag}"),
    "commas.csv": lambda sentences: delimited(["text", "tags"], [(" ".join(w), ",".join(t)) for w, t in sentences]),
    "counted.xlsx": lambda sentences: workbook([["n", "word", "tag"], *_word_rows(sentences, lambda n, i: i + 1)]),
} | {
    f"{name}.csv": lambda sentences, spell=spell: delimited(
        ["tokens", "tags"], [map(spell, both) for both in sentences]
    )
    for name, spell in LIST_SPELLINGS.items()
}


def save(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
