"""WSC and DPR as T5 poses them: the pronoun stands between asterisks, and the model writes what it refers to."""

import re
from collections.abc import Iterable, Iterator, Sequence

from spanloom.readers.files import TextFile
from spanloom.readers.rows import Row
from spanloom.tasks.benchmarks.dataset import Cells, Copy, Dataset, ModelSource, OnHub, Published, Tables

_DPR_SHA256 = {
    "train": "bc0a54b3ca1009d8d5b2ca5a221086aee2b0fc5cd03b22b9dfa9cdf44c629cec",
    "test": "cf1cf025e1d59a5b363e6dcfbd5a13aae8a9830831ac16fd7f865aca7a1559d8",
}


def wsc(cells: Cells) -> Iterable[Cells]:
    cells = cells.get("target", {}) | cells
    words, index = cells["text"].split(" "), int(cells["span2_index"])
    pronoun = cells["span2_text"].strip(',."')
    # In two texts the index is one off, or the pronoun touches punctuation.
    index = next((at for at in (index, index + 1) if words[at].strip(',."').casefold() == pronoun.casefold()), index)
    word = words[index].rstrip(',."')
    words[index] = f"*{word}* {words[index].removeprefix(word)}".rstrip()
    return [cells | {"marked_text": " ".join(words), "span1_text": _as_in_text(cells)}]


def _as_in_text(cells: Cells) -> str:
    """The candidate with the case and punctuation that the text has, as in TensorFlow Datasets' `wsc.fixed`."""
    span: str = cells["span1_text"]
    if span in cells["text"]:
        return span
    first = cells["text"].split()[int(cells["span1_index"])][0]
    return ((span[0].lower() if first.islower() else span[0].upper()) + span[1:]).rstrip(".").replace("\n", " ")


def _read_dpr(files: Sequence[TextFile], tables: Tables) -> Iterator[Row]:
    """The publisher's record has four lines: the sentence, the pronoun, both candidates, and the right one."""
    for file in files:
        if file.suffix != ".txt":
            yield from tables([file])
            continue
        lines = [(number, line.strip()) for number, line in enumerate(file.lines(), 1) if line.strip()]
        for start in range(0, len(lines), 4):
            texts = (text for _, text in lines[start : start + 4])
            cells = dict(zip(("sentence", "pronoun", "candidates", "referent"), texts, strict=False))
            yield Row({}, cells, file.path, lines[start][0], "")


def _dpr(cells: Cells) -> Iterable[Cells]:
    marked = re.sub(f" ({re.escape(cells['pronoun'])})(?=[ .,])", r" *\1*", cells["sentence"], count=1)
    referent = cells["candidates"][int(cells["label"])] if "label" in cells else cells["referent"]
    return [cells | {"marked_text": marked, "span1_text": referent, "label": "True"}]


DATASETS = {
    "dpr": Dataset(
        "Definite Pronoun Resolution (Rahman and Ng, 2012)",
        {
            split: ModelSource(
                [Copy([f"dpr/{split}.c.txt"])],
                [
                    Published(
                        f"http://www.hlt.utdallas.edu/~vince/data/emnlp12/{split}.c.txt", f"dpr/{split}.c.txt", sha
                    )
                ],
                OnHub("community-datasets/definite_pronoun_resolution", f"plain_text/{split}-*.parquet", "dpr"),
            )
            for split, sha in _DPR_SHA256.items()
        },
        _dpr,
        _read_dpr,
    )
}
