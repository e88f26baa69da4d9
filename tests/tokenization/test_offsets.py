"""The offsets that are found for `tokenizers` 1.x are those that 0.x gives."""

import pytest

from spanloom.tokenization.offsets import OffsetFinder
from spanloom.tokenization.tokenizer import Tokenizer
from tests.tokenization.samples import ODD_TEXTS, PLAIN_TEXT, released_tokenizers


def visible(text, offsets):
    """Return the positions that each token covers, without spaces and what SentencePiece turns into one."""
    return [[index for index in range(*bounds) if text[index].strip().strip("\ufffd▁")] for bounds in offsets]


def assert_same_offsets(folder, texts):
    tokenizer = Tokenizer.load(folder)
    find_offsets = OffsetFinder(tokenizer.pipeline(), tokenizer.normalize)
    plain, *others = tokenizer.encode([PLAIN_TEXT, *texts])
    assert find_offsets(PLAIN_TEXT, plain.ids) == plain.offsets
    for text, encoded in zip(texts, others, strict=True):
        assert visible(text, find_offsets(text, encoded.ids)) == visible(text, encoded.offsets), (folder, text)


@pytest.mark.parametrize(
    "kind", ["unigram", "wordpiece", "byte-level BPE", "bytes", "BPE files", "BPE with a space mark"]
)
def test_each_kind_of_tokenizer(kind, tiny_tokenizers):
    assert_same_offsets(tiny_tokenizers[kind], ODD_TEXTS)


@pytest.mark.long
def test_the_released_tokenizers():
    for folder in released_tokenizers().values():
        assert_same_offsets(folder, ODD_TEXTS)


def test_the_bytes_of_a_character_all_point_to_it(tiny_tokenizers):
    tokenizer = Tokenizer.load(tiny_tokenizers["byte fallback"])
    (ids,) = tokenizer.plain_ids(["ж中"])
    offsets = OffsetFinder(tokenizer.pipeline(), tokenizer.normalize)("ж中", ids)
    assert offsets == [(0, 1)] * 3 + [(1, 2)] * 3  # The first token is the mark of a word's start.


def test_a_letter_keeps_the_accent_that_is_composed_with_it(tiny_tokenizers):
    tokenizer = Tokenizer.load(tiny_tokenizers["unigram"])
    (ids,) = tokenizer.plain_ids(["e\u0301"])
    assert OffsetFinder(tokenizer.pipeline(), tokenizer.normalize)("e\u0301", ids)[-1] == (0, 2)
