"""Tokenizes a split for an encoder-decoder."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spanloom.progress import SILENT, Progress
from spanloom.storage.manifest import combined_hash
from spanloom.storage.sequences import Sequences
from spanloom.tasks.examples import Seq2SeqExamples
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.record_store import Split
from spanloom.tasks.records import Answer
from spanloom.tasks.seq2seq_inputs import encode_seq2seq_inputs
from spanloom.tasks.split_statistics import SplitStatistics
from spanloom.tasks.template import Text
from spanloom.tasks.token_cache import TokenizedSplit, answers_as_json, tokenize_cached
from spanloom.tasks.truncation import drop_unreachable
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache


@dataclass(frozen=True)
class Seq2SeqSplit(TokenizedSplit):
    examples: Seq2SeqExamples


def encode_seq2seq_split(
    split: Split, prompt: Prompt, tokenizer: Tokenizer, progress: Progress = SILENT
) -> Seq2SeqSplit:
    """Tokenize a split. Every input and target is truncated to its limit, and then gets exactly one end token."""
    # A resumed run states the `target_length` that its first start derived. Both must find the same cache entry, so a
    # limit that truncates nothing is left out of the key.
    limit = max(prompt.target_length or 0, tokenizer.spec.default_length)
    encoded = _encode_with_target_limit(split, prompt, limit, tokenizer, progress)
    if prompt.target_length and prompt.target_length < min(limit, max(encoded.statistics.targets.counts)):
        return _encode_with_target_limit(split, prompt, prompt.target_length, tokenizer, progress)
    return encoded


def _encode_with_target_limit(
    split: Split, prompt: Prompt, limit: int, tokenizer: Tokenizer, progress: Progress
) -> Seq2SeqSplit:
    words = WordCache(tokenizer)

    def write_chunk(
        folder: Path, texts: list[Text], answers: list[Answer], statistics: SplitStatistics
    ) -> dict[str, bytes]:
        inputs = encode_seq2seq_inputs(texts, prompt, tokenizer, words)
        reachable = {
            target: drop_unreachable(Text(target), limit, tokenizer).string
            for target in dict.fromkeys(a.target for a in answers)
        }
        encoded = words.ids(list(reachable.values())).as_lists()
        target_ids = {
            target: tokenizer.prefix_ids + [id_ for id_ in ids if id_ != tokenizer.end_id]
            for target, ids in zip(reachable, encoded, strict=True)
        }
        indices = {target: index for index, target in enumerate(target_ids)}
        distinct = Sequences.of([*ids[: limit - 1], tokenizer.end_id] for ids in target_ids.values())
        targets = distinct.take(np.array([indices[answer.target] for answer in answers]))
        statistics.add_inputs(texts, answers, inputs, tokenizer)
        statistics.add_targets(answers, target_ids, limit, tokenizer)
        hashed = {}
        for name, sequences in (("inputs", inputs.ids), ("targets", targets)):
            sequences.append_to(folder / name)
            # Each sequence is prefixed with its length, so that the hash does not depend on where the chunks end.
            hashed[name] = np.insert(sequences.ids, sequences.ends - sequences.lengths, sequences.lengths).tobytes()
        return hashed | {"references": "".join(answers_as_json(answers, lambda answer: answer[:4])).encode()}

    folder, statistics, digests = tokenize_cached(split, prompt, tokenizer, progress, limit, write_chunk)
    examples = Seq2SeqExamples(Sequences.load(folder / "inputs"), Sequences.load(folder / "targets"))
    return Seq2SeqSplit(split, statistics, combined_hash(digests[:2]), combined_hash(digests), examples)
