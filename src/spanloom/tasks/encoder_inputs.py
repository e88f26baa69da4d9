"""Turns texts into an encoder's inputs: token ids between its special tokens, and the positions that its head reads."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenizers import Encoding

from spanloom.readers.rows import word_spans
from spanloom.tasks.settings import Prompt
from spanloom.tasks.template import Text
from spanloom.tasks.truncation import drop_unreachable, indices_to_keep, may_fit
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache


class EncoderInput(NamedTuple):
    """One sequence for an encoder: a text, a pair of texts, or a part of a text to tag."""

    ids: list[int]
    second_length: int  # how many of the ids belong to the second text of a pair
    positions: list[int]  # the tokens that the head reads: the first one, or the first piece of each word
    length: int  # the token count of the whole text, before truncation


def encode_for_encoder(
    texts: Sequence[Text], prompt: Prompt, tokenizer: Tokenizer, words: WordCache | None = None
) -> list[list[EncoderInput]]:
    """Return one input for each text. A text to tag can't be truncated, so a long one is split into several."""
    if prompt.output.per_word:
        # The template's fixed words would have no tags, so only the field's value is used.
        strings = [text.string[start:end] for text in texts for _, start, end in text.spans[:1]]
        pairs = zip(strings, tokenizer.encode(strings), strict=True)
        return [list(_word_windows(string, encoding, prompt.input_length, tokenizer)) for string, encoding in pairs]
    words = words or WordCache(tokenizer)
    firsts, seconds = _split_pairs([text if may_fit(text, prompt.input_length) else Text("") for text in texts])
    first_ids = words.ids(firsts)
    second_ids = words.ids(seconds) if any(seconds) else [[]] * len(texts)
    inputs = [[_join_pair(*pair, tokenizer)] for pair in zip(texts, first_ids, second_ids, strict=True)]
    # Truncating needs the tokens' offsets, which take much longer to compute.
    limit = prompt.input_length
    long_rows = [row for row, text in enumerate(texts) if inputs[row][0].length > limit or not may_fit(text, limit)]
    long_texts = [drop_unreachable(texts[row], limit) for row in long_rows]
    encodings = map(tokenizer.encode, _split_pairs(long_texts))
    for row, text, first, second in zip(long_rows, long_texts, *encodings, strict=True):
        truncated = _truncate_pair(text, first, second, prompt, tokenizer)
        inputs[row] = [truncated._replace(length=truncated.length * len(texts[row].string) // len(text.string))]
    return inputs


def _split_pairs(texts: Sequence[Text]) -> tuple[list[str], list[str]]:
    """Return the first and the second text of each pair. A single text has an empty second one."""
    firsts = [string[: second_start - 1] if second_start else string for string, _, second_start in texts]
    return firsts, [string[second_start:] if second_start else "" for string, _, second_start in texts]


def _join_pair(text: Text, first_ids: list[int], second_ids: list[int], tokenizer: Tokenizer) -> EncoderInput:
    """Add the special tokens."""
    separator = tokenizer.separator_ids if text.second_start else []
    ids = [tokenizer.start_id, *first_ids, *separator, *second_ids, tokenizer.end_id]
    return EncoderInput(ids, len(second_ids) + 1 if separator else 0, [0], len(ids))


def _truncate_pair(text: Text, first: Encoding, second: Encoding, prompt: Prompt, tokenizer: Tokenizer) -> EncoderInput:
    first_ids = first.ids
    second_ids = second.ids
    length = _join_pair(text, first_ids, second_ids, tokenizer).length
    limit = max(0, prompt.input_length - (length - len(first) - len(second)))
    if len(first) + len(second) > limit:
        ends = [end for _, end in first.offsets] + [text.second_start + end for _, end in second.offsets]
        kept = indices_to_keep(ends, text.spans, limit, prompt.truncate)
        first_ids = [first_ids[i] for i in kept if i < len(first)]
        second_ids = [second_ids[i - len(first)] for i in kept if i >= len(first)]
    return _join_pair(text, first_ids, second_ids, tokenizer)._replace(length=length)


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
