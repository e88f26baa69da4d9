"""Truncates an input that is too long by shortening its fields, so that the template's fixed text survives."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spanloom.tasks.template import Span, Text
from spanloom.tokenization.tokenizer import Tokenizer

MAX_CHARACTERS_PER_TOKEN = 64  # Of a field, this many characters are tried first for each token that can be kept.
_MAX_CHARACTERS = 2**20  # No more of a field is ever tokenized.


def without_long_texts(texts: Sequence[Text], limit: int) -> tuple[list[Text], NDArray[np.bool_]]:
    """Blank the texts that are unlikely to fit in `limit` tokens, and return which those are."""
    is_long = [len(text.string) > 5 * limit for text in texts]  # Few tokens have over five characters.
    return [Text("") if blank else text for text, blank in zip(texts, is_long, strict=True)], np.array(is_long, bool)


def drop_unreachable(text: Text, limit: int, tokenizer: Tokenizer) -> Text:
    """Return the text without the end of any field that is far too long to fit in `limit` tokens."""
    min_length = max(limit, 64) * MAX_CHARACTERS_PER_TOKEN
    if len(text.string) <= min_length:
        return text
    parts = []
    spans = []
    position = 0
    dropped = 0
    second_start = text.second_start
    for field, start, end in text.spans or (("", 0, len(text.string)),):
        length = min_length
        # A field that is mostly whitespace has fewer tokens than that. The margin covers a word that the cut splits.
        while length < min(end - start, _MAX_CHARACTERS):
            if len(tokenizer.plain_ids([text.string[start : start + length]])[0]) > limit + 64:
                break
            length = min(8 * length, _MAX_CHARACTERS)
        kept_end = min(end, start + length)
        parts.append(text.string[position:kept_end])
        spans.append((field, start - dropped, kept_end - dropped))
        position = end
        dropped += end - kept_end
        second_start -= end - kept_end if end < text.second_start else 0
    return Text("".join(parts) + text.string[position:], tuple(spans[: len(text.spans)]), second_start)


def indices_to_keep(ends: Sequence[int], spans: Sequence[Span], limit: int, first_field: str | None) -> list[int]:
    """Return the indices of at most `limit` tokens to keep. `ends` holds the character offset of each token's end.

    Tokens are dropped from the end of `first_field`, and then of the longest fields. The template's fixed text is cut
    only if it exceeds the limit by itself.
    """
    token_ends = np.array(ends)
    fields = [np.flatnonzero((token_ends > start) & (token_ends <= end)) for _, start, end in spans]
    preferred = [field for field, (name, _, _) in zip(fields, spans, strict=True) if name == first_field]
    keep = np.ones(len(token_ends), bool)
    for candidates in (preferred, fields):
        remaining = [field[keep[field]] for field in candidates]
        if remaining and (excess := int(keep.sum()) - limit) > 0:
            # Dropping the tokens that are furthest into their field cuts the longest fields to an equal length.
            offsets = np.concatenate([np.arange(len(field)) for field in remaining])
            keep[np.concatenate(remaining)[np.argsort(offsets, kind="stable")[-excess:]]] = False
    return [int(index) for index in np.flatnonzero(keep)[:limit]]
