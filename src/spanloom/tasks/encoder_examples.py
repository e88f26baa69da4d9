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
from spanloom.tasks.examples import CLASSIFIER, Example, HeadTargets, Ids, Sequences
from spanloom.tasks.outputs.base import OutputType
from spanloom.tasks.record_store import Split
from spanloom.tasks.records import Answer
from spanloom.tasks.settings import Prompt
from spanloom.tasks.split_statistics import SplitStatistics, TokenizedInputs
from spanloom.tasks.template import Text
from spanloom.tasks.token_cache import TokenizedSplit, answers_as_json, tokenize_cached
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache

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
    classes: Ids | None = None  # the head's class for each of `names`; `for_head` sets this and `label_mask`
    label_mask: NDArray[np.float32] | None = None  # [classes] 0 for this task's classes, -1 for those of other tasks

    def for_head(self, head_labels: Sequence[str], task_labels: Collection[str] = ()) -> "EncoderExamples":
        """Return a copy that numbers the labels as a head does. `task_labels` are this task's; by default all are."""
        index = {label: number for number, label in enumerate(head_labels)}
        label_mask = np.array(
            [0 if not task_labels or label in task_labels else -1 for label in head_labels], np.float32
        )
        return replace(self, classes=np.array([index[name] for name in self.names], np.int64), label_mask=label_mask)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def longest(self) -> tuple[int, int]:
        return int(self.inputs.lengths.max()), int(self.positions.lengths.max()) - 1

    def input_lengths(self, rows: Ids, noise_seeds: Ids) -> NDArray[np.int32]:
        return self.inputs.lengths[rows]

    def example(self, row: int, noise_seed: int) -> Example:
        assert self.classes is not None and self.label_mask is not None
        positions = self.positions[row]
        targets = HeadTargets(positions[1:], self.output.targets(self.labels[row], self.classes, self.label_mask))
        return Example(self.inputs[row], head_targets={CLASSIFIER: targets}, second_length=int(positions[0]))


@dataclass(frozen=True)
class EncoderSplit(TokenizedSplit):
    examples: EncoderExamples


def encode_encoder_split(
    split: Split, prompt: Prompt, tokenizer: Tokenizer, progress: Progress = SILENT
) -> EncoderSplit:
    words = WordCache(tokenizer)

    def write_chunk(
        folder: Path, texts: list[Text], answers: list[Answer], statistics: SplitStatistics
    ) -> dict[str, bytes]:
        inputs = encode_for_encoder(texts, prompt, tokenizer, words)
        targets = {}  # for each distinct answer, its labels and the JSON of its first reference
        for answer in dict.fromkeys(answers):
            try:
                labels = _encode_target(answer, prompt.output, statistics.label_ids) if split.labelled else []
            except ValueError as error:
                raise InputError(f"{split[statistics.num_rows + answers.index(answer)].location}: {error}") from None
            targets[answer] = labels, json.dumps(answer.references[:1])
        examples = []  # Each has an item for each of `_ARRAYS`.
        tokens_json = []
        per_word = prompt.output.per_word
        for windows, (labels, reference_json) in zip(inputs, map(targets.__getitem__, answers), strict=True):
            row_examples = []
            for ids, second_length, positions, _ in windows:
                count = len(positions) if per_word else len(labels)
                row_examples.append([ids, [second_length, *positions], labels[:count]])
                labels = labels[count:]
            examples += row_examples
            tokens_json.append(f"[{row_examples}, {reference_json}]")  # Python writes lists of integers as JSON does.
        arrays = [Sequences.of(column) for column in zip(*examples, strict=True)]
        for name, array in zip(_ARRAYS, arrays, strict=True):
            array.append_to(folder / name)
        first_windows = Sequences.of(windows[0].ids for windows in inputs) if len(examples) > len(texts) else arrays[0]
        lengths = [windows[0].length for windows in inputs]
        too_long = {row: texts[row].string for row, size in enumerate(lengths) if size > prompt.input_length}
        statistics.add_inputs(texts, answers, TokenizedInputs(first_windows, lengths, too_long), tokenizer)
        references = answers_as_json(answers, lambda answer: answer[1:4])
        return {"tokens": "".join(tokens_json).encode(), "references": references}

    folder, statistics, digests = tokenize_cached(split, prompt, tokenizer, progress, prompt.predicts, write_chunk)
    inputs, positions, labels = (Sequences.load(folder / name) for name in _ARRAYS)
    examples = EncoderExamples(prompt.output, inputs, positions, labels, list(statistics.label_ids))
    return EncoderSplit(split, statistics, digests[0], combined_hash(digests), examples)


def _encode_target(answer: Answer, output: OutputType, label_ids: dict[str, int]) -> list[int]:
    if len(label_ids) > _MAX_CLASSES:
        raise ValueError(f"there are over {_MAX_CLASSES:,} labels. If they are free text, use an encoder-decoder.")
    return output.encode(answer.references[0], label_ids)
