"""Beam search as `transformers` does it, which keeps as many finished outputs as there are beams."""

from collections.abc import Sequence
from operator import itemgetter

import torch

from spanloom.evaluation.constraints import Constraints
from spanloom.evaluation.generation_options import GenerationOptions
from spanloom.evaluation.search import Beams, check_finite
from spanloom.models.model import Decoder
from spanloom.tasks.examples import Ids

Finished = list[tuple[float, list[int]]]  # the scores and ids of an input's best outputs, best first


def n_best_search(
    decoder: Decoder, inputs: Sequence[Ids], limit: int, constraints: Constraints
) -> list[list[list[int]]]:
    """Return each input's `n_best` outputs, by their log-probability over length ** length_penalty."""
    options = constraints.options
    width = options.width
    beams = Beams(decoder, inputs, limit, width)
    finished: list[Finished] = [[] for _ in inputs]
    for length in range(1, limit + 1):
        log_probs = beams.next_log_probs()
        check_finite(log_probs[:, 0])
        tokens = beams.branch(constraints.apply(log_probs, beams.sequences.flatten(0, 1)))
        ends = (tokens == decoder.end_id) | (length == limit)
        # Only a candidate that would have been a beam may finish.
        rows, ranks = (ends & beams.totals.isfinite())[:, :width].nonzero().T
        scores = beams.totals[rows, ranks] / _length_divisor(length, options)
        for row, score, ids in zip(rows.tolist(), scores.tolist(), beams.sequences[rows, ranks].tolist(), strict=True):
            outputs = finished[beams.active[row]]
            outputs[:] = sorted([*outputs, (score, ids[1:])], key=itemgetter(0), reverse=True)[:width]
        if length == limit:
            break
        beams.prune(ends)
        is_exhaustive = options.early_stopping == "never" and _length_divisor(limit, options) > 1
        best_live = beams.totals[:, 0] / _length_divisor(limit if is_exhaustive else length, options)
        pairs = zip(beams.active, best_live.tolist(), strict=True)
        beams.keep([_may_improve(finished[index], score, options) for index, score in pairs])
        if not beams.active:
            break
    count = options.n_best or 1
    # Constraints can leave fewer outputs than were asked for. The others are empty.
    return [([ids for _, ids in outputs] + [[decoder.end_id]] * count)[:count] for outputs in finished]


def _length_divisor(length: int, options: GenerationOptions) -> float:
    return float(length ** (1.0 if options.length_penalty is None else options.length_penalty))


def _may_improve(outputs: Finished, best_live: float, options: GenerationOptions) -> bool:
    if len(outputs) < options.width:
        return best_live > -torch.inf
    return options.early_stopping is not True and best_live > outputs[-1][0]
