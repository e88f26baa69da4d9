"""Outputs for any number of inputs, in their order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from spanloom.errors import InputError
from spanloom.evaluation.batch_runner import BatchRunner
from spanloom.evaluation.search import Decoder, beam_search, greedy, likelihoods
from spanloom.models.t5 import T5
from spanloom.models.t5_decoder import T5Decoder
from spanloom.models.t5_fixed_decoder import FixedDecoder
from spanloom.models.t5_native_decoder import NativeDecoder, folds
from spanloom.tasks.examples import Ids
from spanloom.tasks.explanations import SEPARATOR
from spanloom.tokenization.tokenizer import Tokenizer

# Bounds of a batch. They don't follow the machine's memory, so that a result does not either.
_ROWS = 256
_INPUT_SLOTS = 8192
_FOLDED_INPUT_SLOTS = 32768  # where no keys and values are kept for them
_OUTPUT_SLOTS = 32768


class Generator(BatchRunner[T5]):
    @property
    def decoder(self) -> Decoder:
        if self.hardware.is_static:
            return FixedDecoder
        return NativeDecoder if NativeDecoder.suits(self.model) else T5Decoder

    def generate(
        self, inputs: Sequence[Ids], limit: int, beams: int = 1, on_progress: Callable[[int], None] = lambda done: None
    ) -> list[list[int]]:
        """At most `limit` ids for each input, the end token included."""
        outputs: list[list[int]] = [[] for _ in inputs]
        sentinels, done = set(self.tokenizer.sentinel_ids), 0
        has_gap = np.array([not sentinels.isdisjoint(ids.tolist()) for ids in inputs], bool)
        lengths = np.array([len(ids) for ids in inputs])
        is_folded = self.decoder is NativeDecoder and folds(self.model.config, limit, beams)
        slots = _FOLDED_INPUT_SLOTS if is_folded else _INPUT_SLOTS
        for fills_gaps in (False, True):
            banned = banned_ids(self.tokenizer, self.model.config.vocab_size, fills_gaps)
            batches = list(batches_of(np.flatnonzero(has_gap == fills_gaps), lengths, limit, beams, slots))
            work = partial(_search, limit=limit, beams=beams, banned=banned)
            for rows, results in zip(
                batches, self.map_batches(work, ([inputs[row] for row in own] for own in batches)), strict=True
            ):
                for row, result in zip(rows, results, strict=True):
                    outputs[row] = result
                done += len(rows)
                on_progress(done)
        return outputs

    def probabilities(
        self,
        inputs: Sequence[Ids],
        labels: Sequence[str],
        explains: bool,
        on_progress: Callable[[int], None] = lambda done: None,
    ) -> list[dict[str, float]]:
        """For each input, how likely it is that the output is each label, given that it is one of them.

        If the task `explains`, a label that goes on with an explanation counts too.
        """
        ways = [[[*encoding.ids, self.tokenizer.end_id] for encoding in self.tokenizer.encode(labels)]]
        if len({tuple(ids) for ids in ways[0]}) < len(labels):
            raise InputError(f"This vocabulary can't tell all of these labels apart: {', '.join(labels)}.")
        if explains:
            ways.append([own.ids for own in self.tokenizer.encode([(label + SEPARATOR).rstrip() for label in labels])])
        continuations = [ids for way in ways for ids in way]
        shares, done = torch.empty(len(inputs), len(labels), dtype=torch.float64), 0
        lengths, longest = np.array([len(ids) for ids in inputs]), max(map(len, continuations))
        batches = list(batches_of(np.arange(len(inputs)), lengths, longest, len(continuations)))
        work = partial(_likelihoods, continuations=continuations)
        for rows, totals in zip(
            batches, self.map_batches(work, ([inputs[row] for row in own] for own in batches)), strict=True
        ):
            shares[rows] = totals.double().unflatten(1, (len(ways), -1)).logsumexp(1).softmax(1)
            on_progress(done := done + len(rows))
        return [dict(zip(labels, row, strict=True)) for row in shares.tolist()]


@torch.no_grad()
def _search(generator: Generator, inputs: list[Ids], limit: int, beams: int, banned: list[int]) -> list[list[int]]:
    ids, kind = torch.tensor(banned, dtype=torch.int64), generator.decoder
    with generator.hardware.autocast(decoding=True):
        if beams == 1:
            return greedy(generator.model, inputs, limit, ids, kind)
        return beam_search(generator.model, inputs, limit, ids, beams, kind)


@torch.no_grad()
def _likelihoods(generator: Generator, inputs: list[Ids], continuations: list[list[int]]) -> Tensor:
    with generator.hardware.autocast(decoding=True):
        return likelihoods(generator.model, inputs, continuations, generator.decoder)


def likeliest(probabilities: Mapping[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__)


def banned_ids(tokenizer: Tokenizer, vocabulary: int, fills_gaps: bool) -> list[int]:
    """The embedding's spare rows, which spell nothing; and sentinels, unless the input has gaps to fill."""
    return [*([] if fills_gaps else tokenizer.sentinel_ids), *range(tokenizer.size, vocabulary)]


def batches_of(rows: Ids, lengths: Ids, limit: int, beams: int, slots: int = _INPUT_SLOTS) -> Iterator[list[int]]:
    """Rows of like length. The longest come first, so that a lack of memory shows at once."""
    ordered: list[int] = rows[np.argsort(-lengths[rows], kind="stable")].tolist()
    start = 0
    while start < len(ordered):
        size = max(1, min(_ROWS // beams, slots // lengths[ordered[start]], _OUTPUT_SLOTS // (limit * beams)))
        yield ordered[start : start + size]
        start += size
