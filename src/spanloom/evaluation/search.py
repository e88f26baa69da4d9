"""Greedy and beam search, in which finished inputs leave the batch, and the likelihood of given outputs."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from spanloom.errors import SpanloomError
from spanloom.evaluation.constraints import Constraints
from spanloom.models.model import Decoder
from spanloom.tasks.examples import Ids

_TOP_K_BLOCK = 128
LENGTH_PENALTY = 0.6  # the exponent with which Raffel et al. (2020) decoded WMT and CNN/DailyMail
# Picks tokens [N] from logits [N, V], given the outputs so far [N, L] and the index of each one's input.
Choose = Callable[[Tensor, Tensor, list[int]], Tensor]


def greedy(decoder: Decoder, inputs: Sequence[Ids], limit: int, banned: Tensor) -> list[list[int]]:
    """Return at most `limit` ids for each input, the end token included. None of them is among `banned` [N]."""

    def choose(logits: Tensor, sequences: Tensor, active: list[int]) -> Tensor:
        best, ids = top_k(logits.index_fill_(1, banned.to(logits.device), -torch.inf), 1)
        check_finite(best)
        return ids[:, 0]

    return decode(decoder, inputs, limit, choose)


def constrained_greedy(
    decoder: Decoder, inputs: Sequence[Ids], limit: int, constraints: Constraints
) -> list[list[int]]:
    def choose(logits: Tensor, sequences: Tensor, active: list[int]) -> Tensor:
        check_finite(logits[:, 0])
        best, ids = top_k(constraints.apply(logits, sequences), 1)
        return ids.where(best.isfinite(), decoder.end_id)[:, 0]  # An output with no way on ends.

    return decode(decoder, inputs, limit, choose)


def decode(decoder: Decoder, inputs: Sequence[Ids], limit: int, choose: Choose) -> list[list[int]]:
    """Extend one output for each input by the token that `choose` picks, until it ends or has `limit` tokens."""
    state = decoder.start(inputs, limit)
    outputs: list[list[int]] = [[] for _ in inputs]
    active = list(range(len(inputs)))  # the input that each row of the state belongs to
    tokens = torch.full((len(inputs),), decoder.start_id, device=state.device)
    sequences = tokens[:, None]
    for _ in range(limit):
        tokens = choose(state.step(tokens), sequences, active)
        sequences = torch.cat([sequences, tokens[:, None]], 1)
        for index, token in zip(active, tokens.tolist(), strict=True):
            outputs[index].append(token)
        rows = _compact([outputs[index][-1] != decoder.end_id for index in active])
        if not rows:
            break
        if len(rows) < len(active):
            state.keep(rows)
            active = [active[row] for row in rows]
            tokens = tokens[rows]
            sequences = sequences[rows]
    return outputs


class Beams:
    """The live beams of the inputs that are still being searched. A step is `next_log_probs`, `branch` and `prune`."""

    def __init__(self, decoder: Decoder, inputs: Sequence[Ids], limit: int, width: int) -> None:
        self._state = decoder.start(inputs, limit, width)
        self._width = width
        self.device = self._state.device
        self.active = list(range(len(inputs)))  # the input that each row belongs to
        self.sequences = torch.full((len(inputs), width, 1), decoder.start_id, device=self.device)
        self.totals = torch.full((len(inputs), width), -torch.inf, device=self.device)  # each beam's log-probability
        self.totals[:, 0] = 0  # The beams start alike, so only one of them may branch.

    def next_log_probs(self) -> Tensor:
        """Return [R * B, V]."""
        return self._state.step(self.sequences[:, :, -1].flatten()).log_softmax(1)

    def branch(self, log_probs: Tensor) -> Tensor:
        """Replace the beams by their likeliest continuations, best first, and return the new tokens [R, 2 * B]."""
        # Of twice as many candidates as beams, at least half continue, since each beam can end only once.
        log_probs, ids = top_k(log_probs, 2 * self._width)
        log_probs = log_probs.unflatten(0, self.totals.shape)
        self.totals, candidates = (self.totals[:, :, None] + log_probs).flatten(1).topk(2 * self._width)
        self._parents = candidates // log_probs.shape[2]
        tokens = ids.reshape(len(candidates), -1).gather(1, candidates)
        self.sequences = torch.cat([self.sequences.take_along_dim(self._parents[:, :, None], 1), tokens[:, :, None]], 2)
        return tokens

    def prune(self, has_ended: Tensor) -> None:
        """Keep as beams the best candidates that have not ended [R, 2 * B]."""
        self.totals, live = self.totals.masked_fill(has_ended, -torch.inf).topk(self._width)
        self.sequences = self.sequences.take_along_dim(live[:, :, None], 1)
        self._state.reorder_beams(self._parents.gather(1, live))

    def keep(self, continues: list[bool]) -> None:
        """Drop the inputs that are done. The others may change their order."""
        rows = _compact(continues)
        if len(rows) < len(self.active):
            self._state.keep(rows)
            self.active = [self.active[row] for row in rows]
            self.sequences = self.sequences[rows]
            self.totals = self.totals[rows]


def beam_search(decoder: Decoder, inputs: Sequence[Ids], limit: int, banned: Tensor, beams: int) -> list[list[int]]:
    """Search as t5x does: an output's score is its log-probability over ((5 + length) / 6) ** 0.6.

    An input is done when no live beam could beat its best finished output. If none finishes, the likeliest live
    beam is the output.
    """
    live = Beams(decoder, inputs, limit, beams)
    banned = banned.to(live.device)
    outputs: list[list[int]] = [[] for _ in inputs]
    best_finished = [-math.inf] * len(inputs)
    for length in range(1, limit + 1):
        log_probs = live.next_log_probs()
        check_finite(log_probs[:, 0])
        has_ended = live.branch(log_probs.index_fill_(1, banned, -torch.inf)) == decoder.end_id

        scores, winners = live.totals.masked_fill(~has_ended, -torch.inf).div(_penalty(length)).max(1)
        for row, (index, score) in enumerate(zip(live.active, scores.tolist(), strict=True)):
            if score > best_finished[index]:
                outputs[index] = live.sequences[row, winners[row], 1:].tolist()
                best_finished[index] = score

        live.prune(has_ended)
        bounds = (live.totals[:, 0] / _penalty(limit)).tolist()
        live.keep([bound > best_finished[index] for index, bound in zip(live.active, bounds, strict=True)])
        if not live.active:
            break
    for index, sequence in zip(live.active, live.sequences[:, 0, 1:].tolist(), strict=True):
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
    check_finite(totals)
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


def check_finite(scores: Tensor) -> None:
    if not scores.isfinite().all():
        raise SpanloomError("The model's logits are not finite, so it has no outputs to score. Its weights are broken.")
