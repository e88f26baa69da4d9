"""Tokenizes a split for an encoder with a classification, regression or tagging head."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from spanloom.errors import InputError
from spanloom.progress import SILENT, Progress
from spanloom.storage.manifest import combined_hash
from spanloom.tasks.encoder_inputs import encode_for_encoder
from spanloom.tasks.encoding import TokenizedSplit, tokenize_cached
from spanloom.tasks.examples import CLASSIFIER, Example, HeadTargets, Ids, Sequences
from spanloom.tasks.outputs.base import OutputType
from spanloom.tasks.record_store import Split
from spanloom.tasks.records import Record
from spanloom.tasks.settings import Prompt
from spanloom.tasks.split_statistics import SplitStatistics, TokenizedInputs
from spanloom.tokenization.tokenizer import Tokenizer

_MAX_CLASSES = 50_000
_ARRAYS = ("inputs", "positions", "labels")


@dataclass(frozen=True)
class EncoderExamples:
    """The examples of a split: one per row, or several for a row with more words to tag than fit in one input."""

    output: OutputType
    inputs: Sequences
    positions: Sequences  # the length of the second text, followed by the positions that the head reads
    labels: Sequences  # as `output.encode` returned them
    names: list[str]  # the labels that occur, in order of first appearance
    classes: Ids | None = None  # the head's class for each of `names`; `for_head` sets this and `baseline`
    baseline: NDArray[np.float32] | None = None  # [classes] 0 for this task's classes, -1 for those of other tasks

    def for_head(self, head_labels: Sequence[str], task_labels: Collection[str] = ()) -> "EncoderExamples":
        """Return a copy that numbers the labels as a head does. `task_labels` are this task's; by default all are."""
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
class EncoderSplit(TokenizedSplit):
    examples: EncoderExamples


def encode_encoder_split(
    split: Split, prompt: Prompt, tokenizer: Tokenizer, progress: Progress = SILENT
) -> EncoderSplit:
    def write_chunk(folder: Path, records: list[Record], statistics: SplitStatistics) -> dict[str, bytes]:
        inputs = encode_for_encoder([record.input for record in records], prompt, tokenizer)
        examples = []  # Each has an item for each of `_ARRAYS`.
        tokens_json = []
        for record, windows in zip(records, inputs, strict=True):
            labels = _encode_target(record, prompt.output, statistics.label_ids) if split.labelled else []
            for window in windows:
                count = len(window.positions) if prompt.output.per_word else len(labels)
                examples.append((window.ids, [window.second_length, *window.positions], labels[:count]))
                labels = labels[count:]
            tokens_json.append(json.dumps([examples[-len(windows) :], record.references[:1]]))
        for name, column in zip(_ARRAYS, zip(*examples, strict=True), strict=True):
            Sequences.of(column).append_to(folder / name)
        ids = Sequences.of(windows[0].ids for windows in inputs)
        lengths = [windows[0].length for windows in inputs]
        too_long = {row: records[row].input.string for row, size in enumerate(lengths) if size > prompt.input_length}
        statistics.add_inputs(records, TokenizedInputs(ids, lengths, too_long), tokenizer)
        answers = ([record.references, record.explanations, record.group] for record in records)
        return {"tokens": "".join(tokens_json).encode(), "references": "".join(map(json.dumps, answers)).encode()}

    folder, statistics, digests = tokenize_cached(split, prompt, tokenizer, progress, prompt.predicts, write_chunk)
    inputs, positions, labels = (Sequences.load(folder / name) for name in _ARRAYS)
    examples = EncoderExamples(prompt.output, inputs, positions, labels, list(statistics.label_ids))
    return EncoderSplit(split, statistics, digests[0], combined_hash(digests), examples)


def _encode_target(record: Record, output: OutputType, label_ids: dict[str, int]) -> list[int]:
    try:
        if len(label_ids) > _MAX_CLASSES:
            raise ValueError(f"there are over {_MAX_CLASSES:,} labels. If they are free text, use an encoder-decoder.")
        return output.encode(record.references[0], label_ids)
    except ValueError as error:
        raise InputError(f"{record.location}: {error}") from None
