"""Reads a table of a simulator's guesses, and turns guesses into the entries of results.json."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spanloom.errors import InputError
from spanloom.metrics.simulatability import METHOD, Guesses, count_rows, estimate_las
from spanloom.readers.files import TextFile
from spanloom.readers.rows import ColumnSpec, TableFormat
from spanloom.readers.tables import read_table

_MAX_LABELS = 100  # With more, the targets are free text, and get no figures of their own.


def read_guesses(path: Path) -> list[Guesses]:
    *required, target = Guesses._fields
    guesses = []
    for row in read_table(TextFile(path), ColumnSpec(required, [target]), TableFormat()).rows:
        if empty := [name for name in required if not row.fields[name]]:
            raise InputError(f"{row.location}: {empty[0]} is empty, and must be a label.")
        guesses.append(Guesses(**row.fields))
    return guesses


def las_entry(rows: Sequence[Guesses], task: str, split: str, step: int = -1) -> dict[str, Any]:
    """Return a row for `scores`. Its `labels` are by true label, or else by the model's prediction."""
    figures = _figures(rows)
    if figures["value"] is None:
        raise InputError(
            f"{task}, {split}: LAS is undefined, since it needs rows whose explanation gives the prediction away and "
            f"rows where it does not. There are {figures['leaking']:,} and {figures['not_leaking']:,}."
        )
    has_targets = all(row.target for row in rows)
    by_label: dict[str, list[Guesses]] = defaultdict(list)
    for row in rows:
        by_label[row.target if has_targets and row.target else row.prediction].append(row)
    labels = sorted(by_label) if len(by_label) <= _MAX_LABELS else []
    return {
        "task": task,
        "split": split,
        "step": step,
        "metric": "las",
        **figures,
        "seconds": 0.0,
        "labels": [{"label": label} | _figures(by_label[label]) for label in labels],
        "settings": {"method": METHOD, "labels_by": "target" if has_targets else "prediction"},
    }


def _figures(rows: Sequence[Guesses]) -> dict[str, Any]:
    counts = count_rows(rows)
    estimate = estimate_las(counts)
    not_leaking, leaking = counts.sum(1).tolist()
    values = estimate._asdict() if estimate else dict.fromkeys(["value", "low", "high"])
    return values | {"examples": len(rows), "leaking": leaking, "not_leaking": not_leaking}
