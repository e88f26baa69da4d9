"""The interface of a metric: it takes `Outcomes`, does its slow work once, and returns a `Statistic`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Weights = NDArray[np.float64]  # [N] how often each example counts, as in a bootstrap resample
Statistic = Callable[[Weights], float]  # Gives the metric's value under some weights, cheaply.


@dataclass(frozen=True)
class Outcomes:
    """A model's predictions for N examples, with the correct answers."""

    references: Sequence[Sequence[str]]  # Each example's correct answers, of which the first is its target.
    predictions: Sequence[str]
    groups: NDArray[np.int64]  # [N] ids from 0. The examples of a group are resampled together.
    labels: Sequence[str] = ()  # If empty, the labels are the targets and predictions that occur.
    explanations: "Outcomes | None" = None  # The same for the explanations. A missing one is "".
    classes: Sequence[str] = ()  # the labels that an encoder chose among, which may include some that don't occur

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    @property
    def targets(self) -> list[str]:
        return [references[0] for references in self.references]

    def pairs(self) -> Iterable[tuple[Sequence[str], str]]:
        return zip(self.references, self.predictions, strict=True)


def parse_outcomes(lines: Iterable[Mapping[str, Any]], settings: Mapping[str, Any]) -> Outcomes:
    """Build the outcomes from the lines of a predictions file, and the settings stored with their score."""
    references = []
    predictions = []
    group_ids = []
    gold_explanations = []
    explanations = []
    for row, line in enumerate(lines):
        references.append(line.get("references", [line["target"]]))
        predictions.append(line["prediction"])
        group_ids.append(line.get("group", row))
        gold_explanations.append(line.get("target_explanations", []))
        explanations.append((line.get("explanations") or [""])[0])
    groups = np.array(group_ids, np.int64)
    explained = Outcomes(gold_explanations, explanations, groups) if settings["explains"] else None
    return Outcomes(references, predictions, groups, settings["labels"], explained, settings["classes"])


def weighted_mean(values: Iterable[float], scale: float = 100) -> Statistic:
    """Build the statistic that averages one value per example. The default `scale` turns a fraction into percent."""
    array = np.fromiter(values, float)
    return lambda weights: scale * float((array * weights).sum() / weights.sum())


def mean_of_best_reference(score: Callable[[str, str], float], outcomes: Outcomes) -> Statistic:
    """Average `score(reference, prediction)`, taking each example's highest-scoring reference."""
    return weighted_mean(max(score(answer, text) for answer in references) for references, text in outcomes.pairs())
