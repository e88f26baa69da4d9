"""Writes one shard of a corpus. Documents are sorted by the hash of their text, so any range is a random sample."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.corpus.encoder import SENTENCE_END_FLAG, DocumentEncoder
from spanloom.readers.corpus_files import FilePart
from spanloom.readers.documents import Documents, ReadOptions
from spanloom.storage.arrays import append_array
from spanloom.storage.manifest import combined_hash, file_hash
from spanloom.tokenization.normalizers import Normalizer

SUMMARY_FILE = "shard.json"
DOCUMENT_ENDS = "documents.i8"
SENTENCE_ENDS = "sentences.i8"
HASHES = "hashes.u8"
_STATISTICS = ("characters", "dropped", "duplicates", "skipped", "sentences", "unknown")
COUNT_KEYS = (*_STATISTICS, "documents", "tokens", "held_out_documents", "held_out_tokens")
_CHARACTERS_PER_BATCH = 2**20
_TOKENS_PER_BATCH = 2**19


class ShardInput(NamedTuple):
    parts: list[FilePart]
    held_out: float  # This share of the lowest hashes is held out, so duplicates are in the same split in all shards.


def tokens_file(vocabulary_size: int) -> str:
    return "tokens.u2" if vocabulary_size <= 2**16 else "tokens.u4"


def write_shard(
    folder: Path,
    shard: ShardInput,
    reading: ReadOptions,
    encoder: DocumentEncoder,
    keep_duplicates: bool,
    on_characters_read: Callable[[int], None],
) -> dict[str, Any]:
    """Write a shard's arrays into `folder`, and return its summary."""
    counts = dict.fromkeys(COUNT_KEYS, 0)
    first_skipped = ""
    kinds = set()
    digests = bytearray()
    batch_lengths = [np.zeros(0, np.int64)]
    with tempfile.TemporaryFile(dir=folder) as spool:
        # First, tokenize the documents in input order into a temporary file.
        for part in shard.parts:
            documents = Documents(part, reading, Normalizer.parse(reading.normalizer).normalize)
            for texts in _batch_texts(documents):
                ids, ends = encoder(texts, documents.are_pieces)
                spool.write(ids.data)
                batch_lengths.append(np.diff(ends, prepend=0))
                digests += b"".join(hashlib.sha256(text.encode()).digest()[:8] for text in texts)
                characters = sum(map(len, texts))
                counts["characters"] += characters
                on_characters_read(characters)
            counts["skipped"] += documents.skipped
            counts["dropped"] += documents.dropped
            kinds.add(documents.kind)
            # The message starts with the file's path. Its folder is removed, because it differs between machines.
            first_skipped = first_skipped or documents.first_skipped.removeprefix(f"{part.address.rpartition('/')[0]}/")
        spool.flush()

        # Then copy them to the shard in the order of their hashes.
        hashes = np.frombuffer(digests, "<u8")
        lengths = np.concatenate(batch_lengths)
        order = np.argsort(hashes, kind="stable") if keep_duplicates else np.unique(hashes, return_index=True)[1]
        counts["duplicates"] = len(hashes) - len(order)
        order = order[lengths[order] > 0]
        for flagged_ids in _read_documents(spool, (np.cumsum(lengths) - lengths)[order], lengths[order]):
            ids = flagged_ids & np.uint32(SENTENCE_END_FLAG - 1)
            sentence_ends = counts["tokens"] + np.flatnonzero(flagged_ids >= SENTENCE_END_FLAG) + 1
            append_array(folder / tokens_file(encoder.tokenizer.size), ids)
            append_array(folder / SENTENCE_ENDS, sentence_ends)
            counts["sentences"] += len(sentence_ends)
            counts["unknown"] += int((ids == encoder.tokenizer.unknown_id).sum())
            counts["tokens"] += len(ids)
    append_array(folder / DOCUMENT_ENDS, np.cumsum(lengths[order]))
    append_array(folder / HASHES, hashes[order])

    held_out = order if shard.held_out >= 1 else order[hashes[order] < np.uint64(shard.held_out * 2**64)]
    counts.update(documents=len(order), held_out_documents=len(held_out), held_out_tokens=int(lengths[held_out].sum()))
    files = sorted(folder.iterdir())
    sizes = {path.name: path.stat().st_size for path in files}
    sha256 = combined_hash(map(file_hash, files))
    return {"counts": counts, "files": sizes, "sha256": sha256, "first_skipped": first_skipped, "kinds": sorted(kinds)}


def _batch_texts(texts: Iterable[str]) -> Iterator[list[str]]:
    batch = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text) + 32  # The constant limits the number of very short texts in a batch.
        if size >= _CHARACTERS_PER_BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _read_documents(spool: BinaryIO, starts: NDArray[Any], lengths: NDArray[Any]) -> Iterator[NDArray[np.uint32]]:
    """Yield these ranges of 4-byte ids, concatenated in batches. Reading rather than mapping keeps memory use flat."""
    cuts = np.flatnonzero(np.diff(np.cumsum(lengths) // _TOKENS_PER_BATCH)) + 1
    for batch in np.split(4 * np.column_stack([starts, lengths]), cuts):
        yield np.frombuffer(b"".join(os.pread(spool.fileno(), size, start) for start, size in batch.tolist()), "u4")
