"""Prints results as rows of Markdown tables."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any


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
