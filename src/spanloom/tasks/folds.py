"""Divides a task's training rows into folds, and takes a fraction of them. Neither depends on the run's seed."""

import hashlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spanloom.errors import SettingError
from spanloom.storage.arrays import append_array, map_array
from spanloom.storage.cache import get_or_build
from spanloom.tasks.examples import Ids, splitmix64
from spanloom.tasks.fold_settings import FOLDS, Fold, FoldSettings
from spanloom.tasks.record_store import SCORED, Split
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.splits import cluster_rows, majority_labels

_MAX_BALANCED_CLUSTERS = 5000  # Placing clusters one by one is slow, and the sizes of more than this even out anyway.


class FoldSplits(NamedTuple):
    fold: Fold
    train: Split  # what the fold's model trains on, after the task's `fraction`
    held_out: Split  # what it is scored on, in the order of the file


class _Clusters(NamedTuple):
    """Rows that must stay together. The clusters are numbered in a seeded order that the rows' order doesn't affect."""

    of_row: Ids
    labels: Ids  # each cluster's commonest label, or 0 if the targets are not classes


def fold_splits(train: Split, task: TaskSettings, folds: FoldSettings) -> Iterator[FoldSplits]:
    """Yield the training and the held-out records of each fold, repeat by repeat. `train` is from `load_splits`."""
    return (split_at_fold(train, task, fold) for fold in folds.all())


def split_at_fold(train: Split, task: TaskSettings, fold: Fold) -> FoldSplits:
    """Hold out one fold. The task's `fraction` applies to the rest, so every fraction is scored on the same rows."""
    assert train.population is not None
    rows, trained = train.population
    is_held_out = _fold_numbers(train, rows, fold.k, task.split_seed, fold.repeat) == fold.number
    held_out = rows[is_held_out & (train.store.keys.flags[rows] & SCORED > 0)]
    rest = np.setdiff1d(trained, rows[is_held_out], assume_unique=True)
    if not len(rest):
        raise SettingError(FOLDS, f"{fold} leaves no row to train on.")
    dropped = train.dropped | {"as the held-out fold": len(trained) - len(rest)}
    rest_split = with_fraction(replace(_with_rows(train, rest), dropped=dropped), task)
    return FoldSplits(fold, rest_split, replace(_with_rows(train, held_out), read=None, dropped={}))


def without_related_rows(split: Split, other: Split) -> Split:
    """Return `split` without the rows that share an input or a group with a row of `other`."""
    other_groups = other.store.keys.groups[other.rows]
    shares_group = np.isin(split.store.keys.groups[split.rows], other_groups[other_groups > 0])
    is_related = split.contains_keys(other.keys()) | shares_group
    return _with_rows(split, split.rows[~is_related]) if is_related.any() else split


def with_fraction(train: Split, task: TaskSettings) -> Split:
    """Keep the task's `fraction` of each label's rows, and at least one. Every larger fraction contains these rows."""
    if task.fraction in (None, "1"):
        return train
    clusters = _clusters(train, train.rows, task.split_seed, repeat=0)
    sizes = np.bincount(clusters.of_row)
    is_kept = np.zeros(len(sizes), bool)
    order = np.argsort(clusters.labels, kind="stable")
    for stratum in np.split(order, np.flatnonzero(np.diff(clusters.labels[order])) + 1):
        ends = np.cumsum(sizes[stratum])
        is_kept[stratum] = ends - sizes[stratum] / 2 < float(Fraction(task.fraction or 1)) * ends[-1]
        is_kept[stratum[0]] = True
    rows = train.rows[is_kept[clusters.of_row]]
    return replace(_with_rows(train, rows), dropped=train.dropped | {"by `fraction`": len(train) - len(rows)})


def count_clusters(split: Split) -> int:
    """Return the most folds that the split can have."""
    return int(cluster_rows(split.store.keys.inputs[split.rows], split.store.keys.groups[split.rows]).max()) + 1


def _with_rows(split: Split, rows: Ids) -> Split:
    return replace(split, rows=rows, key=f"{_selection_key(split)}/{hashlib.sha256(rows.tobytes()).hexdigest()}")


def _selection_key(split: Split) -> str:
    return split.key.partition("/")[0]


def _fold_numbers(split: Split, rows: Ids, k: int, seed: int, repeat: int) -> Ids:
    """Return the fold of each of `rows`, from 1 to `k`."""

    def build(folder: Path) -> dict[str, Any]:
        append_array(folder / "folds.i8", _assign_folds(_clusters(split, rows, seed, repeat), k))
        return {}

    folder, _ = get_or_build("splits", [_selection_key(split), "folds", k, seed, repeat], build)
    return map_array(folder / "folds.i8")


def _assign_folds(clusters: _Clusters, k: int) -> Ids:
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    count = len(clusters.labels)
    if count < k:
        raise SettingError(
            FOLDS,
            f"{k} folds need as many groups of rows, and the {len(clusters.of_row):,} training rows make {count:,}, "
            "once duplicates and `group_by` values are kept together.",
        )
    labels = clusters.labels if np.bincount(clusters.labels).max() >= k else np.zeros(count, np.int64)
    folds = np.zeros(count, np.int64)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        if count == len(clusters.of_row) or count > _MAX_BALANCED_CLUSTERS:
            held_out = [test for _, test in StratifiedKFold(k).split(labels, labels)]
        else:
            of_row = np.sort(clusters.of_row)
            held_out = [of_row[test] for _, test in StratifiedGroupKFold(k).split(of_row, labels[of_row], of_row)]
    for number, members in enumerate(held_out, 1):
        folds[members] = number
    return folds[clusters.of_row]


def _clusters(split: Split, rows: Ids, seed: int, repeat: int) -> _Clusters:
    """The order comes from all of a row's cells, so that runs with other templates or label names get the same."""
    keys = split.store.keys
    of_row = cluster_rows(keys.inputs[rows], keys.groups[rows])
    salt = splitmix64(splitmix64(np.array([seed], np.uint64)) + np.uint64(repeat + 1))
    hashes = splitmix64(keys.rows[rows] + salt)
    order = np.argsort(hashes, kind="stable")
    of_row = _numbered_by_appearance(of_row, order)
    labels = _numbered_by_appearance(keys.labels[rows], order)
    return _Clusters(of_row, majority_labels(of_row, labels.astype(np.uint64)))


def _numbered_by_appearance(values: np.ndarray[Any, Any], order: Ids) -> Ids:
    """Replace each value with a number from 0, counting the distinct values as they first occur in `order`."""
    distinct, first = np.unique(values[order], return_index=True)
    return np.argsort(np.argsort(first))[np.searchsorted(distinct, values)]
