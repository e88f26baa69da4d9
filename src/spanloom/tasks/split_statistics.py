"""The statistics that are gathered while a split is tokenized, for the checks before training. Rows count from 0."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from spanloom.metrics.regression import parse_number
from spanloom.readers.rows import clean_cell
from spanloom.storage.sequences import Sequences
from spanloom.tasks.records import Answer
from spanloom.tasks.template import Text
from spanloom.tasks.truncation import drop_unreachable
from spanloom.tokenization.tokenizer import Tokenizer

MAX_LABELS = 1000
_MAX_CHARACTERS = 1000  # No more unknown ones are looked for.


class TokenizedInputs(NamedTuple):
    ids: Sequences
    lengths: list[int]  # before truncation
    truncated: dict[int, str]  # by row, the text that remains of each input that was too long


class Tally(BaseModel):
    """How many rows have some property, and the first row that has it."""

    count: int = 0
    first: int = -1

    def add(self, rows: Iterable[int]) -> None:
        if listed := list(rows):
            self.first = min(*listed, self.first) if self.count else min(listed)
            self.count += len(listed)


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
    with_special_token: Tally = Tally()  # inputs with a cell that spells one, such as </s>
    special_in_inputs: dict[str, int] = {}  # the first row of each such token
    changed: Tally = Tally()  # targets that tokenizing and decoding does not restore
    losing_characters: Tally = Tally()  # the changed targets that lose a character or a line break
    lost_from_targets: dict[str, int] = {}  # the first row of each character or string that a target loses
    span_notes: dict[str, Tally] = {}  # the spans that are not read or learned as they are, by the reason
    empty_targets: int = 0  # rows of a task with spans that have none
    has_explanations: bool = False
    first_not_a_number: int | None = None  # the first row whose answer is not a number
    answers: list[str] = []  # the distinct first references, at most `MAX_LABELS` + 1
    label_ids: dict[str, int] = {}  # For an encoder, the labels are numbered in order of first appearance.

    def add_inputs(
        self, texts: list[Text], answers: list[Answer], inputs: TokenizedInputs, tokenizer: Tokenizer
    ) -> None:
        self.inputs.counts.update(inputs.lengths)
        self.has_sentinels |= len(inputs.ids.rows_with(tokenizer.sentinel_ids)) > 0
        empty = {(row, field) for row, text in enumerate(texts) for field, start, end in text.spans if start == end}
        for row, field in sorted(empty):
            self.empty.setdefault(field, Tally()).add([self.num_rows + row])
        for index, remaining_text in inputs.truncated.items():
            self.inputs.cut.add([self.num_rows + index])
            found = [answer for answer in answers[index].references if answer in texts[index].string]
            if found and not any(answer in remaining_text for answer in found):
                self.answers_lost.add([self.num_rows + index])
        self._add_unknown_characters(texts, inputs, tokenizer)
        self._add_special_tokens(texts, tokenizer)

    def _add_unknown_characters(self, texts: list[Text], inputs: TokenizedInputs, tokenizer: Tokenizer) -> None:
        indices = inputs.ids.rows_with([tokenizer.unknown_id]).tolist()
        self.with_unknown_token.add(self.num_rows + index for index in indices)
        if len(self.unknown_in_inputs) >= _MAX_CHARACTERS:
            return
        strings = [texts[index].string for index in indices]
        characters = sorted(set("".join(strings)) - self.unknown_in_inputs.keys())
        found = []  # the first row of each unknown character, and its place there
        for character, ids in zip(characters, tokenizer.plain_ids(characters), strict=True):
            if tokenizer.unknown_id in ids:
                number = next(number for number, string in enumerate(strings) if character in string)
                found.append((self.num_rows + indices[number], strings[number].index(character), character))
        self.unknown_in_inputs |= {character: row for row, _, character in sorted(found)}

    def _add_special_tokens(self, texts: list[Text], tokenizer: Tokenizer) -> None:
        all_text = "\n".join(text.string for text in texts)
        rows = set()
        for token in filter(all_text.__contains__, sorted({*tokenizer.special_tokens.values()})):
            for row, (string, spans, _) in enumerate(texts, self.num_rows):
                if any(token in string[start:end] for _, start, end in spans):
                    self.special_in_inputs.setdefault(token, row)
                    rows.add(row)
        self.with_special_token.add(rows)

    def add_targets(self, answers: list[Answer], ids: dict[str, list[int]], limit: int, tokenizer: Tokenizer) -> None:
        """Add the targets. `ids` has the tokens of each distinct target, before truncation and with no end token."""
        self.has_explanations |= any(answer.explanations for answer in answers)
        rows_by_target = defaultdict(list)
        for row, answer in enumerate(answers, self.num_rows):
            rows_by_target[answer.target].append(row)
        for target, decoded in zip(ids, map(clean_cell, tokenizer.decode(list(ids.values()))), strict=True):
            rows = rows_by_target[target]
            self.targets.counts[len(ids[target]) + 1] += len(rows)
            if len(ids[target]) >= limit:
                self.targets.cut.add(rows)
            tokenized = drop_unreachable(Text(target), limit, tokenizer).string.rstrip()
            if decoded == tokenized:
                continue
            self.changed.add(rows)
            if tokenizer.unknown_id in ids[target] or tokenized.count("\n") > decoded.count("\n"):
                self.losing_characters.add(rows)
            for token in filter(tokenized.__contains__, tokenizer.special_tokens.values()):
                self.lost_from_targets.setdefault(token, rows[0])
                tokenized = tokenized.replace(token, "\0")
            # The normalizer removes line breaks, repeated spaces and look-alikes without leaving an unknown token.
            for part in [*dict.fromkeys(tokenized), "  "]:
                if part in tokenized and part not in decoded and part not in (" ", "\0"):
                    self.lost_from_targets.setdefault(part, rows[0])

    def finish_chunk(self, answers: list[Answer]) -> None:
        references = ["".join(answer.references[:1]) for answer in answers]
        distinct = dict.fromkeys(references)
        if self.first_not_a_number is None:
            text = next((text for text in distinct if parse_number(text) is None), None)
            self.first_not_a_number = None if text is None else self.num_rows + references.index(text)
        self.answers = list(dict.fromkeys([*self.answers, *distinct]))[: MAX_LABELS + 1]
        self.num_rows += len(answers)
