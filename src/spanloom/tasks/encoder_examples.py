"""A task's rows as examples for an encoder, kept in the cache."""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spanloom.errors import InputError, quote
from spanloom.metrics.correlation import as_number
from spanloom.progress import SILENT, Progress
from spanloom.storage.cache import cached
from spanloom.tasks.encoder_inputs import frame
from spanloom.tasks.encoding import chunks
from spanloom.tasks.examples import CLASSIFIER, Example, HeadTargets, Ids, Sequences
from spanloom.tasks.loading import code_fingerprint
from spanloom.tasks.record_store import Split
from spanloom.tasks.records import Record
from spanloom.tasks.settings import Prompt
from spanloom.tasks.split_statistics import SplitStatistics
from spanloom.tokenization.tokenizer import Tokenizer

MOST_CLASSES = 50_000
_ARRAYS = ("inputs", "places", "answers")


@dataclass(frozen=True)
class EncoderExamples:
    """An example for each row, or several for one with more words to tag than fit."""

    kind: str
    inputs: Sequences
    places: Sequences  # the length of the second text, and then the positions
    answers: Sequences  # indices into `names`; or the bits of a number
    names: list[str]  # the labels that occur, in order of first appearance
    classes: Ids | None = None  # the head's class for each of `names`
    absent: NDArray[np.float32] | None = None  # [classes] 0 for the task's own, and -1 for those of other tasks

    def for_head(self, labels: Sequence[str], own: Collection[str] = ()) -> "EncoderExamples":
        """`labels` are the head's, and `own` the task's among them; by default all."""
        index = {label: number for number, label in enumerate(labels)}
        absent = np.array([0 if not own or label in own else -1 for label in labels], np.float32)
        return replace(self, classes=np.array([index[name] for name in self.names], np.int64), absent=absent)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def longest(self) -> tuple[int, int]:
        return int(self.inputs.lengths.max()), int(self.places.lengths.max()) - 1

    def input_lengths(self, rows: Ids, noise: Ids) -> NDArray[np.int32]:
        return self.inputs.lengths[rows]

    def example(self, row: int, noise: int) -> Example:
        assert self.classes is not None and self.absent is not None
        places, stored = self.places[row], self.answers[row]
        answers: NDArray[Any] = (
            stored.astype(np.int32).view(np.float32)[None] if self.kind == "number" else self.classes[stored]
        )
        if self.kind == "labels":
            answers = (self.absent + np.bincount(answers, minlength=len(self.absent))).astype(np.float32)[None]
        return Example(
            self.inputs[row], head_targets={CLASSIFIER: HeadTargets(places[1:], answers)}, second_length=int(places[0])
        )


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
        survey, names, seen, scored, done = SplitStatistics(), dict[str, int](), hashlib.sha256(), hashlib.sha256(), 0
        with progress.bar("tokenize", len(split)) as bar:
            for records in chunks(split):
                framed, rows = frame([record.input for record in records], prompt, tokenizer), []
                for record, windows in zip(records, framed, strict=True):
                    answers = _answers(record, prompt, names) if split.labelled else []
                    for own in windows:
                        count = len(own.positions) if prompt.predicts == "tags" else len(answers)
                        rows.append((own.ids, [own.second, *own.positions], answers[:count]))
                        answers = answers[count:]
                    seen.update(json.dumps([rows[-len(windows) :], record.references[:1]]).encode())
                    scored.update(json.dumps(record[2:5]).encode())
                for name, column in zip(_ARRAYS, zip(*rows, strict=True), strict=True):
                    Sequences.of(column).append_to(folder / name)
                lengths, firsts = [own[0].length for own in framed], Sequences.of(own[0].ids for own in framed)
                cut = {row: records[row].input.string for row, size in enumerate(lengths) if size > prompt.input_length}
                survey.add_inputs(done, records, firsts, lengths, cut, tokenizer)
                survey.add_answers(done, records)
                bar(done := done + len(records))
        return {"survey": survey.model_dump(), "names": list(names), "digests": [seen.hexdigest(), scored.hexdigest()]}

    key = code_fingerprint(), split.key, tokenizer.fingerprint, prompt.input_length, prompt.truncate, prompt.predicts
    folder, facts = cached("splits", key, build)
    inputs, places, answers = (Sequences.mapped(folder / name) for name in _ARRAYS)
    examples, digests = (
        EncoderExamples(prompt.predicts or "", inputs, places, answers, facts["names"]),
        facts["digests"],
    )
    whole = hashlib.sha256("".join(digests).encode()).hexdigest()
    return EncoderSplit(split, examples, SplitStatistics.model_validate(facts["survey"]), digests[0], whole)


def _answers(record: Record, prompt: Prompt, names: dict[str, int]) -> list[int]:
    """New labels are added to `names`."""
    target = record.references[0]
    if prompt.predicts == "number":
        if (number := as_number(target)) is None or abs(number) > 1e30:
            raise InputError(f"{record.place}: the task predicts a number, such as 3.8, and this is {quote(target)}.")
        return [int(np.float32(number).view(np.int32))]
    if len(names) > MOST_CLASSES:
        raise InputError(f"{record.place}: there are over {MOST_CLASSES:,} labels. If they are free text, use a T5.")
    return [names.setdefault(label, len(names)) for label in prompt.labels_in(target)]
