"""What tokenizing texts for an encoder gives: its inputs, and the characters behind each position that a head reads."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from spanloom.storage.sequences import Ids, Sequences


class EncoderInput(NamedTuple):
    """One sequence for an encoder: a text, a pair of texts, or a window of either."""

    ids: list[int]
    second_length: int  # how many of the ids belong to the second text of a pair
    positions: list[int]  # the tokens that the head reads
    length: int  # the token count of the whole text, before truncation


class Encoding(NamedTuple):
    """The N positions that a head reads in one text, window after window. It is empty for a head of whole texts."""

    text: str = ""  # the cell that the offsets point into
    offsets: Ids = np.zeros((0, 2), np.int64)  # [N, 2] start and end; both are 0 for a token that is not of `text`
    window_sizes: Sequence[int] = ()  # the number of positions in each window

    def windows(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise([0, *np.cumsum(self.window_sizes).tolist()])]


WHOLE_TEXT = Encoding()


class EncoderInputs(NamedTuple):
    """The inputs of some texts, with an array for each field of `EncoderInput`."""

    ids: Sequences
    second_lengths: Ids
    positions: Sequences
    lengths: Ids
    text_ends: Ids  # for each text, the index after its last input
    encodings: Sequence[Encoding] | None = None  # for each text; None if the head reads only the first token

    @classmethod
    def of(cls, by_text: Sequence[Sequence[EncoderInput]], encodings: Sequence[Encoding]) -> "EncoderInputs":
        inputs = list(chain.from_iterable(by_text))
        return cls(
            Sequences.of(row.ids for row in inputs),
            np.array([row.second_length for row in inputs], np.int64),
            Sequences.of(row.positions for row in inputs),
            np.array([row.length for row in inputs], np.int64),
            np.cumsum(list(map(len, by_text)), dtype=np.int64),
            encodings,
        )

    def by_text(self) -> list[list[EncoderInput]]:
        columns = self.ids.as_lists(), self.second_lengths.tolist(), self.positions.as_lists(), self.lengths.tolist()
        inputs = list(map(EncoderInput, *columns))
        return [inputs[start:end] for start, end in pairwise([0, *self.text_ends.tolist()])]
