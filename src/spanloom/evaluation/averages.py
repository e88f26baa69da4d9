"""Computes a benchmark's average: the mean over its tasks of the mean of each task's metrics."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from spanloom.metrics.intervals import Z_95
from spanloom.runs.scores import Score
from spanloom.tasks.settings import MixtureSettings

AVERAGE = "average"  # the metric's name in results.json
_METHOD = "mean over tasks of the mean of each task's metrics; normal interval from the tasks' bootstraps"


def average_entry(name: str, groups: Sequence[Sequence[str]], scores: Iterable[Score]) -> dict[str, Any] | None:
    """Average the scores of one split and step. Each group counts as one task. Return None if a task has no score."""
    by_task = {score.task: score for score in scores if score.metrics}
    if not all(task in by_task for group in groups for task in group):
        return None
    weighted = [(by_task[task], 1 / len(group) / len(groups)) for group in groups for task in group]
    value = math.fsum(weight * fmean(m["value"] for m in score.metrics.values()) for score, weight in weighted)
    margin = Z_95 * math.hypot(*(weight * score.mean_error for score, weight in weighted))
    parts = [score for score, _ in weighted]
    tasks_with_notes = ", ".join(score.task for score in parts if score.note)
    return {
        "task": name,
        "split": parts[0].split,
        "step": parts[0].step,
        "metric": AVERAGE,
        "value": value,
        "low": value - margin,
        "high": value + margin,
        "examples": sum(score.examples for score in parts),
        "seconds": round(sum(score.seconds for score in parts), 3),
        "settings": {"method": _METHOD, "tasks": [list(group) for group in groups]},
    } | ({"note": f"see the note on {tasks_with_notes}"} if tasks_with_notes else {})


def score_entries(scores: Sequence[Score], mixtures: Mapping[str, MixtureSettings]) -> list[dict[str, Any]]:
    """Return the `scores` list of results.json: for each split and step, its scores and then every complete average."""
    entries: list[dict[str, Any]] = []
    for split, step in dict.fromkeys((score.split, score.step) for score in scores):
        matching = [score for score in scores if score.split == split and score.step == step]
        entries += [entry for score in matching for entry in score.entries()]
        averages = [average_entry(name, mix.average, matching) for name, mix in mixtures.items() if mix.average]
        entries += filter(None, averages)
    return entries
