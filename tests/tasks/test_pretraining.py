from collections import Counter

import numpy as np
import pytest

from spanloom.batching.order import DataOrder
from spanloom.corpus.folder import Corpus
from spanloom.tasks import corpus_windows
from spanloom.tasks.corpus_settings import SpanCorruptionSettings
from spanloom.tasks.span_corruption import SpanCorruptionExamples
from spanloom.tasks.spans import SpanCorruption

SENTINELS = np.arange(-1, -200, -1)


def reconstruct(example, is_sentinel):
    """Rebuild the original tokens from an input and its target, following the documented format."""
    spans = {}
    for id_ in example.target[:-1].tolist():
        if is_sentinel(id_):
            span = spans[id_] = []
        else:
            span.append(id_)
    return [x for id_ in example.input[:-1].tolist() for x in (spans.pop(id_) if is_sentinel(id_) else [id_])]


@pytest.mark.parametrize("density", [0.15, 0.5])
def test_input_and_target_merge_back_into_the_original_at_every_length(density):
    spans = SpanCorruption(density)
    for length in range(2, 601):
        example = spans.corrupt(np.arange(2, length + 2), length, SENTINELS, 1)
        assert reconstruct(example, lambda id_: id_ < 0) == list(range(2, length + 2))
        assert (len(example.input), len(example.target)) == spans.lengths(length)
        sentinels = example.input[example.input < 0].tolist()
        assert sentinels == example.target[example.target < 0].tolist() == SENTINELS[: len(sentinels)].tolist()
        assert (example.input[0], example.input[-2:].tolist(), example.target[-1]) == (2, [sentinels[-1], 1], 1)
        assert not any(((ids[1:] < 0) & (ids[:-1] < 0)).any() for ids in (example.input, example.target))


@pytest.mark.parametrize(
    ("spans", "length", "raw", "target"),
    [
        (SpanCorruption(), 64, 70, 14),
        (SpanCorruption(), 128, 141, 29),
        (SpanCorruption(), 256, 284, 58),
        (SpanCorruption(), 512, 568, 114),
        (SpanCorruption(), 1024, 1137, 229),
        (SpanCorruption(0.2, 2), 64, 70, 22),
    ],
)
def test_lengths_match_those_of_t5(spans, length, raw, target):
    assert (spans.raw_length(length), spans.lengths(raw)) == (raw, (length, target))


def test_every_partition_is_equally_likely():
    counts = Counter(
        tuple(SpanCorruption(0.4, 2).corrupt(np.arange(2, 12), key, SENTINELS, 1).input) for key in range(3000)
    )
    assert len(counts) == 5 * 3 and 150 < min(counts.values()) < max(counts.values()) < 250


@pytest.mark.parametrize("documents", ["joined", "apart"])
def test_an_epoch_holds_the_text_once(corpus, documents, monkeypatch):
    monkeypatch.setattr(corpus_windows, "_BLOCK_SIZE", 7)
    monkeypatch.setattr(corpus_windows, "_BLOCKS_PER_CHUNK", 5)
    opened = Corpus(corpus)
    data = SpanCorruptionExamples(
        opened, "train", SpanCorruptionSettings(corpus="", input_length=16, documents=documents)
    )
    (stretch,) = opened.ranges("train")
    size = data.raw_length
    ends = opened.document_ends(0)[stretch.documents].tolist() if documents == "apart" else [stretch.tokens.stop]
    texts = [
        opened.tokens(0)[start:end].tolist() for start, end in zip([stretch.tokens.start, *ends], ends, strict=False)
    ]
    expected = [text[start : start + size] for text in texts for start in range(0, len(text) - 1, size)]
    examples = [data.example(row, 0) for row in range(len(data))]
    assert [reconstruct(example, opened.tokenizer.sentinel_ids.__contains__) for example in examples] == expected
    assert data.input_lengths(np.arange(len(data)), None).tolist() == [len(example.input) for example in examples]
    assert examples[0].target[0] == opened.tokenizer.pieces.index("<extra_id_0>")


def test_masks_follow_the_seed_and_the_epoch_and_a_late_batch_reads_only_its_rows(corpus, monkeypatch):
    data = SpanCorruptionExamples(Corpus(corpus), "train", SpanCorruptionSettings(corpus="", input_length=100))

    def epoch(number, seed=0):
        examples = DataOrder({"t": data}, {"t": 1}, seed).examples(number * len(data), len(data))
        return {tuple(example.input) for example in examples}

    assert epoch(0) == epoch(0) and len(epoch(0) & epoch(1)) <= 1 and len(epoch(0) & epoch(0, seed=1)) <= 1
    reads = []
    tokens = Corpus.tokens
    monkeypatch.setattr(Corpus, "tokens", lambda self, shard: reads.append(shard) or tokens(self, shard))
    assert len(DataOrder({"t": data}, {"t": 1}, 0).examples(10**12, 8)) == len(reads) == 8
