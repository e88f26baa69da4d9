"""Pronoun resolution (WSC and DPR) as in T5: asterisks mark the pronoun, and the model writes what it refers to."""

import re
from collections.abc import Iterable, Iterator, Sequence

from spanloom.readers.files import TextFile
from spanloom.readers.rows import Row
from spanloom.tasks.benchmarks.dataset import Cells, Dataset, Download, HubFiles, SplitSource, TableReader

_DPR_SHA256 = {
    "train": "bc0a54b3ca1009d8d5b2ca5a221086aee2b0fc5cd03b22b9dfa9cdf44c629cec",
    "test": "cf1cf025e1d59a5b363e6dcfbd5a13aae8a9830831ac16fd7f865aca7a1559d8",
}


def convert_wsc(cells: Cells) -> Iterable[Cells]:
    cells = cells.get("target", {}) | cells
    words = cells["text"].split(" ")
    index = int(cells["span2_index"])
    pronoun = cells["span2_text"].strip(',."')
    # In two texts the index is off by one, or the pronoun touches punctuation.
    index = next((i for i in (index, index + 1) if words[i].strip(',."').casefold() == pronoun.casefold()), index)
    word = words[index].rstrip(',."')
    words[index] = f"*{word}* {words[index].removeprefix(word)}".rstrip()
    return [cells | {"marked_text": " ".join(words), "span1_text": _candidate_as_written(cells)}]


def _candidate_as_written(cells: Cells) -> str:
    """Return the candidate with the text's case and punctuation, as in TensorFlow Datasets' `wsc.fixed`."""
    span: str = cells["span1_text"]
    if span in cells["text"]:
        return span
    is_lowercase = cells["text"].split()[int(cells["span1_index"])][0].islower()
    initial = span[0].lower() if is_lowercase else span[0].upper()
    return (initial + span[1:]).rstrip(".").replace("\n", " ")


def _read_dpr(files: Sequence[TextFile], read_tables: TableReader) -> Iterator[Row]:
    """Read tables, or the publisher's four-line records: sentence, pronoun, both candidates, correct candidate."""
    for file in files:
        if file.suffix != ".txt":
            yield from read_tables([file])
            continue
        lines = [(number, line.strip()) for number, line in enumerate(file.lines(), 1) if line.strip()]
        for start in range(0, len(lines), 4):
            texts = (text for _, text in lines[start : start + 4])
            cells = dict(zip(("sentence", "pronoun", "candidates", "referent"), texts, strict=False))
            yield Row({}, cells, file.path, lines[start][0], "")


def _convert_dpr(cells: Cells) -> Iterable[Cells]:
    marked = re.sub(f" ({re.escape(cells['pronoun'])})(?=[ .,])", r" *\1*", cells["sentence"], count=1)
    referent = cells["candidates"][int(cells["label"])] if "label" in cells else cells["referent"]
    return [cells | {"marked_text": marked, "span1_text": referent, "label": "True"}]


def _dpr_source(split: str) -> SplitSource:
    url = f"http://www.hlt.utdallas.edu/~vince/data/emnlp12/{split}.c.txt"
    hub = HubFiles("community-datasets/definite_pronoun_resolution", f"plain_text/{split}-*.parquet", "dpr")
    return SplitSource(hub, [Download(url, f"dpr/{split}.c.txt", _DPR_SHA256[split])])


_DPR_SPLITS = {split: _dpr_source(split) for split in _DPR_SHA256}
DATASETS = {"dpr": Dataset("Definite Pronoun Resolution (Rahman and Ng, 2012)", _DPR_SPLITS, _convert_dpr, _read_dpr)}
