"""T5's span corruption objective (Raffel et al., 2020), and the sequence lengths that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spanloom.tasks.examples import Example, Ids, random_uint64


@dataclass(frozen=True)
class SpanCorruption:
    density: float = 0.15  # the fraction of tokens that are noise, which the model has to predict
    mean_length: float = 3.0  # of a span of noise

    def noise_counts(self, length: int) -> tuple[int, int]:
        """Return how many noise tokens and spans `length` >= 2 tokens get. Halves round to even, as in T5."""
        num_noise = min(max(round(length * self.density), 1), length - 1)
        return num_noise, min(max(round(num_noise / self.mean_length), 1), num_noise, length - num_noise)

    def lengths(self, length: int) -> tuple[int, int]:
        """Return the lengths of the input and the target that corrupting `length` tokens gives."""
        num_noise, num_spans = self.noise_counts(length)
        return length - num_noise + num_spans + 1, num_noise + num_spans + 1

    def raw_length(self, input_length: int) -> int:
        """Return the greatest length of text that, like every shorter one, fits in `input_length` once corrupted."""
        length = 2
        while self.lengths(length + 1)[0] <= input_length:
            length += 1
        return length

    def corrupt(self, ids: Ids, seed: int, sentinels: Sequence[int] | Ids, end_id: int) -> Example:
        """Replace each noise span with a sentinel, and list the sentinels with their spans as the target.

        Clean spans and noise spans alternate, starting with a clean one.
        """
        num_noise, num_spans = self.noise_counts(len(ids))
        draws = random_uint64(seed, len(ids))
        clean_bounds = _random_partition(draws[num_noise:], num_spans)
        noise_bounds = _random_partition(draws[:num_noise], num_spans)
        tokens = ids.tolist()  # For such short slices, lists are faster than NumPy.
        source: list[int] = []
        target: list[int] = []
        for i in range(num_spans):
            noise_start = clean_bounds[i + 1] + noise_bounds[i]
            source += (*tokens[clean_bounds[i] + noise_bounds[i] : noise_start], sentinels[i])
            target += (sentinels[i], *tokens[noise_start : clean_bounds[i + 1] + noise_bounds[i + 1]])
        return Example(np.array([*source, end_id], np.int64), np.array([*target, end_id], np.int64))


def _random_partition(draws: NDArray[np.uint64], parts: int) -> list[int]:
    """Return bounds that cut `len(draws)` items into `parts` non-empty runs. All partitions are equally likely."""
    return [0, *sorted((draws[1:].argsort()[: parts - 1] + 1).tolist()), len(draws)]
