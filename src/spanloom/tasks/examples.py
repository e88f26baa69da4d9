"""Training examples as token ids, and the random numbers that corrupt them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from spanloom.storage.sequences import Ids as Ids
from spanloom.storage.sequences import Sequences

# The names of the heads. The first is a decoder's, and the others are an encoder's.
TEXT = "text"
MASKED_LM = "masked_lm"
NEXT_SENTENCE = "next_sentence"
CLASSIFIER = "classifier"


class HeadTargets(NamedTuple):
    """What one head of an encoder should predict for one example."""

    positions: Ids  # [N] the tokens whose hidden states the head reads; for a whole text, the first token
    labels: NDArray[Any]  # [N] token ids or classes, or [N, classes] numbers
    predictions: int | None = None  # what the loss is averaged over, if that is not the positions


class Example(NamedTuple):
    """The token ids of one input, and what the model should predict for it."""

    input: Ids  # includes the special tokens
    target: Ids = np.zeros(0, np.int64)  # for a decoder; it ends with the end-of-sequence id
    head_targets: Mapping[str, HeadTargets] = {}  # for an encoder, by the head's name
    second_length: int = 0  # how many of the input's tokens belong to the second text of a pair
    weights: NDArray[np.float32] | None = None  # of each target in the loss, for an example with one head; by default 1

    @property
    def target_counts(self) -> dict[str, int]:
        """The number of predictions that each head makes."""
        counts = {head: targets.predictions or len(targets.positions) for head, targets in self.head_targets.items()}
        return counts or {TEXT: len(self.target)}

    def target_weights(self, head: str) -> NDArray[np.float32]:
        """Return the weight in the loss of each of a head's targets."""
        if self.weights is not None:
            return self.weights
        return np.ones(len(self.target if head == TEXT else self.head_targets[head].positions), np.float32)

    @property
    def output_length(self) -> int:
        """The largest number of positions that one head reads."""
        return max((len(targets.positions) for targets in self.head_targets.values()), default=len(self.target))


class ExampleSource(Protocol):
    """The examples that a task trains on. `noise_seed` drives the random corruption, which changes every epoch."""

    @property
    def longest(self) -> tuple[int, int]:
        """The length of the longest input, and the largest `Example.output_length`."""

    def __len__(self) -> int: ...
    def input_lengths(self, rows: Ids, noise_seeds: Ids) -> NDArray[Any]: ...
    def example(self, row: int, noise_seed: int) -> Example: ...


@dataclass(frozen=True)
class Seq2SeqExamples:
    """The `ExampleSource` of an encoder-decoder's split, whose examples are the same in every epoch."""

    inputs: Sequences
    targets: Sequences

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, row: int) -> Example:
        return Example(self.inputs[row], self.targets[row])

    @property
    def longest(self) -> tuple[int, int]:
        return int(self.inputs.lengths.max()), int(self.targets.lengths.max())

    def input_lengths(self, rows: Ids, noise_seeds: Ids) -> NDArray[np.int32]:
        return self.inputs.lengths[rows]

    def example(self, row: int, noise_seed: int) -> Example:
        return self[row]


def splitmix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash each integer with the finalizer of SplitMix64 (Steele et al., 2014)."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def example_seed(noise_seed: int, row: int) -> int:
    """Derive the seed of one example from the epoch's `noise_seed`."""
    return int(splitmix64(splitmix64(np.array([noise_seed], np.uint64)) + np.uint64(row))[0])


def random_uint64(seed: int, count: int) -> NDArray[np.uint64]:
    """Return `count` random 64-bit integers that are the same in every version of NumPy."""
    return splitmix64(np.add(splitmix64(np.array([seed], np.uint64)), np.arange(count, dtype=np.uint64)))
