"""The dataset for T5's pre-training: windows of a corpus, with spans corrupted."""

import numpy as np

from spanloom.corpus.folder import Corpus
from spanloom.tasks.corpus_settings import SpanCorruptionSettings
from spanloom.tasks.corpus_windows import CorpusExamples
from spanloom.tasks.examples import Example, Ids, example_seed


class SpanCorruptionExamples(CorpusExamples):
    """The examples of one split. Their spans depend only on the row and `noise_seed`, which changes every epoch."""

    def __init__(self, corpus: Corpus, split: str, settings: SpanCorruptionSettings) -> None:
        self._spans = settings.spans
        self._prefix = np.array(corpus.tokenizer.prefix_ids, np.int64)  # Inputs and targets both begin with it.
        raw_length = self._spans.raw_length(settings.input_length - len(self._prefix))
        super().__init__(corpus, split, raw_length, settings.documents == "joined")
        # The input and target lengths, indexed by the length of a window.
        lengths = [(0, 0), (0, 0), *map(self._spans.lengths, range(2, raw_length + 1))]
        self._lengths = np.array(lengths) + len(self._prefix)
        self._sentinels = np.array(corpus.tokenizer.span_sentinel_ids)

    @property
    def longest(self) -> tuple[int, int]:
        """The maximum lengths of an input and of a target."""
        return int(self._lengths[:, 0].max()), int(self._lengths[:, 1].max())

    def input_lengths(self, rows: Ids, noise_seeds: Ids) -> Ids:
        sizes = [end - start for _, start, end in map(self._windows.locate, rows.tolist())]
        return np.take(self._lengths[:, 0], np.array(sizes, np.int64))

    def example(self, row: int, noise_seed: int) -> Example:
        shard, start, end = self._windows.locate(row)
        ids = self._corpus.tokens(shard)[start:end].astype(np.int64)
        pair = self._spans.corrupt(ids, example_seed(noise_seed, row), self._sentinels, self._corpus.tokenizer.end_id)
        return Example(np.concatenate([self._prefix, pair.input]), np.concatenate([self._prefix, pair.target]))
