"""Tokenizes a split once and caches the result. The loop serves every model, and the rest serves encoder-decoders."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spanloom.progress import SILENT, Progress
from spanloom.storage.cache import get_or_build
from spanloom.storage.manifest import combined_hash
from spanloom.tasks.examples import ExampleSource, Seq2SeqExamples, Sequences
from spanloom.tasks.loading import code_fingerprint
from spanloom.tasks.record_store import Split
from spanloom.tasks.records import Record
from spanloom.tasks.settings import Prompt
from spanloom.tasks.split_statistics import SplitStatistics, TokenizedInputs
from spanloom.tasks.template import Text
from spanloom.tasks.truncation import indices_to_keep
from spanloom.tokenization.tokenizer import Tokenizer

_MAX_DEFAULT_TARGET_LENGTH = 512
_CHARACTERS_AT_ONCE = 2**18
# Appends the tokens of some records to the arrays in a folder, and returns the bytes to add to each named hash.
ChunkWriter = Callable[[Path, list[Record], SplitStatistics], dict[str, bytes]]


@dataclass(frozen=True)
class TokenizedSplit:
    """A split with its token ids. Runs store its fingerprints, so the bytes that are hashed must never change."""

    split: Split
    statistics: SplitStatistics
    tokens_fingerprint: str  # a hash of exactly what the model sees; no path, file format or unused column affects it
    fingerprint: str  # a hash of all that a score depends on: the tokens, references and groups
    examples: ExampleSource


@dataclass(frozen=True)
class Seq2SeqSplit(TokenizedSplit):
    examples: Seq2SeqExamples


def tokenize_cached(
    split: Split, prompt: Prompt, tokenizer: Tokenizer, progress: Progress, extra_key: object, write_chunk: ChunkWriter
) -> tuple[Path, SplitStatistics, list[str]]:
    """Return the cache folder that `write_chunk` fills, the split's statistics and the digest of each named hash."""

    def build(folder: Path) -> dict[str, Any]:
        statistics = SplitStatistics()
        hashes: dict[str, Any] = defaultdict(hashlib.sha256)
        with progress.bar("tokenize", len(split)) as bar:
            for records in record_chunks(split):
                for name, data in write_chunk(folder, records, statistics).items():
                    hashes[name].update(data)
                statistics.finish_chunk(records)
                bar(statistics.num_rows)
        return {"statistics": statistics.model_dump(), "digests": [hash_.hexdigest() for hash_ in hashes.values()]}

    key = code_fingerprint(), split.key, tokenizer.fingerprint, prompt.input_length, prompt.truncate, extra_key
    folder, metadata = get_or_build("splits", key, build)
    return folder, SplitStatistics.model_validate(metadata["statistics"]), metadata["digests"]


def record_chunks(split: Split) -> Iterator[list[Record]]:
    chunk = []
    size = 0
    for record in split:
        chunk.append(record)
        size += len(record.input.string) + len(record.target) + 64
        if size >= _CHARACTERS_AT_ONCE:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def encode_seq2seq_split(
    split: Split, prompt: Prompt, tokenizer: Tokenizer, progress: Progress = SILENT
) -> Seq2SeqSplit:
    """Tokenize a split. Every input and target is truncated to its limit, and then gets exactly one end token."""
    # A resumed run states the `target_length` that its first start derived. Both must find the same cache entry, so a
    # limit that truncates nothing is left out of the key.
    limit = max(prompt.target_length or 0, _MAX_DEFAULT_TARGET_LENGTH)
    encoded = _encode_with_target_limit(split, prompt, limit, tokenizer, progress)
    if prompt.target_length and prompt.target_length < min(limit, max(encoded.statistics.targets.counts)):
        return _encode_with_target_limit(split, prompt, prompt.target_length, tokenizer, progress)
    return encoded


def _encode_with_target_limit(
    split: Split, prompt: Prompt, limit: int, tokenizer: Tokenizer, progress: Progress
) -> Seq2SeqSplit:
    def write_chunk(folder: Path, records: list[Record], statistics: SplitStatistics) -> dict[str, bytes]:
        inputs = encode_seq2seq_inputs([record.input for record in records], prompt, tokenizer)
        distinct = list(dict.fromkeys(record.target for record in records))
        target_ids = {
            target: [id_ for id_ in encoding.ids if id_ != tokenizer.end_id]
            for target, encoding in zip(distinct, tokenizer.encode(distinct), strict=True)
        }
        targets = Sequences.of([*target_ids[record.target][: limit - 1], tokenizer.end_id] for record in records)
        statistics.add_inputs(records, inputs, tokenizer)
        statistics.add_targets(records, target_ids, limit, tokenizer)
        hashed = {}
        for name, sequences in (("inputs", inputs.ids), ("targets", targets)):
            sequences.append_to(folder / name)
            # Each sequence is prefixed with its length, so that the hash does not depend on where the chunks end.
            hashed[name] = np.insert(sequences.ids, sequences.ends - sequences.lengths, sequences.lengths).tobytes()
        answers = ([record.target, record.references, record.explanations, record.group] for record in records)
        return hashed | {"references": "".join(map(json.dumps, answers)).encode()}

    folder, statistics, digests = tokenize_cached(split, prompt, tokenizer, progress, limit, write_chunk)
    examples = Seq2SeqExamples(Sequences.load(folder / "inputs"), Sequences.load(folder / "targets"))
    return Seq2SeqSplit(split, statistics, combined_hash(digests[:2]), combined_hash(digests), examples)


def encode_seq2seq_inputs(texts: Sequence[Text], prompt: Prompt, tokenizer: Tokenizer) -> TokenizedInputs:
    """Tokenize the inputs of an encoder-decoder, truncate them to `prompt.input_length` and append the end token."""
    encodings = tokenizer.encode([text.string for text in texts])
    sequences = []
    truncated = {}
    for row, (text, encoding) in enumerate(zip(texts, encodings, strict=True)):
        ids = encoding.ids
        if len(ids) >= prompt.input_length:
            bounds = [0, *(end for _, end in encoding.offsets)]
            kept = indices_to_keep(bounds[1:], text.spans, prompt.input_length - 1, prompt.truncate)
            ids = [ids[i] for i in kept]
            truncated[row] = "".join(text.string[bounds[i] : bounds[i + 1]] for i in kept)
        sequences.append([*ids, tokenizer.end_id])
    return TokenizedInputs(Sequences.of(sequences), [len(encoding) + 1 for encoding in encodings], truncated)


def default_target_length(longest: int) -> int:
    """Return a limit with headroom over the `longest` known target, so that a longer answer to a new input fits."""
    return min(_MAX_DEFAULT_TARGET_LENGTH, max(8, 1 << (longest + longest // 4).bit_length()))
