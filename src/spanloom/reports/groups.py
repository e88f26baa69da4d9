"""Groups the runs that differ only in their seed, and computes a group's mean scores and paired differences."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import fmean, stdev
from typing import Any

import numpy as np

from spanloom.errors import InputError
from spanloom.metrics.bounds import Z_95
from spanloom.metrics.catalogue import lower_is_better, value_range
from spanloom.metrics.seeds import Difference, RunScore, compare_runs, mean_over_seeds
from spanloom.reports.fold_groups import FoldScores, fold_difference, interval_over_seeds, require_same_folds
from spanloom.reports.resampling import Predictions
from spanloom.reports.stored_runs import ScoreKey, StoredRun
from spanloom.runs.scores import ScoreFiles
from spanloom.tasks.fold_settings import FOLDS


@dataclass
class SeedGroup:
    """The runs of one experiment, which share a row of a comparison."""

    name: str
    runs: list[StoredRun]  # sorted by seed

    @property
    def swept_values(self) -> dict[str, str]:
        return self.runs[0].swept_values

    @property
    def score_keys(self) -> list[ScoreKey]:
        return [key for key in self.runs[0].scores if all(key in run.scores for run in self.runs)]

    def mean(self, key: ScoreKey) -> float:
        return fmean(run.scores[key]["value"] for run in self.runs)

    def signed_mean(self, key: ScoreKey) -> float:
        """Return the mean score, negated if necessary so that higher is better."""
        return -self.mean(key) if self.is_lower_better(key) else self.mean(key)

    def is_lower_better(self, key: ScoreKey) -> bool:
        return lower_is_better(self._metric_kind(key))

    def is_percentage(self, key: ScoreKey) -> bool:
        """Return whether the score is a task's, and at its best at 100, so that it can be averaged with others."""
        kind = self._metric_kind(key)
        is_corpus = "objective" in self.runs[0].scores[key]["settings"]
        return value_range(kind)[1] == 100 and kind != "own" and not is_corpus

    def summarize(self, key: ScoreKey) -> dict[str, Any]:
        """Return a score with its 95% interval. With several seeds, that is their mean, and includes their variance."""
        entries = [run.scores[key] for run in self.runs]
        first = entries[0]
        summary = {"value": first["value"], "low": first["low"], "high": first["high"], "sd": None}
        if len(entries) > 1:
            summary = {"value": self.mean(key), "low": None, "high": None, "sd": stdev(e["value"] for e in entries)}
            if self._has_intervals(key) and key.split == FOLDS:
                summary |= interval_over_seeds(self._fold_scores(key), entries, self._metric_kind(key))
            elif self._has_intervals(key) and (resampled := self._resample(key)):
                _, low, high = mean_over_seeds(resampled)
                # Each run's own interval allows for skew and for errors that did not occur. Add what that adds.
                margins = np.array([(e["value"] - e["low"], e["high"] - e["value"]) for e in entries])
                normal_margins = np.array([[Z_95 * run.resampled_values.std()] for run in resampled])
                below, above = np.maximum(0, margins - normal_margins).mean(0).tolist()
                minimum, maximum = value_range(self._metric_kind(key))
                summary |= {"low": max(minimum, low - below), "high": min(maximum, high + above)}
        return summary | {
            "undefined": not self._has_intervals(key),
            "examples": round(fmean(entry["examples"] for entry in entries)),
            "seconds": fmean(entry["seconds"] for entry in entries),
            "outputs_not_labels": fmean(entry.get("outputs_not_labels", 0) for entry in entries),
            "note": next((entry["note"] for entry in entries if "note" in entry), None),
            **{name: first["settings"].get(name) for name in ("template", "precision")},
        }

    def paired_difference(self, key: ScoreKey, baseline: "SeedGroup", baseline_key: ScoreKey) -> Difference | None:
        """Return this group's score minus the baseline's, or None for a custom metric or an undefined score."""
        self.require_same_examples(key, baseline, baseline_key)
        if not (self._has_intervals(key) and baseline._has_intervals(baseline_key)):
            return None
        count_discordant = partial(self._count_discordant, key, baseline, baseline_key)
        if key.split == FOLDS:
            return fold_difference(self._fold_scores(key), baseline._fold_scores(baseline_key), count_discordant)
        resampled = self._resample(key)
        baseline_resampled = baseline._resample(baseline_key)
        if not (resampled and baseline_resampled):
            return None
        return compare_runs(resampled, baseline_resampled, count_discordant(), self._split_follows_seed(key))

    def _split_follows_seed(self, key: ScoreKey) -> bool:
        return len(set(self._example_hashes(key))) > 1

    def _count_discordant(self, key: ScoreKey, baseline: "SeedGroup", baseline_key: ScoreKey) -> int:
        """Count the groups of examples on which any run's output differs from a baseline run's."""
        split_follows_seed = self._split_follows_seed(key)
        disagreements = set()
        for (i, run), (j, baseline_run) in product(enumerate(self.runs), enumerate(baseline.runs)):
            # If all seeds share their examples, pairs with either side's first run reveal every disagreement.
            if i == j or (not split_follows_seed and 0 in (i, j)):
                part_pairs = zip(_score_parts(run, key), _score_parts(baseline_run, baseline_key), strict=True)
                for (a, _, _), (b, _, _) in part_pairs:
                    disagreements |= {(a.examples_hash, group) for group in a.disagreeing_groups(b)}
        return len(disagreements)

    def require_same_examples(self, key: ScoreKey, other: "SeedGroup", other_key: ScoreKey) -> None:
        """Raise unless all runs were scored on the same examples, or the two groups match seed by seed."""
        if key.split == FOLDS:
            require_same_folds(self._fold_scores(key), other._fold_scores(other_key), f"{self.name} and {other.name}")
        hashes = self._example_hashes(key)
        other_hashes = other._example_hashes(other_key)
        if len({*hashes, *other_hashes}) > 1 and hashes != other_hashes:
            sizes = f"{self.runs[0].scores[key]['examples']:,} and {other.runs[0].scores[other_key]['examples']:,}"
            raise InputError(
                f"{self.name} and {other.name} were scored on different examples of {key.task}, {key.split} "
                f"({sizes} rows), so they can't be paired. Give them the same files, labels, limit and split_seed, "
                "and the same seeds if the split depends on the seed."
            )

    def _has_intervals(self, key: ScoreKey) -> bool:
        return all(run.scores[key]["low"] is not None for run in self.runs)

    def _example_hashes(self, key: ScoreKey) -> list[tuple[str, ...]]:
        return [tuple(predictions.examples_hash for predictions, _, _ in _score_parts(run, key)) for run in self.runs]

    def _fold_scores(self, key: ScoreKey) -> list[FoldScores]:
        terms = ([(part.score, metric, weight) for part, metric, weight in _score_parts(run, key)] for run in self.runs)
        return list(map(FoldScores.of, terms))

    def _metric_kind(self, key: ScoreKey) -> str:
        """Return the name of the built-in metric, which the recipe may have renamed."""
        entry = self.runs[0].scores[key]
        score = ScoreFiles(self.runs[0].folder.path).read_score(entry["task"], key.split, entry["step"])
        metrics = score.settings["metrics"] if score else []
        return next((kind for name, kind, _ in metrics if name == key.metric), key.metric)

    def _resample(self, key: ScoreKey) -> list[RunScore]:
        """Return each run's bootstrap scores, or nothing if the score involves a custom metric."""
        resampled = []
        for run in self.runs:
            weighted_values = []
            for predictions, metric, weight in _score_parts(run, key):
                part = predictions.resample(metric)
                if part is None:
                    return []
                weighted_values.append(weight * part.resampled_values)
            resampled.append(RunScore(run.scores[key]["value"], np.sum(weighted_values, axis=0)))
        return resampled


def group_by_experiment(runs: Sequence[StoredRun]) -> list[SeedGroup]:
    """Group the runs that differ only in their seed. Two runs with the same recipe and the same seed stay apart."""
    experiments: list[tuple[str, list[StoredRun]]] = []
    for run in runs:
        run_id = run.experiment_id() if run.recipe else run.name
        for group_id, group in experiments:
            if group_id == run_id and all(peer.seed != run.seed and peer.has_same_sweep_recipe(run) for peer in group):
                group.append(run)
                break
        else:
            experiments.append((run_id, [run]))
    groups = [sorted(group, key=lambda run: (len(run.seed), run.seed)) for _, group in experiments]
    # Rows are identified by name, so use the short name only if no other group could have it.
    names = [("+".join(run.name for run in group), _name_without_seed(group[0])) for group in groups]
    return [
        SeedGroup(short_name if short_name and sum(short_name in pair for pair in names) == 1 else full_name, group)
        for (full_name, short_name), group in zip(names, groups, strict=True)
    ]


def _name_without_seed(run: StoredRun) -> str | None:
    """Shorten a sweep member's name, as from rate-0.01_seed-2 to rate-0.01."""
    if not (run.sweep and run.seed_keys):
        return None
    folder, slash, name = run.name.rpartition("/")
    seed_labels = "|".join(re.escape(key.rpartition(".")[2]) for key in run.seed_keys)
    name = re.sub(rf"(^|_)({seed_labels})-{re.escape(run.seed)}(?=_|$)", "", name).removeprefix("_")
    return folder + slash + name if name else folder or run.folder.path.resolve().parent.name


def _score_parts(run: StoredRun, key: ScoreKey) -> list[tuple[Predictions, str, float]]:
    """Return the (predictions, metric, weight) terms that sum to a score. Only a benchmark's average has several."""
    entry = run.scores[key]
    if key.metric != "average" or "tasks" not in entry["settings"]:
        return [(run.predictions(entry["task"], key.split, entry["step"]), key.metric, 1.0)]
    task_groups = entry["settings"]["tasks"]
    parts = []
    for tasks in task_groups:
        for task in tasks:
            predictions = run.predictions(task, key.split, entry["step"])
            metrics = predictions.score.metrics
            parts += [(predictions, metric, 1 / len(task_groups) / len(tasks) / len(metrics)) for metric in metrics]
    return parts
