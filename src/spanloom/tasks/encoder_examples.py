"""Tokenizes a split for an encoder with a head for labelled tasks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from spanloom.errors import InputError
from spanloom.progress import SILENT, Progress
from spanloom.storage.manifest import combined_hash
from spanloom.storage.sequences import Sequences
from spanloom.tasks.encoder_inputs import encode_as_arrays
from spanloom.tasks.encodings import WHOLE_TEXT, EncoderInputs, Encoding
from spanloom.tasks.examples import CLASSIFIER, Example, Ids
from spanloom.tasks.outputs.base import OutputType, Targets
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.record_store import Split
from spanloom.tasks.records import Answer
from spanloom.tasks.split_statistics import SplitStatistics, Tally, TokenizedInputs
from spanloom.tasks.template import Text
from spanloom.tasks.token_cache import TokenizedSplit, answers_as_json, tokenize_cached
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache

_MAX_CLASSES = 50_000
_ARRAYS = ("inputs", "positions", "labels")


@dataclass(frozen=True)
class EncoderExamples:
    """The examples of a split: one per row, or several for a long row that is read in windows."""

    output: OutputType
    inputs: Sequences
    positions: Sequences  # the length of the second text, followed by the positions that the head reads
    labels: Sequences  # as `output.targets` returned them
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
        targets = self.output.head_targets(positions[1:], self.labels[row], self.classes, self.label_mask)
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
        inputs = encode_as_arrays(texts, prompt, tokenizer, words)
        labels = Sequences.repeat([], len(inputs.ids))
        if split.labelled:
            labels = _encode_targets(split, answers, inputs, prompt.output, statistics)
        ones = np.ones(len(inputs.ids), np.int32)
        second_lengths = Sequences(inputs.second_lengths.astype(np.int32), ones, np.cumsum(ones, dtype=np.int64))
        arrays = inputs.ids, Sequences.join([second_lengths, inputs.positions]), labels
        for name, array in zip(_ARRAYS, arrays, strict=True):
            array.append_to(folder / name)

        first_inputs = np.append(0, inputs.text_ends[:-1])
        lengths = inputs.lengths[first_inputs]
        too_long = {row: texts[row].string for row in np.flatnonzero(lengths > prompt.input_length).tolist()}
        tokenized = TokenizedInputs(inputs.ids.merge(inputs.text_ends), lengths.tolist(), too_long)
        statistics.add_inputs(texts, answers, tokenized, tokenizer)
        references = "".join(answers_as_json(answers, lambda answer: answer[1:4])).encode()
        return {"tokens": _tokens_as_json(arrays, inputs.text_ends, answers), "references": references}

    key = prompt.predicts, prompt.limits
    folder, statistics, digests = tokenize_cached(split, prompt, tokenizer, progress, key, write_chunk)
    inputs, positions, labels = (Sequences.load(folder / name) for name in _ARRAYS)
    examples = EncoderExamples(prompt.output, inputs, positions, labels, list(statistics.label_ids))
    return EncoderSplit(split, statistics, digests[0], combined_hash(digests), examples)


def _encode_targets(
    split: Split, answers: list[Answer], inputs: EncoderInputs, output: OutputType, statistics: SplitStatistics
) -> Sequences:
    """Return the labels of each input. Add the new labels, and the notes on spans, to the statistics."""

    def encode(answer: Answer, encoding: Encoding) -> Targets:
        try:
            if len(statistics.label_ids) > _MAX_CLASSES:
                raise ValueError(f"there are over {_MAX_CLASSES:,} labels. For free text, use an encoder-decoder.")
            return output.targets(answer, encoding, statistics.label_ids)
        except ValueError as error:
            raise InputError(f"{split[statistics.num_rows + answers.index(answer)].location}: {error}") from None

    if inputs.encodings is None:  # Equal answers have equal labels, and so has each window of a text.
        indices = {answer: index for index, answer in enumerate(dict.fromkeys(answers))}
        by_text = np.array(list(map(indices.__getitem__, answers)))
        distinct = Sequences.of(encode(answer, WHOLE_TEXT).labels for answer in indices)
        return distinct.take(np.repeat(by_text, np.diff(inputs.text_ends, prepend=0)))
    targets = list(map(encode, answers, inputs.encodings))
    for row, (answer, (_, notes)) in enumerate(zip(answers, targets, strict=True), statistics.num_rows):
        statistics.empty_targets += answer.target == output.empty_target
        for note in (*answer.notes, *notes):
            statistics.span_notes.setdefault(note, Tally()).add([row])
    return replace(inputs.positions, ids=Sequences.of(labels for labels, _ in targets).ids)


def _tokens_as_json(arrays: Sequence[Sequences], text_ends: Ids, answers: list[Answer]) -> bytes:
    """Return what the fingerprint hashes: for each row, the JSON of its examples and of its first reference."""
    columns = zip(*(array.as_text() for array in arrays), strict=True)
    examples = [f"[[{ids}], [{positions}], [{labels}]]" for ids, positions, labels in columns]
    if len(examples) > len(answers):
        examples = [", ".join(examples[start:end]) for start, end in pairwise([0, *text_ends.tolist()])]
    references = answers_as_json(answers, lambda answer: answer.references[:1])
    return "".join(f"[[{row}], {reference}]" for row, reference in zip(examples, references, strict=True)).encode()
