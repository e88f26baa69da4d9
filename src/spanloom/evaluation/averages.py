"""A benchmark's average: of the metrics within each task, and then over the tasks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from spanloom.metrics.intervals import Z_95
from spanloom.runs.scores import Score
from spanloom.tasks.settings import MixtureSettings

AVERAGE = "average"
_METHOD = "mean over tasks of the mean of each task's metrics; normal interval from the tasks' bootstraps"


def average(name: str, groups: Sequence[Sequence[str]], scores: Iterable[Score]) -> dict[str, Any] | None:
    """Its line in results.json, from `scores` of one split and step; None unless they hold every task."""
    by_task = {score.task: score for score in scores if score.metrics}
    if not all(task in by_task for group in groups for task in group):
        return None
    parts = [(by_task[task], 1 / len(group) / len(groups)) for group in groups for task in group]
    value = math.fsum(weight * fmean(own["value"] for own in score.metrics.values()) for score, weight in parts)
    margin = Z_95 * math.hypot(*(weight * score.mean_error for score, weight in parts))
    first, doubtful = parts[0][0], [score.task for score, _ in parts if score.note]
    return {
        "task": name,
        "split": first.split,
        "step": first.step,
        "metric": AVERAGE,
        "value": value,
        "low": value - margin,
        "high": value + margin,
        "examples": sum(score.examples for score, _ in parts),
        "seconds": round(sum(score.seconds for score, _ in parts), 3),
        "settings": {"method": _METHOD, "tasks": [list(group) for group in groups]},
    } | ({"note": f"see the note on {', '.join(doubtful)}"} if doubtful else {})


def score_entries(scores: Sequence[Score], mixtures: Mapping[str, MixtureSettings]) -> list[dict[str, Any]]:
    """The lines of results.json: for each split and step its scores, and the averages that they make whole."""
    lines: list[dict[str, Any]] = []
    for occasion in dict.fromkeys((score.split, score.step) for score in scores):
        own = [score for score in scores if (score.split, score.step) == occasion]
        lines += [entry for score in own for entry in score.entries()]
        lines += filter(None, (average(name, mix.average, own) for name, mix in mixtures.items() if mix.average))
    return lines
