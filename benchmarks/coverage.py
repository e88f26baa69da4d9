"""Simulates how often each metric's 95% interval covers the score on the whole population.

    python -m benchmarks.coverage [--trials N] [--resamples N] [--only PATTERN]

Each case is a fixed population of predictions. A trial draws a few of its groups, with replacement, and scores them.
"""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.tables import print_header, print_row
from spanloom.metrics.catalogue import Metric, find_metric
from spanloom.metrics.intervals import estimate_metric
from spanloom.metrics.label_sets import join_labels
from spanloom.metrics.outcomes import Outcomes
from spanloom.metrics.pretraining import PRETRAINING_METRICS

POPULATION = 20_000  # rows
TEXT_POPULATION = 1000  # Texts take longer to score.
Generator = np.random.Generator


class Case(NamedTuple):
    name: str
    population: Callable[[Generator], Outcomes]
    groups: int  # in a sample
    metrics: Sequence[str]
    kind: str | None = None  # what the task predicts


class Coverage(NamedTuple):
    covered: float  # percent of the intervals
    undefined: float  # percent of the trials, which gave no interval
    width: float  # the median


def outcomes_of(targets: Sequence[object], predictions: Sequence[object], labels: Sequence[str] = ()) -> Outcomes:
    references = [[str(target)] for target in targets]
    return Outcomes(references, list(map(str, predictions)), np.arange(len(references)), labels)


def classes(shares: Sequence[float], recalls: Sequence[float], generator: Generator, group_size: int = 1) -> Outcomes:
    """A row is known with its class's chance in `recalls`, and else is guessed. A group is known or not as a whole."""
    groups = np.arange(POPULATION) // group_size
    targets, guesses = generator.choice(len(shares), (2, POPULATION), p=np.divide(shares, sum(shares)))
    is_known = generator.random(POPULATION)[groups] < np.take(recalls, targets)
    labels = [str(index) for index in range(len(shares))]
    return replace(outcomes_of(targets.tolist(), np.where(is_known, targets, guesses).tolist(), labels), groups=groups)


def label_sets(recall: float, generator: Generator) -> Outcomes:
    labels = ["0", "1", "2"]
    actual = generator.random((POPULATION, 3)) < [0.2, 0.06, 0.03]
    predicted = generator.random((POPULATION, 3)) < np.where(actual, recall, 0.005)
    targets, predictions = ([join_labels(np.compress(row, labels)) for row in side] for side in (actual, predicted))
    return outcomes_of(targets, predictions, labels)


def tags(skill: float, generator: Generator) -> Outcomes:
    """Some sentences are much harder than others."""
    labels = ["O", "B-PER", "B-LOC"]
    targets = []
    predictions = []
    for _ in range(POPULATION // 4):
        actual, guesses = generator.choice(labels, (2, generator.integers(3, 15)), p=[0.88, 0.1, 0.02])
        is_known = generator.random(len(actual)) < generator.beta(2 * skill, 2 * (1 - skill))
        targets.append(" ".join(actual))
        predictions.append(" ".join(np.where(is_known, actual, guesses)))
    return outcomes_of(targets, predictions, labels)


def numbers(noise: Callable[[Generator], np.ndarray], generator: Generator) -> Outcomes:
    targets = generator.normal(size=POPULATION)
    return outcomes_of(targets.tolist(), (targets + noise(generator)).tolist())


def texts(length: int, right: float, partly_right: float, generator: Generator) -> Outcomes:
    """An output is a copy of its target, has some of its words, or shares none. Each text is its explanation too."""
    targets = []
    predictions = []
    for draw in generator.random(TEXT_POPULATION):
        words = generator.integers(1000, size=generator.integers(length // 2, 2 * length)).astype(str)
        kept = 1 if draw < right else generator.random() if draw < right + partly_right else 0
        targets.append(" ".join(words))
        predictions.append(" ".join(np.where(generator.random(len(words)) < kept, words, "x")))
    outcomes = outcomes_of(targets, predictions)
    return replace(outcomes, explanations=outcomes)


def losses(generator: Generator) -> Outcomes:
    """Each prediction holds the sums of one pre-training example: its tokens, their loss and the right ones."""
    tokens = generator.integers(5, 40, POPULATION)
    loss = generator.gamma(6, 0.5, POPULATION)
    right = generator.binomial(tokens, np.exp(-loss / 3))
    return outcomes_of(tokens.tolist(), [f"{n} {n * x} {k}" for n, x, k in zip(tokens, loss, right, strict=True)])


def share_right(targets: list[str], predictions: list[str]) -> float:
    """Stands for a user's metric."""
    return 100 * sum(map(str.__eq__, targets, predictions)) / len(targets)


AVERAGES = ["accuracy", "f1_macro", "f1_micro", "f1_weighted"]
MANY = [*AVERAGES, "f1_macro_all", "matthews_corrcoef"]
PER_CLASS = ["precision:1", "recall:1", "f1:1"]
BINARY = [*MANY, *PER_CLASS, "f1"]
SETS = [*AVERAGES, *PER_CLASS]
TAGS = [*AVERAGES, "exact_match", "entity_f1", "entity_precision", "entity_recall", "recall:B-LOC"]
NUMBERS = ["pearson_corrcoef", "spearman_corrcoef", "rmse", "mae"]
ANSWERS = ["squad_em", "squad_f1", "qa_em", "qa_f1"]
OVERLAP = ["rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "chrf"]
EXPLANATIONS = ["explanation_bleu", "explanation_length", "explanation_share"]
CASES = [
    Case("Two equal classes", partial(classes, [1, 1], [0.6, 0.6]), 200, [*BINARY, f"{__name__}:share_right"]),
    Case("Two classes, nearly all right", partial(classes, [1, 1], [0.94, 0.94]), 20, BINARY),
    Case("Two classes, guessed", partial(classes, [4, 1], [0, 0]), 30, BINARY),
    Case("A class of 5%, mostly missed", partial(classes, [19, 1], [0.9, 0.15]), 60, BINARY),
    Case("A class of 5%, mostly found", partial(classes, [19, 1], [0.95, 0.8]), 60, BINARY),
    Case("Three classes, one of 2%", partial(classes, [60, 2, 38], [0.9, 0.3, 0.8]), 60, [*MANY, "f1:1+2"]),
    Case("77 classes", partial(classes, [1] * 77, [0.7] * 77), 300, MANY),
    Case("500 classes, by Zipf's law", partial(classes, 1 / np.arange(1, 501), np.linspace(0.9, 0.3, 500)), 300, MANY),
    Case("Groups of 10", partial(classes, [3, 1], [0.8, 0.8], group_size=10), 20, [*BINARY, "group_exact_match"]),
    Case("Votes of 5 rows", partial(classes, [1, 1], [0.5, 0.5], group_size=5), 40, ["vote_accuracy", "vote_f1_macro"]),
    Case("Rare labels in sets, mostly found", partial(label_sets, 0.85), 40, SETS, "labels"),
    Case("Rare labels in sets, mostly missed", partial(label_sets, 0.15), 40, SETS, "labels"),
    Case("Tags, mostly right", partial(tags, 0.9), 20, TAGS, "tags"),
    Case("Tags, mostly guessed", partial(tags, 0.1), 20, TAGS, "tags"),
    Case("Numbers, normal errors", partial(numbers, lambda g: g.normal(0, 0.6, POPULATION)), 20, NUMBERS),
    Case("Numbers, long-tailed errors", partial(numbers, lambda g: 0.5 * g.standard_t(4, POPULATION)), 50, NUMBERS),
    Case("Numbers, 95% exact", partial(numbers, lambda g: 1.0 * (g.random(POPULATION) < 0.05)), 30, NUMBERS),
    Case("Short answers, nearly all right", partial(texts, 2, 0.92, 0.04), 20, ANSWERS),
    Case("Short answers, nearly all wrong", partial(texts, 2, 0.02, 0.08), 20, ANSWERS),
    Case("Sentences, partly right", partial(texts, 8, 0.05, 0.9), 20, OVERLAP + EXPLANATIONS),
    Case("Sentences, nearly all right", partial(texts, 8, 0.93, 0.03), 20, OVERLAP),
    Case("Pre-training", losses, 30, ["loss", "perplexity", "token_accuracy"]),
]


def simulate(case: Case, trials: int, resamples: int | None = None) -> dict[str, Coverage]:
    generator = np.random.default_rng(0)
    population = case.population(generator)
    group_rows = np.arange(len(population.groups)).reshape(population.group_count, -1)
    draws = generator.integers(len(group_rows), size=(trials, case.groups))
    samples = [_take(population, group_rows[groups]) for groups in draws]
    results = {}
    for name in case.metrics:
        metric = _find(name, population.labels, case.kind)
        metric = metric._replace(resamples=min(metric.resamples, resamples or metric.resamples))
        truth = metric.statistic(population)(np.ones(len(population.groups)))
        estimates = [estimate_metric(metric, sample) for sample in samples]
        low, high = np.array([(low, high) for _, low, high in estimates if low is not None]).T
        covered = np.mean((low - 1e-9 <= truth) & (truth <= high + 1e-9))
        results[name] = Coverage(100 * covered, 100 - 100 * len(low) / trials, np.median(high - low))
    return results


def _find(name: str, labels: Sequence[str], kind: str | None) -> Metric:
    if name not in PRETRAINING_METRICS:
        return find_metric(name, labels, kind)
    ratio = PRETRAINING_METRICS[name]

    def lines(outcomes: Outcomes) -> list[dict[str, float]]:
        keys = ("tokens", "loss", "right")
        return [dict(zip(keys, map(float, text.split()), strict=True)) for text in outcomes.predictions]

    return Metric(lambda outcomes: ratio.statistic(lines(outcomes)), is_share=ratio.is_share)


def _take(population: Outcomes, group_rows: np.ndarray) -> Outcomes:
    """Return the sample whose groups have the rows `group_rows` [groups, rows of a group]."""
    rows = group_rows.ravel().tolist()
    references = [population.references[row] for row in rows]
    predictions = [population.predictions[row] for row in rows]
    sample = Outcomes(references, predictions, np.arange(len(rows)) // group_rows.shape[1], population.labels)
    return replace(sample, explanations=sample)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--resamples", type=int, help="at most this many for each interval")
    parser.add_argument("--only", default="", help="a regular expression for the names of the cases")
    parser.add_argument("--each", action="store_true", help="print a row for each metric")
    options = parser.parse_args()
    if options.each:
        print_header("Case", "Metric", "Covered", "No interval", "Median width")
    else:
        print_header("Case", "Rows or groups", "Metrics", "Lowest coverage", "Highest")
    for case in CASES:
        if not re.search(options.only, case.name):
            continue
        results = simulate(case, options.trials, options.resamples)
        if options.each:
            for name, result in results.items():
                print_row(case.name, name, *(f"{figure:.1f}" for figure in result))
        else:
            worst = min(results, key=lambda name: results[name].covered)
            lowest = f"{results[worst].covered:.1f} (`{worst.removeprefix(f'{__name__}:')}`)"
            print_row(case.name, case.groups, len(results), lowest, f"{max(results.values()).covered:.1f}")


if __name__ == "__main__":
    main()
