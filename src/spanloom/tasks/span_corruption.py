"""Span-corrupted examples, drawn from a corpus."""

import numpy as np

from spanloom.corpus.folder import Corpus
from spanloom.tasks.corpus_settings import SpanSettings
from spanloom.tasks.corpus_windows import Apart, Joined, Pieces
from spanloom.tasks.examples import Example, Ids, row_key


class SpanCorruptionExamples:
    """The pieces of one split, each with the noise of its row, its epoch and the seed."""

    def __init__(self, corpus: Corpus, split: str, settings: SpanSettings) -> None:
        self._corpus, self._spans = corpus, settings.spans
        self.raw_length = self._spans.raw_length(settings.input_length)
        self._pieces: Pieces = (Joined if settings.documents == "joined" else Apart)(corpus, split, self.raw_length)
        self._lengths = np.array([(0, 0), (0, 0), *map(self._spans.lengths, range(2, self.raw_length + 1))])
        self._sentinels = np.array(corpus.tokenizer.sentinel_ids[::-1])
        self.tokens = sum(len(stretch.tokens) for stretch in corpus.stretches(split))

    def __len__(self) -> int:
        return len(self._pieces)

    @property
    def longest(self) -> tuple[int, int]:
        return int(self._lengths[:, 0].max()), int(self._lengths[:, 1].max())

    def input_lengths(self, rows: Ids, noise: Ids) -> Ids:
        sizes = [end - start for _, start, end in map(self._pieces.place, rows.tolist())]
        return np.take(self._lengths[:, 0], np.array(sizes, np.int64))

    def example(self, row: int, noise: int) -> Example:
        shard, start, end = self._pieces.place(row)
        piece = self._corpus.tokens(shard)[start:end].astype(np.int64)
        return self._spans.corrupt(piece, row_key(noise, row), self._sentinels, self._corpus.tokenizer.end_id)
