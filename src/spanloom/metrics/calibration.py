"""Temperature scaling (Guo et al., 2017), and measures of how well a confidence matches the accuracy."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
TEMPERATURE_RANGE = (0.05, 20.0)
_BINS = 15
_TINY = 1e-300
_COVERAGES = (1.0, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)


class Decisions(NamedTuple):
    """Choices among K classes. A row of a multi-label task is a choice between no and yes for each label."""

    logits: Floats  # [N, K]
    targets: NDArray[np.int64]  # [N], or -1 for a target that is none of the classes

    @classmethod
    def of_classes(cls, probabilities: Floats, targets: NDArray[np.int64]) -> "Decisions":
        return cls(np.log(np.maximum(probabilities, _TINY)), targets)

    @classmethod
    def of_flags(cls, probabilities: Floats, is_true: NDArray[np.bool_]) -> "Decisions":
        """Both arguments have an item for each label of each row."""
        logits = logit(probabilities.ravel())
        return cls(np.stack([np.zeros_like(logits), logits], 1), is_true.ravel().astype(np.int64))

    @property
    def is_correct(self) -> NDArray[np.bool_]:
        return np.asarray(self.logits.argmax(1) == self.targets)

    def take(self, rows: slice | NDArray[np.bool_]) -> "Decisions":
        return Decisions(self.logits[rows], self.targets[rows])

    def log_probabilities(self, temperature: float) -> Floats:
        shifted = (self.logits - self.logits.max(1, keepdims=True)) / temperature
        return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))

    def confidence(self, temperature: float) -> Floats:
        return np.asarray(np.exp(self.log_probabilities(temperature).max(1)))


def fit_temperature(parts: Sequence[Decisions]) -> float:
    """Return the temperature with the lowest log loss. Without a mistake to learn from, that would be 0, so it is 1."""
    from scipy.optimize import minimize_scalar

    parts = [part.take(part.targets >= 0) for part in parts]
    if all(part.is_correct.all() for part in parts):
        return 1.0

    def log_loss(log_temperature: float) -> float:
        temperature = float(np.exp(log_temperature))
        chosen = (np.take_along_axis(part.log_probabilities(temperature), part.targets[:, None], 1) for part in parts)
        return -sum(float(values.sum()) for values in chosen)

    return float(np.exp(minimize_scalar(log_loss, bounds=np.log(TEMPERATURE_RANGE), method="bounded").x))


def apply_temperature(probabilities: Mapping[str, float], temperature: float, independent: bool) -> dict[str, float]:
    """Apply a temperature to one row's probabilities. They are `independent` in a multi-label task."""
    values = np.array(list(probabilities.values()))
    if independent:
        scaled = np.exp(-np.logaddexp(0, -logit(values) / temperature))
    else:
        scaled = np.exp(Decisions.of_classes(values[None], np.zeros(1, np.int64)).log_probabilities(temperature)[0])
    return dict(zip(probabilities, scaled.tolist(), strict=True))


def reliability(confidence: Floats, is_correct: NDArray[np.bool_]) -> list[dict[str, float]]:
    """Return the mean confidence, the accuracy and the size of each of 15 equally wide bins that is not empty."""
    bins = np.clip(np.ceil(confidence * _BINS) - 1, 0, _BINS - 1)
    members = (bins == index for index in np.unique(bins))
    return [
        {
            "confidence": float(confidence[rows].mean()),
            "accuracy": float(is_correct[rows].mean()),
            "count": int(rows.sum()),
        }
        for rows in members
    ]


def expected_calibration_error(confidence: Floats, is_correct: NDArray[np.bool_]) -> float:
    bins = reliability(confidence, is_correct)
    return sum(row["count"] * abs(row["accuracy"] - row["confidence"]) for row in bins) / len(confidence)


def accuracy_by_coverage(confidence: Floats, is_correct: NDArray[np.bool_]) -> list[dict[str, float]]:
    """For some thresholds, return the share of decisions with at least that confidence, and their accuracy."""
    thresholds = np.unique(np.floor(1000 * np.quantile(confidence, 1 - np.array(_COVERAGES), method="lower")) / 1000)
    rows_by_count = {}
    for threshold in thresholds.tolist():
        kept = confidence >= threshold
        row = {"confidence": threshold, "coverage": float(kept.mean()), "accuracy": float(is_correct[kept].mean())}
        rows_by_count[int(kept.sum())] = row
    return list(rows_by_count.values())


def logit(probabilities: Floats) -> Floats:
    """A sigmoid in float64 is 1 from a logit of 37 on, so that is where logits end on both sides."""
    clipped = np.clip(probabilities, 2**-53, 1 - 2**-53)
    return np.asarray(np.log(clipped) - np.log1p(-clipped))
