"""Shows a comparison's learning curves: as charts, and as a sentence on whether the last added rows helped."""

from collections import defaultdict
from typing import Any

from spanloom.reports.charts import Chart, Series, make_chart
from spanloom.units import format_score

Curve = dict[str, Any]  # as reports/learning_curves.py makes it


def curve_charts(curves: list[Curve]) -> list[Chart]:
    """Return a chart for each score, with a line for each set of runs."""
    curves_by_title = defaultdict(list)
    for curve in curves:
        curves_by_title["{task}: {metric} ({split})".format(**curve)].append(curve)
    charts = []
    for title, shown in curves_by_title.items():
        has_rows = all(point["rows"] for curve in shown for point in curve["points"])
        lines = [_line(curve, "rows" if has_rows else "fraction") for curve in shown]
        charts.append(
            make_chart(title, "training rows" if has_rows else "fraction of the data", lines, allow_log_x=True)
        )
    return charts


def curve_notes(curves: list[Curve]) -> list[str]:
    return [_note(curve) for curve in curves if curve["last_difference"]]


def _line(curve: Curve, axis: str) -> Series:
    points = curve["points"]
    lows, highs = ([p["value"] if p[bound] is None else p[bound] for p in points] for bound in ("low", "high"))
    values = [point["value"] for point in points]
    return Series(curve["name"] or curve["metric"], [p[axis] for p in points], values, lows, highs, has_dots=True)


def _note(curve: Curve) -> str:
    smaller, largest = curve["points"][-2:]
    if smaller["rows"] and largest["rows"]:
        step = f"from {smaller['rows']:,} to {largest['rows']:,} training rows"
    else:
        step = f"from {smaller['fraction']:.3g} to {largest['fraction']:.3g} of the data"
    difference = curve["last_difference"]
    value, low, high = (format_score(difference[key], sign="+") for key in ("value", "low", "high"))
    if difference["low"] <= 0 <= difference["high"]:
        verdict = "These runs can't tell whether more data would help."
    elif (difference["value"] < 0) == curve["lower_is_better"]:
        verdict = "It is still improving, so more data should help."
        if largest["steps"] > smaller["steps"]:
            verdict += (
                f" Part of that may be from training longer: {largest['steps']:,} steps against {smaller['steps']:,}."
            )
    else:
        verdict = "It got worse, so check the added rows and the length of training."
    subject = ", ".join(filter(None, [curve["task"], curve["name"]]))
    return f"Learning curve of {subject}: {step}, {curve['metric']} changes by {value} ({low} to {high}). {verdict}"
