"""Greedy and beam search, which let finished inputs leave the batch, and the likelihood of given outputs."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from spanloom.errors import SpanloomError
from spanloom.models.t5 import T5
from spanloom.models.t5_decoder import T5Decoder
from spanloom.models.t5_fixed_decoder import FixedDecoder
from spanloom.models.t5_native_decoder import NativeDecoder
from spanloom.tasks.examples import Ids

Decoder = type[T5Decoder] | type[FixedDecoder] | type[NativeDecoder]
_BLOCK = 128
LENGTH_PENALTY = 0.6  # The exponent with which Raffel et al. (2020) decoded WMT and CNN/DailyMail.


def greedy(model: T5, inputs: Sequence[Ids], limit: int, banned: Tensor, kind: Decoder = T5Decoder) -> list[list[int]]:
    """For each input, at most `limit` ids, the end token included. None of them is among `banned` [N]."""
    decoder = kind(model, inputs, limit)
    banned = banned.to(device := decoder.device)
    outputs: list[list[int]] = [[] for _ in inputs]
    owners = list(range(len(inputs)))  # the input that each row in play belongs to
    tokens = torch.full((len(inputs),), model.config.decoder_start_token_id, device=device)
    for _ in range(limit):
        best, tokens = (own[:, 0] for own in largest(decoder.step(tokens).index_fill_(1, banned, -torch.inf), 1))
        _check_finite(best)
        for owner, token in zip(owners, tokens.tolist(), strict=True):
            outputs[owner].append(token)
        order = _close_ranks([outputs[owner][-1] != model.config.eos_token_id for owner in owners])
        if not order:
            break
        if len(order) < len(owners):
            decoder.keep(order)
            owners, tokens = [owners[row] for row in order], tokens[order]
    return outputs


def beam_search(
    model: T5, inputs: Sequence[Ids], limit: int, banned: Tensor, beams: int, kind: Decoder = T5Decoder
) -> list[list[int]]:
    """As t5x does it: an output scores its log-probability over ((5 + length) / 6) ** 0.6.

    An input is done when no live beam could beat its best finished output. If none finishes, the likeliest live
    beam is the output.
    """
    decoder, end = kind(model, inputs, limit, beams), model.config.eos_token_id
    banned = banned.to(device := decoder.device)
    outputs: list[list[int]] = [[] for _ in inputs]
    owners = list(range(len(inputs)))
    paths = torch.full((len(inputs), beams, 1), model.config.decoder_start_token_id, device=device)
    totals = torch.full((len(inputs), beams), -torch.inf, device=device)
    totals[:, 0] = 0  # The beams start alike, so only one of them may branch.
    finished = torch.full((len(inputs),), -torch.inf, device=device)
    for length in range(1, limit + 1):
        chances = decoder.step(paths[:, :, -1].flatten()).log_softmax(1)
        _check_finite(chances[:, 0])
        chances, ids = largest(chances.index_fill_(1, banned, -torch.inf), 2 * beams)
        chances = chances.unflatten(0, totals.shape)
        # Of twice as many candidates as beams, at least half go on, since each beam can end only once.
        totals, picks = (totals[:, :, None] + chances).flatten(1).topk(2 * beams)
        parents, tokens = picks // chances.shape[2], ids.reshape(len(picks), -1).gather(1, picks)
        paths = torch.cat([paths.take_along_dim(parents[:, :, None], 1), tokens[:, :, None]], 2)

        ended, which = totals.masked_fill(tokens != end, -torch.inf).div(_penalty(length)).max(1)
        for row in (ended > finished).nonzero()[:, 0].tolist():
            outputs[owners[row]] = paths[row, which[row], 1:].tolist()
        finished = torch.maximum(finished, ended)

        totals, live = totals.masked_fill(tokens == end, -torch.inf).topk(beams)
        paths = paths.take_along_dim(live[:, :, None], 1)
        decoder.reorder_beams(parents.gather(1, live))
        order = _close_ranks((totals[:, 0] / _penalty(limit) > finished).tolist())
        if len(order) < len(owners):
            decoder.keep(order)
            owners, paths, totals, finished = (
                [owners[row] for row in order],
                paths[order],
                totals[order],
                finished[order],
            )
        if not owners:
            break
    for owner, path in zip(owners, paths[:, 0, 1:].tolist(), strict=True):
        outputs[owner] = outputs[owner] or path
    return outputs


def likelihoods(
    model: T5, inputs: Sequence[Ids], continuations: Sequence[Sequence[int]], kind: Decoder = T5Decoder
) -> Tensor:
    """The log-probability [R, C] that each input's output begins with each of `continuations`."""
    longest = max(map(len, continuations))
    device = (decoder := kind(model, inputs, longest, len(continuations))).device
    padded = [[model.config.decoder_start_token_id, *ids, *[-1] * (longest - len(ids))] for ids in continuations]
    paths = torch.tensor(padded, device=device).repeat(len(inputs), 1)
    totals = torch.zeros(len(paths), device=device)
    for given, following in pairwise(paths.T):
        chances = decoder.step(given.clamp(min=0)).log_softmax(1).gather(1, following.clamp(min=0)[:, None])[:, 0]
        totals += chances * (following >= 0)
    _check_finite(totals)
    return totals.view(len(inputs), -1).cpu()


def largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk` on [N, V]. That takes one score at a time on a CPU, so the best blocks are found first."""
    block = math.gcd(scores.shape[1], _BLOCK)
    if not scores.is_cpu or block == 1 or count * block >= scores.shape[1]:
        values, ids = scores.topk(min(count, scores.shape[1]))
        return values, ids
    blocks = scores.unflatten(1, (-1, block))
    chosen = blocks.amax(2).topk(count).indices
    values, places = blocks.take_along_dim(chosen[:, :, None], 1).flatten(1).topk(count)
    return values, chosen.gather(1, places // block) * block + places % block


def _penalty(length: int) -> float:
    return float(((5 + length) / 6) ** LENGTH_PENALTY)


def _close_ranks(going_on: list[bool]) -> list[int]:
    """The rows that go on, ordered so that as few as possible move: the last ones fill the gaps."""
    count = sum(going_on)
    from_behind = (row for row in range(count, len(going_on)) if going_on[row])
    return [row if going_on[row] else next(from_behind) for row in range(count)]


def _check_finite(scores: Tensor) -> None:
    if not scores.isfinite().all():
        raise SpanloomError("The model's logits are not finite, so it has no outputs to score. Its weights are broken.")
