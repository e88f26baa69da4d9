"""An encoder's inputs for a text or a pair of texts, of which the head reads the first token or every token."""

from collections.abc import Sequence

import numpy as np

from spanloom.storage.sequences import Ids, Sequences
from spanloom.tasks.encodings import EncoderInput, EncoderInputs, Encoding
from spanloom.tasks.long_inputs import Limits
from spanloom.tasks.template import Text
from spanloom.tasks.truncation import drop_unreachable, indices_to_keep, without_long_texts
from spanloom.tokenization.backends import EncodedText
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache


def first_token_inputs(texts: Sequence[Text], limits: Limits, tokenizer: Tokenizer, words: WordCache) -> EncoderInputs:
    """Return inputs for a head of whole texts. Those that fit are handled as arrays, with no Python object for each."""
    count = len(texts)
    is_pair = np.array([text.second_start > 0 for text in texts], np.int64)
    separators = Sequences.of([[], tokenizer.separator_ids]).take(is_pair)
    num_special = separators.lengths.astype(np.int64) + 2
    short_texts, is_long = without_long_texts(texts, limits.length)
    first_strings, second_strings = _split_pairs(short_texts)
    firsts = words.ids(first_strings)
    seconds = words.ids(second_strings) if is_pair.any() else Sequences.repeat([], count)
    lengths = firsts.lengths + seconds.lengths + num_special

    # Shortening needs the tokens' offsets, which take much longer to compute.
    long_rows = np.flatnonzero(is_long | (lengths > limits.length)).tolist()
    long_texts = [texts[row] for row in long_rows]
    if limits.method == "cut":
        long_texts = [drop_unreachable(text, limits.length, tokenizer) for text in long_texts]
    input_counts = np.ones(count, np.int64)
    parts: list[tuple[list[int], list[int]]] = []
    for row, pair in zip(long_rows, _tokenize_pairs(long_texts, tokenizer), strict=True):
        lengths[row] = len(pair.ids) * len(texts[row].string) // max(1, len(pair.text.string)) + num_special[row]
        room = max(0, limits.length - num_special[row])
        kept = [pair.cut(room, limits.field)] if limits.method == "cut" else pair.windows(room, limits)
        input_counts[row] = len(kept)
        parts += map(pair.split_ids, kept)
    rows = np.repeat(np.arange(count), input_counts)  # the text of each input
    if len(rows) > count:
        firsts, separators, seconds = (part.take(rows) for part in (firsts, separators, seconds))
    long_inputs = np.flatnonzero(np.isin(rows, long_rows))
    firsts = firsts.replace(long_inputs, (first_ids for first_ids, _ in parts))
    seconds = seconds.replace(long_inputs, (second_ids for _, second_ids in parts))

    starts, ends, positions = (Sequences.repeat([n], len(rows)) for n in (tokenizer.start_id, tokenizer.end_id, 0))
    ids = Sequences.join([starts, firsts, separators, seconds, ends])
    return EncoderInputs(ids, (seconds.lengths + 1) * is_pair[rows], positions, lengths[rows], np.cumsum(input_counts))


def every_token_inputs(texts: Sequence[Text], limits: Limits, tokenizer: Tokenizer) -> EncoderInputs:
    """Return inputs for a head that reads every token. Windows move over the last field, which offsets point into."""
    by_text = []
    encodings = []
    for pair in _tokenize_pairs(texts, tokenizer):
        field, start, end = pair.text.spans[-1]
        cell = pair.text.string[start:end]
        cell_offsets = _without_spaces(cell, (pair.offsets - start).clip(0, len(cell)))
        separator = tokenizer.separator_ids if pair.text.second_start else []
        num_special = len(separator) + 2
        inputs = []
        offsets = []
        for kept in pair.windows(limits.length - num_special, limits._replace(field=field)):
            first, second = pair.split_ids(kept)
            ids = [tokenizer.start_id, *first, *separator, *second, tokenizer.end_id]
            second_length = len(second) + 1 if separator else 0
            inputs.append(EncoderInput(ids, second_length, list(range(len(ids))), len(pair.ids) + num_special))
            offsets.append(np.insert(cell_offsets[kept], [0, *[len(first)] * len(separator), len(kept)], 0, axis=0))
        by_text.append(inputs)
        encodings.append(Encoding(cell, np.concatenate(offsets), list(map(len, offsets))))
    return EncoderInputs.of(by_text, encodings)


class _Pair:
    """The tokens of a text and of the second text, if it has one, without special tokens."""

    def __init__(self, text: Text, first: EncodedText, second: EncodedText) -> None:
        self.text = text
        self.first_length = len(first)
        self.ids = np.array(first.ids + second.ids, np.int64)
        self.offsets = np.array(first.offsets + second.offsets, np.int64).reshape(-1, 2)  # into `text.string`
        self.offsets[len(first) :] += text.second_start

    def split_ids(self, indices: Ids) -> tuple[list[int], list[int]]:
        is_first = indices < self.first_length
        return self.ids[indices[is_first]].tolist(), self.ids[indices[~is_first]].tolist()

    def cut(self, room: int, field: str | None) -> Ids:
        """Return the indices of at most `room` tokens."""
        return np.array(indices_to_keep(self.offsets[:, 1].tolist(), self.text.spans, room, field), np.int64)

    def windows(self, room: int, limits: Limits) -> list[Ids]:
        """Return the indices of each input's tokens. One field is divided, and each input repeats all the rest."""
        indices = np.arange(len(self.ids))
        if len(indices) <= room:
            return [indices]
        ends = self.offsets[:, 1]
        spans = [span for span in self.text.spans if limits.field in (None, span[0])]
        fields = [indices[(ends > start) & (ends <= end)] for _, start, end in spans] or [indices]
        sides = [side for field in fields for side in np.split(field, [np.searchsorted(field, self.first_length)])]
        divided = max(sides, key=len)
        rest = np.setdiff1d(indices, divided)
        rest_room = max(0, room // 2, room - len(divided))
        rest = rest[indices_to_keep(ends[rest].tolist(), self.text.spans, rest_room, None)]
        return [np.union1d(rest, divided[part]) for part in limits.parts(len(divided), room - len(rest))]


def _tokenize_pairs(texts: Sequence[Text], tokenizer: Tokenizer) -> list[_Pair]:
    return list(map(_Pair, texts, *map(tokenizer.encode, _split_pairs(texts))))


def _split_pairs(texts: Sequence[Text]) -> tuple[list[str], list[str]]:
    firsts = [string[: second_start - 1] if second_start else string for string, _, second_start in texts]
    return firsts, [string[second_start:] if second_start else "" for string, _, second_start in texts]


def _without_spaces(text: str, offsets: Ids) -> Ids:
    """Trim the offsets [N, 2], which for some tokenizers include a word's leading space. A blank token gets (0, 0)."""
    visible = np.flatnonzero(~np.char.isspace(np.frombuffer(text.encode("utf-32-le"), "<U1")))
    first, after = np.searchsorted(visible, offsets).T
    padded = np.append(visible, 0)
    return np.where((first < after)[:, None], np.stack([padded[first], padded[after - 1] + 1], 1), 0)
