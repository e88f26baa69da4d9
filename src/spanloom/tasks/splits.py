"""Held-out shares and samples. Both keep related rows together, and neither depends on the run's seed."""

from collections.abc import Mapping

import numpy as np

from spanloom.tasks.examples import Ids, splitmix64
from spanloom.tasks.record_store import Keys

_MOST_STRATA = 10_000


def hold_out(inputs: Keys, groups: Keys, labels: Keys, shares: Mapping[str, float], seed: int) -> dict[str, Ids]:
    """Divide rows with these keys [N] into `train` and the splits of `shares`, each with the same mix of labels.

    Units are ordered by a hash of their text, so the order of the file's rows decides nothing.
    """
    unit_of = _units(inputs, groups)
    sizes = np.bincount(unit_of)
    ranks = np.full(len(sizes), np.iinfo(np.uint64).max)
    np.minimum.at(ranks, unit_of, splitmix64(inputs + splitmix64(np.array([seed], np.uint64))))
    stratum_of = _strata(unit_of, labels)
    order = np.lexsort((ranks, stratum_of))
    strata = np.split(order, np.flatnonzero(np.diff(stratum_of[order])) + 1)
    # What a stratum can't give is owed by the next, so the smallest go first and the largest evens things out.
    strata.sort(key=lambda units: sizes[units].sum())

    split_of = np.zeros(len(sizes), np.uint8)
    for number, share in enumerate(shares.values(), 1):
        owed = 0.0
        for units in strata:
            owed += share * sizes[units].sum()
            left = units[1:][split_of[units[1:]] == 0]  # One unit of every label stays to be trained on.
            taken = _filling(left, sizes, owed)
            split_of[taken], owed = number, owed - sizes[taken].sum()
            left = left[split_of[left] == 0]
            if len(left) and sizes[left].min() <= 2 * owed:  # One more brings the split nearer to its share.
                split_of[left[sizes[left].argmin()]], owed = number, owed - sizes[left].min()
        if number not in split_of and (split_of == 0).sum() > 1:
            left = max((units[split_of[units] == 0] for units in strata), key=len)
            split_of[left[sizes[left].argmin()]] = number
    return {split: np.flatnonzero(split_of[unit_of] == number) for number, split in enumerate(("train", *shares))}


def sample(groups: Ids, limit: int | None) -> Ids:
    """The rows of whole `groups` [N], at most `limit` unless no group is that small. Always the same ones."""
    if limit is None or limit >= len(groups):
        return np.arange(len(groups))
    sizes = np.bincount(groups)
    chosen = _filling(np.argsort(splitmix64(np.arange(1, len(sizes) + 1, dtype=np.uint64))), sizes, limit)
    return np.flatnonzero(np.isin(groups, chosen if len(chosen) else sizes.argmin()))


def _filling(units: Ids, sizes: Ids, room: float) -> Ids:
    """Those of `units` that fit into `room` rows, when each in turn is taken if it still fits."""
    taken = [units[:0]]
    while len(units := units[sizes[units] <= room]):
        count = np.searchsorted(np.cumsum(sizes[units]), room, side="right")
        taken.append(units[:count])
        room, units = room - sizes[units[:count]].sum(), units[count:]
    return np.concatenate(taken)


def _units(inputs: Keys, groups: Keys) -> Ids:
    """Numbers the rows that must stay together: those linked by a duplicate input or a group, however indirectly."""
    unit_of = np.unique(inputs, return_inverse=True)[1]
    grouped = np.flatnonzero(groups)
    _, first, inverse = np.unique(groups[grouped], return_index=True, return_inverse=True)
    while len(grouped) and ((own := unit_of[grouped]) != own[first[inverse]]).any():
        # Each unit is joined to the lowest that it shares a group with, and then all follow their chains.
        parents, other = np.arange(unit_of.max() + 1), own[first[inverse]]
        np.minimum.at(parents, np.maximum(own, other), np.minimum(own, other))
        while (parents[parents] != parents).any():
            parents = parents[parents]
        unit_of = np.unique(parents, return_inverse=True)[1][unit_of]
    return unit_of


def _strata(unit_of: Ids, labels: Keys) -> Ids:
    """The commonest label of each unit. Free text has about as many targets as rows, and nothing to stratify by."""
    distinct = np.unique(labels)
    if len(distinct) > min(len(labels) / 2, _MOST_STRATA):
        return np.zeros(unit_of.max() + 1, np.int64)
    pairs, counts = np.unique(unit_of * len(distinct) + np.searchsorted(distinct, labels), return_counts=True)
    best = np.zeros(unit_of.max() + 1, np.int64)
    np.maximum.at(best, pairs // len(distinct), counts * len(distinct) + pairs % len(distinct))
    return best % len(distinct)
