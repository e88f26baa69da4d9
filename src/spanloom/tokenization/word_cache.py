"""Tokenizes many texts faster than the tokenizer does, by tokenizing each distinct word once."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import count, islice

import numpy as np

from spanloom.storage.sequences import Sequences
from spanloom.tokenization.tokenizer import Tokenizer

_MAX_WORDS = 250_000  # about 40 MB
_MAX_WORD_LENGTH = 40
_MIN_TEXTS = 64


class WordCache:
    """Gives the ids of `Tokenizer.plain_ids`. A text whose words could affect each other is tokenized whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._unknown_token = tokenizer.special_tokens["unk_token"]
        # A byte-level tokenizer makes the space part of the next word, so a text's first word has other tokens.
        one_word, two_words = tokenizer.plain_ids(["a", "a a"])
        self._keeps_spaces = two_words != 2 * one_word
        self._clear()

    def ids(self, texts: Sequence[str]) -> Sequences:
        if len(texts) < _MIN_TEXTS or not self._tokenizer.splits_at_spaces:
            return Sequences.of(self._tokenizer.plain_ids(list(texts)))
        if len(self._indices) > _MAX_WORDS:
            self._clear()
        printable = [text if text.isprintable() else "" for text in texts]  # The empty word is not independent.
        if self._keeps_spaces:
            words = "\0".join(printable).replace(" ", "\0 ").split("\0")
        else:
            words = " ".join(printable).split(" ")
        word_ends = np.cumsum([text.count(" ") + 1 for text in printable])
        indices = np.fromiter(map(self._indices.__getitem__, words), np.int64, len(words))
        self._tokenize_new_words()
        dependent_rows = np.unique(np.searchsorted(word_ends, np.flatnonzero(~self._is_independent[indices]), "right"))
        whole = self._tokenizer.plain_ids([texts[row] for row in dependent_rows.tolist()])
        return self._ids.take(indices).merge(word_ends).replace(dependent_rows, whole)

    def _clear(self) -> None:
        # A new word gets the next index.
        self._indices: defaultdict[str, int] = defaultdict(count().__next__)
        self._ids = Sequences.of([])
        self._is_independent = np.zeros(0, bool)  # whether a word has the same tokens among any neighbours

    def _tokenize_new_words(self) -> None:
        words = list(islice(reversed(self._indices), len(self._indices) - len(self._ids)))[::-1]
        is_plain = [self._is_plain(word.lstrip(" ")) for word in words]
        ids = Sequences.of(
            self._tokenizer.plain_ids([word * plain for word, plain in zip(words, is_plain, strict=True)])
        )
        is_independent = np.array(is_plain, bool)
        is_independent[ids.rows_with(self._tokenizer.added_ids)] = False  # Such a token may swallow a space beside it.
        self._ids = Sequences.stack([self._ids, ids])
        self._is_independent = np.append(self._is_independent, is_independent)

    def _is_plain(self, word: str) -> bool:
        """Return whether the word is still one word after normalizing, and does not attach to the space before it."""
        if not 0 < len(word) <= _MAX_WORD_LENGTH:
            return False
        if word.isascii() and word.isalpha():
            return True
        normalized = self._tokenizer.normalize(word)
        is_one_word = normalized.split() == [normalized] and "▁" not in normalized and self._unknown_token not in word
        return is_one_word and unicodedata.category(word[0])[0] not in "MC" and word[0] not in "ำຳﾞﾟ🏻🏼🏽🏾🏿"
