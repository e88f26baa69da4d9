"""Reads the rows of a data set, and prints results as rows of Markdown tables."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        options = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
        return list(csv.DictReader(file, **options))


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def format_score(score: Mapping[str, Any], digits: int = 2) -> str:
    """Format one of a run's scores with its confidence interval."""
    if score["low"] is None:
        return f"{score['value']:.{digits}f}"
    return f"{score['value']:.{digits}f} ({score['low']:.{digits}f} to {score['high']:.{digits}f})"


def format_median(values: Sequence[float], unit: str = "", spec: str = ".2f") -> str:
    """Format the median of repeated measurements, followed by their range."""
    return f"{median(values):{spec}}{unit} ({min(values):{spec}} to {max(values):{spec}})"
