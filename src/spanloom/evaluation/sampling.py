"""Draws outputs at random, such that each depends only on the seed and on its own input.

It takes the token with the largest score plus Gumbel noise, which is a draw from the softmax. The noise is a hash of
the input, the position and the token, so there is no random state. Rounding, which varies with the batch, matters only
if the best two sums are all but equal; with a cumulative distribution, it would matter at every token's boundary.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spanloom.evaluation.constraints import Constraints
from spanloom.evaluation.generation_options import DEFAULT_TOP_K, GenerationOptions
from spanloom.evaluation.search import check_finite, decode, top_k
from spanloom.models.model import Decoder
from spanloom.tasks.examples import Ids

Hashes = NDArray[np.uint64]


def sample(decoder: Decoder, inputs: Sequence[Ids], limit: int, constraints: Constraints) -> list[list[list[int]]]:
    """Return `n_best` samples for each input. The first ones are the same however many are asked for."""
    options = constraints.options
    count = options.n_best or 1
    keys = np.array([_key(options.seed or 0, ids, number) for ids in inputs for number in range(count)], np.uint64)

    def choose(logits: Tensor, sequences: Tensor, active: list[int]) -> Tensor:
        check_finite(logits[:, 0])
        scores, ids = _candidates(constraints.apply(logits, sequences), options)
        position_keys = _hash(keys[active], np.array([sequences.shape[1]], np.uint64))
        noisy, choices = (scores + _gumbel_noise(position_keys, ids)).max(1)
        tokens = ids.gather(1, choices[:, None])[:, 0]
        return tokens.where(noisy.isfinite(), decoder.end_id).to(logits.device)  # An output with no way on ends.

    outputs = decode(decoder, [ids for ids in inputs for _ in range(count)], limit, choose)
    return [outputs[start : start + count] for start in range(0, len(outputs), count)]


def _candidates(scores: Tensor, options: GenerationOptions) -> tuple[Tensor, Tensor]:
    """Apply the temperature, top-k and then top-p to [N, V]. Return scores and ids [N, K], on the host."""
    count = DEFAULT_TOP_K if options.top_k is None else options.top_k
    top_p = options.top_p or 1
    if count or top_p < 1:
        scores, ids = top_k(scores, count or scores.shape[1])
    else:
        ids = torch.arange(scores.shape[1]).expand_as(scores)
    scores = scores.cpu().double()
    scores = (scores - scores.amax(1, keepdim=True)) / (options.temperature or 1)
    if top_p < 1:
        probabilities = scores.softmax(1)
        scores[probabilities.cumsum(1) - probabilities >= top_p] = -torch.inf
    return scores, ids.cpu()


def _key(seed: int, ids: Ids, number: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr((seed, number, ids.tolist())).encode(), digest_size=8).digest())


def _gumbel_noise(keys: Hashes, ids: Tensor) -> Tensor:
    """[N], [N, K] -> [N, K]"""
    uniform = ((_hash(keys[:, None], ids.numpy().astype(np.uint64)) >> 12) + 0.5) / 2**52
    return -torch.from_numpy(uniform).log().neg().log()


def _hash(keys: Hashes, counters: Hashes) -> Hashes:
    """Return the outputs of the generator SplitMix64, seeded with `keys`, at the positions `counters`."""
    x = keys + (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> 31), np.uint64)
