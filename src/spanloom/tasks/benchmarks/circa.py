"""Circa (Louis et al., 2020): indirect answers to yes/no questions, with the splits of Li, Neely and Nolte (2021)."""

import random
from collections.abc import Iterable
from functools import partial

from spanloom.errors import InputError
from spanloom.readers.rows import Row
from spanloom.tasks.benchmarks.dataset import Cells, Dataset, Download, HubFiles, SplitSource

_ROW_COUNT = 34_268
# The order is that of Li et al., because their shuffle depends on it.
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
# The hub stores a label as its index in these lists, and NA as -1.
_BASIC = ["Yes", "No", "In the middle, neither yes nor no"]
_CONDITIONAL = ["Yes, subject to some conditions", "Other"]
_UNSURE = "I am not sure how X will interpret Y's answer"
_HUB_LABELS = {
    "goldstandard1": [*_BASIC, "Probably yes / sometimes yes", "Probably no", *_CONDITIONAL, _UNSURE, "NA"],
    "goldstandard2": [*_BASIC, *_CONDITIONAL, "NA"],
}
_DOWNLOAD = Download(
    "https://raw.githubusercontent.com/google-research-datasets/circa/main/circa-data.tsv",
    "circa/circa-data.tsv",
    "98454df6b716dd7ff5f83a3db298849f05414688e81c2ee21b8e5a548ed897aa",
)
_SOURCE = SplitSource(HubFiles("google-research-datasets/circa", "data/train-*.parquet", "circa"), [_DOWNLOAD])


def _name_labels(cells: Cells) -> Iterable[Cells]:
    numeric_columns = (column for column in _HUB_LABELS if str(cells.get(column)).lstrip("-").isdecimal())
    return [cells | {column: _HUB_LABELS[column][int(cells[column])] for column in numeric_columns}]


def _select_split(all_rows: Iterable[Row], split: str, seed: int, matched: bool) -> Iterable[Row]:
    """Split the data 60/20/20: by row for the `matched` splits, and otherwise by context."""
    rows = [row._replace(cells={"id": str(index)} | row.cells) for index, row in enumerate(all_rows)]
    ids = [str(index) for index in range(_ROW_COUNT)]
    if len(rows) != len(ids) or {row.cells["id"] for row in rows} != set(ids):
        file = rows[0].path if rows else "Circa's file"
        raise InputError(f"{file} has {len(rows):,} rows. The published splits need all {len(ids):,}, with their ids.")
    for row in rows:
        if row.cells.get("context") not in CONTEXTS:
            raise InputError(f"{row.location}: the context is not one of Circa's ten.")

    contexts = list(CONTEXTS)
    generator = random.Random(seed)  # Both shuffles must draw from it, in this order.
    generator.shuffle(ids)
    generator.shuffle(contexts)
    column, values = ("id", ids) if matched else ("context", contexts)
    train_end = len(values) * 3 // 5
    test_end = train_end + len(values) // 5
    splits = {"train": values[:train_end], "test": values[train_end:test_end], "validation": values[test_end:]}
    selected = set(splits[split])
    return [row for row in rows if row.cells[column] in selected]


DATASETS = {
    f"circa/{kind}": Dataset(
        "Circa (Louis, Roth and Radlinski, 2020)",
        dict.fromkeys(("train", "validation", "test"), _SOURCE),
        _name_labels,
        select_split=partial(_select_split, matched=kind == "matched"),
    )
    for kind in ("matched", "unmatched")
}
