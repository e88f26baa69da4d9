"""The order of the training examples: one sequence, fixed by the seed, of which any part can be computed directly."""

import copy
import hashlib
import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.tasks.examples import Example, ExampleSource, splitmix64

Indices = NDArray[np.int64]
# Four rounds suffice for wide halves, but a task of a dozen rows has two-bit halves and needs more to mix evenly.
_FEISTEL_ROUNDS = 12


def derive_seed(*parts: object) -> int:
    """Return a 63-bit seed that depends only on `parts`, in every process and version."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def shuffled_rows(draws: Indices, size: int, seed: int) -> Indices:
    """Map the numbers of a task's draws to its rows, so that every epoch is a new permutation of `range(size)`.

    A Feistel network permutes the numbers below the next power of four, and is applied again to any result that is
    not below `size` (Black and Rogaway, 2002). No table of the permutation is needed.
    """
    half_bits = np.uint64(max(1, math.ceil((size - 1).bit_length() / 2)))
    mask = np.uint64((1 << int(half_bits)) - 1)
    epoch_keys = splitmix64(splitmix64((draws // size).astype(np.uint64)) + np.uint64(seed))
    rows = (draws % size).astype(np.uint64)
    pending = np.arange(len(rows))
    while len(pending):
        left, right = rows[pending] >> half_bits, rows[pending] & mask
        keys = epoch_keys[pending]
        for i in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (splitmix64(keys + (right | np.uint64(i << 56))) & mask)
        rows[pending] = (left << half_bits) | right
        pending = pending[rows[pending] >= size]
    return rows.astype(np.int64)


def _assign_to_ranks(lengths: Indices, num_ranks: int) -> Indices:
    """Return the rank of each example. The longest go first, each to the rank with the fewest tokens so far."""
    heap = [(0, rank) for rank in range(num_ranks)]
    ranks = np.empty(len(lengths), np.int64)
    for index in np.argsort(-lengths, kind="stable").tolist():
        tokens, rank = heap[0]
        ranks[index] = rank
        heapq.heapreplace(heap, (tokens + int(lengths[index]), rank))
    return ranks


class Draws(NamedTuple):
    tasks: Indices  # [N] the index of each example's task, in order of name
    rows: Indices  # [N] the row within that task
    epochs: Indices  # [N] how often that row was drawn before


class DataOrder:
    """The endless sequence of training examples, in which each task has the given share."""

    def __init__(self, examples: Mapping[str, ExampleSource], shares: Mapping[str, float], seed: int) -> None:
        self._names = sorted(name for name, share in shares.items() if share > 0)
        self._sources = [examples[name] for name in self._names]
        self._shares = [shares[name] for name in self._names]
        self._seed = seed
        self._offsets = dict.fromkeys(self._names, 0)  # added to the numbers of each task's draws

    def continuing(self, task_draws: Mapping[str, int], position: int) -> "DataOrder":
        """Return the order in which, from `position` on, each task goes on after its number of `task_draws`."""
        order = copy.copy(self)
        order._offsets = {name: task_draws.get(name, 0) - count for name, count in self._counts(position).items()}
        return order

    def task_draws(self, position: int) -> dict[str, int]:
        """Return how many examples each task has supplied before `position`, including those that it continues from."""
        return {name: count + self._offsets[name] for name, count in self._counts(position).items()}

    @property
    def longest(self) -> tuple[int, int]:
        """The length of the longest input, and the largest number of targets in one example."""
        inputs, targets = zip(*(source.longest for source in self._sources), strict=True)
        return max(inputs), max(targets)

    def one_example_per_task(self) -> list[Example]:
        return [source.example(0, 0) for source in self._sources]

    def mean_input_length(self) -> float:
        """Estimate the mean from the first examples."""
        return float(self._input_lengths(0, 8192).mean())

    def draws(self, start: int, count: int) -> Draws:
        """Return the task, row and epoch of examples `start` to `start + count`.

        The first task takes the positions at which `floor(position * share)` steps up, and that floor is also the
        number of its examples drawn so far. The other positions are renumbered and offered to the next task. So
        every batch holds each task in its share, to within an example or two.
        """
        tasks, rows, epochs = np.empty((3, count), np.int64)
        unclaimed = np.arange(count)
        positions = np.arange(start, start + count)
        for task, name in enumerate(self._names):
            drawn = self._claimed_before(task, positions)
            claimed = self._claimed_before(task, positions + 1) > drawn
            numbers = drawn[claimed] + self._offsets[name]
            size = len(self._sources[task])
            tasks[unclaimed[claimed]] = task
            rows[unclaimed[claimed]] = shuffled_rows(numbers, size, derive_seed(self._seed, "rows", name))
            epochs[unclaimed[claimed]] = numbers // size
            unclaimed = unclaimed[~claimed]
            positions = (positions - drawn)[~claimed]
        return Draws(tasks, rows, epochs)

    def examples(self, start: int, count: int, rank: int = 0, num_ranks: int = 1) -> list[Example]:
        """Build examples `start` to `start + count`, or only one rank's part. Ranks get about equal input tokens."""
        keep = _assign_to_ranks(self._input_lengths(start, count), num_ranks) == rank if num_ranks > 1 else slice(None)
        tasks, rows, epochs = (column[keep] for column in self.draws(start, count))
        draws = zip(tasks.tolist(), rows.tolist(), self._noise_seeds(epochs).tolist(), strict=True)
        return [self._sources[task].example(row, noise_seed) for task, row, noise_seed in draws]

    def count_within(self, start: int, tokens: int) -> int:
        """Return how many examples from `start` on fit into `tokens` input tokens, but at least one."""
        count = 64
        while True:
            totals = np.cumsum(self._input_lengths(start, count))
            if totals[-1] > tokens:
                return max(1, int(np.searchsorted(totals, tokens, side="right")))
            count = max(2 * count, int(1.1 * count * tokens / totals[-1]))

    def _claimed_before(self, task: int, positions: Indices) -> Indices:
        """Return how many earlier positions the task took. `positions` count only those that it was offered."""
        share = self._shares[task] / math.fsum(self._shares[task:])
        shift = derive_seed(self._seed, "phase", self._names[task]) % 1024 / 1024
        return np.floor(positions * share + shift).astype(np.int64)

    def _counts(self, position: int) -> dict[str, int]:
        """Return how many of the first `position` examples belong to each task."""
        counts = {}
        for task, name in enumerate(self._names):
            counts[name] = int(self._claimed_before(task, np.array([position]))[0])
            position -= counts[name]
        return counts

    def _input_lengths(self, start: int, count: int) -> Indices:
        tasks, rows, epochs = self.draws(start, count)
        lengths = np.empty(count, np.int64)
        for task, source in enumerate(self._sources):
            lengths[tasks == task] = source.input_lengths(rows[tasks == task], self._noise_seeds(epochs[tasks == task]))
        return lengths

    def _noise_seeds(self, epochs: Indices) -> Indices:
        """Return the seed for each example's random masking, which differs from one epoch to the next."""
        distinct, inverse = np.unique(epochs, return_inverse=True)
        return np.array([derive_seed(self._seed, "noise", epoch) for epoch in distinct.tolist()], np.int64)[inverse]
