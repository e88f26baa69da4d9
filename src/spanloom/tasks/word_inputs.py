"""An encoder's inputs for a head that reads the first token of each word of one cell."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import regex

from spanloom.readers.rows import word_spans
from spanloom.storage.sequences import Ids
from spanloom.tasks.encodings import EncoderInput, EncoderInputs, Encoding
from spanloom.tasks.long_inputs import Limits
from spanloom.tasks.template import Text
from spanloom.tasks.truncation import MAX_CHARACTERS_PER_TOKEN
from spanloom.tokenization.backends import EncodedText
from spanloom.tokenization.tokenizer import Tokenizer

# In these scripts, spaces don't set a name apart from what surrounds it.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# A run of letters and digits, or any other visible character. \X keeps combining marks and emoji sequences whole.
WORD = regex.compile(rf"(?:(?![{_UNSPACED}])(?=[\p{{L}}\p{{N}}])\X)+|(?!\s)\X")


def spaced_word_inputs(texts: Sequence[Text], limits: Limits, tokenizer: Tokenizer) -> EncoderInputs:
    """Return inputs for texts whose words are what stands between spaces. Every word is read, exactly once."""
    cells = _cells(texts)
    huge_word = re.compile(rf"(?<![^ \t\r\n])([^ \t\r\n]{{{limits.length * MAX_CHARACTERS_PER_TOKEN}}})[^ \t\r\n]+")
    strings = [huge_word.sub(r"\1", cell) for cell in cells]  # Only a word's first tokens are kept.
    by_text = []
    encodings = []
    for cell, string, tokens in zip(cells, strings, tokenizer.encode(strings), strict=True):
        spans = word_spans(string)
        words = _ids_by_word([end for _, end in spans], tokens, tokenizer)
        if limits.method is None:
            inputs = list(_adjacent_parts(words, limits.length, tokenizer))
        else:
            first_tokens = np.cumsum([0, *map(len, words)])[:-1]
            inputs = _windows(list(chain.from_iterable(words)), first_tokens, limits, tokenizer)
        by_text.append(inputs)
        offsets = np.array(spans if string == cell else word_spans(cell), np.int64).reshape(-1, 2)
        encodings.append(Encoding(cell, offsets, [len(row.positions) for row in inputs]))
    return EncoderInputs.of(by_text, encodings)


def running_text_inputs(texts: Sequence[Text], limits: Limits, tokenizer: Tokenizer) -> EncoderInputs:
    """Return inputs for texts that have not been split into words. Punctuation marks are words of their own."""
    cells = _cells(texts)
    by_text = []
    encodings = []
    for cell, tokens in zip(cells, tokenizer.encode(cells), strict=True):
        first_tokens, offsets = _find_words(cell, tokens.offsets)
        ids = tokens.ids
        if not len(first_tokens):  # An example needs a position.
            ids, first_tokens, offsets = [tokenizer.unknown_id], np.zeros(1, np.int64), np.zeros((1, 2), np.int64)
        by_text.append(_windows(ids, first_tokens, limits, tokenizer))
        sizes = [len(row.positions) for row in by_text[-1]]
        encodings.append(Encoding(cell, offsets[: sum(sizes)], sizes))
    return EncoderInputs.of(by_text, encodings)


def _cells(texts: Sequence[Text]) -> list[str]:
    """Leave out the template's fixed words, which would have no tags."""
    return [text.string[start:end] for text in texts for _, start, end in text.spans[:1]]


def _ids_by_word(word_ends: list[int], tokens: EncodedText, tokenizer: Tokenizer) -> list[list[int]]:
    words: list[list[int]] = [[] for _ in word_ends]
    for id_, (_, end) in zip(tokens.ids if words else (), tokens.offsets, strict=False):
        words[min(bisect_left(word_ends, end), len(words) - 1)].append(id_)
    return [word or [tokenizer.unknown_id] for word in words]  # The normalizer can remove a whole word.


def _find_words(text: str, token_offsets: list[tuple[int, int]]) -> tuple[Ids, Ids]:
    """Return each word's first token [N] and its offsets [N, 2]. Words that share a token become one."""
    spans = [match.span() for match in WORD.finditer(text)]
    starts = [start for start, _ in spans]
    ends = [end for _, end in spans]
    first_tokens = []
    offsets: list[list[int]] = []
    follows_space = False
    for index, (start, end) in enumerate(token_offsets):
        first = bisect_left(ends, start + 1)
        last = bisect_left(starts, end) - 1
        if first <= last and offsets and starts[first] < offsets[-1][1]:
            offsets[-1][1] = max(offsets[-1][1], ends[last])
        elif first <= last:
            first_tokens.append(index - follows_space)  # A token for the space alone is the word's first, as for tags.
            offsets.append([starts[first], ends[last]])
        follows_space = text[start:end] == " "
    return np.array(first_tokens, np.int64), np.array(offsets, np.int64).reshape(-1, 2)


def _adjacent_parts(words: list[list[int]], limit: int, tokenizer: Tokenizer) -> Iterator[EncoderInput]:
    """Split a text between its words into inputs of at most `limit` tokens."""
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


def _windows(ids: list[int], first_tokens: Ids, limits: Limits, tokenizer: Tokenizer) -> list[EncoderInput]:
    """Return overlapping inputs. Each word is read in the one where it is furthest from the edge."""
    bounds = [(int(part[0]), int(part[-1]) + 1) for part in limits.parts(len(ids), limits.length - 2) if len(part)]
    inputs = []
    done = 0
    for index, (start, end) in enumerate(bounds):
        read_until = (end + bounds[index + 1][0]) // 2 if index + 1 < len(bounds) else end
        count = int(np.searchsorted(first_tokens, read_until))
        if positions := (first_tokens[done:count] - start + 1).tolist():
            inputs.append(
                EncoderInput([tokenizer.start_id, *ids[start:end], tokenizer.end_id], 0, positions, len(ids) + 2)
            )
        done = count
    return inputs or [EncoderInput([tokenizer.start_id, tokenizer.end_id], 0, [], len(ids) + 2)]
