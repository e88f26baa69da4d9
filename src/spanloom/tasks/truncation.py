"""Truncates an input that is too long by shortening its fields, so that the template's fixed text survives."""

from collections.abc import Sequence

import numpy as np

from spanloom.tasks.template import Span


def indices_to_keep(ends: Sequence[int], spans: Sequence[Span], limit: int, first_field: str | None) -> list[int]:
    """Return the indices of at most `limit` tokens to keep. `ends` holds the character offset of each token's end.

    Tokens are dropped from the end of `first_field`, and then of the longest fields. The template's fixed text is cut
    only if it exceeds the limit by itself.
    """
    token_ends = np.array(ends)
    fields = [np.flatnonzero((token_ends > span.start) & (token_ends <= span.end)) for span in spans]
    preferred = [field for field, span in zip(fields, spans, strict=True) if span.field == first_field]
    keep = np.ones(len(token_ends), bool)
    for candidates in (preferred, fields):
        remaining = [field[keep[field]] for field in candidates]
        if remaining and (excess := int(keep.sum()) - limit) > 0:
            # Dropping the tokens that are furthest into their field cuts the longest fields to an equal length.
            offsets = np.concatenate([np.arange(len(field)) for field in remaining])
            keep[np.concatenate(remaining)[np.argsort(offsets, kind="stable")[-excess:]]] = False
    return [int(index) for index in np.flatnonzero(keep)[:limit]]
