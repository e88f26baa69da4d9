"""Reads a corpus folder: its plan, its manifest, and the memory-mapped arrays of its shards."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from spanloom.corpus.shards import COUNT_KEYS, DOCUMENT_ENDS, HASHES, SENTENCE_ENDS, SUMMARY_FILE, tokens_file
from spanloom.errors import InputError
from spanloom.storage.arrays import map_array
from spanloom.storage.files import read_json, write_json
from spanloom.storage.formats import FORMAT_HEADER, read_versioned
from spanloom.storage.manifest import MANIFEST, combined_hash
from spanloom.tokenization.tokenizer import Tokenizer

PLAN_FILE = "plan.json"  # The settings, and the input of each shard. It is written before any shard.
TOKENIZER_FOLDER = "tokenizer"


class _PlannedShard(BaseModel):
    id: str  # A hash of the shard's input and the corpus's settings.
    held_out: Annotated[float, Field(strict=True)]
    parts: list[Annotated[list[str | int | None], Field(min_length=1)]]  # File name, start, end and content hash.


class _Plan(BaseModel):
    tokenizer: str  # Its hash.
    shards: Annotated[list[_PlannedShard], Field(min_length=1)]


class _ShardSummary(BaseModel, strict=True):
    plan: str  # The shard's id in the plan.
    counts: dict[str, NonNegativeInt]
    files: dict[str, int]  # Sizes in bytes.
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    first_skipped: str  # The error message of the first broken record.
    kinds: list[str]  # The formats of the input, such as "jsonl".


def read_plan(folder: Path) -> dict[str, Any]:
    plan = read_versioned(folder / PLAN_FILE)
    try:
        _Plan.model_validate(plan)
    except ValidationError:
        raise InputError(
            f"{folder / PLAN_FILE} is damaged. Restore it, or delete the corpus and build it again."
        ) from None
    return plan


def shard_folder(folder: Path, number: int) -> Path:
    return folder / "shards" / f"{number:05}"


def missing_shards(folder: Path, count: int) -> list[int]:
    return [number for number in range(count) if not _is_complete(shard_folder(folder, number))]


def _is_complete(shard: Path) -> bool:
    """Return whether a shard's summary is readable, and agrees with itself and with the sizes of the arrays."""
    with suppress(InputError, OSError, ValueError):
        summary = _ShardSummary.model_validate(read_json(shard / SUMMARY_FILE))
        counts = summary.counts
        if not counts.keys() >= set(COUNT_KEYS):
            return False
        sizes = dict.fromkeys((DOCUMENT_ENDS, HASHES), 8 * counts["documents"])
        sizes[SENTENCE_ENDS] = 8 * counts["sentences"]
        return (
            any(summary.files == sizes | {f"tokens.u{width}": width * counts["tokens"]} for width in (2, 4))
            and all(counts[f"held_out_{unit}"] <= counts[unit] for unit in ("documents", "tokens"))
            and (counts["held_out_documents"] == 0) == (counts["held_out_tokens"] == 0)
            and (counts["held_out_documents"] == counts["documents"]) == (counts["held_out_tokens"] == counts["tokens"])
            and all((shard / name).stat().st_size == size for name, size in summary.files.items())
        )
    return False


def _build_manifest(folder: Path) -> dict[str, Any]:
    """Derive the manifest from the shards, so that shards from several machines need only be copied together."""
    if not (folder / PLAN_FILE).is_file():
        raise InputError(f"{folder} is not a corpus. Make one with: spanloom corpus FILE… --tokenizer T --out {folder}")
    plan = read_plan(folder)
    if missing := missing_shards(folder, len(plan["shards"])):
        raise InputError(
            f"{folder} lacks {len(missing):,} of its {len(plan['shards']):,} shards, from shard {missing[0]} "
            "on. Run its `spanloom corpus` command again, or wait for every --shard job to finish."
        )
    counts: Counter[str] = Counter()
    shards = []
    for number, planned in enumerate(plan["shards"]):
        summary = read_json(shard_folder(folder, number) / SUMMARY_FILE)
        if summary["plan"] != planned["id"]:
            raise InputError(f"{shard_folder(folder, number)} was made from other files or settings. Delete it.")
        counts.update(summary["counts"])
        shards.append({key: summary[key] for key in ("counts", "sha256", "first_skipped", "kinds")})
    return {**FORMAT_HEADER, "tokenizer": plan["tokenizer"], "counts": dict(counts), "shards": shards}


def write_manifest(folder: Path) -> dict[str, Any]:
    manifest = _build_manifest(folder)
    write_json(folder / MANIFEST, manifest)
    return manifest


class ShardRange(NamedTuple):
    """Consecutive documents of one shard, and the range of their tokens."""

    shard: int
    documents: range
    tokens: range


class Corpus:
    """A folder of token shards that `spanloom corpus` made, opened for reading."""

    def __init__(self, folder: Path, fraction: Fraction = Fraction(1), seed: int = 0) -> None:
        """Use only `fraction` of the training split. It is a subset of every larger fraction with the same `seed`."""
        manifest = _build_manifest(folder)
        if not (folder / MANIFEST).exists():  # The shards were copied together from several machines.
            with suppress(OSError):
                write_json(folder / MANIFEST, manifest)
        self.folder = folder
        self._shards = manifest["shards"]
        self._fraction = fraction
        self._seed = seed

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder / TOKENIZER_FOLDER)

    def ranges(self, split: str) -> list[ShardRange]:
        """Return the ranges that make up "train" or "validation": at most one per shard, or two for a fraction."""
        ranges = []
        for number, counts in enumerate(shard["counts"] for shard in self._shards):
            # A shard's held-out documents come first.
            documents = counts["held_out_documents"]
            tokens = counts["held_out_tokens"]
            if split == "train":
                ranges.append(
                    ShardRange(number, range(documents, counts["documents"]), range(tokens, counts["tokens"]))
                )
            else:
                ranges.append(ShardRange(number, range(documents), range(tokens)))
        if split == "train" and self._fraction < 1:
            ranges = [sample for full in ranges if full.tokens for sample in self._subsample(full)]
        return [shard_range for shard_range in ranges if shard_range.tokens]

    def _subsample(self, full: ShardRange) -> Iterator[ShardRange]:
        """Take a fraction of the documents, which are already shuffled, from a seeded offset and wrapping around."""
        ends = self.document_ends(full.shard)
        count = len(full.documents)
        draw = int(combined_hash([f"{self._seed}/{full.shard}"]), 16)
        start = draw % count
        # Rounding at random keeps the fraction exact over many small shards, and the same draw keeps fractions nested.
        stop = start + math.floor(self._fraction * count + Fraction(draw >> 224, 2**32))
        for documents in filter(None, (full.documents[start:stop], full.documents[: max(0, stop - count)])):
            first_token = int(ends[documents.start - 1]) if documents.start else 0
            yield ShardRange(full.shard, documents, range(first_token, int(ends[documents[-1]])))

    def fingerprint(self, split: str) -> str:
        return combined_hash(f"{self._shards[shard]['sha256']}{tokens}" for shard, _, tokens in self.ranges(split))

    def count_leaked_documents(self) -> int:
        """Count the held-out documents that are also in the training split, as those of --validation files can be."""
        held_out = np.sort(np.concatenate([np.zeros(0, np.uint64), *self._document_hashes("validation")]))
        is_leaked = np.zeros(len(held_out), bool)
        for hashes in self._document_hashes("train"):
            is_leaked |= hashes[hashes.searchsorted(held_out).clip(max=len(hashes) - 1)] == held_out
        return int(is_leaked.sum())

    def _document_hashes(self, split: str) -> Iterator[NDArray[np.uint64]]:
        return (self._array(shard, HASHES)[rows.start : rows.stop] for shard, rows, _ in self.ranges(split))

    def tokens(self, shard: int) -> NDArray[Any]:
        return self._array(shard, tokens_file(self.tokenizer.size))

    def document_ends(self, shard: int) -> NDArray[np.int64]:
        return self._array(shard, DOCUMENT_ENDS)

    def sentence_ends(self, shard: int) -> NDArray[np.int64]:
        return self._array(shard, SENTENCE_ENDS)

    def _array(self, shard: int, name: str) -> NDArray[Any]:
        return _map_array(str(self.folder), shard, name, self._shards[shard]["sha256"])


@lru_cache(256)  # Each mapping holds a file descriptor, and a process may be limited to 1,024.
def _map_array(folder: str, shard: int, name: str, sha256: str) -> NDArray[Any]:
    """Memory-map a shard's array. `sha256` is only a cache key, so that a rebuilt corpus gets a new mapping."""
    path = shard_folder(Path(folder), shard) / name
    if not path.is_file():
        raise InputError(f"{path} no longer exists.")
    return map_array(path)
