"""Masked-LM examples (Devlin et al., 2019). Example i comes from window i of a corpus, snapped to sentences."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.corpus.folder import Corpus
from spanloom.tasks.corpus_settings import MaskedSettings
from spanloom.tasks.corpus_windows import Apart, Joined, Pieces
from spanloom.tasks.examples import MASKED_LM, NEXT_SENTENCE, Example, HeadTargets, Ids, random_words, row_key

_MASKED, _KEPT = 0.8, 0.1  # of the chosen tokens; the rest become random ones
_TRIES = 10  # to find another document
_FIRST = np.zeros(1, np.int64)


class Segment(NamedTuple):
    shard: int
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    def cut(self, size: int, draw: float) -> "Segment":
        """Down to `size`. The `draw` decides how much goes from the front."""
        start = self.start + int(draw * (self.size - size + 1))
        return Segment(self.shard, start, start + size)


class MaskedLmExamples:
    """The windows of one split, each with the noise of its row, its epoch and the seed."""

    def __init__(self, corpus: Corpus, split: str, settings: MaskedSettings) -> None:
        self._corpus, self._settings, tokenizer = corpus, settings, corpus.tokenizer
        self._specials = 2 + len(tokenizer.separator_ids) * bool(settings.next_sentence)
        self.raw_length = settings.input_length - self._specials
        self._pieces: Pieces = (Joined if settings.documents == "joined" else Apart)(corpus, split, self.raw_length)
        self._begins_word = np.array(tokenizer.begins_word) | (not settings.whole_word)
        self._ordinary = np.setdiff1d(np.arange(tokenizer.size), tokenizer.special_ids)
        self.tokens = sum(len(stretch.tokens) for stretch in corpus.stretches(split))

    def __len__(self) -> int:
        return len(self._pieces)

    @property
    def longest(self) -> tuple[int, int]:
        return self._settings.input_length, self._predictions(self._settings.input_length)

    def input_lengths(self, rows: Ids, noise: Ids) -> Ids:
        keys = map(row_key, noise.tolist(), rows.tolist())
        sizes = [
            sum(own.size for own in self.segments(row, key)[0]) for row, key in zip(rows.tolist(), keys, strict=True)
        ]
        return np.array(sizes, np.int64) + self._specials

    def example(self, row: int, noise: int) -> Example:
        key, tokenizer = row_key(noise, row), self._corpus.tokenizer
        segments, is_random = self.segments(row, key)
        first, *second = (self._corpus.tokens(own.shard)[own.start : own.end] for own in segments)
        parts: list[Any] = [
            [tokenizer.start_id],
            first,
            *([tokenizer.separator_ids, *second] if second else []),
            [tokenizer.end_id],
        ]
        ids = np.concatenate(parts, dtype=np.int64)
        order, fate, stand_in = _shares(key ^ 1, 3 * len(ids)).reshape(3, -1)
        positions = self._chosen(ids, order)
        picks = {MASKED_LM: HeadTargets(positions, ids[positions])}
        if second:
            picks[NEXT_SENTENCE] = HeadTargets(_FIRST, np.array([is_random], np.int64))
        fate, random_ids = fate[positions], self._ordinary[(stand_in[positions] * len(self._ordinary)).astype(int)]
        changed = np.where(fate < _MASKED + _KEPT, ids[positions], random_ids)
        ids[positions] = np.where(fate < _MASKED, tokenizer.mask_id, changed)
        return Example(ids, head_targets=picks, second_length=len(second[0]) + 1 if second else 0)

    def segments(self, row: int, key: int) -> tuple[list[Segment], bool]:
        """One, or two and whether the second is from elsewhere."""
        short, length, split, elsewhere, *rest = _shares(key, 6 + _TRIES).tolist()
        budget, (shard, start, end) = self.raw_length, self._pieces.place(row)
        wanted = 2 + int(length * (budget - 1)) if short < self._settings.short_seq_prob else budget
        if self._settings.documents == "joined":
            return [Segment(shard, start, min(end, start + wanted))], False
        bounds = self._sentences(shard, start, wanted, 2 if self._settings.next_sentence else 1)
        if not self._settings.next_sentence:
            return [Segment(shard, bounds[0], min(bounds[-1], bounds[0] + budget))], False

        # A single sentence is parted in its middle. Google always gives it a random second, which tips the balance.
        is_single = len(bounds) == 2
        cuts = range(bounds[0] + 1, bounds[1]) if is_single else bounds[1:-1]
        middle = cuts[int(split * len(cuts))]
        first, second = Segment(shard, bounds[0], middle), Segment(shard, middle, bounds[-1])
        if is_random := elsewhere < 0.5:
            second = self._elsewhere(first, second.size if is_single else wanted - first.size, is_single, rest[2:])
        # The longer one is shortened first, and the second of two equals.
        size = min(first.size, max(budget - second.size, (budget + 1) // 2))
        return [first.cut(size, rest[0]), second.cut(min(second.size, budget - size), rest[1])], is_random

    def _sentences(self, shard: int, at: int, tokens: int, fewest: int) -> list[int]:
        """The bounds of the sentence with token `at`, and of those that follow until there are so many `tokens`."""
        ends, document = self._corpus.sentence_ends(shard), self._document(shard, at)
        first = int(ends.searchsorted(at, side="right"))
        start = int(ends[first - 1]) if first else 0
        if at - start >= self.raw_length:  # A sentence of several windows is entered in the middle.
            start = at
        if ends[first] > start + 2 * self.raw_length:
            return [start, start + self.raw_length]
        last = max(first + fewest - 1, int(ends.searchsorted(start + tokens)))
        bounds = [start, *(end for end in ends[first : last + 1].tolist() if end <= document.end)]
        return [*bounds[:-1], min(bounds[-1], bounds[-2] + 2 * self.raw_length)]

    def _document(self, shard: int, at: int) -> Segment:
        ends = self._corpus.document_ends(shard)
        number = int(ends.searchsorted(at, side="right"))
        return Segment(shard, int(ends[number - 1]) if number else 0, int(ends[number]))

    def _elsewhere(self, first: Segment, tokens: int, anywhere: bool, shares: list[float]) -> Segment:
        """From another document of the same split and fraction: whole sentences, unless it may begin `anywhere`."""
        own = self._document(first.shard, first.start)
        for share in shares:
            row, within = divmod(share * len(self), 1)
            shard, start, end = self._pieces.place(int(row))
            if shard != own.shard or not own.start <= start < own.end:
                break
        at = start + int(within * (end - start))
        if anywhere:
            document = self._document(shard, at)
            return Segment(
                shard, at := max(document.start, min(at, document.end - tokens)), min(at + tokens, document.end)
            )
        bounds = self._sentences(shard, at, tokens, 1)
        return Segment(shard, bounds[0], bounds[-1])

    def _predictions(self, length: int) -> int:
        return min(self._settings.max_predictions or length, max(1, round(length * self._settings.masked_lm_prob)))

    def _chosen(self, ids: Ids, order: NDArray[np.float64]) -> Ids:
        """Whole words, in the random `order` [T], as long as they fit into the number of predictions."""
        is_text = (ids != self._corpus.tokenizer.start_id) & (ids != self._corpus.tokenizer.end_id)
        bounds = np.flatnonzero(self._begins_word[ids] | ~is_text | ~np.roll(is_text, 1))
        starts, ends = bounds[:-1][is_text[bounds[:-1]]], bounds[1:][is_text[bounds[:-1]]]
        shuffled = np.argsort(order[starts])
        words, room = list(map(range, starts[shuffled].tolist(), ends[shuffled].tolist())), self._predictions(len(ids))
        chosen = list[int]()
        for word in words:
            if len(chosen) + len(word) <= room:
                chosen += word
                if len(chosen) == room:
                    break
        return np.array(sorted(chosen or words[0][:room]))  # Part of a word is better than nothing to learn from.


def _shares(key: int, count: int) -> NDArray[np.float64]:
    """Uniform from 0 to below 1."""
    return (random_words(key, count) >> np.uint64(24)).astype(np.float64) / 2**40
