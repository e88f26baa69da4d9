"""Intervals and tests over folds, and confident learning, against plain references and in simulation."""

import numpy as np
import pytest
from scipy import stats

from spanloom.metrics.catalogue import METRICS
from spanloom.metrics.folds import corrected_test, estimate_over_folds
from spanloom.metrics.label_noise import find_label_errors

SETTINGS = {"explains": False, "labels": [], "classes": []}


def accuracy_over_folds(is_right, resamples=1000):
    """Score the outcomes [repeats, folds, rows]."""
    lines = [
        {"target": "a", "prediction": "ba"[int(right)], "repeat": repeat, "fold": fold, "group": 1000 * fold + row}
        for (repeat, fold, row), right in np.ndenumerate(is_right)
    ]
    return estimate_over_folds(METRICS["accuracy"]._replace(resamples=resamples), "accuracy", lines, SETTINGS)


def test_the_corrected_test_is_a_t_test_with_a_larger_variance():
    differences = np.random.default_rng(0).normal(1, 2, 10)
    statistic = stats.ttest_1samp(differences, 0).statistic * np.sqrt(0.1 / (0.1 + 1 / 4))
    found = corrected_test(differences.tolist(), 5, int)
    assert found.p == pytest.approx(2 * stats.t.sf(abs(statistic), 9))
    assert (found.low, found.high) == pytest.approx(stats.t.interval(0.95, 9, found.value, found.value / statistic))


def test_equal_differences_are_judged_by_the_rows_that_differ():
    assert corrected_test([0.0] * 5, 5, lambda: 0) == (0, 0, 0, 1)
    assert corrected_test([2.5] * 5, 5, lambda: 5).p > 0.05
    assert corrected_test([50.0] * 5, 5, lambda: 100).p < 0.001


def test_folds_that_agree_get_the_interval_of_the_rows_and_repeats_do_not_narrow_it():
    once = np.tile(np.arange(20) < 16, (1, 5, 1))
    estimate = accuracy_over_folds(once)
    wilson = stats.binomtest(80, 100).proportion_ci(method="wilson")
    assert estimate.value == 80 and estimate.fold_values == [80] * 5
    assert estimate.low <= 100 * wilson.low + 1e-9 and estimate.high >= 100 * wilson.high - 1e-9
    assert accuracy_over_folds(np.tile(once, (3, 1, 1)))[:3] == pytest.approx(estimate[:3])


def test_a_fold_that_failed_to_train_widens_the_interval():
    estimate = accuracy_over_folds(np.arange(100) < np.array([[[90], [90], [90], [90], [50]]]))
    margin = stats.t.ppf(0.975, 4) * np.std([90, 90, 90, 90, 50], ddof=1) * np.sqrt(1 / 5 + 1 / 4)
    assert estimate[:3] == pytest.approx((82, 82 - margin, 100))


def test_the_interval_covers_the_true_accuracy_of_the_model_that_is_trained_on_all_rows():
    """The model is the difference of the class means, on Gaussian classes, so its true accuracy has a closed form."""
    generator = np.random.default_rng(0)
    centre = np.full(20, 0.2)
    covered = []
    for _ in range(300):
        points = centre + generator.normal(size=(5, 20, 20))  # [folds, rows, features], each times its class, ±1
        weights = points.sum((0, 1))
        is_right = np.einsum("frd,fd->fr", points, weights - points.sum(1)) > 0
        estimate = accuracy_over_folds(is_right[None], resamples=50)
        covered.append(
            estimate.low <= 100 * stats.norm.cdf(weights @ centre / np.linalg.norm(weights)) <= estimate.high
        )
    assert np.mean(covered) >= 0.95


def noisy_labels(seed, classes, rows=600):
    generator = np.random.default_rng(seed)
    true = generator.choice(classes, rows, p=generator.dirichlet([5] * classes))
    labels = np.where(generator.random(rows) < 0.15, generator.integers(classes, size=rows), true)
    odds = np.exp(generator.normal(size=(rows, classes)) + 3 * np.eye(classes)[true])
    return true, labels, odds / odds.sum(1, keepdims=True)


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_confident_learning_flags_the_rows_that_cleanlab_flags(classes):
    cleanlab_filter = pytest.importorskip("cleanlab.filter")
    cleanlab_count = pytest.importorskip("cleanlab.count")
    for seed in range(5):
        _, labels, probabilities = noisy_labels(seed, classes)
        expected = cleanlab_filter.find_label_issues(labels, probabilities, n_jobs=1)
        is_flagged = find_label_errors(labels, probabilities)
        # If several counts of a label have the same remainder, the two may round different ones up.
        joint = cleanlab_count.compute_confident_joint(labels, probabilities, calibrate=False)
        remainders = joint * np.bincount(labels)[:, None] % joint.sum(1, keepdims=True)
        is_exact = np.array([len({*row[row > 0]}) == np.count_nonzero(row) for row in remainders])[labels]
        assert (is_flagged == expected)[is_exact].all() and (is_exact.any() or classes > 3)
        assert (is_flagged & expected).sum() > 0.85 * max(is_flagged.sum(), expected.sum())


def test_confident_learning_finds_most_wrong_labels_and_none_where_the_model_agrees():
    true, labels, probabilities = noisy_labels(0, 3)
    is_flagged = find_label_errors(labels, probabilities)
    assert (labels != true)[is_flagged].mean() > 0.8 and is_flagged[labels != true].mean() > 0.7
    assert not find_label_errors(probabilities.argmax(1), probabilities).any()
    assert not find_label_errors(labels, np.full((600, 3), 1 / 3)).any()
