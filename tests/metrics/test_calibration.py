"""Temperature scaling and its measures, against their plain definitions."""

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from spanloom.diagnostics.confidence import calibration_entry
from spanloom.metrics.calibration import (
    Decisions,
    accuracy_by_coverage,
    apply_temperature,
    expected_calibration_error,
    fit_temperature,
)


def miscalibrated(temperature, rows=4000, classes=5, seed=0):
    """Return the decisions of a model whose logits are `temperature` times the true ones."""
    generator = np.random.default_rng(seed)
    logits = 2 * generator.normal(size=(rows, classes))
    targets = (logits + generator.gumbel(size=logits.shape)).argmax(1)
    return Decisions.of_classes(softmax(temperature * logits, 1), targets)


@pytest.mark.parametrize("temperature", [0.3, 1, 4])
def test_the_fitted_temperature_has_the_lowest_log_loss_and_calibrates_other_rows(temperature):
    decisions = miscalibrated(temperature)
    entry = calibration_entry([decisions], [miscalibrated(temperature, seed=1)], "validation")
    logits, targets = map(torch.from_numpy, decisions)
    losses = [torch.nn.functional.cross_entropy(logits / (entry["temperature"] * f), targets) for f in (0.99, 1, 1.01)]
    assert losses[1] == min(losses) and entry["temperature"] == pytest.approx(temperature, rel=0.06)
    assert entry["ece_after"] < 0.03 and (entry["ece_before"] > 0.2) == (temperature != 1)


def test_tasks_with_different_numbers_of_classes_share_a_temperature():
    assert fit_temperature([miscalibrated(2, classes=2), miscalibrated(2, classes=9)]) == pytest.approx(2, rel=0.06)


def test_each_label_of_a_multi_label_task_is_a_decision():
    generator = np.random.default_rng(0)
    logits = 2 * generator.normal(size=(2000, 4))
    decisions = Decisions.of_flags(expit(3 * logits), generator.random(logits.shape) < expit(logits))
    assert fit_temperature([decisions]) == pytest.approx(3, rel=0.06)


def test_rows_without_a_mistake_leave_the_temperature_at_one():
    decisions = miscalibrated(1)
    assert fit_temperature([decisions.take(decisions.is_correct)]) == 1


def test_without_a_test_split_no_row_is_measured_with_its_own_temperature():
    right = Decisions.of_classes(np.array([[0.8, 0.2]] * 20), np.zeros(20, np.int64))
    right.targets[1::4] = 1  # Half of the odd rows are wrong, and none of the even ones.
    entry = calibration_entry([right], [], "validation")
    # The odd rows keep their 0.8, and are half right. The even rows get about 0.5, and are all right.
    assert entry["split"] == "validation" and entry["ece_after"] == pytest.approx((0.3 + 0.5) / 2, abs=0.01)


def test_the_calibration_error_and_the_coverage_follow_their_definitions():
    confidence = np.array([0.55, 0.58, 0.9, 0.92, 1.0])
    is_correct = np.array([True, False, True, False, True])
    assert expected_calibration_error(confidence, is_correct) == pytest.approx((2 * 0.065 + 2 * 0.41 + 0) / 5)
    for row in accuracy_by_coverage(confidence, is_correct):
        kept = confidence >= row["confidence"]
        assert (row["coverage"], row["accuracy"]) == (kept.mean(), is_correct[kept].mean())


def test_a_temperature_divides_the_logits():
    logits = np.array([30.0, -2, 1])
    for function, independent in ((softmax, False), (expit, True)):
        scaled = apply_temperature(dict(zip("abc", function(logits), strict=True)), 4, independent)
        assert list(scaled.values()) == pytest.approx(function(logits / 4), abs=1e-6)
