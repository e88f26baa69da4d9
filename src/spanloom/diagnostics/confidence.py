"""Fits a temperature to the saved probabilities, and measures it on rows that it was not fitted to."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from spanloom.diagnostics.scored_split import ScoredSplit
from spanloom.metrics.calibration import (
    Decisions,
    accuracy_by_coverage,
    expected_calibration_error,
    fit_temperature,
    reliability,
)
from spanloom.runs.scores import MAX_CLASSES_SAVED

MAX_PROBABILITIES = 2_000_000  # of one split


def read_decisions(scored: ScoredSplit) -> Decisions | None:
    """Return None if the predictions have no probabilities, or only those of the likeliest labels."""
    first = next(scored.lines()).get("probabilities")
    if not first or len(first) < MAX_CLASSES_SAVED < len(scored.labels):
        return None
    columns = {label: index for index, label in enumerate(dict.fromkeys([*first, *scored.labels]))}
    # Every nth row of a large split is as good as all of them.
    stride = math.ceil(scored.score.examples * len(columns) / MAX_PROBABILITIES)
    lines = list(islice(scored.lines(), 0, None, stride))
    # A fold's model lacks a label that only the held-out rows have.
    probabilities = np.array([[line["probabilities"].get(label, 0) for label in columns] for line in lines])
    if scored.output.target_is_list:
        label_sets = [set(scored.output.labels_in(line["target"])) for line in lines]
        is_true = np.array([[label in row for label in columns] for row in label_sets])
        return Decisions.of_flags(probabilities[probabilities > 0], is_true[probabilities > 0])
    return Decisions.of_classes(probabilities, np.array([columns.get(_best_reference(line), -1) for line in lines]))


def _best_reference(line: dict[str, Any]) -> str:
    """Return the likeliest of a row's right answers, or "" if the model knows none of them."""
    known = [label for label in line.get("references", [line["target"]]) if label in line["probabilities"]]
    return str(max(known, key=line["probabilities"].get, default=""))


def calibration_entry(fitted: Sequence[Decisions], tested: Sequence[Decisions], split: str) -> dict[str, Any]:
    """Return the `calibration` of results.json. Each list has an item for each task, and `split` names `fitted`.

    Without `tested`, each half of `fitted` is measured with the temperature of the other half.
    """
    temperature = fit_temperature(fitted)
    if tested:
        measured = [(part, temperature) for part in tested]
    else:
        halves = [[part.take(slice(start, None, 2)) for part in fitted] for start in (0, 1)]
        temperatures = [fit_temperature(half) for half in reversed(halves)]
        measured = [(part, other) for half, other in zip(halves, temperatures, strict=True) for part in half]
    is_correct = np.concatenate([part.is_correct for part, _ in measured])
    before = np.concatenate([part.confidence(1.0) for part, _ in measured])
    after = np.concatenate([part.confidence(value) for part, value in measured])
    return {
        "temperature": temperature,
        "ece_before": expected_calibration_error(before, is_correct),
        "ece_after": expected_calibration_error(after, is_correct),
        "fitted_on": split,
        "split": "test" if tested else split,
        "decisions": len(is_correct),
        "reliability_before": reliability(before, is_correct),
        "reliability_after": reliability(after, is_correct),
        "coverage": accuracy_by_coverage(after, is_correct),
    }
