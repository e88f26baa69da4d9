"""Held-out splits and samples of a dataset. Both keep related rows together, and neither depends on the run's seed."""

from collections.abc import Mapping

import numpy as np

from spanloom.tasks.examples import Ids, splitmix64
from spanloom.tasks.record_store import Keys

_MAX_STRATA = 10_000
MIN_HELD_OUT_ROWS = 100  # On fewer, the 95% interval of an accuracy can be over 20 points wide.


def hold_out(inputs: Keys, groups: Keys, labels: Keys, fractions: Mapping[str, float], seed: int) -> dict[str, Ids]:
    """Return the row indices of "train" and of each split in `fractions`, stratified by label.

    `inputs`, `groups` and `labels` hold one hash per row. Related rows form a cluster, which is never divided. Clusters
    are taken in the order of a hash of their text, so the order of the rows does not matter.
    """
    cluster_of_row = cluster_rows(inputs, groups)
    sizes = np.bincount(cluster_of_row)
    hashes = np.full(len(sizes), np.iinfo(np.uint64).max)
    np.minimum.at(hashes, cluster_of_row, splitmix64(inputs + splitmix64(np.array([seed], np.uint64))))
    cluster_labels = majority_labels(cluster_of_row, labels)
    order = np.lexsort((hashes, cluster_labels))
    strata = np.split(order, np.flatnonzero(np.diff(cluster_labels[order])) + 1)
    # A stratum's shortfall carries over to the next, so the smallest go first and the largest makes up the difference.
    strata.sort(key=lambda clusters: sizes[clusters].sum())

    splits = np.zeros(len(sizes), np.uint8)  # each cluster's split, where 0 is "train"
    for split, fraction in enumerate(fractions.values(), 1):
        rows_needed = 0.0
        for clusters in strata:
            rows_needed += fraction * sizes[clusters].sum()
            available = clusters[1:][splits[clusters[1:]] == 0]  # One cluster of every label stays in "train".
            taken = _take_greedily(available, sizes, rows_needed)
            splits[taken] = split
            rows_needed -= sizes[taken].sum()
            available = available[splits[available] == 0]
            if len(available) and sizes[available].min() <= 2 * rows_needed:  # One more gets closer to the fraction.
                splits[available[sizes[available].argmin()]] = split
                rows_needed -= sizes[available].min()
        if split not in splits and (splits == 0).sum() > 1:  # Avoid an empty split.
            available = max((clusters[splits[clusters] == 0] for clusters in strata), key=len)
            splits[available[sizes[available].argmin()]] = split
    return {name: np.flatnonzero(splits[cluster_of_row] == split) for split, name in enumerate(("train", *fractions))}


def sample_groups(groups: Ids, limit: int | None) -> Ids:
    """Return a fixed sample of at most `limit` rows, in whole `groups`. If no group fits, return the smallest one."""
    if limit is None or limit >= len(groups):
        return np.arange(len(groups))
    sizes = np.bincount(groups)
    taken = _take_greedily(np.argsort(splitmix64(np.arange(1, len(sizes) + 1, dtype=np.uint64))), sizes, limit)
    return np.flatnonzero(np.isin(groups, taken if len(taken) else sizes.argmin()))


def _take_greedily(clusters: Ids, sizes: Ids, capacity: float) -> Ids:
    """Go through `clusters` in order, and return each one that still fits in a total of `capacity` rows."""
    taken = [clusters[:0]]
    while len(clusters := clusters[sizes[clusters] <= capacity]):
        count = np.searchsorted(np.cumsum(sizes[clusters]), capacity, side="right")
        taken.append(clusters[:count])
        capacity -= sizes[clusters[:count]].sum()
        clusters = clusters[count:]
    return np.concatenate(taken)


def cluster_rows(inputs: Keys, groups: Keys) -> Ids:
    """Return each row's cluster. Rows that share an input or a nonzero group, even transitively, are in one cluster."""
    cluster_of_row = np.unique(inputs, return_inverse=True)[1]
    grouped_rows = np.flatnonzero(groups)
    _, first, inverse = np.unique(groups[grouped_rows], return_index=True, return_inverse=True)
    while True:
        clusters = cluster_of_row[grouped_rows]
        linked = clusters[first[inverse]]  # the cluster of the first row in the same group
        if (clusters == linked).all():
            return cluster_of_row
        # Union-find: point each cluster at the lowest one that it is linked to, and then compress the paths.
        parents = np.arange(cluster_of_row.max() + 1)
        np.minimum.at(parents, np.maximum(clusters, linked), np.minimum(clusters, linked))
        while (parents[parents] != parents).any():
            parents = parents[parents]
        cluster_of_row = np.unique(parents, return_inverse=True)[1][cluster_of_row]


def majority_labels(cluster_of_row: Ids, labels: Keys) -> Ids:
    """Return the index of each cluster's commonest label, or zeros if there are too many labels, as in free text."""
    classes = np.unique(labels)
    best = np.zeros(cluster_of_row.max() + 1, np.int64)
    if len(classes) > min(len(labels) / 2, _MAX_STRATA):
        return best
    # Both (cluster, label) and (count, label) are packed into single integers.
    pairs, counts = np.unique(cluster_of_row * len(classes) + np.searchsorted(classes, labels), return_counts=True)
    np.maximum.at(best, pairs // len(classes), counts * len(classes) + pairs % len(classes))
    return best % len(classes)
