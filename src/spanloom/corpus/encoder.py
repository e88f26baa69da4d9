"""From documents to ids, with a mark on the last token of each sentence."""

import re
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spanloom.tokenization.tokenizer import Tokenizer

ENDS_SENTENCE = 1 << 31  # the mark: no vocabulary needs that bit
_CLOSING = re.compile(r""".*[.!?؟۔।][)"'”’»]*""")
_UNSPACED_CLOSING = ("。", "！", "？")


class Encoder:
    def __init__(self, tokenizer: Tokenizer, threads: int, finds_sentences: bool = True) -> None:
        """Unless it `finds_sentences`, each line is one."""
        pieces, self._tokenizer, self._finds_sentences = tokenizer.pieces, tokenizer, finds_sentences
        self._encode = _sentencepiece(tokenizer, threads) or tokenizer.plain_ids
        self._ids = {piece: id_ for id_, piece in enumerate(pieces)}
        self._closes = np.array([bool(_CLOSING.fullmatch(piece)) for piece in pieces])
        self._closes_alone = np.array([piece.endswith(_UNSPACED_CLOSING) for piece in pieces])
        self._opens = np.array(
            [own[:1].isalnum() if tokenizer.kind == "bert" else own.startswith(("▁", "Ġ")) for own in pieces]
        )
        # Text that happens to spell a sentinel or an end token must not act as one.
        self._harmless = np.arange(len(pieces), dtype=np.uint32)
        self._harmless[tokenizer.special_ids] = tokenizer.unknown_id

    def __call__(self, texts: Sequence[str], are_pieces: bool) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """The marked ids [T], and where each document ends among them. A line's end is a sentence's end too."""
        lines = [[line for line in text.split("\n") if line] for text in texts]
        if self._tokenizer.is_byte_level:  # Others mark the start of a word by themselves.
            lines = [[own[0], *(f" {line}" for line in own[1:])] for own in lines]
        flat, unknown = list(chain.from_iterable(lines)), self._tokenizer.unknown_id
        encoded = (
            [[self._ids.get(x, unknown) for x in line.split()] for line in flat] if are_pieces else self._encode(flat)
        )
        line_ends = np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        if isinstance(encoded[0], list):
            ids = self._harmless[np.fromiter(chain.from_iterable(encoded), np.int32, line_ends[-1])]
        else:
            ids = self._harmless[np.concatenate(encoded)]
        ends = self._closes_alone[ids] if self._finds_sentences else np.zeros(len(ids), bool)
        if self._finds_sentences:
            closing = np.flatnonzero(self._closes[ids[:-1]])
            ends[closing[self._opens[ids[closing + 1]]]] = True
        ends[line_ends[line_ends > 0] - 1] = True
        ids[ends] |= ENDS_SENTENCE
        return ids, line_ends[np.cumsum([len(own) for own in lines]) - 1]


def _sentencepiece(tokenizer: Tokenizer, threads: int) -> Callable[[list[str]], Sequence[Any]] | None:
    """SentencePiece itself is several times faster. It serves if its file is all that there is to the tokenizer."""
    import sentencepiece

    if tokenizer.sentencepiece is None:
        return None
    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.sentencepiece)
    except (RuntimeError, ValueError):
        return None
    theirs, others = model.id_to_piece(list(range(len(model)))), set(range(len(model), tokenizer.size))
    probe = ["Mixed Case, é ﬁ ２."]
    if (
        theirs != tokenizer.pieces[: len(model)]
        or others - {*tokenizer.sentinel_ids}
        or model.encode(probe) != tokenizer.plain_ids(probe)
    ):
        return None
    encode = getattr(model, "encode_as_numpy", model.encode)  # Older versions give lists only.
    return lambda lines: encode(lines, num_threads=threads)
