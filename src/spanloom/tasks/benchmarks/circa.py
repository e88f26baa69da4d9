"""Circa (Louis et al., 2020), with the splits of Li, Neely and Nolte (2021)."""

import random
from collections.abc import Iterable
from functools import partial

from spanloom.errors import InputError
from spanloom.readers.rows import Row
from spanloom.tasks.benchmarks.dataset import Cells, Copy, Dataset, ModelSource, OnHub, Published

ROWS = 34_268
# In the order of the study's ids, which its shuffle depends on.
CONTEXTS = [
    "X wants to know about Y's food preferences.",
    "X wants to know what activities Y likes to do during weekends.",
    "X wants to know what sorts of books Y likes to read.",
    "Y has just moved into a neighbourhood and meets his/her new neighbour X.",
    "X and Y are colleagues who are leaving work on a Friday at the same time.",
    "X wants to know about Y's music preferences.",
    "Y has just travelled from a different city to meet X.",
    "X and Y are childhood neighbours who unexpectedly run into each other at a cafe.",
    "Y has just told X that he/she is thinking of buying a flat in New York.",
    "Y has just told X that he/she is considering switching his/her job.",
]
# The hub stores a label as its place in these lists, and NA as -1.
_PLAIN = ["Yes", "No", "In the middle, neither yes nor no"]
_CONDITIONAL = ["Yes, subject to some conditions", "Other"]
_UNSURE = "I am not sure how X will interpret Y's answer"
_ON_HUB = {
    "goldstandard1": [*_PLAIN, "Probably yes / sometimes yes", "Probably no", *_CONDITIONAL, _UNSURE, "NA"],
    "goldstandard2": [*_PLAIN, *_CONDITIONAL, "NA"],
}
_SOURCE = ModelSource(
    [Copy(["circa/circa-data.tsv"])],
    [
        Published(
            "https://raw.githubusercontent.com/google-research-datasets/circa/main/circa-data.tsv",
            "circa/circa-data.tsv",
            "98454df6b716dd7ff5f83a3db298849f05414688e81c2ee21b8e5a548ed897aa",
        )
    ],
    OnHub("google-research-datasets/circa", "data/train-*.parquet", "circa"),
)


def _convert(cells: Cells) -> Iterable[Cells]:
    numbered = (column for column in _ON_HUB if str(cells.get(column)).lstrip("-").isdecimal())
    return [cells | {column: _ON_HUB[column][int(cells[column])] for column in numbered}]


def _divide(whole: Iterable[Row], split: str, seed: int, matched: bool) -> Iterable[Row]:
    """Matched splits divide the rows. Unmatched splits divide the ten situations."""
    rows = [row._replace(cells={"id": str(number)} | row.cells) for number, row in enumerate(whole)]
    ids, contexts = list(map(str, range(ROWS))), list(CONTEXTS)
    if len(rows) != ROWS or {row.cells["id"] for row in rows} != set(ids):
        where = rows[0].path if rows else "Circa's file"
        raise InputError(f"{where} has {len(rows):,} rows. The published splits need all {ROWS:,}, with their ids.")
    for row in rows:
        if row.cells.get("context") not in contexts:
            raise InputError(f"{row.place}: the context is not one of Circa's ten.")

    # Both shuffles draw on one generator, in this order.
    generator = random.Random(seed)
    generator.shuffle(ids)
    generator.shuffle(contexts)
    column, values = ("id", ids) if matched else ("context", contexts)
    train, test = len(values) * 3 // 5, len(values) // 5
    parts = {"train": values[:train], "test": values[train : train + test], "validation": values[train + test :]}
    chosen = set(parts[split])
    return [row for row in rows if row.cells[column] in chosen]


DATASETS = {
    f"circa/{kind}": Dataset(
        "Circa (Louis, Roth and Radlinski, 2020)",
        dict.fromkeys(("train", "validation", "test"), _SOURCE),
        _convert,
        divide=partial(_divide, matched=kind == "matched"),
    )
    for kind in ("matched", "unmatched")
}
