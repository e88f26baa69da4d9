"""What is noticed about a split while it is tokenized. Rows are counted from 0."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from pydantic import BaseModel, Field

from spanloom.metrics.regression import parse_number
from spanloom.readers.rows import clean_cell
from spanloom.tasks.examples import Sequences
from spanloom.tasks.records import Record
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.vocabulary_files import END, PAD, UNKNOWN

MAX_LABELS = 1000


class Tally(BaseModel):
    count: int = 0
    first: int = -1

    def add(self, rows: Iterable[int]) -> None:
        for row in rows:
            self.count, self.first = self.count + 1, min(row, self.first) if self.count else row


class Lengths(BaseModel):
    counts: Counter[int] = Field(default_factory=Counter)  # before any cut, with the end token
    cut: Tally = Field(default_factory=Tally)

    def percentiles(self, *percents: float) -> list[int]:
        lengths = sorted(self.counts)
        reached = np.cumsum([self.counts[length] for length in lengths])
        return [lengths[np.searchsorted(reached, reached[-1] * percent / 100)] for percent in percents]


class SplitStatistics(BaseModel):
    inputs: Lengths = Field(default_factory=Lengths)
    targets: Lengths = Field(default_factory=Lengths)
    empty: dict[str, Tally] = Field(default_factory=dict)  # by the field of the input
    answers_lost: Tally = Field(default_factory=Tally)  # the input held a reference, and after its cut holds none
    has_gaps: bool = False  # an input holds a sentinel
    unreadable: Tally = Field(default_factory=Tally)  # inputs with characters that the vocabulary lacks
    lacking_in_inputs: dict[str, int] = Field(default_factory=dict)  # the first row of each such character
    changed: Tally = Field(default_factory=Tally)  # targets that don't come back as they are
    unwritable: Tally = Field(default_factory=Tally)  # those of them that lose a character or a line break
    lacking_in_targets: dict[str, int] = Field(default_factory=dict)
    has_explanations: bool = False
    first_not_a_number: int | None = None
    answers: list[str] = Field(default_factory=list)  # the distinct first references, up to one more than MOST_LABELS

    def add_inputs(
        self,
        start: int,
        records: Sequence[Record],
        ids: Sequences,
        lengths: Sequence[int],
        shown: Mapping[int, str],
        tokenizer: Tokenizer,
    ) -> None:
        self.inputs.counts.update(lengths)
        self.inputs.cut.add(start + row for row in shown)
        self.has_gaps |= bool(len(ids.rows_with(tokenizer.sentinel_ids)))
        for row, record in enumerate(records):
            for field in {span.field for span in record.input.spans if span.start == span.end}:
                self.empty.setdefault(field, Tally()).add([start + row])
            if row in shown:
                held = [reference for reference in record.references if reference in record.input.string]
                self.answers_lost.add([start + row] if held and not any(own in shown[row] for own in held) else [])
        texts = {start + row: records[row].input.string for row in ids.rows_with([tokenizer.unknown_id]).tolist()}
        self.unreadable.add(texts)
        self.lacking_in_inputs = _with_unknown(self.lacking_in_inputs, texts, tokenizer)

    def add_targets(
        self, start: int, records: Sequence[Record], ids: Mapping[str, list[int]], limit: int, tokenizer: Tokenizer
    ) -> None:
        """`ids` are those of each distinct target, before any cut and with no end token."""
        rows_of = defaultdict(list)
        for row, record in enumerate(records, start):
            rows_of[record.target].append(row)
        for (target, own), written in zip(
            ids.items(), map(clean_cell, tokenizer.decode(list(ids.values()))), strict=True
        ):
            rows = rows_of[target]
            self.targets.counts[len(own) + 1] += len(rows)
            self.targets.cut.add(rows if len(own) >= limit else ())
            if written != target:
                self.changed.add(rows)
                self.unwritable.add(
                    rows if tokenizer.unknown_id in own or target.count("\n") > written.count("\n") else ()
                )
                # Line breaks, runs of spaces and look-alikes are folded away, and leave no unknown token behind.
                for part in [*dict.fromkeys(target), "  ", END, PAD, UNKNOWN]:
                    if part in target and part not in written and part != " ":
                        self.lacking_in_targets.setdefault(part, rows[0])
        self.has_explanations |= any(record.explanations for record in records)
        self.add_answers(start, records)

    def add_answers(self, start: int, records: Sequence[Record]) -> None:
        answers = ["".join(record.references[:1]) for record in records]
        if self.first_not_a_number is None:
            others = (row for row, answer in enumerate(answers, start) if parse_number(answer) is None)
            self.first_not_a_number = next(others, None)
        self.answers = list(dict.fromkeys([*self.answers, *answers]))[: MAX_LABELS + 1]


def _with_unknown(known: dict[str, int], texts: Mapping[int, str], tokenizer: Tokenizer) -> dict[str, int]:
    """`known`, and each other character of `texts` that the vocabulary lacks, with the first row that holds it."""
    first: dict[str, int] = {}
    for row, text in texts.items():
        first |= dict.fromkeys(sorted(set(text) - first.keys() - known.keys(), key=text.index), row)
    pairs = zip(first.items(), tokenizer.encode(list(first)), strict=True)
    return known | dict(pair for pair, encoding in pairs if tokenizer.unknown_id in encoding.ids)
