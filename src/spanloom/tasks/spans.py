"""Span corruption (Raffel et al., 2020). All of its lengths are derived here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spanloom.tasks.examples import Example, Ids, random_words


@dataclass(frozen=True)
class SpanCorruption:
    density: float = 0.15
    mean_length: float = 3.0

    def counts(self, tokens: int) -> tuple[int, int]:
        """The noise tokens and the spans in a piece of 2 or more `tokens`. Halves round to even, as in T5."""
        noise = min(max(round(tokens * self.density), 1), tokens - 1)
        return noise, min(max(round(noise / self.mean_length), 1), noise, tokens - noise)

    def lengths(self, tokens: int) -> tuple[int, int]:
        """Of the input and of the target."""
        noise, spans = self.counts(tokens)
        return tokens - noise + spans + 1, noise + spans + 1

    def raw_length(self, input_length: int) -> int:
        """The longest piece whose input fits. No shorter one has a longer input."""
        tokens = 2
        while self.lengths(tokens + 1)[0] <= input_length:
            tokens += 1
        return tokens

    def corrupt(self, piece: Ids, key: int, sentinels: Sequence[int] | Ids, end: int) -> Example:
        """Kept text and noise take turns, kept text first. A span leaves a sentinel, and follows it in the target."""
        noise, spans = self.counts(len(piece))
        words = random_words(key, len(piece))
        kept, hidden = _bounds(words[noise:], spans), _bounds(words[:noise], spans)
        tokens, source, target = piece.tolist(), list[int](), list[int]()
        for span in range(spans):  # Lists, since NumPy's calls cost more than such short slices do.
            start, middle = kept[span] + hidden[span], kept[span + 1] + hidden[span]
            source += (*tokens[start:middle], sentinels[span])
            target += (sentinels[span], *tokens[middle : kept[span + 1] + hidden[span + 1]])
        return Example(np.array([*source, end], np.int64), np.array([*target, end], np.int64))


def _bounds(words: NDArray[np.uint64], parts: int) -> list[int]:
    """Of `parts` non-empty parts of as many things as there are `words`. All divisions are equally likely."""
    return [0, *sorted((words[1:].argsort()[: parts - 1] + 1).tolist()), len(words)]
