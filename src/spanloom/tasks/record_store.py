"""Records on disk, so that a split of any size takes no memory."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.metrics.label_sets import NO_LABELS
from spanloom.readers.rows import Row
from spanloom.storage.arrays import append_array, map_array
from spanloom.tasks.examples import Ids
from spanloom.tasks.records import Record, RecordMaker
from spanloom.tasks.template import Span, Text

Keys = NDArray[np.uint64]
LABELLED, TRAINED, SCORED = 1, 2, 4  # a record's flags
_RECORDS_AT_ONCE = 1024
_KEYS_AT_ONCE = 2**18
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Columns(NamedTuple):
    """For each record [N]: hashes of what rows are compared by, and its flags."""

    inputs: Keys  # equal for duplicates: the same cells in the input, whatever the template's own words
    rows: Keys  # equal for the same cells in the whole row
    groups: Keys  # 0 where there is none
    labels: Keys
    flags: NDArray[np.uint8]


class RecordStore:
    """All records of some files. The files' names are no part of it, so that they can move."""

    def __init__(self, folder: Path, paths: Sequence[Path]) -> None:
        self._text, self._ends, self._paths = map_array(folder / "records.u1"), map_array(folder / "ends.i8"), paths
        inputs, rows, groups, labels = map_array(folder / "keys.u8").reshape(-1, 4).T
        self.columns = Columns(inputs, rows, groups, labels, map_array(folder / "flags.u1"))

    def __getitem__(self, row: int) -> Record:
        line = self._text[self._ends[row - 1] if row else 0 : self._ends[row]].tobytes()
        (string, spans, second), target, references, explanations, group, cells, (file, place) = json.loads(line)
        text = Text(string, tuple(Span(*span) for span in spans), second)
        return Record(text, target, references, explanations, group, cells, f"{self._paths[file]}, {place}")


def write_store(
    folder: Path, rows: Iterable[Row], maker: RecordMaker, paths: Sequence[Path], on_progress: Callable[[int], None]
) -> dict[str, Any]:
    """Returns the number of rows `read` and a hash of their `content`, the number `filtered` out, the `lacking`
    column of the first without a label, whether any row `has_labels`, and all `characters` of inputs and targets."""
    content = hashlib.sha256()
    numbers, characters = {path: number for number, path in enumerate(paths)}, set[str]()
    facts: dict[str, Any] = {"read": 0, "filtered": 0, "lacking": None, "has_labels": False}

    def records() -> Iterator[tuple[Record, bytes]]:
        for facts["read"], row in enumerate(rows, 1):
            content.update(_whole(row.cells).encode())
            if not maker.keeps(row):
                facts["filtered"] += 1
                continue
            for record in maker.records(row):
                if not (record.references or facts["lacking"]):
                    facts["lacking"] = maker.lacking_column(row)
                facts["has_labels"] |= record.target not in ("", NO_LABELS)
                characters.update(record.input.string, record.target)
                yield record, _encode([*record[:6], [numbers[row.path], f"{row.unit} {row.line}"]]).encode()

    pending, size = records(), 0
    while chunk := list(islice(pending, _RECORDS_AT_ONCE)):
        ends = size + np.cumsum([len(line) for _, line in chunk])
        append_array(folder / "records.u1", np.frombuffer(b"".join(line for _, line in chunk), np.uint8))
        append_array(folder / "ends.i8", ends)
        append_array(folder / "keys.u8", np.frombuffer(b"".join(_keys(record) for record, _ in chunk), "<u8"))
        append_array(folder / "flags.u1", [_flags(record) for record, _ in chunk])
        size = ends[-1]
        on_progress(facts["read"])
    return facts | {"characters": "".join(sorted(characters)), "content": content.hexdigest()}


@dataclass(frozen=True)
class Split:
    """Some of a store's records, in order."""

    store: RecordStore
    rows: Ids
    key: str  # of its content, for the cache
    labelled: bool
    read: int | None  # rows in its files; None for a share
    dropped: dict[str, int]  # the number of rows, by the reason
    characters: str  # all that occur in its files' inputs and targets
    content: str  # a hash of all its files' rows, whatever the task makes of them
    note: str = ""  # what casts doubt on any score on it

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Record:
        return self.store[self.rows[row]]

    def __iter__(self) -> Iterator[Record]:
        return map(self.store.__getitem__, self.rows)

    def keys(self) -> Iterator[Keys]:
        """All by which its rows can be known again, some at a time."""
        columns = self.store.columns
        for start in range(0, len(self), _KEYS_AT_ONCE):
            yield from (column[self.rows[start : start + _KEYS_AT_ONCE]] for column in (columns.inputs, columns.rows))

    def contains_keys(self, keys: Iterable[Keys]) -> NDArray[np.bool_]:
        """For each record, whether its input or its row has one of these keys."""
        own = np.stack([self.store.columns.inputs[self.rows], self.store.columns.rows[self.rows]])
        found = np.zeros(own.shape, bool)
        for some in keys:
            found |= np.isin(own, some)
        return np.asarray(found.any(0))

    def groups(self) -> Ids:
        """For each record the number of its group, in order of first appearance. One that has none is alone in one."""
        keys = self.store.columns.groups[self.rows]
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return np.unique(np.where(keys, first[inverse], np.arange(len(keys))), return_inverse=True)[1]


def _keys(record: Record) -> bytes:
    cells = {" ".join(record.input.string[start:end].casefold().split()) for _, start, end in record.input.spans}
    texts = "\0".join(sorted(cells)), _whole(record.cells), record.group, "".join(record.references[:1])
    return b"".join(
        bytes(8) if text is None else hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts
    )


def _whole(cells: dict[str, Any]) -> str:
    return "\0".join(sorted(map(str, cells.values())))


def _flags(record: Record) -> int:
    return LABELLED * bool(record.references) + TRAINED * record.is_trained + SCORED * record.is_scored
