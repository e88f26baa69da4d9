"""Compares stored runs: their scores, times and costs, their differences from a baseline, and which is best."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from spanloom.errors import InputError, suggest
from spanloom.reports.formats import write_comparison
from spanloom.reports.groups import SeedGroup, group_by_experiment
from spanloom.reports.learning_curves import learning_curves
from spanloom.reports.model_matrix import model_matrix
from spanloom.reports.stored_runs import ScoreKey, find_runs, is_within
from spanloom.reports.tables import Comparison
from spanloom.runs.corrections import corrected_results
from spanloom.runs.sweeps import VARIANT
from spanloom.storage.files import expand_user
from spanloom.storage.stores import is_url
from spanloom.tasks.fold_settings import FOLDS
from spanloom.tasks.split_names import matching_splits, split_role

Address = str | os.PathLike[str]  # a folder or a URL
_SPLITS = ("train", "validation", FOLDS, "test")


def compare(
    runs: Address | Sequence[Address],
    *,
    baseline: Address | None = None,
    best_of: Collection[str] = (),
    split: str | None = None,
    metrics: Collection[str] = (),
    price_per_hour: float | None = None,
    out: Address | None = None,
) -> Comparison:
    """Compare runs by score, time and cost, and return the comparison. Runs that differ only in seed are averaged.

    Args:
        runs: The folders or URLs of finished runs, evaluations or sweeps.
        baseline: What to test differences against: a run's name or folder, a sweep, a variant or "KEY=VALUE".
        best_of: Recipe keys. Of the runs that differ only in these, the best on folds, or else validation, is kept.
        split: The split to show. Default: the last of train, validation, folds and test that all runs have.
        metrics: The metrics to show, or "all". Default: each task's first.
        price_per_hour: The price from which to compute costs, in place of the recipes' prices.
        out: A local .html, .md, .csv, .tex or .json file to write, or a folder in which to write all five.
    """
    if price_per_hour is not None and not 0 <= price_per_hour < math.inf:
        raise InputError(f"--price-per-hour must be a finite number, 0 or more, but {price_per_hour} was given.")
    path = local_out_path(out)
    if path and path.name in ("results.json", "run.json", "sweep.json"):
        raise InputError(f"The name {path.name} is reserved for a run's files. Choose another --out.")
    best_of = [best_of] if isinstance(best_of, str) else best_of
    metrics = [metrics] if isinstance(metrics, str) else metrics
    baseline = os.fspath(baseline) if baseline else None
    addresses = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if split is not None and split_role(split) not in _SPLITS:
        raise InputError(f"There is no split {split!r}. {suggest(split, _SPLITS)}")
    if baseline and expand_user(baseline).is_dir():  # A baseline's folder need not be listed among the runs too.
        addresses.append(baseline)
    stored_runs = [replace(run, results=corrected_results(run.folder, run.results)) for run in find_runs(addresses)]
    groups = group_by_experiment(stored_runs)
    best_of = [_resolve_best_of_key(name, groups) for name in best_of]
    tuned_keys = best_of + _dependent_keys(best_of, groups)
    groups, choices = _keep_best(groups, best_of, tuned_keys) if best_of else (groups, [])
    baselines = _find_baselines(groups, baseline) if baseline else []
    rows = [
        _score_row(group, key, _matching_baseline(group, baselines, tuned_keys))
        for key in _select_scores(groups, split, metrics)
        for group in groups
        if key in group.score_keys
    ]
    if not rows:
        raise InputError(f"None of these runs has a {f'{split} ' if split else ''}score.")
    if baselines and not any(row["baseline"] for row in rows):
        raise InputError(f"No other run has a task and a metric in common with {baseline}, so nothing can be paired.")
    descriptions = [_describe_group(group, price_per_hour) for group in groups]
    baseline_names = [group.name for group in baselines]
    result: Comparison = {"runs": descriptions, "scores": rows, "baselines": baseline_names, "choices": choices}
    result["learning_curves"] = learning_curves(groups, rows)
    result["by_model"] = model_matrix(groups, rows)
    if path:
        write_comparison(result, path)
    return result


def local_out_path(out: Address | None) -> Path | None:
    if is_url(out):
        raise InputError("--out must be a local path, not a URL.")
    return None if out is None else expand_user(out)


def _score_row(group: SeedGroup, key: ScoreKey, baseline: SeedGroup | None) -> dict[str, Any]:
    row = {"run": group.name, **key._asdict(), "lower_is_better": group.is_lower_better(key), **group.summarize(key)}
    row |= {"baseline": None, "difference": None}
    if baseline:
        tasks, baseline_tasks = ({score.task for score in side.score_keys} for side in (group, baseline))
        # If each side has only one task, the names may differ. The examples must match in any case.
        baseline_key = key._replace(task=baseline_tasks.pop()) if len(tasks) == len(baseline_tasks) == 1 else key
        if baseline_key in baseline.score_keys:
            difference = group.paired_difference(key, baseline, baseline_key)
            row |= {"baseline": baseline.name, "difference": difference._asdict() if difference else None}
    return row


def _describe_group(group: SeedGroup, price_per_hour: float | None) -> dict[str, Any]:
    """Describe a group's runs. Times and costs are per run, averaged over the seeds."""
    results = [run.results for run in group.runs]
    costs = [result["cost"] for result in results]
    if price_per_hour is not None:
        costs = [price_per_hour * result["machine_seconds"] / 3600 for result in results]
    settings = group.swept_values | group.runs[0].recipe
    return {
        "name": group.name,
        "folders": [run.folder.address for run in group.runs],
        "values": group.swept_values,
        "seeds": len(group.runs),
        "parameters": results[0]["parameters"],
        "fraction": next((value for key, value in settings.items() if key.endswith(".fraction")), None),
        "train_seconds": fmean(result["train"]["seconds"] for result in results),
        "wall_seconds": fmean(result["wall_seconds"] for result in results),
        "cost": None if None in costs else fmean(costs),
    }


def _select_scores(groups: list[SeedGroup], split: str | None, metrics: Collection[str]) -> list[ScoreKey]:
    """Choose the scores to show: by default each task's first metric, on the last split that all its runs have."""
    all_keys = list(dict.fromkeys(key for group in groups for key in group.score_keys))
    known_metrics = [*(key.metric for key in all_keys), "all"]
    for metric in metrics:
        if metric not in known_metrics:
            raise InputError(f"No run has the metric {metric!r}. {suggest(metric, known_metrics)}")
    selected: list[ScoreKey] = []
    for task in dict.fromkeys(key.task for key in all_keys):
        splits_by_group = [{key.split for key in group.score_keys if key.task == task} for group in groups]
        shared_roles = {*map(split_role, set.intersection(*filter(None, splits_by_group)))}
        common_splits = [name for name in _SPLITS if name in shared_roles]
        scored_splits = dict.fromkeys(key.split for key in all_keys if key.task == task)
        for shown_split in matching_splits(scored_splits, [split] if split else common_splits[-1:] or _SPLITS):
            keys = [key for key in all_keys if key.task == task and key.split == shown_split]
            if metrics:
                selected += [key for key in keys if key.metric in metrics or "all" in metrics]
            else:
                first_keys = {next((key for key in group.score_keys if key in keys), None) for group in groups}
                selected += [key for key in keys if key in first_keys]
    return selected


def _find_baselines(groups: list[SeedGroup], baseline: str) -> list[SeedGroup]:
    """Find the groups that `baseline` names: by run name, run or sweep folder, variant name, or KEY=VALUE."""

    def matches_name(group: SeedGroup) -> bool:
        names = [group.name, *(run.name for run in group.runs), *(run.folder.address for run in group.runs)]
        folders = [folder for run in group.runs for folder in (str(run.folder.path.resolve()), run.sweep)]
        return baseline.rstrip("/") in names or str(expand_user(baseline).resolve()) in folders

    def matches_value(group: SeedGroup) -> bool:
        key, _, value = baseline.partition("=")
        settings = group.runs[0].recipe | group.swept_values
        has_value = value != "" and value in (settings.get(key), settings.get(f"vars.{key}"))
        return has_value or group.swept_values.get(VARIANT) == baseline

    if matches := list(filter(matches_name, groups)) or list(filter(matches_value, groups)):
        return matches
    raise InputError(f"--baseline {baseline} matches no run. {suggest(baseline, [group.name for group in groups])}")


def _matching_baseline(group: SeedGroup, baselines: list[SeedGroup], tuned_keys: list[str]) -> SeedGroup | None:
    """Return the baseline that agrees with `group` on each key in which the baselines differ, except `tuned_keys`."""
    if not baselines or group in baselines:
        return None
    group_values, *baseline_values = (side.swept_values or side.runs[0].recipe for side in (group, *baselines))
    keys = [key for key in baseline_values[0] if len({values.get(key) for values in baseline_values}) > 1]
    keys = [key for key in keys if not is_within(key, tuned_keys)]
    for baseline, values in zip(baselines, baseline_values, strict=True):
        if all(group_values.get(key) == values[key] for key in keys if key in values):
            return baseline
    return None


def _keep_best(
    groups: list[SeedGroup], best_of: list[str], tuned_keys: list[str]
) -> tuple[list[SeedGroup], list[dict[str, Any]]]:
    """Of the groups that differ only in `tuned_keys`, keep the best on validation. Also describe each choice."""
    candidates_by_id = defaultdict(list)
    for group in groups:
        candidates_by_id[group.runs[0].experiment_id(tuned_keys)].append(group)
    if len(candidates_by_id) == len(groups):
        raise InputError(f"--best-of {', '.join(best_of)}: no two of these runs differ only in that.")
    winners = []
    choices = []
    for candidates in candidates_by_id.values():
        keys = _selection_scores(candidates) if len(candidates) > 1 else []
        for group, key in product(candidates, keys):
            if key not in group.score_keys:
                raise InputError(f"--best-of chooses by validation, but {group.name} has no {key.task}/{key.metric}.")
            group.require_same_examples(key, candidates[0], key)
        winner = max(candidates, key=lambda group: sum(group.signed_mean(key) for key in keys))
        winners.append(winner)
        if keys:
            criteria = ", ".join(f"{key.task}/{key.metric}" for key in keys)
            scores = {group.name: fmean(group.mean(key) for key in keys) for group in candidates}
            choices.append({"keys": best_of, "chosen": winner.name, "by": criteria, "validation": scores})
            choices[-1] |= {"split": FOLDS} if keys[0].split == FOLDS else {}
    return winners, choices


def _resolve_best_of_key(name: str, groups: list[SeedGroup]) -> str:
    """Return the recipe key that the user means, who may omit `vars.`, add a plural s, or write epochs for steps."""
    if name == "seed":
        raise InputError("--best-of seed would report luck. Seeds are averaged.")
    swept_keys = [key for group in groups for key in group.swept_values]
    keys = swept_keys or [key for group in groups for key in group.runs[0].recipe]
    for spelling in (name, f"vars.{name}", name.removesuffix("s"), name.replace("epochs", "steps")):
        if any(is_within(key, [spelling]) for key in keys):
            return spelling
    raise InputError(f"--best-of {name}: these runs have no such key. {suggest(name, keys)}")


def _dependent_keys(best_of: list[str], groups: list[SeedGroup]) -> list[str]:
    """Return the keys that change with a tuned length or batch size, because stored recipes count epochs in steps."""
    if not any(key.endswith(("steps", "batch_size", "batch_tokens")) for key in best_of):
        return []
    keys = {key for group in groups if not group.runs[0].sweep for key in group.runs[0].recipe}
    return [key for key in keys if key.endswith((".steps", ".warmup", ".every"))]


def _selection_scores(candidates: list[SeedGroup]) -> list[ScoreKey]:
    """Return the score by which the first run selects its checkpoint, or else each task's first metric.

    It is that of the folds if all candidates have them, since they cover more rows than a validation split.
    """
    group = candidates[0]
    run = group.runs[0]
    has_folds = all(any(key.split == FOLDS for key in candidate.score_keys) for candidate in candidates)
    keys = [key for key in group.score_keys if key.split == (FOLDS if has_folds else "validation")]
    if not keys:
        raise InputError(f"--best-of chooses by validation score, but {group.name} has none.")
    criterion = run.mask_task_seed(run.recipe.get("evaluate.select", ""))
    selected = [key for key in keys if f"{key.task}/{key.metric}" == criterion]
    first_keys = list({key.task: key for key in reversed(keys) if key.metric != "average"}.values())[::-1]
    # A corpus, which has an objective, counts only if there is no other task.
    return selected or [key for key in first_keys if "objective" not in run.scores[key]["settings"]] or first_keys
