"""A corpus on disk: its plan, its manifest, and its tokens at random."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from spanloom.corpus.shards import COUNTS, DOCUMENTS, HASHES, SENTENCES, SUMMARY, tokens_file
from spanloom.errors import InputError
from spanloom.storage.arrays import mapped
from spanloom.storage.files import read_json, write_json
from spanloom.storage.formats import STAMP, read_versioned
from spanloom.storage.manifest import MANIFEST, combined_hash
from spanloom.tokenization.tokenizer import Tokenizer

PLAN, TOKENIZER = "plan.json", "tokenizer"
_OPEN_FILES = 256  # Each mapping holds a descriptor, of which a process may have as few as 1,024.


class _PlannedShard(BaseModel):
    id: str
    held_out: Annotated[float, Field(strict=True)]
    parts: list[Annotated[list[str | int | None], Field(min_length=1)]]


class _Plan(BaseModel):
    tokenizer: str
    shards: Annotated[list[_PlannedShard], Field(min_length=1)]


class _Summary(BaseModel, strict=True):
    plan: str
    counts: dict[str, NonNegativeInt]
    files: dict[str, int]
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    first_skipped: str
    kinds: list[str]


def read_plan(folder: Path) -> dict[str, Any]:
    try:
        _Plan.model_validate(plan := read_versioned(folder / PLAN))
    except ValidationError:
        raise InputError(f"{folder / PLAN} is damaged. Restore it, or delete the corpus and make it again.") from None
    return plan


def shard_folder(folder: Path, number: int) -> Path:
    return folder / "shards" / f"{number:05}"


def missing_shards(folder: Path, count: int) -> list[int]:
    return [number for number in range(count) if not _is_whole(shard_folder(folder, number))]


def _is_whole(shard: Path) -> bool:
    """Whether its summary can be read, and agrees with itself and with the sizes of the arrays."""
    with suppress(InputError, OSError, ValueError):
        summary = _Summary.model_validate(read_json(shard / SUMMARY))
        counts, files = summary.counts, summary.files
        if not counts.keys() >= {*COUNTS}:
            return False
        sizes = {DOCUMENTS: 8 * counts["documents"], HASHES: 8 * counts["documents"]}
        sizes[SENTENCES] = 8 * counts["sentences"]
        return (
            any(files == sizes | {f"tokens.u{width}": width * counts["tokens"]} for width in (2, 4))
            and all(counts[f"held_out_{unit}"] <= counts[unit] for unit in ("documents", "tokens"))
            and (counts["held_out_documents"] == 0) == (counts["held_out_tokens"] == 0)
            and (counts["held_out_documents"] == counts["documents"]) == (counts["held_out_tokens"] == counts["tokens"])
            and all((shard / name).stat().st_size == size for name, size in files.items())
        )
    return False


def manifest_of(folder: Path) -> dict[str, Any]:
    """Made from the shards, so that those of several machines need only be copied into one folder."""
    if not (folder / PLAN).is_file():
        raise InputError(f"{folder} is not a corpus. Make one with: spanloom corpus FILE… --tokenizer T --out {folder}")
    plan = read_plan(folder)
    if missing := missing_shards(folder, len(plan["shards"])):
        raise InputError(
            f"{folder} lacks {len(missing):,} of its {len(plan['shards']):,} shards, from shard {missing[0]} "
            "on. Run its `spanloom corpus` command again, or wait for every --shard of it."
        )
    shards = [read_json(shard_folder(folder, number) / SUMMARY) for number in range(len(plan["shards"]))]
    if strays := [number for number, shard in enumerate(shards) if shard["plan"] != plan["shards"][number]["id"]]:
        raise InputError(f"{shard_folder(folder, strays[0])} was made from other files or settings. Delete it.")
    counts = Counter[str]()
    for shard in shards:
        counts.update(shard["counts"])
    about = STAMP | {"tokenizer": plan["tokenizer"], "counts": dict(counts)}
    return about | {
        "shards": [{key: shard[key] for key in ("counts", "sha256", "first_skipped", "kinds")} for shard in shards]
    }


def write_manifest(folder: Path) -> dict[str, Any]:
    write_json(folder / MANIFEST, manifest := manifest_of(folder))
    return manifest


@dataclass(frozen=True)
class Stretch:
    """Some consecutive documents of a shard, and their tokens."""

    shard: int
    documents: range
    tokens: range


class Corpus:
    def __init__(self, folder: Path, fraction: Fraction = Fraction(1), seed: int = 0) -> None:
        """Its training part is cut down to `fraction`, which lies within every larger one of the same `seed`."""
        manifest = manifest_of(folder)
        if not (folder / MANIFEST).exists():  # Its shards were copied together.
            with suppress(OSError):
                write_json(folder / MANIFEST, manifest)
        self.folder, self._shards = folder, manifest["shards"]
        self._fraction, self._seed = fraction, seed

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder / TOKENIZER)

    def stretches(self, split: str) -> list[Stretch]:
        """Of `train` or `validation`. A shard has one at most; or two, of a fraction."""
        found = []
        for number, counts in enumerate(shard["counts"] for shard in self._shards):
            ends = ((counts[f"held_out_{unit}"], counts[unit]) for unit in ("documents", "tokens"))
            ranges = (range(held, whole) if split == "train" else range(held) for held, whole in ends)
            found.append(Stretch(number, *ranges))
        if split == "train" and self._fraction < 1:
            found = [part for stretch in found if stretch.tokens for part in self._sampled(stretch)]
        return [stretch for stretch in found if stretch.tokens]

    def _sampled(self, whole: Stretch) -> Iterator[Stretch]:
        """Documents are in random order already. They are taken from a place that the seed chooses, and around."""
        ends, documents = self.document_ends(whole.shard), whole.documents
        draw = int(combined_hash([f"{self._seed}/{whole.shard}"]), 16)
        first = draw % len(documents)
        # Rounding at random keeps the share over many small shards, and the same draw keeps fractions nested.
        last = first + math.floor(self._fraction * len(documents) + Fraction(draw >> 224, 2**32))
        for own in (documents[first:last], documents[: max(0, last - len(documents))]):
            if own:
                yield Stretch(whole.shard, own, range(int(ends[own.start - 1]) if own.start else 0, int(ends[own[-1]])))

    def fingerprint(self, split: str) -> str:
        return combined_hash(f"{self._shards[own.shard]['sha256']}{own.tokens}" for own in self.stretches(split))

    def held_out_in_training(self) -> int:
        """How many held-out documents are trained on too, as those of --validation files can be."""
        held, train = (
            (self._mapped(own.shard, HASHES)[own.documents.start : own.documents.stop] for own in self.stretches(split))
            for split in ("validation", "train")
        )
        keys = np.sort(np.concatenate([np.zeros(0, np.uint64), *held]))
        found = np.zeros(len(keys), bool)
        for hashes in train:
            found |= hashes[hashes.searchsorted(keys).clip(max=len(hashes) - 1)] == keys
        return int(found.sum())

    def tokens(self, shard: int) -> NDArray[Any]:
        return self._mapped(shard, tokens_file(self.tokenizer.size))

    def document_ends(self, shard: int) -> NDArray[np.int64]:
        return self._mapped(shard, DOCUMENTS)

    def sentence_ends(self, shard: int) -> NDArray[np.int64]:
        return self._mapped(shard, SENTENCES)

    def _mapped(self, shard: int, name: str) -> NDArray[Any]:
        return _mapped(str(self.folder), shard, name, self._shards[shard]["sha256"])


@lru_cache(_OPEN_FILES)
def _mapped(folder: str, shard: int, name: str, content: str) -> NDArray[Any]:
    """`content` keeps a corpus that was made anew in the same place from getting the old one's mapping."""
    path = shard_folder(Path(folder), shard) / name
    if not path.is_file():
        raise InputError(f"{path} is gone.")
    return mapped(path)
