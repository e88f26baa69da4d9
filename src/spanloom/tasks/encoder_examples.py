"""Tokenizes a task's rows for an encoder, and keeps them in the cache."""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spanloom.errors import InputError
from spanloom.progress import SILENT, Progress
from spanloom.storage.cache import get_or_build
from spanloom.tasks.encoder_inputs import encode_for_encoder
from spanloom.tasks.encoding import record_chunks
from spanloom.tasks.examples import CLASSIFIER, Example, HeadTargets, Ids, Sequences
from spanloom.tasks.loading import code_fingerprint
from spanloom.tasks.outputs.base import OutputType
from spanloom.tasks.record_store import Split
from spanloom.tasks.records import Record
from spanloom.tasks.settings import Prompt
from spanloom.tasks.split_statistics import SplitStatistics
from spanloom.tokenization.tokenizer import Tokenizer

MAX_CLASSES = 50_000
_ARRAYS = ("inputs", "positions", "labels")


@dataclass(frozen=True)
class EncoderExamples:
    """An example for each row; or several, for a row with more words to tag than fit."""

    output: OutputType
    inputs: Sequences
    positions: Sequences  # the length of the second text, followed by the positions that the head reads
    labels: Sequences  # as `output.encode` returned them
    names: list[str]  # the labels that occur, in order of first appearance
    classes: Ids | None = None  # the head's class for each of `names`
    baseline: NDArray[np.float32] | None = None  # [classes] 0 for this task's classes, -1 for those of other tasks

    def for_head(self, head_labels: Sequence[str], task_labels: Collection[str] = ()) -> "EncoderExamples":
        """Number the labels as a head does. `task_labels` are this task's among them; by default all are."""
        index = {label: number for number, label in enumerate(head_labels)}
        baseline = np.array([0 if not task_labels or label in task_labels else -1 for label in head_labels], np.float32)
        return replace(self, classes=np.array([index[name] for name in self.names], np.int64), baseline=baseline)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def longest(self) -> tuple[int, int]:
        return int(self.inputs.lengths.max()), int(self.positions.lengths.max()) - 1

    def input_lengths(self, rows: Ids, noise: Ids) -> NDArray[np.int32]:
        return self.inputs.lengths[rows]

    def example(self, row: int, noise: int) -> Example:
        assert self.classes is not None and self.baseline is not None
        positions = self.positions[row]
        targets = HeadTargets(positions[1:], self.output.targets(self.labels[row], self.classes, self.baseline))
        return Example(self.inputs[row], head_targets={CLASSIFIER: targets}, second_length=int(positions[0]))


@dataclass(frozen=True)
class EncoderSplit:
    split: Split
    examples: EncoderExamples
    statistics: SplitStatistics
    tokens_fingerprint: str  # of exactly what the model sees
    fingerprint: str  # of all that a score depends on


def encode_encoder_split(
    split: Split, prompt: Prompt, tokenizer: Tokenizer, progress: Progress = SILENT
) -> EncoderSplit:
    def build(folder: Path) -> dict[str, Any]:
        statistics = SplitStatistics()
        label_ids: dict[str, int] = {}
        tokens_hash = hashlib.sha256()
        references_hash = hashlib.sha256()
        done = 0
        with progress.bar("tokenize", len(split)) as bar:
            for records in record_chunks(split):
                framed = encode_for_encoder([record.input for record in records], prompt, tokenizer)
                rows = []
                for record, windows in zip(records, framed, strict=True):
                    labels = _encode_target(record, prompt.output, label_ids) if split.labelled else []
                    for window in windows:
                        count = len(window.positions) if prompt.output.per_word else len(labels)
                        rows.append((window.ids, [window.second_length, *window.positions], labels[:count]))
                        labels = labels[count:]
                    tokens_hash.update(json.dumps([rows[-len(windows) :], record.references[:1]]).encode())
                    references_hash.update(json.dumps([record.references, record.explanations, record.group]).encode())
                for name, column in zip(_ARRAYS, zip(*rows, strict=True), strict=True):
                    Sequences.of(column).append_to(folder / name)
                lengths = [windows[0].length for windows in framed]
                cut = {row: records[row].input.string for row, size in enumerate(lengths) if size > prompt.input_length}
                statistics.add_inputs(done, records, Sequences.of(w[0].ids for w in framed), lengths, cut, tokenizer)
                statistics.add_answers(done, records)
                done += len(records)
                bar(done)
        digests = [tokens_hash.hexdigest(), references_hash.hexdigest()]
        return {"statistics": statistics.model_dump(), "names": list(label_ids), "digests": digests}

    key = code_fingerprint(), split.key, tokenizer.fingerprint, prompt.input_length, prompt.truncate, prompt.predicts
    folder, metadata = get_or_build("splits", key, build)
    inputs, positions, labels = (Sequences.mapped(folder / name) for name in _ARRAYS)
    examples = EncoderExamples(prompt.output, inputs, positions, labels, metadata["names"])
    statistics = SplitStatistics.model_validate(metadata["statistics"])
    fingerprint = hashlib.sha256("".join(metadata["digests"]).encode()).hexdigest()
    return EncoderSplit(split, examples, statistics, metadata["digests"][0], fingerprint)


def _encode_target(record: Record, output: OutputType, label_ids: dict[str, int]) -> list[int]:
    try:
        if len(label_ids) > MAX_CLASSES:
            raise ValueError(f"there are over {MAX_CLASSES:,} labels. If they are free text, use an encoder-decoder.")
        return output.encode(record.references[0], label_ids)
    except ValueError as error:
        raise InputError(f"{record.location}: {error}") from None
