"""Arranges the scores of a comparison as models by tasks, with each model's mean."""

import math
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

from spanloom.reports.groups import SeedGroup
from spanloom.reports.stored_runs import ScoreKey
from spanloom.runs.averages import AVERAGE

Row = dict[str, Any]  # an item of "scores" in what `compare --json` prints


def model_matrix(groups: list[SeedGroup], scores: list[Row]) -> dict[str, Any] | None:
    """Return "by_model" of a comparison, or None unless several models were scored on several tasks or test sets.

    A model is what the runs started from. If that does not tell two runs of a task apart, each run is a model.
    """
    groups_by_name = {group.name: group for group in groups}
    first_metrics: dict[tuple[str, str], str] = {}
    averaged = []
    for score in scores:
        key = ScoreKey(score["task"], score["split"], score["metric"])
        if groups_by_name[score["run"]].is_percentage(key) and key.metric != AVERAGE:
            first_metric = first_metrics.setdefault((key.task, key.split), key.metric)
            averaged += [score] if key.metric == first_metric else []
    columns = [ScoreKey(*column, metric) for column, metric in first_metrics.items()]
    cells = _cells_by_model(averaged, lambda run: _starting_model(groups_by_name[run]))
    if sum(map(len, cells.values())) < len(averaged):
        cells = _cells_by_model(averaged, lambda run: run)
    if len(cells) < 2 or max(map(len, cells.values())) < 2:
        return None
    rows = []
    for model, by_column in cells.items():
        values = [by_column[column]["value"] if column in by_column else None for column in columns]
        mean = _mean(list(by_column.values())) if len(by_column) == len(columns) else None
        rows.append({"model": model, "values": values, "mean": mean})
    return {"columns": [column._asdict() for column in columns], "rows": rows}


def _cells_by_model(scores: list[Row], model_of: Callable[[str], str]) -> dict[str, dict[ScoreKey, Row]]:
    cells: dict[str, dict[ScoreKey, Row]] = defaultdict(dict)
    for score in scores:
        cells[model_of(score["run"])][ScoreKey(score["task"], score["split"], score["metric"])] = score
    return cells


def _starting_model(group: SeedGroup) -> str:
    """Name the model that a group's runs started from. A member of the same sweep goes by its name there."""
    run = group.runs[0]
    source = run.recipe.get("model.from") or run.recipe.get("model")
    if not source:
        return f"{run.recipe['model.preset']} (fresh)" if "model.preset" in run.recipe else group.name
    return run.after or source


def _mean(scores: list[Row]) -> dict[str, float | None]:
    """The test sets of one task share a model, so their margins add. Those of different tasks add in squares."""
    value = fmean(score["value"] for score in scores)
    if any(score["low"] is None for score in scores):
        return {"value": value, "low": None, "high": None}

    def margin(bound: str) -> float:
        by_task: dict[str, float] = defaultdict(float)
        for score in scores:
            by_task[score["task"]] += (score[bound] - score["value"]) / len(scores)
        return math.hypot(*by_task.values())

    return {"value": value, "low": value - margin("low"), "high": value + margin("high")}
