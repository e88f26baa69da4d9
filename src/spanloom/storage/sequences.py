"""Integer sequences of different lengths, such as the token ids of many texts, in flat arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from spanloom.storage.arrays import append_array, map_array

Ids = NDArray[np.int64]
_TABLE_SIZE = 2**18


@dataclass(frozen=True)
class Sequences:
    """Integer sequences of different lengths, concatenated in one array. On disk, each field is a file."""

    ids: NDArray[np.int32]
    lengths: NDArray[np.int32]
    ends: Ids  # the offset in `ids` at which each sequence ends

    @classmethod
    def of(cls, sequences: Iterable[Sequence[int] | Ids]) -> "Sequences":
        sequences = list(sequences)
        lengths = np.fromiter(map(len, sequences), np.int32, len(sequences))
        return cls(np.fromiter(chain.from_iterable(sequences), np.int32), lengths, np.cumsum(lengths, dtype=np.int64))

    @classmethod
    def repeat(cls, ids: Sequence[int], count: int) -> "Sequences":
        """Return `count` copies of one sequence."""
        return cls.of([ids]).take(np.zeros(count, np.int64))

    @classmethod
    def stack(cls, parts: Sequence["Sequences"]) -> "Sequences":
        """Return the sequences of all parts, one part after another."""
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.ids for part in parts]), lengths, np.cumsum(lengths, dtype=np.int64))

    @classmethod
    def join(cls, parts: Sequence["Sequences"]) -> "Sequences":
        """Concatenate the first sequence of every part, then the second of every part, and so on."""
        interleaved = cls.stack(parts).take(np.arange(len(parts) * len(parts[0])).reshape(len(parts), -1).T.ravel())
        return interleaved.merge(np.arange(1, len(parts[0]) + 1) * len(parts))

    @classmethod
    def load(cls, stem: Path) -> "Sequences":
        """Memory-map the files that `append_to` wrote."""
        return cls(*(map_array(Path(f"{stem}-{name}")) for name in ("ids.i4", "lengths.i4", "ends.i8")))

    def append_to(self, stem: Path) -> None:
        ids_file = Path(f"{stem}-ids.i4")
        offset = ids_file.stat().st_size // self.ids.itemsize if ids_file.exists() else 0
        append_array(ids_file, self.ids)
        append_array(Path(f"{stem}-lengths.i4"), self.lengths)
        append_array(Path(f"{stem}-ends.i8"), self.ends + offset)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> Ids:
        return self.ids[self.ends[row] - self.lengths[row] : self.ends[row]].astype(np.int64)

    def take(self, rows: Ids) -> "Sequences":
        lengths = self.lengths[rows]
        ends = np.cumsum(lengths, dtype=np.int64)
        offsets = np.repeat(self.ends[rows] - ends, lengths)
        return Sequences(self.ids[offsets + np.arange(len(offsets))], lengths, ends)

    def merge(self, group_ends: Ids) -> "Sequences":
        """Concatenate each group of adjacent sequences. A group ends before its index in `group_ends`."""
        ends = np.append(0, self.ends)[group_ends]
        return Sequences(self.ids, np.diff(ends, prepend=0).astype(np.int32), ends)

    def replace(self, rows: Sequence[int] | Ids, others: Iterable[Sequence[int]]) -> "Sequences":
        """Return a copy with `others` in place of the sequences at `rows`."""
        if not len(rows):
            return self
        indices = np.arange(len(self))
        indices[rows] = len(self) + np.arange(len(rows))
        return Sequences.stack([self, Sequences.of(others)]).take(indices)

    def as_lists(self) -> list[list[int]]:
        ids = self.ids.tolist()
        return [ids[start:end] for start, end in pairwise([0, *self.ends.tolist()])]

    def as_text(self) -> list[str]:
        """Return each sequence as JSON writes it between a list's brackets."""
        if len(self.ids) and not 0 <= self.ids.min() <= self.ids.max() < _TABLE_SIZE:
            return [str(ids)[1:-1] for ids in self.as_lists()]
        padded = _digit_table()[np.insert(self.ids, self.ends, _TABLE_SIZE)].tobytes()
        return padded.translate(None, b"\0").decode().replace(", \n", "\n").split("\n")[:-1]

    def rows_with(self, ids: Sequence[int]) -> Ids:
        """Return the indices of the sequences that contain any of `ids`."""
        return np.unique(np.searchsorted(self.ends, np.flatnonzero(np.isin(self.ids, ids)), side="right"))


@cache
def _digit_table() -> NDArray[np.bytes_]:
    """Return the text of each id, and last a line break. Looking ids up is several times faster than `str`."""
    return np.array([*(f"{id_}, " for id_ in range(_TABLE_SIZE)), "\n"], "S8")
