"""Scores the baselines on the rows that the model was scored on, and tests the model against each."""

import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from spanloom.diagnostics.classes import has_classes
from spanloom.diagnostics.linear_models import BASELINES, MAX_TEXT_CHARACTERS, Baseline, tfidf_features
from spanloom.diagnostics.scored_split import ScoredSplit
from spanloom.metrics.catalogue import METRICS, Metric, find_metric, lower_is_better
from spanloom.metrics.folds import corrected_test
from spanloom.metrics.intervals import bootstrap_weights, estimate_metric
from spanloom.metrics.regression import parse_number
from spanloom.metrics.seeds import RunScore, compare_runs
from spanloom.runs.rescoring import METRICS_VERSION
from spanloom.storage.cache import get_or_build
from spanloom.storage.manifest import combined_hash
from spanloom.tasks.examples import Ids, random_uint64
from spanloom.tasks.fold_settings import FOLDS
from spanloom.tasks.record_store import Split

_VERSION = 1  # Raise it when a baseline's predictions change, since they are cached.
# The sample of training rows ends at the first of these limits. They keep a baseline within seconds.
_MAX_ROWS = 20_000
_MAX_CHARACTERS = 1_500_000
_MAX_CHARACTERS_TIMES_LABELS = 150_000_000
_RESAMPLES = 1000


class Fit(NamedTuple):
    """Rows to train a baseline on, and the rows that it then predicts. Those count through all scored splits."""

    train: Split
    rows: Ids


class Predicted(NamedTuple):
    outputs: list[str]
    seconds: float
    settings: dict[str, Any]


def baseline_entries(splits: Sequence[ScoredSplit], fits: Sequence[Fit]) -> list[dict[str, Any]]:
    """Return the rows of results.json for some splits of one task. Together, `fits` must predict all their rows.

    The row of the first metric has the `difference` of the model from the baseline.
    """
    baseline = _baseline_for(splits[0])
    if not baseline or not _comparable_metrics(splits[0]):
        return []
    fit_keys = [[fit.train.key, combined_hash([str(fit.rows.tolist())])] for fit in fits]
    versions = _VERSION, METRICS_VERSION, version("scikit-learn")
    key = [versions, baseline.method, fit_keys, {scored.score.split: scored.score.settings for scored in splits}]
    stored = get_or_build("baselines", key, lambda _: _score(baseline, splits, fits)).metadata
    return [
        entry
        for scored in splits
        for name, result in stored[scored.score.split].items()
        for entry in _entries(name, scored, result["estimates"], Predicted(*result["predicted"]))
    ]


def _entries(name: str, scored: ScoredSplit, estimates: dict[str, Any], predicted: Predicted) -> list[dict[str, Any]]:
    details = {"examples": scored.score.examples, "seconds": predicted.seconds, "settings": predicted.settings}
    metrics = _comparable_metrics(scored)
    entries = [{"name": name} | scored.ids | {"metric": metric} | estimates[metric] | details for metric in metrics]
    first = next(iter(metrics))
    kind = next(kind for metric, kind, _ in scored.score.settings["metrics"] if metric == first)
    entries[0]["difference"] = _difference(metrics[first], kind, scored, predicted.outputs)
    return entries


def _baseline_for(scored: ScoredSplit) -> Baseline | None:
    settings = scored.score.settings
    if settings["candidate"]:  # Such a task trains only on the rows of one of its labels.
        return None
    kinds = [kind for _, kind, _ in settings["metrics"]]
    if settings["predicts"] is None and kinds[0] in METRICS and METRICS[kinds[0]].needs == "numbers":
        return BASELINES["number"]
    return BASELINES.get(settings["predicts"] or ("label" if has_classes(scored) else ""))


def _comparable_metrics(scored: ScoredSplit) -> dict[str, Metric]:
    """Return the task's metrics, without those of explanations and the user's own."""
    settings = scored.score.settings
    return {
        name: find_metric(kind, settings["labels"], settings["predicts"])
        for name, kind, _ in settings["metrics"]
        if kind != "own" and not kind.startswith("explanation")
    }


def _score(baseline: Baseline, splits: Sequence[ScoredSplit], fits: Sequence[Fit]) -> dict[str, Any]:
    """Return what is cached: by split and by the baseline's name, its estimates and what it predicted."""
    texts = [line["input"]["inputs_pretokenized"] for scored in splits for line in scored.lines()]
    results: dict[str, Any] = {scored.score.split: {} for scored in splits}
    for name, predicted in _predict(baseline, texts, fits, len(splits[0].labels)).items():
        remaining = iter(predicted.outputs)
        for scored in splits:
            outputs = list(islice(remaining, scored.score.examples))
            outcomes = replace(scored.outcomes, predictions=outputs)
            metrics = _comparable_metrics(scored).items()
            estimates = {key: estimate_metric(metric, outcomes)._asdict() for key, metric in metrics}
            result = {"estimates": estimates, "predicted": predicted._replace(outputs=outputs)}
            results[scored.score.split][name] = result
    return results


def _predict(baseline: Baseline, texts: list[str], fits: Sequence[Fit], labels: int) -> dict[str, Predicted]:
    start_time = time.perf_counter()
    constant = np.empty(len(texts), object)
    linear = np.empty(len(texts), object)
    for train, rows in fits:
        sample_texts, sample_targets = _sample(train)
        if baseline is BASELINES["number"] and None in map(parse_number, sample_targets):
            return {}
        constant[rows] = baseline.constant(sample_targets)
        count = _rows_within_budget(sample_texts, labels)
        features = tfidf_features(sample_texts[:count], [texts[row] for row in rows.tolist()])
        linear[rows] = baseline.linear(sample_targets[:count], *features)
    seconds = round(time.perf_counter() - start_time, 3)
    constant_settings = {"method": "one answer", "train_rows": len(sample_targets), "available_rows": len(train)}
    linear_settings = constant_settings | {"method": baseline.method, "train_rows": count}
    return {
        baseline.constant_name: Predicted(constant.tolist(), 0.0, constant_settings),
        baseline.linear_name: Predicted(linear.tolist(), seconds, linear_settings),
    }


def _sample(train: Split) -> tuple[list[str], list[str]]:
    """Return the inputs and the targets of a fixed random sample of the rows, in random order."""
    rows = train.rows[np.argsort(random_uint64(0, len(train)))[:_MAX_ROWS]]
    texts = []
    targets = []
    for chunk_texts, answers in replace(train, rows=rows).chunks():
        texts += [text.string[:MAX_TEXT_CHARACTERS] for text in chunk_texts]
        targets += [answer.references[0] for answer in answers]
    return texts, targets


def _rows_within_budget(texts: Sequence[str], labels: int) -> int:
    budget = min(_MAX_CHARACTERS, _MAX_CHARACTERS_TIMES_LABELS // max(1, labels))
    return int(np.searchsorted(np.cumsum(list(map(len, texts))), budget, side="right"))


def _difference(metric: Metric, kind: str, scored: ScoredSplit, predictions: list[str]) -> dict[str, Any]:
    """Return the model's score minus the baseline's, by the test that `compare` uses for the split, and a verdict."""
    outcomes = scored.outcomes
    model = metric.statistic(outcomes)
    baseline = metric.statistic(replace(outcomes, predictions=predictions))
    differs = [ours != theirs for ours, theirs in zip(outcomes.predictions, predictions, strict=True)]
    discordant = len(np.unique(outcomes.groups[differs]))
    if scored.score.split == FOLDS:
        numbers = np.array([line["fold"] for line in scored.lines()])
        folds = [(numbers == number).astype(float) for number in np.unique(numbers)]
        difference = corrected_test([model(fold) - baseline(fold) for fold in folds], len(folds), lambda: discordant)
    else:
        resamples = bootstrap_weights(outcomes.groups, _RESAMPLES, seed=0)
        resampled = np.array([[model(weights), baseline(weights)] for weights in resamples])
        all_rows = np.ones(len(predictions))
        scores = [RunScore(model(all_rows), resampled[:, 0])], [RunScore(baseline(all_rows), resampled[:, 1])]
        difference = compare_runs(*scores, discordant, by_seed=False)
    is_better = (difference.value < 0) == lower_is_better(kind)
    verdict = "undecided" if difference.low <= 0 <= difference.high else "better" if is_better else "worse"
    return difference._asdict() | {"verdict": verdict}
