"""Turns texts into an encoder's inputs: token ids between its special tokens, and the positions that its head reads."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding

from spanloom.readers.rows import word_spans
from spanloom.storage.sequences import Ids, Sequences
from spanloom.tasks.settings import Prompt
from spanloom.tasks.template import Text
from spanloom.tasks.truncation import MAX_CHARACTERS_PER_TOKEN, drop_unreachable, indices_to_keep, without_long_texts
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache


class EncoderInput(NamedTuple):
    """One sequence for an encoder: a text, a pair of texts, or a part of a text to tag."""

    ids: list[int]
    second_length: int  # how many of the ids belong to the second text of a pair
    positions: list[int]  # the tokens that the head reads: the first one, or the first piece of each word
    length: int  # the token count of the whole text, before truncation


class EncoderInputs(NamedTuple):
    """The inputs of some texts, with an array for each field of `EncoderInput`."""

    ids: Sequences
    second_lengths: Ids
    positions: Sequences
    lengths: Ids
    text_ends: Ids  # for each text, the index after its last input


def encode_for_encoder(texts: Sequence[Text], prompt: Prompt, tokenizer: Tokenizer) -> list[list[EncoderInput]]:
    """Return one input for each text. A text to tag can't be truncated, so a long one is split into several."""
    ids, second_lengths, positions, lengths, text_ends = encode_as_arrays(
        texts, prompt, tokenizer, WordCache(tokenizer)
    )
    inputs = list(map(EncoderInput, ids.as_lists(), second_lengths.tolist(), positions.as_lists(), lengths.tolist()))
    return [inputs[start:end] for start, end in pairwise([0, *text_ends.tolist()])]


def encode_as_arrays(texts: Sequence[Text], prompt: Prompt, tokenizer: Tokenizer, words: WordCache) -> EncoderInputs:
    """Like `encode_for_encoder`, but without a Python object for each input."""
    if not prompt.output.per_word:
        return _encode_pairs(texts, prompt, tokenizer, words)
    # The template's fixed words would have no tags, so only the field's value is used.
    strings = [text.string[start:end] for text in texts for _, start, end in text.spans[:1]]
    huge_word = re.compile(
        rf"(?<![^ \t\r\n])([^ \t\r\n]{{{prompt.input_length * MAX_CHARACTERS_PER_TOKEN}}})[^ \t\r\n]+"
    )
    strings = [huge_word.sub(r"\1", string) for string in strings]  # Only a word's first tokens are kept.
    pairs = zip(strings, tokenizer.encode(strings), strict=True)
    by_text = [list(_word_windows(string, encoding, prompt.input_length, tokenizer)) for string, encoding in pairs]
    windows = list(chain.from_iterable(by_text))
    return EncoderInputs(
        Sequences.of(window.ids for window in windows),
        np.zeros(len(windows), np.int64),
        Sequences.of(window.positions for window in windows),
        np.array([window.length for window in windows], np.int64),
        np.cumsum(list(map(len, by_text)), dtype=np.int64),
    )


def _encode_pairs(texts: Sequence[Text], prompt: Prompt, tokenizer: Tokenizer, words: WordCache) -> EncoderInputs:
    """Tokenize and truncate pairs of texts, and add the special tokens. A single text has an empty second one."""
    count = len(texts)
    is_pair = np.array([text.second_start > 0 for text in texts], np.int64)
    separators = Sequences.of([[], tokenizer.separator_ids]).take(is_pair)
    num_special = separators.lengths.astype(np.int64) + 2
    short_texts, is_long = without_long_texts(texts, prompt.input_length)
    first_strings, second_strings = _split_pairs(short_texts)
    firsts = words.ids(first_strings)
    seconds = words.ids(second_strings) if is_pair.any() else Sequences.repeat([], count)
    lengths = firsts.lengths + seconds.lengths + num_special

    # Truncating needs the tokens' offsets, which take much longer to compute.
    long_rows = np.flatnonzero(is_long | (lengths > prompt.input_length)).tolist()
    long_texts = [drop_unreachable(texts[row], prompt.input_length, tokenizer) for row in long_rows]
    kept = []
    for row, text, first, second in zip(
        long_rows, long_texts, *map(tokenizer.encode, _split_pairs(long_texts)), strict=True
    ):
        lengths[row] = (len(first) + len(second)) * len(texts[row].string) // max(1, len(text.string)) + num_special[
            row
        ]
        kept.append(
            _truncate_pair(text, first, second, max(0, prompt.input_length - num_special[row]), prompt.truncate)
        )
    firsts = firsts.replace(long_rows, (first_ids for first_ids, _ in kept))
    seconds = seconds.replace(long_rows, (second_ids for _, second_ids in kept))

    starts = Sequences.repeat([tokenizer.start_id], count)
    ids = Sequences.join([starts, firsts, separators, seconds, Sequences.repeat([tokenizer.end_id], count)])
    return EncoderInputs(
        ids, (seconds.lengths + 1) * is_pair, Sequences.repeat([0], count), lengths, np.arange(count) + 1
    )


def _split_pairs(texts: Sequence[Text]) -> tuple[list[str], list[str]]:
    firsts = [string[: second_start - 1] if second_start else string for string, _, second_start in texts]
    return firsts, [string[second_start:] if second_start else "" for string, _, second_start in texts]


def _truncate_pair(
    text: Text, first: Encoding, second: Encoding, limit: int, field: str | None
) -> tuple[list[int], list[int]]:
    """Return at most `limit` ids of the two texts in all."""
    first_ids = first.ids
    second_ids = second.ids
    if len(first) + len(second) <= limit:
        return first_ids, second_ids
    ends = [end for _, end in first.offsets] + [text.second_start + end for _, end in second.offsets]
    kept = indices_to_keep(ends, text.spans, limit, field)
    return [first_ids[i] for i in kept if i < len(first)], [second_ids[i - len(first)] for i in kept if i >= len(first)]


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
