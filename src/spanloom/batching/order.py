"""One global sequence of examples, fixed by the seed. Any stretch of it is computed without its past."""

import hashlib
import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.tasks.examples import Example, ExampleSource, splitmix64

Indices = NDArray[np.int64]

# Four rounds suffice for wide halves; a task of a dozen rows has two-bit halves and needs more to mix evenly.
_FEISTEL_ROUNDS = 12
_ENOUGH_FOR_A_MEAN = 8192


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on `parts` alone, in every process and version."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def shuffled_rows(draws: Indices, size: int, seed: int) -> Indices:
    """The row that each of a task's `draws` lands on: every epoch is a fresh permutation of `range(size)`.

    A Feistel network permutes the next power of four, and is applied again to whatever falls past `size`
    (Black and Rogaway, 2002), so no table of the permutation exists.
    """
    half = np.uint64(max(1, math.ceil((size - 1).bit_length() / 2)))
    low = np.uint64((1 << int(half)) - 1)
    keys = splitmix64(splitmix64((draws // size).astype(np.uint64)) + np.uint64(seed))
    rows = (draws % size).astype(np.uint64)
    pending = np.arange(len(rows))
    while len(pending):
        left, right, key = rows[pending] >> half, rows[pending] & low, keys[pending]
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (splitmix64(key + (right | np.uint64(turn << 56))) & low)
        rows[pending] = (left << half) | right
        pending = pending[rows[pending] >= size]
    return rows.astype(np.int64)


def _dealt(lengths: Indices, parts: int) -> Indices:
    """The part of each: the longest go first, each to the part that has the least."""
    loads, result = [(0, part) for part in range(parts)], np.empty(len(lengths), np.int64)
    for index in np.argsort(-lengths, kind="stable").tolist():
        load, part = loads[0]
        result[index] = part
        heapq.heapreplace(loads, (load + int(lengths[index]), part))
    return result


class Draws(NamedTuple):
    tasks: Indices  # [N] index into the order's task names
    rows: Indices  # [N] row within that task
    epochs: Indices  # [N] how often that row was drawn before


class DataOrder:
    """The endless sequence of training examples from tasks with the given shares."""

    def __init__(self, examples: Mapping[str, ExampleSource], shares: Mapping[str, float], seed: int) -> None:
        self.names = sorted(name for name, share in shares.items() if share > 0)
        self._examples = [examples[name] for name in self.names]
        self._shares = [shares[name] for name in self.names]
        self._seed = seed

    @property
    def longest(self) -> tuple[int, int]:
        """The length of the longest input, and the most outputs."""
        inputs, targets = zip(*(examples.longest for examples in self._examples), strict=True)
        return max(inputs), max(targets)

    def one_of_each(self) -> list[Example]:
        return [examples.example(0, 0) for examples in self._examples]

    def mean_input_length(self) -> float:
        """Over the first examples."""
        return float(self._input_lengths(0, _ENOUGH_FOR_A_MEAN).mean())

    def draws(self, start: int, count: int) -> Draws:
        """The task and row of examples `start` to `start + count`.

        The first task owns the positions at which `floor(position * share)` steps up, and that floor is also the
        number of its examples drawn so far. The other positions are renumbered and offered to the next task. So
        every batch holds each task in its share, to within an example or two.
        """
        tasks, rows, epochs = np.empty((3, count), np.int64)
        unclaimed, positions = np.arange(count), np.arange(start, start + count)
        for task, name in enumerate(self.names):
            share = self._shares[task] / math.fsum(self._shares[task:])
            phase = derive_seed(self._seed, "phase", name) % 1024 / 1024
            before = np.floor(positions * share + phase).astype(np.int64)
            claimed = np.floor((positions + 1) * share + phase) > before
            seed = derive_seed(self._seed, "rows", name)
            tasks[unclaimed[claimed]] = task
            rows[unclaimed[claimed]] = shuffled_rows(before[claimed], len(self._examples[task]), seed)
            epochs[unclaimed[claimed]] = before[claimed] // len(self._examples[task])
            unclaimed, positions = unclaimed[~claimed], (positions - before)[~claimed]
        return Draws(tasks, rows, epochs)

    def examples(self, start: int, count: int, part: int = 0, parts: int = 1) -> list[Example]:
        """Or one `part` of them, of so many `parts` with equal input tokens. The other parts are not built."""
        own = _dealt(self._input_lengths(start, count), parts) == part if parts > 1 else slice(None)
        tasks, rows, epochs = (column[own] for column in self.draws(start, count))
        draws = zip(tasks.tolist(), rows.tolist(), self._noise(epochs).tolist(), strict=True)
        return [self._examples[task].example(row, noise) for task, row, noise in draws]

    def count_within(self, start: int, tokens: int) -> int:
        """How many examples from `start` on fit in so many input tokens. At least one does."""
        count = 64
        while True:
            total = np.cumsum(self._input_lengths(start, count))
            if total[-1] > tokens:
                return max(1, int(np.searchsorted(total, tokens, side="right")))
            count = max(2 * count, int(1.1 * count * tokens / total[-1]))

    def _input_lengths(self, start: int, count: int) -> Indices:
        (tasks, rows, epochs), lengths = self.draws(start, count), np.empty(count, np.int64)
        for task, examples in enumerate(self._examples):
            lengths[tasks == task] = examples.input_lengths(rows[tasks == task], self._noise(epochs[tasks == task]))
        return lengths

    def _noise(self, epochs: Indices) -> Indices:
        distinct, inverse = np.unique(epochs, return_inverse=True)
        return np.array([derive_seed(self._seed, "noise", epoch) for epoch in distinct.tolist()], np.int64)[inverse]
