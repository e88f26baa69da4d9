"""Formats durations, counts, scores and sizes for people to read."""

import math


def format_duration(seconds: float) -> str:
    minutes, remainder = divmod(round(seconds), 60)
    if minutes >= 6000:
        return f"{minutes / 60:,.0f}h"
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    if minutes:
        return f"{minutes}m {remainder:02}s"
    return f"{remainder}s" if seconds >= 9.5 else f"{seconds:.1f}s"


def format_count(number: float) -> str:
    """Format a number to three significant digits, as in 60.5M."""
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= 0.9995 * unit:
            return f"{number / unit:.3g}{suffix}"
    return f"{number:.3g}"


def format_score(value: float, sign: str = "") -> str:
    """Format a score with two decimals, or with enough for two digits: the error of a regression can be 0.00003."""
    decimals = 1 - math.floor(math.log10(abs(value))) if 1e-12 < abs(value) < 0.1 else 2
    return f"{value:{sign}.{decimals}f}"


def format_gigabytes(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:,.0f} GB" if num_bytes >= 1e11 else f"{num_bytes / 1e9:.3g} GB"
