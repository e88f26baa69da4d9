"""Tokenizes many texts faster than the tokenizer does, by tokenizing each distinct word once."""

import unicodedata
from collections.abc import Sequence
from itertools import chain

from spanloom.tokenization.tokenizer import Tokenizer

_MAX_WORDS = 200_000  # about 40 MB
_MAX_WORD_LENGTH = 40


class WordCache:
    """Gives the ids of `Tokenizer.plain_ids`. A text whose words could affect each other is tokenized whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # By word, with the space before it. None marks a word whose tokens may depend on its neighbours.
        self._ids: dict[str, list[int] | None] = {}
        self._unknown_token = tokenizer.special_tokens["unk_token"]
        self._prefix_length = len(tokenizer.plain_ids(["a"])[0])

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        split_texts = [text.replace(" ", "\0 ").split("\0") if text.isprintable() else [""] for text in texts]
        if len(self._ids) > _MAX_WORDS:
            self._ids.clear()
        new_words = set(chain.from_iterable(split_texts)).difference(self._ids)
        if 2 * len(new_words) > sum(map(len, split_texts)) or not self._tokenizer.splits_at_spaces:
            return self._tokenizer.plain_ids(list(texts))
        self._add(new_words)
        results: list[list[int]] = []
        remaining = []
        for words in split_texts:
            ids: list[int] = []
            for word_ids in map(self._ids.__getitem__, words):
                if word_ids is None:
                    remaining.append(len(results))
                    break
                ids += word_ids
            results.append(ids)
        for row, ids in zip(remaining, self._tokenizer.plain_ids([texts[row] for row in remaining]), strict=True):
            results[row] = ids
        return results

    def _add(self, words: set[str]) -> None:
        self._ids |= dict.fromkeys(words)
        plain = [word for word in words if self._is_plain(word.lstrip(" "))]
        # A word that is not the first of its text is tokenized after another, as some tokenizers mark the first.
        encoded = self._tokenizer.plain_ids([f"a{word}" if word[0] == " " else word for word in plain])
        for word, ids in zip(plain, encoded, strict=True):
            if self._tokenizer.added_ids.isdisjoint(ids):  # An added token may swallow the space beside it.
                self._ids[word] = ids[self._prefix_length :] if word[0] == " " else ids

    def _is_plain(self, word: str) -> bool:
        """Return whether the word is still one word after normalizing, and does not attach to the space before it."""
        if not 0 < len(word) <= _MAX_WORD_LENGTH:
            return False
        normalized = self._tokenizer.normalize(word)
        is_one_word = normalized.split() == [normalized] and "▁" not in normalized and self._unknown_token not in word
        return is_one_word and unicodedata.category(word[0])[0] not in "MC" and word[0] not in "ำຳﾞﾟ🏻🏼🏽🏾🏿"
