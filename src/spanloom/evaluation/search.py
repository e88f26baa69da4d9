"""Greedy and beam search, in which finished inputs leave the batch, and the likelihood of given outputs."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from spanloom.errors import SpanloomError
from spanloom.models.model import Decoder
from spanloom.tasks.examples import Ids

_TOP_K_BLOCK = 128
LENGTH_PENALTY = 0.6  # the exponent with which Raffel et al. (2020) decoded WMT and CNN/DailyMail


def greedy(decoder: Decoder, inputs: Sequence[Ids], limit: int, banned: Tensor) -> list[list[int]]:
    """Return at most `limit` ids for each input, the end token included. None of them is among `banned` [N]."""
    state = decoder.start(inputs, limit)
    banned = banned.to(state.device)
    outputs: list[list[int]] = [[] for _ in inputs]
    active = list(range(len(inputs)))  # the input that each row of the state belongs to
    tokens = torch.full((len(inputs),), decoder.start_id, device=state.device)
    for _ in range(limit):
        logits, ids = top_k(state.step(tokens).index_fill_(1, banned, -torch.inf), 1)
        _check_finite(logits)
        tokens = ids[:, 0]
        for index, token in zip(active, tokens.tolist(), strict=True):
            outputs[index].append(token)
        rows = _compact([outputs[index][-1] != decoder.end_id for index in active])
        if not rows:
            break
        if len(rows) < len(active):
            state.keep(rows)
            active = [active[row] for row in rows]
            tokens = tokens[rows]
    return outputs


def beam_search(decoder: Decoder, inputs: Sequence[Ids], limit: int, banned: Tensor, beams: int) -> list[list[int]]:
    """Search as t5x does: an output's score is its log-probability over ((5 + length) / 6) ** 0.6.

    An input is done when no live beam could beat its best finished output. If none finishes, the likeliest live
    beam is the output.
    """
    state = decoder.start(inputs, limit, beams)
    banned = banned.to(state.device)
    outputs: list[list[int]] = [[] for _ in inputs]
    active = list(range(len(inputs)))  # the input that each row of the state belongs to
    sequences = torch.full((len(inputs), beams, 1), decoder.start_id, device=state.device)
    totals = torch.full((len(inputs), beams), -torch.inf, device=state.device)  # each beam's log-probability
    totals[:, 0] = 0  # The beams start alike, so only one of them may branch.
    best_finished = torch.full((len(inputs),), -torch.inf, device=state.device)
    for length in range(1, limit + 1):
        log_probs = state.step(sequences[:, :, -1].flatten()).log_softmax(1)
        _check_finite(log_probs[:, 0])
        log_probs, ids = top_k(log_probs.index_fill_(1, banned, -torch.inf), 2 * beams)
        log_probs = log_probs.unflatten(0, totals.shape)
        # Of twice as many candidates as beams, at least half continue, since each beam can end only once.
        totals, candidates = (totals[:, :, None] + log_probs).flatten(1).topk(2 * beams)
        parents = candidates // log_probs.shape[2]
        tokens = ids.reshape(len(candidates), -1).gather(1, candidates)
        sequences = torch.cat([sequences.take_along_dim(parents[:, :, None], 1), tokens[:, :, None]], 2)

        scores, winners = totals.masked_fill(tokens != decoder.end_id, -torch.inf).div(_penalty(length)).max(1)
        for row in (scores > best_finished).nonzero()[:, 0].tolist():
            outputs[active[row]] = sequences[row, winners[row], 1:].tolist()
        best_finished = torch.maximum(best_finished, scores)

        totals, live = totals.masked_fill(tokens == decoder.end_id, -torch.inf).topk(beams)
        sequences = sequences.take_along_dim(live[:, :, None], 1)
        state.reorder_beams(parents.gather(1, live))
        rows = _compact((totals[:, 0] / _penalty(limit) > best_finished).tolist())
        if len(rows) < len(active):
            state.keep(rows)
            active = [active[row] for row in rows]
            sequences, totals, best_finished = (tensor[rows] for tensor in (sequences, totals, best_finished))
        if not active:
            break
    for index, sequence in zip(active, sequences[:, 0, 1:].tolist(), strict=True):
        outputs[index] = outputs[index] or sequence
    return outputs


def log_likelihoods(decoder: Decoder, inputs: Sequence[Ids], continuations: Sequence[Sequence[int]]) -> Tensor:
    """Return the log-probability [R, C] that each input's output begins with each of `continuations`."""
    longest = max(map(len, continuations))
    state = decoder.start(inputs, longest, len(continuations))
    padded = [[decoder.start_id, *ids, *[-1] * (longest - len(ids))] for ids in continuations]
    sequences = torch.tensor(padded, device=state.device).repeat(len(inputs), 1)
    totals = torch.zeros(len(sequences), device=state.device)
    for tokens, next_tokens in pairwise(sequences.T):
        log_probs = state.step(tokens.clamp(min=0)).log_softmax(1)
        totals += log_probs.gather(1, next_tokens.clamp(min=0)[:, None])[:, 0] * (next_tokens >= 0)
    _check_finite(totals)
    return totals.view(len(inputs), -1).cpu()


def top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `scores.topk(count)` on [N, V]. That is not vectorized on a CPU, so the best blocks are found first."""
    block = math.gcd(scores.shape[1], _TOP_K_BLOCK)
    if not scores.is_cpu or block == 1 or count * block >= scores.shape[1]:
        values, ids = scores.topk(min(count, scores.shape[1]))
        return values, ids
    blocks = scores.unflatten(1, (-1, block))
    best_blocks = blocks.amax(2).topk(count).indices
    values, indices = blocks.take_along_dim(best_blocks[:, :, None], 1).flatten(1).topk(count)
    return values, best_blocks.gather(1, indices // block) * block + indices % block


def _penalty(length: int) -> float:
    return float(((5 + length) / 6) ** LENGTH_PENALTY)


def _compact(continues: list[bool]) -> list[int]:
    """Return the rows that continue, ordered so that as few as possible move: the last ones fill the gaps."""
    count = sum(continues)
    last_rows = (row for row in range(count, len(continues)) if continues[row])
    return [row if continues[row] else next(last_rows) for row in range(count)]


def _check_finite(scores: Tensor) -> None:
    if not scores.isfinite().all():
        raise SpanloomError("The model's logits are not finite, so it has no outputs to score. Its weights are broken.")
