"""The dataset for BERT's pre-training (Devlin et al., 2019): masked LM, with optional next sentence prediction."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.corpus.folder import Corpus
from spanloom.tasks.corpus_settings import MaskedLmSettings
from spanloom.tasks.corpus_windows import CorpusExamples
from spanloom.tasks.examples import MASKED_LM, NEXT_SENTENCE, Example, HeadTargets, Ids, example_seed, random_uint64

_MASK_PROB = 0.8
_KEEP_PROB = 0.1  # The tokens to predict that are neither masked nor kept are replaced with random ones.
_MAX_TRIES = 10  # to find a different document for a random second segment


class Segment(NamedTuple):
    """A range of tokens in one shard of the corpus."""

    shard: int
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    def crop(self, size: int, draw: float) -> "Segment":
        """Return `size` consecutive tokens of this segment, at the offset that `draw`, in [0, 1), selects."""
        start = self.start + int(draw * (self.size - size + 1))
        return Segment(self.shard, start, start + size)


class MaskedLmExamples(CorpusExamples):
    """The examples of one split. Example i comes from window i of the corpus, aligned to sentence boundaries.

    Its random choices depend only on its row and `noise_seed`, which changes every epoch.
    """

    def __init__(self, corpus: Corpus, split: str, settings: MaskedLmSettings) -> None:
        tokenizer = corpus.tokenizer
        self._settings = settings
        self._num_special = 2 + (len(tokenizer.separator_ids) if settings.next_sentence else 0)
        super().__init__(corpus, split, settings.input_length - self._num_special, settings.documents == "joined")
        self._begins_word = np.array(tokenizer.begins_word) | (not settings.whole_word)
        self._regular_ids = np.setdiff1d(np.arange(tokenizer.size), tokenizer.special_ids)

    @property
    def longest(self) -> tuple[int, int]:
        """The maximum length of an input, and the maximum number of tokens to predict."""
        return self._settings.input_length, self._num_predictions(self._settings.input_length)

    def input_lengths(self, rows: Ids, noise_seeds: Ids) -> Ids:
        seeds = map(example_seed, noise_seeds.tolist(), rows.tolist())
        sizes = [sum(segment.size for segment in segments) for segments, _ in map(self.segments, rows.tolist(), seeds)]
        return np.array(sizes, np.int64) + self._num_special

    def example(self, row: int, noise_seed: int) -> Example:
        tokenizer = self._corpus.tokenizer
        seed = example_seed(noise_seed, row)
        segments, is_random_next = self.segments(row, seed)
        texts = [self._corpus.tokens(shard)[start:end] for shard, start, end in segments]
        is_pair = len(texts) == 2
        body: list[Any] = [texts[0], tokenizer.separator_ids, texts[1]] if is_pair else texts
        ids = np.concatenate([[tokenizer.start_id], *body, [tokenizer.end_id]], dtype=np.int64)
        order_draws, action_draws, token_draws = _uniform(seed ^ 1, 3 * len(ids)).reshape(3, -1)
        positions = self._choose_positions(ids, order_draws)
        targets = {MASKED_LM: HeadTargets(positions, ids[positions])}
        if is_pair:
            targets[NEXT_SENTENCE] = HeadTargets(np.zeros(1, np.int64), np.array([is_random_next], np.int64))
        random_ids = self._regular_ids[(token_draws[positions] * len(self._regular_ids)).astype(int)]
        unmasked_ids = np.where(action_draws[positions] < _MASK_PROB + _KEEP_PROB, ids[positions], random_ids)
        ids[positions] = np.where(action_draws[positions] < _MASK_PROB, tokenizer.mask_id, unmasked_ids)
        return Example(ids, head_targets=targets, second_length=len(texts[1]) + 1 if is_pair else 0)

    def segments(self, row: int, seed: int) -> tuple[list[Segment], bool]:
        """Return an example's one or two segments, and whether the second is from a random document."""
        short_draw, length_draw, split_draw, next_draw, *draws = _uniform(seed, 6 + _MAX_TRIES).tolist()
        first_crop_draw, second_crop_draw, *document_draws = draws
        shard, start, end = self._windows.locate(row)
        max_size = self.raw_length
        target_size = 2 + int(length_draw * (max_size - 1)) if short_draw < self._settings.short_seq_prob else max_size
        if self._settings.documents == "joined":
            return [Segment(shard, start, min(end, start + target_size))], False
        bounds = self._sentence_bounds(shard, start, target_size, 2 if self._settings.next_sentence else 1)
        if not self._settings.next_sentence:
            return [Segment(shard, bounds[0], min(bounds[-1], bounds[0] + max_size))], False

        # A lone sentence is split in two. Google's code always pairs it with a random one, which skews the labels.
        is_one_sentence = len(bounds) == 2
        split_points = range(bounds[0] + 1, bounds[1]) if is_one_sentence else bounds[1:-1]
        middle = split_points[int(split_draw * len(split_points))]
        first, second = Segment(shard, bounds[0], middle), Segment(shard, middle, bounds[-1])
        is_random_next = next_draw < 0.5
        if is_random_next:
            size = second.size if is_one_sentence else target_size - first.size
            second = self._random_segment(first, size, document_draws, whole_sentences=not is_one_sentence)
        # Truncate the longer segment first, and the second one on a tie.
        first = first.crop(min(first.size, max(max_size - second.size, (max_size + 1) // 2)), first_crop_draw)
        second = second.crop(min(second.size, max_size - first.size), second_crop_draw)
        return [first, second], is_random_next

    def _sentence_bounds(self, shard: int, position: int, size: int, min_sentences: int) -> list[int]:
        """Return the bounds of enough sentences from `position` on to cover `size` tokens, within one document."""
        ends = self._corpus.sentence_ends(shard)
        first = int(ends.searchsorted(position, side="right"))
        start = int(ends[first - 1]) if first else 0
        if position - start >= self.raw_length:  # In a sentence that spans several windows, start in the middle.
            start = position
        if ends[first] > start + 2 * self.raw_length:
            return [start, start + self.raw_length]
        last = max(first + min_sentences - 1, int(ends.searchsorted(start + size)))
        document = self._document_at(shard, position)
        bounds = [start, *(end for end in ends[first : last + 1].tolist() if end <= document.end)]
        return [*bounds[:-1], min(bounds[-1], bounds[-2] + 2 * self.raw_length)]

    def _document_at(self, shard: int, position: int) -> Segment:
        ends = self._corpus.document_ends(shard)
        index = int(ends.searchsorted(position, side="right"))
        return Segment(shard, int(ends[index - 1]) if index else 0, int(ends[index]))

    def _random_segment(self, first: Segment, size: int, draws: list[float], whole_sentences: bool) -> Segment:
        """Return about `size` tokens from a document other than that of `first`, in the same split and fraction."""
        excluded = self._document_at(first.shard, first.start)
        for draw in draws:
            row, offset_draw = divmod(draw * len(self), 1)
            shard, start, end = self._windows.locate(int(row))
            if shard != excluded.shard or not excluded.start <= start < excluded.end:
                break
        position = start + int(offset_draw * (end - start))
        if whole_sentences:
            bounds = self._sentence_bounds(shard, position, size, 1)
            return Segment(shard, bounds[0], bounds[-1])
        document = self._document_at(shard, position)
        start = max(document.start, min(position, document.end - size))
        return Segment(shard, start, min(start + size, document.end))

    def _num_predictions(self, length: int) -> int:
        return min(self._settings.max_predictions or length, max(1, round(length * self._settings.masked_lm_prob)))

    def _choose_positions(self, ids: Ids, draws: NDArray[np.float64]) -> Ids:
        """Return the positions to predict: whole words, in the order of their `draws`, as many as fit the limit."""
        is_text = (ids != self._corpus.tokenizer.start_id) & (ids != self._corpus.tokenizer.end_id)
        bounds = np.flatnonzero(self._begins_word[ids] | ~is_text | ~np.roll(is_text, 1))
        starts = bounds[:-1][is_text[bounds[:-1]]]
        ends = bounds[1:][is_text[bounds[:-1]]]
        order = np.argsort(draws[starts])
        words = list(map(range, starts[order].tolist(), ends[order].tolist()))
        limit = self._num_predictions(len(ids))
        positions: list[int] = []
        for word in words:
            if len(positions) + len(word) <= limit:
                positions += word
                if len(positions) == limit:
                    break
        return np.array(sorted(positions or words[0][:limit]))  # If no word fits, part of one is better than nothing.


def _uniform(seed: int, count: int) -> NDArray[np.float64]:
    """Return `count` random numbers that are uniform in [0, 1)."""
    return (random_uint64(seed, count) >> np.uint64(24)).astype(np.float64) / 2**40
