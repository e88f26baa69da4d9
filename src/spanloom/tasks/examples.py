"""Token ids of a split, stored end to end."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from spanloom.storage.arrays import append_array, map_array

Ids = NDArray[np.int64]


# The names of heads: a decoder's, and an encoder's three.
TEXT, MASKED_LM, NEXT_SENTENCE, CLASSIFIER = "text", "masked_lm", "next_sentence", "classifier"


class HeadTargets(NamedTuple):
    """What one head of an encoder should predict for one example."""

    positions: Ids  # [N] the tokens whose hidden states it reads; for a whole text, the first
    labels: NDArray[Any]  # [N] token ids or classes; or [N, classes] numbers


class Example(NamedTuple):
    input: Ids  # with its special tokens
    target: Ids = np.zeros(0, np.int64)  # for a decoder; it ends with the end-of-sequence id
    head_targets: Mapping[str, HeadTargets] = {}  # for an encoder, by head
    second_length: int = 0  # how many of the input's tokens belong to the second text of a pair

    @property
    def target_counts(self) -> dict[str, int]:
        """The number of predictions of each head."""
        return {head: len(targets.positions) for head, targets in self.head_targets.items()} or {TEXT: len(self.target)}

    @property
    def output_length(self) -> int:
        return max(self.target_counts.values())


class ExampleSource(Protocol):
    """What a task trains on."""

    def __len__(self) -> int: ...

    @property
    def longest(self) -> tuple[int, int]:
        """The length of the longest input, and the most `outputs`."""

    def input_lengths(self, rows: Ids, noise: Ids) -> NDArray[Any]: ...

    def example(self, row: int, noise: int) -> Example:
        """`noise` is a seed that differs from epoch to epoch."""


@dataclass(frozen=True)
class Sequences:
    ids: NDArray[np.int32]
    lengths: NDArray[np.int32]
    ends: Ids

    @classmethod
    def of(cls, sequences: Iterable[Sequence[int] | Ids]) -> "Sequences":
        listed = list(sequences)
        lengths = np.array([len(ids) for ids in listed], np.int32)
        ids = np.fromiter((id_ for ids in listed for id_ in ids), np.int32)
        return cls(ids, lengths, np.cumsum(lengths, dtype=np.int64))

    @classmethod
    def mapped(cls, stem: Path) -> "Sequences":
        return cls(*map(map_array, _files(stem)))

    def append_to(self, stem: Path) -> None:
        files = _files(stem)
        before = files[0].stat().st_size // self.ids.itemsize if files[0].exists() else 0
        append_array(files[0], self.ids)
        append_array(files[1], self.lengths)
        append_array(files[2], self.ends + before)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> Ids:
        end = self.ends[row]
        return self.ids[end - self.lengths[row] : end].astype(np.int64)

    def rows_with(self, ids: Sequence[int]) -> Ids:
        """The rows that hold any of `ids`."""
        return np.unique(np.searchsorted(self.ends, np.flatnonzero(np.isin(self.ids, ids)), side="right"))


@dataclass(frozen=True)
class Examples:
    inputs: Sequences
    targets: Sequences

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, row: int) -> Example:
        return Example(self.inputs[row], self.targets[row])

    @property
    def longest(self) -> tuple[int, int]:
        return int(self.inputs.lengths.max()), int(self.targets.lengths.max())

    def input_lengths(self, rows: Ids, noise: Ids) -> NDArray[np.int32]:
        return self.inputs.lengths[rows]

    def example(self, row: int, noise: int) -> Example:
        return self[row]


def splitmix64(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64 (Steele et al., 2014)."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def row_key(noise: int, row: int) -> int:
    """The seed of one example."""
    return int(splitmix64(splitmix64(np.array([noise], np.uint64)) + np.uint64(row))[0])


def random_words(key: int, count: int) -> NDArray[np.uint64]:
    """Random words that are the same in every version of NumPy."""
    return splitmix64(np.add(splitmix64(np.array([key], np.uint64)), np.arange(count, dtype=np.uint64)))


def _files(stem: Path) -> list[Path]:
    return [stem.with_name(f"{stem.name}-{name}") for name in ("ids.i4", "lengths.i4", "ends.i8")]
