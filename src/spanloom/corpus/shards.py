"""One shard of a corpus. Its documents stand in order of a hash of their text, so any range is a random sample."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from spanloom.corpus.encoder import ENDS_SENTENCE, Encoder
from spanloom.readers.documents import Documents, Reading
from spanloom.readers.inputs import Part
from spanloom.storage.arrays import append
from spanloom.storage.manifest import combined_hash, file_hash
from spanloom.tokenization.normalizers import Normalizer
from spanloom.tokenization.tokenizer import Tokenizer

SUMMARY = "shard.json"
DOCUMENTS, SENTENCES, HASHES = "documents.i8", "sentences.i8", "hashes.u8"  # The first two hold where each ends.
COUNTS = (
    *("characters", "dropped", "duplicates", "skipped", "sentences", "unknown"),
    *("documents", "tokens", "held_out_documents", "held_out_tokens"),
)
_CHARACTERS_AT_ONCE = 2**20
_TOKENS_AT_ONCE = 2**19

Integers = NDArray[np.int64]


def tokens_file(vocabulary: int) -> str:
    return "tokens.u2" if vocabulary <= 2**16 else "tokens.u4"


def write_shard(
    folder: Path,
    parts: Sequence[Part],
    reading: Reading,
    tokenizer: Tokenizer,
    encoder: Encoder,
    held_out: float,
    keep_duplicates: bool,
    on_progress: Callable[[int], None],
) -> dict[str, Any]:
    """Write its arrays, and return its summary. `on_progress` is told of the characters that were read.

    Documents whose hash is in the lowest share `held_out` are held out, so a duplicate is on one side in all shards.
    """
    counts = dict.fromkeys(COUNTS, 0)
    first_skipped, hashes, lengths = "", bytearray(), [np.zeros(0, np.int64)]
    kinds = set[str]()
    with tempfile.TemporaryFile(dir=folder) as spool:
        for part in parts:
            documents = Documents(part, reading, Normalizer.named(reading.normalizer).document)
            for texts in _chunks(iter(documents)):
                ids, ends = encoder(texts, documents.are_pieces)
                spool.write(ids.data)
                lengths.append(np.diff(ends, prepend=0))
                hashes += b"".join(hashlib.sha256(text.encode()).digest()[:8] for text in texts)
                counts["characters"] += (read := sum(map(len, texts)))
                on_progress(read)
            counts["skipped"] += documents.skipped
            counts["dropped"] += documents.dropped
            kinds.add(documents.kind)
            first_skipped = first_skipped or documents.first_skipped
        spool.flush()

        keys, sizes = np.frombuffer(hashes, "<u8"), np.concatenate(lengths)
        order = np.argsort(keys, kind="stable") if keep_duplicates else np.unique(keys, return_index=True)[1]
        counts["duplicates"], order = len(keys) - len(order), order[sizes[order] > 0]
        tokens = 0
        for marked in _reordered(spool, (np.cumsum(sizes) - sizes)[order], sizes[order]):
            ids, sentence_ends = marked & np.uint32(ENDS_SENTENCE - 1), np.flatnonzero(marked >= ENDS_SENTENCE)
            append(folder / tokens_file(tokenizer.size), ids)
            append(folder / SENTENCES, tokens + sentence_ends + 1)
            counts["sentences"] += len(sentence_ends)
            counts["unknown"] += int((ids == tokenizer.unknown_id).sum())
            tokens += len(ids)
    append(folder / DOCUMENTS, np.cumsum(sizes[order]))
    append(folder / HASHES, keys[order])

    held = order[: len(order) if held_out >= 1 else int(np.searchsorted(keys[order], np.uint64(held_out * 2**64)))]
    counts |= {"documents": len(order), "tokens": tokens}
    counts |= {"held_out_documents": len(held), "held_out_tokens": int(sizes[held].sum())}
    files = sorted(folder.iterdir())
    summary: dict[str, Any] = {"counts": counts, "files": {path.name: path.stat().st_size for path in files}}
    # The folder is left out of the message, as it differs between machines.
    summary |= {"sha256": combined_hash(map(file_hash, files)), "first_skipped": _without_folder(first_skipped, parts)}
    return summary | {"kinds": sorted(kinds)}


def _chunks(texts: Iterator[str]) -> Iterator[list[str]]:
    chunk, size = [], 0
    for text in texts:
        chunk.append(text)
        size += len(text) + 32
        if size >= _CHARACTERS_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _reordered(spool: BinaryIO, starts: Integers, sizes: Integers) -> Iterator[NDArray[np.uint32]]:
    """Those stretches of the spool, many at a time. They are read and not mapped, which keeps memory flat."""
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _TOKENS_AT_ONCE)) + 1
    for own_starts, own_sizes in zip(np.split(starts, cuts), np.split(sizes, cuts), strict=True):
        pairs = zip((4 * own_sizes).tolist(), (4 * own_starts).tolist(), strict=True)
        yield np.frombuffer(b"".join(os.pread(spool.fileno(), *pair) for pair in pairs), np.uint32)


def _without_folder(message: str, parts: Sequence[Part]) -> str:
    part = next((part for part in parts if message.startswith(f"{part.address},")), None)
    return message.removeprefix(f"{part.address.rpartition('/')[0]}/") if part else message
