"""From text to what an encoder takes: ids between its special tokens, and where each word begins."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding

from spanloom.readers.rows import word_spans
from spanloom.tasks.settings import Prompt
from spanloom.tasks.template import Text
from spanloom.tasks.truncation import indices_to_keep
from spanloom.tokenization.tokenizer import Tokenizer


class EncoderInput(NamedTuple):
    ids: list[int]
    second_length: int  # how many of them belong to the second text
    positions: list[int]  # of the tokens that the head looks at: the first, or the first piece of each word
    length: int  # before any cut


def encode_for_encoder(texts: Sequence[Text], prompt: Prompt, tokenizer: Tokenizer) -> list[list[EncoderInput]]:
    """One for each text. Words that are to be tagged can't be cut away, so too many of them give several."""
    if prompt.output.per_word:
        # Words of the template's own would have no tags, and are left out.
        strings = [text.string[text.spans[0].start : text.spans[0].end] for text in texts]
        pairs = zip(strings, tokenizer.encode(strings), strict=True)
        return [list(_windows(_words(*pair, tokenizer), prompt.input_length, tokenizer)) for pair in pairs]
    firsts = tokenizer.encode(
        [text.string[: text.second_start - 1] if text.second_start else text.string for text in texts]
    )
    seconds = tokenizer.encode([text.string[text.second_start :] if text.second_start else "" for text in texts])
    return [[_pair(*each, prompt, tokenizer)] for each in zip(texts, firsts, seconds, strict=True)]


def _pair(text: Text, first: Encoding, second: Encoding, prompt: Prompt, tokenizer: Tokenizer) -> EncoderInput:
    between = tokenizer.separator_ids if text.second_start else []
    a, b, room = first.ids, second.ids, max(0, prompt.input_length - 2 - len(between))
    length = len(a) + len(b) + 2 + len(between)
    if len(a) + len(b) > room:
        ends = [end for _, end in first.offsets] + [text.second_start + end for _, end in second.offsets]
        kept = indices_to_keep(ends, text.spans, room, prompt.truncate)
        a, b = [a[at] for at in kept if at < len(a)], [b[at - len(a)] for at in kept if at >= len(a)]
    return EncoderInput(
        [tokenizer.start_id, *a, *between, *b, tokenizer.end_id], len(b) + 1 if between else 0, [0], length
    )


def _words(text: str, encoding: Encoding, tokenizer: Tokenizer) -> list[list[int]]:
    """The ids of each word. One of which the normalizer leaves nothing is unknown."""
    ends = [end for _, end in word_spans(text)]
    words: list[list[int]] = [[] for _ in ends]
    owners = np.searchsorted(ends, [end for _, end in encoding.offsets]).tolist()
    for id_, owner in zip(encoding.ids if words else (), owners, strict=False):
        words[min(owner, len(words) - 1)].append(id_)
    return [ids or [tokenizer.unknown_id] for ids in words]


def _windows(words: list[list[int]], limit: int, tokenizer: Tokenizer) -> Iterator[EncoderInput]:
    ids, positions, length = [tokenizer.start_id], list[int](), sum(map(len, words)) + 2
    for word in words:
        if positions and len(ids) + len(word) >= limit:
            yield EncoderInput([*ids, tokenizer.end_id], 0, positions, length)
            ids, positions = [tokenizer.start_id], []
        positions.append(len(ids))
        ids += word[: max(1, limit - 2)]
    yield EncoderInput([*ids, tokenizer.end_id], 0, positions, length)
