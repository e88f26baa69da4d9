"""Keeps records in memory-mapped files, so that a split of any size takes no memory."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.metrics.label_sets import NO_LABELS
from spanloom.progress import Bar
from spanloom.readers.rows import Row
from spanloom.storage.arrays import append_array, map_array
from spanloom.tasks.examples import Ids
from spanloom.tasks.records import Record, RecordMaker
from spanloom.tasks.template import Span, Text

Keys = NDArray[np.uint64]  # 64-bit hashes, by which rows are compared
LABELLED, TRAINED, SCORED = 1, 2, 4  # the bits of a record's flags
_RECORDS_AT_ONCE = 1024
_KEYS_AT_ONCE = 2**18
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class RecordKeys(NamedTuple):
    """Four hashes and the flags of each record. Runs store the hashes and shares depend on them: never change them."""

    inputs: Keys  # of the input's cells, without the template's fixed text; it is equal for duplicates
    rows: Keys  # of all the row's cells
    groups: Keys  # of the `group_by` value, or 0 if there is none
    labels: Keys
    flags: NDArray[np.uint8]


class RecordStore:
    """The records that `write_store` wrote to `folder`. The source `paths` are not stored, so those files can move."""

    def __init__(self, folder: Path, paths: Sequence[Path]) -> None:
        self._json = map_array(folder / "records.u1")
        self._ends = map_array(folder / "ends.i8")
        self._paths = paths
        inputs, rows, groups, labels = map_array(folder / "keys.u8").reshape(-1, 4).T
        self.keys = RecordKeys(inputs, rows, groups, labels, map_array(folder / "flags.u1"))

    def __getitem__(self, row: int) -> Record:
        path_index, fields = json.loads(self._json[self._ends[row - 1] if row else 0 : self._ends[row]].tobytes())
        record = Record._make(fields)
        string, spans, second_start = record.input  # JSON has turned its tuples into lists.
        text = Text(string, tuple(map(Span._make, spans)), second_start)
        return record._replace(input=text, location=f"{self._paths[path_index]}, {record.location}")


def write_store(folder: Path, rows: Iterable[Row], maker: RecordMaker, paths: list[Path], bar: Bar) -> dict[str, Any]:
    """Write the records of `rows` to `folder`, and return a summary.

    The summary has the number of rows `read` and `filtered` out, a hash of their `content`, whether any row
    `has_labels`, the `empty_column` of the first unlabelled row, and the `characters` of all inputs and targets.
    """
    summary: dict[str, Any] = {"read": 0, "filtered": 0, "empty_column": None, "has_labels": False}
    content_hash = hashlib.sha256()
    characters: set[str] = set()
    path_indices = {path: index for index, path in enumerate(paths)}

    def serialize_records() -> Iterator[tuple[bytes, bytes, int]]:
        for row in rows:
            summary["read"] += 1
            content_hash.update(_join_cells(row.cells).encode())
            if not maker.passes_filter(row):
                summary["filtered"] += 1
                continue
            for record in maker.records(row):
                if not (record.references or summary["empty_column"]):
                    summary["empty_column"] = maker.empty_target_column(row)
                summary["has_labels"] |= record.target not in ("", NO_LABELS)
                characters.update(record.input.string, record.target)
                line = _to_json([path_indices[row.path], record._replace(location=f"{row.unit} {row.line}")])
                flags = LABELLED * bool(record.references) + TRAINED * record.is_trained + SCORED * record.is_scored
                yield line.encode(), _hash_record(record), flags

    pending = serialize_records()
    ends = np.zeros(1, np.int64)
    while chunk := list(islice(pending, _RECORDS_AT_ONCE)):
        lines, keys, flags = zip(*chunk, strict=True)
        ends = ends[-1] + np.cumsum([len(line) for line in lines])
        append_array(folder / "records.u1", np.frombuffer(b"".join(lines), np.uint8))
        append_array(folder / "ends.i8", ends)
        append_array(folder / "keys.u8", np.frombuffer(b"".join(keys), "<u8"))
        append_array(folder / "flags.u1", flags)
        bar(summary["read"])
    return summary | {"characters": "".join(sorted(characters)), "content": content_hash.hexdigest()}


@dataclass(frozen=True)
class Split:
    """The records of a train, validation or test split: a selection from a store, in order."""

    store: RecordStore
    rows: Ids  # indices into the store
    key: str  # identifies its content in cache keys
    labelled: bool
    read: int | None  # the number of rows in its files, or None for a share that is held out of another split
    dropped: dict[str, int]  # the number of dropped rows, by reason
    characters: str  # every character in the inputs and targets of its files
    content: str  # a hash of all rows of its files, whatever the task's settings are
    note: str = ""  # a caveat that is shown with every score on this split

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Record:
        return self.store[self.rows[row]]

    def __iter__(self) -> Iterator[Record]:
        return map(self.store.__getitem__, self.rows)

    def keys(self) -> Iterator[Keys]:
        """Yield, in chunks, the input hashes and row hashes by which these records can be recognized elsewhere."""
        for start in range(0, len(self), _KEYS_AT_ONCE):
            yield self.store.keys.inputs[self.rows[start : start + _KEYS_AT_ONCE]]
            yield self.store.keys.rows[self.rows[start : start + _KEYS_AT_ONCE]]

    def contains_keys(self, chunks: Iterable[Keys]) -> NDArray[np.bool_]:
        """Return for each record whether the hash of its input or of its row occurs in any of `chunks`."""
        keys = np.stack([self.store.keys.inputs[self.rows], self.store.keys.rows[self.rows]])
        found = np.zeros(len(self), bool)
        for chunk in chunks:
            found |= np.isin(keys, chunk).any(0)
        return found

    def groups(self) -> Ids:
        """Return each record's group id, numbered by first appearance. A record without a group gets a new id."""
        keys = self.store.keys.groups[self.rows]
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return np.unique(np.where(keys, first[inverse], np.arange(len(keys))), return_inverse=True)[1]


def _hash_record(record: Record) -> bytes:
    """Return the four hashes of `RecordKeys`, 8 bytes each."""
    input_cells = {" ".join(record.input.string[start:end].casefold().split()) for _, start, end in record.input.spans}
    texts = "\0".join(sorted(input_cells)), _join_cells(record.cells), record.group, "".join(record.references[:1])
    hashes = (bytes(8) if text is None else hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return b"".join(hashes)


def _join_cells(cells: dict[str, Any]) -> str:
    return "\0".join(sorted(map(str, cells.values())))
