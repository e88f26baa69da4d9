"""Keeps records in memory-mapped files, so that a split of any size takes no memory."""

import gc
import hashlib
import marshal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.progress import Bar
from spanloom.readers.rows import Row
from spanloom.storage.arrays import append_array, map_array
from spanloom.tasks.examples import Ids
from spanloom.tasks.records import Answer, Record, RecordMaker
from spanloom.tasks.template import Text

Keys = NDArray[np.uint64]  # 64-bit hashes, by which rows are compared
# The bits of a record's flags.
LABELLED = 1
TRAINED = 2
SCORED = 4
_BYTES_AT_ONCE = 2**19
_KEYS_AT_ONCE = 2**18


class RecordKeys(NamedTuple):
    """Four hashes and the flags of each record. Runs store the hashes and shares depend on them: never change them."""

    inputs: Keys  # of the input's cells, without the template's fixed text; it is equal for duplicates
    rows: Keys  # of all the row's cells
    groups: Keys  # of the `group_by` value, or 0 if there is none
    labels: Keys
    flags: NDArray[np.uint8]


class _Blobs:
    """Byte strings of different lengths, concatenated in one file."""

    def __init__(self, stem: Path) -> None:
        self._bytes = map_array(Path(f"{stem}.u1")).data
        self._ends = map_array(Path(f"{stem}-ends.i8"))

    @staticmethod
    def append(stem: Path, blobs: Sequence[bytes]) -> None:
        path = Path(f"{stem}.u1")
        offset = path.stat().st_size if path.exists() else 0
        append_array(path, np.frombuffer(b"".join(blobs), np.uint8))
        append_array(Path(f"{stem}-ends.i8"), offset + np.cumsum(list(map(len, blobs))))

    def bounds(self, rows: Ids) -> tuple[Ids, Ids]:
        return np.where(rows > 0, self._ends[rows - 1], 0), self._ends[rows]

    def read(self, rows: Ids) -> list[bytes]:
        starts, ends = self.bounds(rows)
        return [self._bytes[start:end].tobytes() for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


class RecordStore:
    """The records that `write_store` wrote to `folder`. The source `paths` are not stored, so those files can move."""

    def __init__(self, folder: Path, paths: Sequence[Path]) -> None:
        # Each part is in `marshal`'s format, which is several times faster than JSON. Only the cache holds it.
        self._inputs = _Blobs(folder / "inputs")
        self._answers = _Blobs(folder / "answers")
        self._sources = _Blobs(folder / "sources")
        self._paths = paths
        self._row_numbers = map_array(folder / "row-numbers.i8")
        inputs, rows, groups, labels = (map_array(folder / f"{name}-keys.u8") for name in RecordKeys._fields[:4])
        self.keys = RecordKeys(inputs, rows, groups, labels, map_array(folder / "flags.u1"))

    def __getitem__(self, row: int) -> Record:
        return self.records(np.array([row]))[0]

    def records(self, rows: Ids) -> list[Record]:
        records = []
        for text, answer, source in zip(*self.inputs_and_answers(rows), self._sources.read(rows), strict=True):
            path_index, unit, line, cells = marshal.loads(source)
            location = f"{self._paths[path_index]}, {unit} {line}"
            lists = list(answer.references), list(answer.explanations)
            records.append(Record(text, answer.target, *lists, answer.group, cells, location))
        return records

    def origins(self, rows: Ids) -> list[tuple[Path, int]]:
        """Return each record's file, and the number of its row there. The first row after any header is 1."""
        paths = [self._paths[marshal.loads(source)[0]] for source in self._sources.read(rows)]
        return list(zip(paths, self._row_numbers[rows].tolist(), strict=True))

    def inputs_and_answers(self, rows: Ids) -> tuple[list[Text], list[Answer]]:
        """Return all of the records that tokenizing needs, in a fraction of the time that `records` takes."""
        blobs = self._answers.read(rows)
        answers = {blob: Answer._make(marshal.loads(blob)) for blob in set(blobs)}
        return list(map(Text._make, map(marshal.loads, self._inputs.read(rows)))), list(map(answers.__getitem__, blobs))

    def sizes(self, rows: Ids) -> Ids:
        """Return the number of bytes in each record's input and answer."""
        bounds = [blobs.bounds(rows) for blobs in (self._inputs, self._answers)]
        return np.asarray(sum(ends - starts for starts, ends in bounds))


@contextmanager
def rare_garbage_collection() -> Iterator[None]:
    """Make the garbage collector run less often. On chunks of small objects, it otherwise takes a third of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@rare_garbage_collection()
def write_store(folder: Path, rows: Iterable[Row], maker: RecordMaker, paths: list[Path], bar: Bar) -> dict[str, Any]:
    """Write the records of `rows` to `folder`, and return a summary.

    The summary has the number of rows `read` and `filtered` out, a hash of their `content`, whether any row
    `has_labels`, the `empty_column` of the first unlabelled row, and the `characters` of all inputs and targets.
    """
    summary: dict[str, Any] = {"read": 0, "filtered": 0, "empty_column": None, "has_labels": False}
    content_hash = hashlib.sha256()
    has_character = np.zeros(sys.maxunicode + 1, bool)
    path_indices = {path: index for index, path in enumerate(paths)}
    for chunk in _row_chunks(rows):
        summary["read"] += len(chunk)
        content_hash.update(b"".join(content for _, content, _ in chunk))
        if maker.has_filter:
            num_rows = len(chunk)
            chunk = [item for item in chunk if maker.passes_filter(item[0])]
            summary["filtered"] += num_rows - len(chunk)
        records = [(row, content, number, answer) for row, content, number in chunk for answer in maker.answers(row)]
        if records:
            record_rows, contents, numbers, answers = zip(*records, strict=True)
            append_array(folder / "row-numbers.i8", numbers)
            texts = [maker.input.render(row.fields) for row in record_rows]
            _append_inputs(folder, texts)
            sources = []
            for path, file_rows in groupby(record_rows, attrgetter("path")):
                index = path_indices[path]
                sources += [marshal.dumps((index, row.unit, row.line, row.cells)) for row in file_rows]
            _Blobs.append(folder / "sources", sources)
            _append_keys(folder / "rows-keys.u8", _hashes(contents))
            distinct = _append_answers(folder, answers)
            summary["has_labels"] |= any(answer.target not in ("", maker.empty_target) for answer in distinct)
            if not (summary["empty_column"] or all(answer.references for answer in distinct)):
                unlabelled = next(row for row, _, _, answer in records if not answer.references)
                summary["empty_column"] = maker.empty_target_column(unlabelled)
            strings = [*(text.string for text in texts), *(answer.target for answer in distinct)]
            has_character[np.frombuffer("".join(strings).encode("utf-32-le"), "<u4")] = True
        bar(summary["read"])
    characters = "".join(map(chr, np.flatnonzero(has_character)))
    return summary | {"characters": characters, "content": content_hash.hexdigest()}


def _row_chunks(rows: Iterable[Row]) -> Iterator[list[tuple[Row, bytes, int]]]:
    """Yield some rows at a time, each with its content and its number in its file.

    The content is the row's cells in sorted order, whatever their columns are.
    """
    chunk = []
    size = 0
    for _, file_rows in groupby(rows, attrgetter("path")):
        for number, row in enumerate(file_rows, 1):
            content = "\0".join(sorted(map(str, row.cells.values()))).encode()
            chunk.append((row, content, number))
            size += len(content) + 64
            if size >= _BYTES_AT_ONCE:
                yield chunk
                chunk = []
                size = 0
    yield chunk


def _append_inputs(folder: Path, texts: list[Text]) -> None:
    _Blobs.append(folder / "inputs", [marshal.dumps(text[:]) for text in texts])
    if len(texts[0].spans) == 1:
        folded = [" ".join(string[spans[0][1] : spans[0][2]].casefold().split()) for string, spans, _ in texts]
    else:
        cells = ({" ".join(string[a:b].casefold().split()) for _, a, b in spans} for string, spans, _ in texts)
        folded = ["\0".join(sorted(distinct)) for distinct in cells]
    _append_keys(folder / "inputs-keys.u8", _hashes(map(str.encode, folded)))


def _append_answers(folder: Path, answers: Sequence[Answer]) -> list[Answer]:
    """Store each record's answer, with its keys and flags. Return the distinct answers."""
    stored = {
        answer: (
            marshal.dumps(answer[:]),
            bytes(8) if answer.group is None else _hashes([answer.group.encode()])[0],
            _hashes(["".join(answer.references[:1]).encode()])[0],
            LABELLED * bool(answer.references) + TRAINED * answer.is_trained + SCORED * answer.is_scored,
        )
        for answer in set(answers)
    }
    blobs, groups, labels, flags = zip(*map(stored.__getitem__, answers), strict=True)
    _Blobs.append(folder / "answers", blobs)
    _append_keys(folder / "groups-keys.u8", groups)
    _append_keys(folder / "labels-keys.u8", labels)
    append_array(folder / "flags.u1", flags)
    return list(stored)


def _append_keys(path: Path, hashes: Iterable[bytes]) -> None:
    append_array(path, np.frombuffer(b"".join(hashes), "<u8"))


def _hashes(contents: Iterable[bytes]) -> list[bytes]:
    return [hashlib.blake2b(content, digest_size=8).digest() for content in contents]


class Population(NamedTuple):
    """The records that a task's folds divide: those of its training rows, before any `fraction` is taken."""

    rows: Ids  # It includes those that can only be scored.
    trained: Ids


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
    is_legacy_encoding: bool = False  # One of its files was detected not to be UTF-8.
    population: Population | None = None  # of a train split

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Record:
        return self.store[self.rows[row]]

    def __iter__(self) -> Iterator[Record]:
        return (record for rows in self._chunk_rows() for record in self.store.records(rows))

    def chunks(self) -> Iterator[tuple[list[Text], list[Answer]]]:
        """Yield the inputs and the answers of some records at a time."""
        return map(self.store.inputs_and_answers, self._chunk_rows())

    def _chunk_rows(self) -> Iterator[Ids]:
        for start in range(0, len(self), _KEYS_AT_ONCE):
            rows = self.rows[start : start + _KEYS_AT_ONCE]
            chunk_of_row = np.cumsum(self.store.sizes(rows)) // _BYTES_AT_ONCE
            yield from np.split(rows, np.flatnonzero(np.diff(chunk_of_row)) + 1)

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
