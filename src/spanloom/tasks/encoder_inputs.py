"""Turns texts into an encoder's inputs: token ids between its special tokens, and the positions that its head reads."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenizers import Encoding

from spanloom.readers.rows import word_spans
from spanloom.tasks.settings import Prompt
from spanloom.tasks.template import Text
from spanloom.tasks.truncation import indices_to_keep
from spanloom.tokenization.tokenizer import Tokenizer


class EncoderInput(NamedTuple):
    ids: list[int]
    second_length: int  # how many of the ids belong to the second text of a pair
    positions: list[int]  # the tokens that the head reads: the first one, or the first piece of each word
    length: int  # the token count of the whole text, before truncation


def encode_for_encoder(texts: Sequence[Text], prompt: Prompt, tokenizer: Tokenizer) -> list[list[EncoderInput]]:
    """Return one input for each text. A text to tag can't be truncated, so a long one is split into several."""
    if prompt.output.per_word:
        # The template's fixed words would have no tags, so only the field's value is used.
        strings = [text.string[text.spans[0].start : text.spans[0].end] for text in texts]
        pairs = zip(strings, tokenizer.encode(strings), strict=True)
        return [list(_word_windows(string, encoding, prompt.input_length, tokenizer)) for string, encoding in pairs]
    firsts = [text.string[: text.second_start - 1] if text.second_start else text.string for text in texts]
    seconds = [text.string[text.second_start :] if text.second_start else "" for text in texts]
    encoded = zip(texts, tokenizer.encode(firsts), tokenizer.encode(seconds), strict=True)
    return [[_join_pair(text, first, second, prompt, tokenizer)] for text, first, second in encoded]


def _join_pair(text: Text, first: Encoding, second: Encoding, prompt: Prompt, tokenizer: Tokenizer) -> EncoderInput:
    """Truncate a pair of texts and add the special tokens. For a single text, `second` is empty."""
    separator = tokenizer.separator_ids if text.second_start else []
    num_special = len(separator) + 2
    limit = max(0, prompt.input_length - num_special)
    first_ids, second_ids = first.ids, second.ids
    if len(first) + len(second) > limit:
        ends = [end for _, end in first.offsets] + [text.second_start + end for _, end in second.offsets]
        kept = indices_to_keep(ends, text.spans, limit, prompt.truncate)
        first_ids = [first_ids[i] for i in kept if i < len(first)]
        second_ids = [second_ids[i - len(first)] for i in kept if i >= len(first)]
    ids = [tokenizer.start_id, *first_ids, *separator, *second_ids, tokenizer.end_id]
    return EncoderInput(ids, len(second_ids) + 1 if separator else 0, [0], len(first) + len(second) + num_special)


def _word_windows(text: str, encoding: Encoding, limit: int, tokenizer: Tokenizer) -> Iterator[EncoderInput]:
    """Split a text between its words into inputs of at most `limit` tokens."""
    word_ends = [end for _, end in word_spans(text)]
    words: list[list[int]] = [[] for _ in word_ends]
    for id_, (_, end) in zip(encoding.ids if words else (), encoding.offsets, strict=False):
        words[min(bisect_left(word_ends, end), len(words) - 1)].append(id_)
    words = [word or [tokenizer.unknown_id] for word in words]  # The normalizer can remove a whole word.
    length = sum(map(len, words)) + 2
    ids = [tokenizer.start_id]
    positions: list[int] = []
    for word in words:
        if positions and len(ids) + len(word) >= limit:
            yield EncoderInput([*ids, tokenizer.end_id], 0, positions, length)
            ids = [tokenizer.start_id]
            positions = []
        positions.append(len(ids))
        ids += word[: max(1, limit - 2)]
    yield EncoderInput([*ids, tokenizer.end_id], 0, positions, length)
