"""From text to token ids: cut to length, closed with exactly one end token, and kept in the cache."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spanloom.progress import SILENT, Progress
from spanloom.storage.cache import get_or_build
from spanloom.tasks.examples import Examples, Sequences
from spanloom.tasks.loading import code_fingerprint
from spanloom.tasks.record_store import Split
from spanloom.tasks.records import Record
from spanloom.tasks.settings import Prompt
from spanloom.tasks.split_statistics import SplitStatistics
from spanloom.tasks.template import Text
from spanloom.tasks.truncation import indices_to_keep
from spanloom.tokenization.tokenizer import Tokenizer

LONGEST_DEFAULT_TARGET = 512
_CHARACTERS_AT_ONCE = 2**18


@dataclass(frozen=True)
class EncodedSplit:
    split: Split
    examples: Examples
    statistics: SplitStatistics
    tokens_fingerprint: str  # of exactly what the model sees, and so of no path, file format or unused column
    fingerprint: str  # of all that a score depends on: that, and the references and groups


def encode_split(split: Split, prompt: Prompt, tokenizer: Tokenizer, progress: Progress = SILENT) -> EncodedSplit:
    """A run's recipe states the target length that its first start derived. Both must lead to the same entry."""
    limit = max(prompt.target_length or 0, LONGEST_DEFAULT_TARGET)
    encoded = _encoded(split, prompt, limit, tokenizer, progress)
    if prompt.target_length and prompt.target_length < min(limit, max(encoded.statistics.targets.counts)):
        return _encoded(split, prompt, prompt.target_length, tokenizer, progress)
    return encoded


def _encoded(split: Split, prompt: Prompt, limit: int, tokenizer: Tokenizer, progress: Progress) -> EncodedSplit:
    def build(folder: Path) -> dict[str, Any]:
        survey, digests, done = SplitStatistics(), [hashlib.sha256() for _ in range(3)], 0
        with progress.bar("tokenize", len(split)) as bar:
            for records in record_chunks(split):
                inputs, lengths, shown = encode_inputs([record.input for record in records], prompt, tokenizer)
                distinct = list(dict.fromkeys(record.target for record in records))
                written = dict(zip(distinct, (own.ids for own in tokenizer.encode(distinct)), strict=True))
                whole = {text: [id_ for id_ in ids if id_ != tokenizer.end_id] for text, ids in written.items()}
                targets = Sequences.of([*whole[record.target][: limit - 1], tokenizer.end_id] for record in records)
                survey.add_inputs(done, records, inputs, lengths, shown, tokenizer)
                survey.add_targets(done, records, whole, limit, tokenizer)
                for name, sequences, digest in zip(("inputs", "targets"), (inputs, targets), digests, strict=False):
                    sequences.append_to(folder / name)
                    # Each sequence is led by its length, so that the hash does not depend on the chunks.
                    digest.update(np.insert(sequences.ids, sequences.ends - sequences.lengths, sequences.lengths).data)
                for record in records:
                    digests[2].update(json.dumps(record[1:5]).encode())
                bar(done := done + len(records))
        return {"survey": survey.model_dump(), "digests": [digest.hexdigest() for digest in digests]}

    key = code_fingerprint(), split.key, tokenizer.fingerprint, prompt.input_length, prompt.truncate, limit
    folder, facts = get_or_build("splits", key, build)
    examples = Examples(Sequences.mapped(folder / "inputs"), Sequences.mapped(folder / "targets"))
    fingerprints = (hashlib.sha256("".join(facts["digests"][:count]).encode()).hexdigest() for count in (2, 3))
    return EncodedSplit(split, examples, SplitStatistics.model_validate(facts["survey"]), *fingerprints)


def encode_inputs(
    texts: Sequence[Text], prompt: Prompt, tokenizer: Tokenizer
) -> tuple[Sequences, list[int], dict[int, str]]:
    """The ids; the lengths that they had before any cut; and, for each text that was cut, what is left of it."""
    sequences, lengths, shown = [], [], {}
    for row, (text, encoding) in enumerate(zip(texts, tokenizer.encode([text.string for text in texts]), strict=True)):
        ids = encoding.ids
        lengths.append(len(ids) + 1)
        if len(ids) >= prompt.input_length:
            ends = [0, *(end for _, end in encoding.offsets)]
            kept = indices_to_keep(ends[1:], text.spans, prompt.input_length - 1, prompt.truncate)
            ids, shown[row] = [ids[at] for at in kept], "".join(text.string[ends[at] : ends[at + 1]] for at in kept)
        sequences.append([*ids, tokenizer.end_id])
    return Sequences.of(sequences), lengths, shown


def default_target_length(longest: int) -> int:
    """Room to spare over the `longest` known target, so that a longer answer to a new input is not cut short."""
    return min(LONGEST_DEFAULT_TARGET, max(8, 1 << (longest + longest // 4).bit_length()))


def record_chunks(split: Split) -> Iterator[list[Record]]:
    chunk, size = [], 0
    for record in split:
        chunk.append(record)
        size += len(record.input.string) + len(record.target) + 64
        if size >= _CHARACTERS_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
