"""Computes a benchmark's average: the mean over its tasks of the mean of each task's metrics."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from spanloom.runs.scores import Score

AVERAGE = "average"  # the metric's name in results.json
_METHOD = "mean over tasks of the mean of each task's metrics; the tasks' margins add in squares"


def average_entry(name: str, groups: Sequence[Sequence[str]], scores: Iterable[Score]) -> dict[str, Any] | None:
    """Average the scores of one split and step. Each group counts as one task. Return None if a task has no score."""
    by_task = {score.task: score for score in scores if score.metrics}
    if not all(task in by_task for group in groups for task in group):
        return None
    weighted = [(by_task[task], 1 / len(group) / len(groups)) for group in groups for task in group]
    value = math.fsum(weight * _mean(score, "value") for score, weight in weighted)
    parts = [score for score, _ in weighted]

    def margin(bound: str) -> float:
        """Tasks err independently. The metrics of one task are taken to err together."""
        return math.hypot(*(weight * (_mean(score, bound) - _mean(score, "value")) for score, weight in weighted))

    has_interval = all(estimate["low"] is not None for score in parts for estimate in score.metrics.values())
    tasks_with_notes = ", ".join(score.task for score in parts if score.note)
    return {
        "task": name,
        "split": parts[0].split,
        "step": parts[0].step,
        "metric": AVERAGE,
        "value": value,
        "low": value - margin("low") if has_interval else None,
        "high": value + margin("high") if has_interval else None,
        "examples": sum(score.examples for score in parts),
        "seconds": round(sum(score.seconds for score in parts), 3),
        "settings": {"method": _METHOD, "tasks": [list(group) for group in groups], "version": parts[0].version},
    } | ({"note": f"see the note on {tasks_with_notes}"} if tasks_with_notes else {})


def _mean(score: Score, key: str) -> float:
    return fmean(estimate[key] for estimate in score.metrics.values())
