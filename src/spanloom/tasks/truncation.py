"""Which tokens of an input that is too long are kept."""

from collections.abc import Sequence

import numpy as np

from spanloom.tasks.template import Span


def kept_tokens(ends: Sequence[int], spans: Sequence[Span], limit: int, first: str | None) -> list[int]:
    """The tokens that stay when the ends of fields go: of the field named `first`, then of whichever are longest.

    The template's own words go only if they alone are too many. `ends` says where each token ends in the text.
    """
    token_ends = np.array(ends)
    fields = [np.flatnonzero((token_ends > span.start) & (token_ends <= span.end)) for span in spans]
    kept = np.ones(len(token_ends), bool)
    for chosen in ([field for field, span in zip(fields, spans, strict=True) if span.field == first], fields):
        live = [field[kept[field]] for field in chosen]
        if live and (excess := int(kept.sum()) - limit) > 0:
            # The tokens deepest into their own field go first, which levels the longest fields.
            depths = np.concatenate([np.arange(len(field)) for field in live])
            kept[np.concatenate(live)[np.argsort(depths, kind="stable")[-excess:]]] = False
    return [int(at) for at in np.flatnonzero(kept)[:limit]]
