"""The coverage and the false positive rate of intervals over seeds, in seeded simulations."""

import numpy as np
import pytest
from scipy import stats

from spanloom.metrics.intervals import bootstrap_weights
from spanloom.metrics.seeds import RunScore, compare_runs, mean_over_seeds

EXAMPLES = 300
TRIALS = 1500
WEIGHTS = np.array(list(bootstrap_weights(np.arange(EXAMPLES), 300, 0))) / EXAMPLES


def resampled_accuracy(is_correct):
    return RunScore(100 * is_correct.mean(), 100 * WEIGHTS @ is_correct)


def simulate_runs(generator, ease, seeds, noise, skill):
    """Return which answers are correct, and each run's score. The example, the seed and the answer each add noise."""
    is_correct = generator.normal(size=(seeds, EXAMPLES)) < skill + ease + generator.normal(0, noise, (seeds, 1))
    return is_correct, [resampled_accuracy(run) for run in is_correct]


def true_accuracy(noise, skill):
    return 100 * stats.norm.cdf(skill / np.sqrt(2 + noise**2))


@pytest.mark.parametrize(("seeds", "noise"), [(1, 0), (3, 0), (3, 0.1), (3, 0.4), (5, 0.2)])
@pytest.mark.slow
def test_intervals_cover_the_truth_and_equal_models_rarely_differ_significantly(seeds, noise):
    generator = np.random.default_rng(seeds)
    covered_means = covered_gains = false_alarms = 0
    for _ in range(TRIALS):
        ease = generator.normal(size=EXAMPLES)
        base_answers, base = simulate_runs(generator, ease, seeds, noise, skill=1)
        equal_answers, equal = simulate_runs(generator, ease, seeds, noise, skill=1)
        better_answers, better = simulate_runs(generator, ease, seeds, noise, skill=1.3)
        mean = mean_over_seeds(base)
        covered_means += mean.low <= true_accuracy(noise, 1) <= mean.high
        false_alarms += compare_runs(base, equal, (base_answers != equal_answers).any(0).sum(), False).p < 0.05
        gain = compare_runs(better, base, (base_answers != better_answers).any(0).sum(), False)
        covered_gains += gain.low <= true_accuracy(noise, 1.3) - true_accuracy(noise, 1) <= gain.high
    rates = [100 * count / TRIALS for count in (covered_means, covered_gains, false_alarms)]
    print(f"{seeds} seeds, noise {noise}: mean {rates[0]:.1f}, difference {rates[1]:.1f}, false alarms {rates[2]:.1f}")
    assert 92 <= rates[0] <= 97.5 and 92.5 <= rates[1] <= 98.5 and 1.5 <= rates[2] <= 7.5


def test_four_disagreements_to_none_are_not_yet_significant():
    def p_value(errors):
        perfect = resampled_accuracy(np.ones(EXAMPLES))
        worse = resampled_accuracy(np.arange(EXAMPLES) >= errors)
        return compare_runs([perfect], [worse], errors, False).p

    assert p_value(0) == 1 and p_value(4) > 0.05 > p_value(8) and p_value(EXAMPLES) < 1e-9


def test_models_that_always_give_one_label_or_the_other_do_not_differ_significantly():
    """Two of three seeds on each side give the first label, so the sides' mean answers are nearly the same."""
    is_first = np.arange(EXAMPLES) < 140
    slightly_better = is_first | (np.arange(EXAMPLES) >= EXAMPLES - 12)
    baseline = [resampled_accuracy(answers) for answers in (is_first, is_first, ~is_first)]
    runs = [resampled_accuracy(answers) for answers in (slightly_better, is_first, ~is_first)]
    assert compare_runs(runs, baseline, EXAMPLES, False).p > 0.3
