"""Summarizes a file of predictions for the report: a confusion matrix, and a bounded sample of the rows."""

import math
from collections import Counter
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from spanloom.runs.scores import Score, ScoreFiles
from spanloom.tasks.outputs.table import OUTPUT_TYPES

_MAX_LABELS = 30
_MAX_TEXT_CHARS = 1500


class PredictionSample(NamedTuple):
    score: Score
    rows: list[dict[str, Any]]
    mistakes: int  # in the whole file
    confusion_columns: list[str]  # empty if the task has no labels
    confusion: dict[str, list[int]]  # each target's count in each column
    tolerance: float | None  # For a numeric target, the mean error. A larger error counts as a mistake.


def sample_predictions(score: Score, files: ScoreFiles, max_rows: int) -> PredictionSample:
    """Sample the first wrong and the first correct rows. If there are too many, half of `max_rows` go to mistakes."""
    wrong_rows: list[dict[str, Any]] = []
    correct_rows: list[dict[str, Any]] = []
    pair_counts: Counter[tuple[str, str]] = Counter()  # by target and prediction
    targets: set[str] = set()
    mistakes = 0
    output = OUTPUT_TYPES[score.settings["predicts"]]

    def error_of(row: dict[str, Any]) -> float:
        return output.error(row.get("references") or [row["target"] or ""], row["prediction"])

    tolerance = None
    if output.is_numeric:
        errors = map(error_of, files.read_predictions(score.task, score.split, score.step))
        tolerance = fmean([error for error in errors if math.isfinite(error)] or [0])
    first_repeat = islice(files.read_predictions(score.task, score.split, score.step), score.examples)  # of any folds
    for row_number, row in enumerate(first_repeat, 1):
        target = row["target"] or ""
        prediction = row["prediction"]
        is_wrong = bool(target) and not error_of(row) <= (tolerance or 0)  # NaN is wrong too.
        mistakes += is_wrong
        if len(targets) <= _MAX_LABELS:
            pairs = output.confusion_pairs(target, prediction)
            pair_counts.update(pairs)
            targets.update(label for label, _ in pairs)
        kept_rows = wrong_rows if is_wrong else correct_rows
        if len(kept_rows) < max_rows:
            texts = [row["input"]["inputs_pretokenized"], target, prediction, " ".join(row.get("explanations", ()))]
            kept_rows.append(
                {"number": row.get("row", row_number), "is_wrong": is_wrong, "texts": list(map(_truncate, texts))}
            )
    wrong_rows = wrong_rows[: max(max_rows // 2, max_rows - len(correct_rows))]
    rows = sorted(wrong_rows + correct_rows[: max_rows - len(wrong_rows)], key=lambda row: row["number"])
    columns, confusion = _confusion_matrix(score, targets, pair_counts)
    return PredictionSample(score, rows, mistakes, columns, confusion, tolerance)


def _confusion_matrix(
    score: Score, targets: set[str], pair_counts: Counter[tuple[str, str]]
) -> tuple[list[str], dict[str, list[int]]]:
    """Return the column names and each target's counts, or nothing if the targets don't look like a few labels."""
    declared = score.settings["labels"] or score.settings["classes"]
    labels = [label for label in dict.fromkeys([*declared, *sorted(targets)]) if label]
    max_labels = _MAX_LABELS if declared else min(_MAX_LABELS, score.examples // 2)
    if not score.settings["labels"]:  # Every prediction is then a class, and is shown as one if there is room.
        with_predictions = list(dict.fromkeys([*labels, *sorted({text for _, text in pair_counts if text})]))
        labels = with_predictions if len(with_predictions) <= max_labels else labels
    if not 1 < len(labels) <= max_labels or not any(targets):
        return [], {}
    counts = {label: [0] * (len(labels) + 1) for label in labels}  # The last column is for any other prediction.
    for (target, prediction), count in pair_counts.items():
        if target:
            counts[target][labels.index(prediction) if prediction in labels else -1] += count
    columns = [*labels, "(no label)"] if any(row[-1] for row in counts.values()) else labels
    return columns, {label: row[: len(columns)] for label, row in counts.items()}


def _truncate(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_CHARS else text[:_MAX_TEXT_CHARS] + "…"
