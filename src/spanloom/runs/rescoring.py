"""Computes again, from its saved predictions, a score that an earlier version of the metrics stored.

Version 1, of Spanloom 0.1.0, left predictions out of the classes of a task without `labels`, scored empty answers by
SQuAD 1.1's rule, and gave rare classes intervals that were too narrow.
"""

from collections.abc import Iterable
from typing import Any

from spanloom.metrics.catalogue import find_metric
from spanloom.metrics.intervals import estimate_metric
from spanloom.metrics.outcomes import parse_outcomes

METRICS_VERSION = 2  # Raise it when a built-in metric's value or interval is corrected.
# These keep their stored values, which were right. "own" is a user's function, and the others take long to compute.
_KEPT_KINDS = ("own", "rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "chrf", "explanation_bleu")


def rescored(document: dict[str, Any], lines: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Return the content of a score's file as it would be written today. `lines` are its predictions."""
    settings = document["settings"]
    document = {key: value for key, value in document.items() if key != "mean_error"} | {"version": METRICS_VERSION}
    metrics = {
        name: find_metric(kind, settings["labels"], settings["predicts"])
        for name, kind, _ in settings["metrics"]
        if kind not in _KEPT_KINDS and "objective" not in settings  # A corpus has an objective.
    }
    if not metrics:
        return document
    outcomes = parse_outcomes(lines, settings)
    if len(outcomes.predictions) != document["examples"]:
        raise ValueError("the file of predictions is cut short")
    estimates = {name: estimate_metric(metric, outcomes)._asdict() for name, metric in metrics.items()}
    methods = [
        [name, kind, metrics[name].method if name in metrics else method] for name, kind, method in settings["metrics"]
    ]
    return document | {"metrics": document["metrics"] | estimates, "settings": settings | {"metrics": methods}}
