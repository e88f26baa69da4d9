"""Tokenizes a split once, a chunk at a time, and caches the result."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanloom.progress import Progress
from spanloom.storage.cache import get_or_build
from spanloom.tasks.examples import ExampleSource
from spanloom.tasks.loading import code_fingerprint
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.record_store import Split, rare_garbage_collection
from spanloom.tasks.records import Answer
from spanloom.tasks.split_statistics import SplitStatistics
from spanloom.tasks.template import Text
from spanloom.tokenization.tokenizer import Tokenizer

# Appends the tokens of some records to the arrays in a folder, and returns the bytes to add to each named hash.
ChunkWriter = Callable[[Path, list[Text], list[Answer], SplitStatistics], dict[str, bytes]]


@dataclass(frozen=True)
class TokenizedSplit:
    """A split with its token ids. Runs store its fingerprints, so the bytes that are hashed must never change."""

    split: Split
    statistics: SplitStatistics
    tokens_fingerprint: str  # a hash of exactly what the model sees; no path, file format or unused column affects it
    fingerprint: str  # a hash of all that a score depends on: the tokens, references and groups
    examples: ExampleSource


def tokenize_cached(
    split: Split, prompt: Prompt, tokenizer: Tokenizer, progress: Progress, extra_key: object, write_chunk: ChunkWriter
) -> tuple[Path, SplitStatistics, list[str]]:
    """Return the cache folder that `write_chunk` fills, the split's statistics and the digest of each named hash."""

    @rare_garbage_collection()
    def build(folder: Path) -> dict[str, Any]:
        statistics = SplitStatistics()
        hashes: dict[str, Any] = defaultdict(hashlib.sha256)
        with progress.bar("tokenize", len(split)) as bar:
            for texts, answers in split.chunks():
                for name, data in write_chunk(folder, texts, answers, statistics).items():
                    hashes[name].update(data)
                statistics.finish_chunk(answers)
                bar(statistics.num_rows)
        return {"statistics": statistics.model_dump(), "digests": [hash_.hexdigest() for hash_ in hashes.values()]}

    key = code_fingerprint(), split.key, tokenizer.fingerprint, prompt.input_length, prompt.truncate, extra_key
    folder, metadata = get_or_build("splits", key, build)
    return folder, SplitStatistics.model_validate(metadata["statistics"]), metadata["digests"]


def answers_as_json(answers: list[Answer], fields: Callable[[Answer], object]) -> list[str]:
    """Return the JSON of the `fields` of each answer, for a fingerprint."""
    as_json = {answer: json.dumps(fields(answer)) for answer in set(answers)}
    return list(map(as_json.__getitem__, answers))
