"""Precision, recall and F1 for each label or entity type."""

from typing import Any

from spanloom.diagnostics.scored_split import ScoredSplit
from spanloom.metrics.catalogue import LABEL_METRICS, METRICS, class_tally


def has_classes(scored: ScoredSplit) -> bool:
    """Return whether the task is scored by its labels. A decoder that is scored as text or as numbers is not."""
    if scored.output.fixed_outputs:
        return False
    kinds = [kind for _, kind, _ in scored.score.settings["metrics"]]
    is_scored_otherwise = all(kind in METRICS and kind not in LABEL_METRICS for kind in kinds)
    return not is_scored_otherwise and bool(scored.labels or scored.score.settings["predicts"])


def class_entries(scored: ScoredSplit) -> list[dict[str, Any]]:
    """Return a row of results.json for each class that is a target, or a prediction that is a known label."""
    if not has_classes(scored):
        return []
    tally = class_tally(scored.outcomes, scored.score.settings["predicts"])
    counts = tally.counts()
    is_free_text = scored.output.single_answer and not scored.score.settings["classes"]
    known = set(scored.labels)
    columns = (counts.precision, counts.recall, counts.f1, counts.actual, counts.predicted)
    return [
        scored.ids
        | {"label": label, "precision": 100 * precision, "recall": 100 * recall, "f1": 100 * f1}
        | {"count": int(count), "predicted": int(predicted)}
        for label, precision, recall, f1, count, predicted in zip(
            tally.names, *(column[:-1].tolist() for column in columns), strict=True
        )
        if count or (predicted and (label in known or not is_free_text))
    ]
