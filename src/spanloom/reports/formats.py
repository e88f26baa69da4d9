"""Formats a comparison as Markdown, CSV, LaTeX, JSON or HTML, and writes it to files."""

import json
from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

from spanloom.errors import InputError, suggest
from spanloom.reports.charts import Chart, Series, make_chart
from spanloom.reports.curve_notes import curve_charts
from spanloom.reports.pages import render_page
from spanloom.reports.tables import Comparison, comparison_table, model_table, to_csv, to_latex, to_markdown
from spanloom.storage.files import write_lines

_MAX_CHARTED_METRICS = 12


def _to_html(comparison: Comparison) -> str:
    table = comparison_table(comparison)
    curves = curve_charts(comparison["learning_curves"])[:_MAX_CHARTED_METRICS]
    charts = _score_charts(comparison)
    models = model_table(comparison)
    return render_page("comparison.html", title="Comparison", table=table, models=models, curves=curves, charts=charts)


_FORMATS: dict[str, tuple[str, Callable[[Comparison], str]]] = {  # each format's file suffix and formatter
    "markdown": (".md", to_markdown),
    "csv": (".csv", to_csv),
    "latex": (".tex", to_latex),
    "json": (".json", lambda comparison: json.dumps(comparison, indent=2, ensure_ascii=False)),
    "html": (".html", _to_html),
}


def format_comparison(comparison: Comparison, format_name: str) -> str:
    if format_name not in _FORMATS:
        raise InputError(f"There is no format {format_name!r}. {suggest(format_name, ['table', *_FORMATS])}")
    _, formatter = _FORMATS[format_name]
    return formatter(comparison)


def write_comparison(comparison: Comparison, path: Path) -> None:
    """Write one file in the format that the suffix of `path` names, or every format if `path` is a folder."""
    formatters = dict(_FORMATS.values())
    if formatter := formatters.get(path.suffix.lower()):
        return write_lines(path, [formatter(comparison)])
    if path.is_file() or (path.suffix[1:].isalpha() and not path.is_dir()):
        raise InputError(f"--out {path}: name a folder, or a file that ends in {', '.join(formatters)}.")
    for suffix, formatter in formatters.items():
        write_lines(path / f"comparison{suffix}", [formatter(comparison)])


def _score_charts(comparison: Comparison) -> list[Chart]:
    """Plot each metric against cost (or time, if unpriced), and against model size and data fraction if they vary."""
    runs = comparison["runs"]
    has_costs = all(run["cost"] is not None for run in runs)
    main_axis = "cost" if has_costs else "total minutes"
    x_by_axis = {
        main_axis: {run["name"]: run["cost"] if has_costs else run["wall_seconds"] / 60 for run in runs},
        "parameters": {run["name"]: run["parameters"] for run in runs},
        "fraction of the data": {run["name"]: _parse_fraction(run["fraction"]) for run in runs},
    }
    if comparison["learning_curves"]:
        del x_by_axis["fraction of the data"]
    scores_by_title = defaultdict(list)
    for score in sorted(comparison["scores"], key=lambda score: score["metric"] != "average"):  # Averages come first.
        scores_by_title["{task}: {metric} ({split})".format(**score)].append(score)
    charts = []
    for title, scores in list(scores_by_title.items())[:_MAX_CHARTED_METRICS]:
        for axis, x_by_run in x_by_axis.items():
            dots = [_dot(x_by_run[score["run"]], score) for score in scores if x_by_run[score["run"]] is not None]
            if axis == main_axis or len({dot.x[0] for dot in dots}) > 1:
                charts.append(make_chart(title, axis, dots, allow_log_x=True))
    return charts


def _dot(x: float, score: dict[str, Any]) -> Series:
    low, high = ([] if score[bound] is None else [score[bound]] for bound in ("low", "high"))
    return Series(score["run"], [x], [score["value"]], low, high, has_dots=True)


def _parse_fraction(text: str | None) -> float | None:
    try:
        return float(Fraction(text or ""))
    except (ValueError, ZeroDivisionError):
        return None
