"""Turns documents into token ids, and flags the last token of each sentence."""

import re
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spanloom.tokenization.tokenizer import Tokenizer

SENTENCE_END_FLAG = 1 << 31  # No vocabulary needs this bit of an id.
_SENTENCE_FINAL = re.compile(r""".*[.!?؟۔।][)"'”’»]*""")


class DocumentEncoder:
    def __init__(self, tokenizer: Tokenizer, threads: int, find_sentences: bool) -> None:
        """The end of a line always ends a sentence. With `find_sentences`, so does final punctuation within it."""
        self.tokenizer = tokenizer
        self._find_sentences = find_sentences
        self._encode = _sentencepiece_encoder(tokenizer, threads) or tokenizer.plain_ids
        pieces = tokenizer.pieces
        self._piece_ids = {piece: id_ for id_, piece in enumerate(pieces)}
        # These arrays are indexed by token id. CJK punctuation ends a sentence even if no new word follows it.
        self._is_final = np.array([bool(_SENTENCE_FINAL.fullmatch(piece)) for piece in pieces])
        self._is_cjk_final = np.array([piece.endswith(("。", "！", "？")) for piece in pieces])
        self._starts_word = np.array(
            [piece[:1].isalnum() if tokenizer.is_wordpiece else piece.startswith(("▁", "Ġ")) for piece in pieces]
        )
        # Text that happens to spell a sentinel or an end token must not act as one.
        self._safe_ids = np.arange(len(pieces), dtype=np.uint32)
        self._safe_ids[tokenizer.special_ids] = tokenizer.unknown_id

    def __call__(self, texts: Sequence[str], is_tokenized: bool) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """Return the flagged ids of all `texts`, concatenated, and the offset at which each text ends."""
        documents = [[line for line in text.split("\n") if line] for text in texts]
        if self.tokenizer.is_byte_level:  # Other tokenizers mark the start of a word without a leading space.
            documents = [[first, *(f" {line}" for line in rest)] for first, *rest in documents]
        encoded = (self._look_up_pieces if is_tokenized else self._encode)(list(chain.from_iterable(documents)))
        line_ends = np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        if isinstance(encoded[0], list):
            ids = self._safe_ids[np.fromiter(chain.from_iterable(encoded), np.int32, line_ends[-1])]
        else:
            ids = self._safe_ids[np.concatenate(encoded)]
        ends_sentence = np.zeros(len(ids), bool)
        if self._find_sentences:
            ends_sentence = self._is_cjk_final[ids]
            candidates = np.flatnonzero(self._is_final[ids[:-1]])
            ends_sentence[candidates[self._starts_word[ids[candidates + 1]]]] = True
        ends_sentence[line_ends[line_ends > 0] - 1] = True
        ids[ends_sentence] |= SENTENCE_END_FLAG
        return ids, line_ends[np.cumsum([len(lines) for lines in documents]) - 1]

    def _look_up_pieces(self, lines: list[str]) -> Sequence[Any]:
        return [[self._piece_ids.get(piece, self.tokenizer.unknown_id) for piece in line.split()] for line in lines]


def _sentencepiece_encoder(tokenizer: Tokenizer, threads: int) -> Callable[[list[str]], Sequence[Any]] | None:
    """Return SentencePiece's own encoder, which is several times faster, if it gives the same ids as `tokenizer`."""
    import sentencepiece

    if tokenizer.sentencepiece is None:
        return None
    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.sentencepiece)
    except (RuntimeError, ValueError):
        return None
    has_same_pieces = model.id_to_piece(list(range(len(model)))) == tokenizer.pieces[: len(model)]
    added_ids = set(range(len(model), tokenizer.size)) - set(tokenizer.sentinel_ids)
    probe = ["Mixed Case, é ﬁ ２."]
    if not has_same_pieces or added_ids or model.encode(probe) != tokenizer.plain_ids(probe):
        return None
    encode = getattr(model, "encode_as_numpy", model.encode)  # Older versions only return lists.
    return lambda lines: encode(lines, num_threads=threads)
