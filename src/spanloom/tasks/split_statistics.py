"""The statistics that are gathered while a split is tokenized, for the checks before training. Rows count from 0."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from spanloom.metrics.regression import parse_number
from spanloom.readers.rows import clean_cell
from spanloom.tasks.examples import Sequences
from spanloom.tasks.records import Record
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.vocabulary_files import END, PAD, UNKNOWN

MAX_LABELS = 1000


class TokenizedInputs(NamedTuple):
    ids: Sequences
    lengths: list[int]  # before truncation
    truncated: dict[int, str]  # by row, the text that remains of each input that was too long


class Tally(BaseModel):
    """How many rows have some property, and the first row that has it."""

    count: int = 0
    first: int = -1

    def add(self, rows: Iterable[int]) -> None:
        for row in rows:
            self.first = min(row, self.first) if self.count else row
            self.count += 1


class Lengths(BaseModel):
    counts: Counter[int] = Counter()  # the number of rows of each length, before truncation and with the end token
    cut: Tally = Tally()

    def percentiles(self, *percents: float) -> list[int]:
        lengths = sorted(self.counts)
        cumulative = np.cumsum([self.counts[length] for length in lengths])
        return [lengths[np.searchsorted(cumulative, cumulative[-1] * percent / 100)] for percent in percents]


class SplitStatistics(BaseModel):
    """For each chunk of records, call `add_inputs`, `add_targets` if a decoder writes them, and `finish_chunk`."""

    num_rows: int = 0  # in the finished chunks
    inputs: Lengths = Lengths()
    targets: Lengths = Lengths()
    empty: dict[str, Tally] = {}  # for each field of the input, the rows in which it is empty
    answers_lost: Tally = Tally()  # inputs that contain a reference before truncation, and none after it
    has_sentinels: bool = False  # An input contains a sentinel token.
    with_unknown_token: Tally = Tally()  # inputs with an unknown token
    unknown_in_inputs: dict[str, int] = {}  # the first row of each character that the vocabulary lacks
    changed: Tally = Tally()  # targets that tokenizing and decoding does not restore
    losing_characters: Tally = Tally()  # the changed targets that lose a character or a line break
    lost_from_targets: dict[str, int] = {}  # the first row of each character or string that a target loses
    has_explanations: bool = False
    first_not_a_number: int | None = None  # the first row whose answer is not a number
    answers: list[str] = []  # the distinct first references, at most `MAX_LABELS` + 1
    label_ids: dict[str, int] = {}  # For an encoder, the labels are numbered in order of first appearance.

    def add_inputs(self, records: list[Record], inputs: TokenizedInputs, tokenizer: Tokenizer) -> None:
        self.inputs.counts.update(inputs.lengths)
        self.has_sentinels |= len(inputs.ids.rows_with(tokenizer.sentinel_ids)) > 0
        for row, record in enumerate(records, self.num_rows):
            for field in {span.field for span in record.input.spans if span.start == span.end}:
                self.empty.setdefault(field, Tally()).add([row])
        for index, remaining_text in inputs.truncated.items():
            self.inputs.cut.add([self.num_rows + index])
            answers = [answer for answer in records[index].references if answer in records[index].input.string]
            if answers and not any(answer in remaining_text for answer in answers):
                self.answers_lost.add([self.num_rows + index])
        first_rows: dict[str, int] = {}
        for index in inputs.ids.rows_with([tokenizer.unknown_id]).tolist():
            self.with_unknown_token.add([self.num_rows + index])
            for character in dict.fromkeys(records[index].input.string):
                first_rows.setdefault(character, self.num_rows + index)
        for (character, row), encoding in zip(first_rows.items(), tokenizer.encode(list(first_rows)), strict=True):
            if tokenizer.unknown_id in encoding.ids:
                self.unknown_in_inputs.setdefault(character, row)

    def add_targets(self, records: list[Record], ids: dict[str, list[int]], limit: int, tokenizer: Tokenizer) -> None:
        """Add the targets. `ids` has the tokens of each distinct target, before truncation and with no end token."""
        self.has_explanations |= any(record.explanations for record in records)
        rows_by_target = defaultdict(list)
        for row, record in enumerate(records, self.num_rows):
            rows_by_target[record.target].append(row)
        for target, decoded in zip(ids, map(clean_cell, tokenizer.decode(list(ids.values()))), strict=True):
            rows = rows_by_target[target]
            self.targets.counts[len(ids[target]) + 1] += len(rows)
            if len(ids[target]) >= limit:
                self.targets.cut.add(rows)
            if decoded != target:
                self.changed.add(rows)
                if tokenizer.unknown_id in ids[target] or target.count("\n") > decoded.count("\n"):
                    self.losing_characters.add(rows)
                # The normalizer removes line breaks, repeated spaces and look-alikes without leaving an unknown token.
                for part in [*dict.fromkeys(target), "  ", END, PAD, UNKNOWN]:
                    if part in target and part not in decoded and part != " ":
                        self.lost_from_targets.setdefault(part, rows[0])

    def finish_chunk(self, records: list[Record]) -> None:
        answers = ["".join(record.references[:1]) for record in records]
        if self.first_not_a_number is None:
            text_rows = (row for row, answer in enumerate(answers, self.num_rows) if parse_number(answer) is None)
            self.first_not_a_number = next(text_rows, None)
        self.answers = list(dict.fromkeys([*self.answers, *answers]))[: MAX_LABELS + 1]
        self.num_rows += len(records)
