"""An encoder-decoder's outputs for any number of inputs, in their order."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from spanloom.errors import InputError
from spanloom.evaluation.batch_runner import BatchRunner, OnProgress
from spanloom.evaluation.constraints import Constraints
from spanloom.evaluation.generation_options import GenerationOptions
from spanloom.evaluation.n_best_search import n_best_search
from spanloom.evaluation.sampling import sample
from spanloom.evaluation.search import beam_search, constrained_greedy, greedy, log_likelihoods
from spanloom.models.model import Decoder
from spanloom.tasks.examples import Ids
from spanloom.tasks.explanations import SEPARATOR
from spanloom.tasks.outputs.base import by_label
from spanloom.tokenization.tokenizer import Tokenizer

# The limits of a batch. They don't depend on the machine's memory, so that results don't either.
_MAX_ROWS = 256
_MAX_CONTINUATIONS = 1024  # of one input. Each has a row of logits as wide as the vocabulary.
INPUT_SLOTS = 8192
_UNCACHED_INPUT_SLOTS = 32768  # for a decoder that caches no keys and values of the inputs
_OUTPUT_SLOTS = 32768


class Seq2SeqRunner(BatchRunner):
    """Generates outputs with an encoder-decoder, or compares the likelihood of labels."""

    @cached_property
    @torch.no_grad()
    def decoder(self) -> Decoder:
        with self.hardware.autocast(decoding=True):  # The precision decides which decoder can be used.
            return self.model.make_decoder(self.hardware.is_static)

    def generate(
        self, inputs: Sequence[Ids], limit: int, beams: int = 1, on_progress: OnProgress = lambda _: None
    ) -> list[list[int]]:
        """Return at most `limit` ids for each input, the end token included."""
        return [best for (best,) in self.search(inputs, limit, GenerationOptions(beams), on_progress)]

    def search(
        self, inputs: Sequence[Ids], limit: int, options: GenerationOptions, on_progress: OnProgress = lambda _: None
    ) -> list[list[list[int]]]:
        """Return the `n_best` outputs of each input, or its one output, as `generate` does."""
        outputs: dict[int, list[list[int]]] = {}
        sentinels = set(self.tokenizer.sentinel_ids)
        has_sentinel = np.array([not sentinels.isdisjoint(ids.tolist()) for ids in inputs], bool)
        lengths = np.array([len(ids) for ids in inputs])
        samples = (options.n_best or 1) if options.samples else 1  # Each is a row of the batch.
        beams = options.width * samples
        slots = input_slots(self.decoder, limit, options.width) // samples
        for allow_sentinels in (False, True):
            banned = banned_ids(self.tokenizer, self.model.config.vocab_size, allow_sentinels)
            banned += options.suppress_tokens or ()
            batches = list(
                generation_batches(np.flatnonzero(has_sentinel == allow_sentinels), lengths, limit, beams, slots)
            )
            search = partial(_search, limit=limit, options=options, banned=banned)
            results = self.map_batches(search, ([inputs[row] for row in rows] for rows in batches))
            for rows, batch_outputs in zip(batches, results, strict=True):
                outputs |= zip(rows, batch_outputs, strict=True)
                on_progress(len(outputs))
        return [outputs[row] for row in range(len(inputs))]

    def probabilities(
        self,
        inputs: Sequence[Ids],
        labels: Sequence[str],
        explains: bool,
        on_progress: OnProgress = lambda _: None,
        top: int | None = None,
    ) -> list[dict[str, float]]:
        """Return, for each input, the probability that the output is each label, given that it is one of them.

        If the task `explains`, a label that is followed by an explanation counts too. With `top`, only that many of
        the likeliest labels are returned.
        """
        continuations = [[*encoding.ids, self.tokenizer.end_id] for encoding in self.tokenizer.encode(labels)]
        if len({tuple(ids) for ids in continuations}) < len(labels):
            raise InputError(f"This vocabulary can't tell all of these labels apart: {', '.join(labels)}.")
        if explains:
            prefixes = [(label + SEPARATOR).rstrip() for label in labels]
            continuations += [encoding.ids for encoding in self.tokenizer.encode(prefixes)]
        continuations = [self.tokenizer.prefix_ids + ids for ids in continuations]
        lengths = np.array([len(ids) for ids in inputs])
        batches = list(
            generation_batches(np.arange(len(inputs)), lengths, max(map(len, continuations)), len(continuations))
        )
        score = partial(_log_likelihoods, continuations=continuations)
        results = self.map_batches(score, ([inputs[row] for row in rows] for rows in batches))
        shares: dict[int, dict[str, float]] = {}
        for rows, totals in zip(batches, results, strict=True):
            label_totals = totals.double().unflatten(1, (-1, len(labels))).logsumexp(1)
            distributions = [by_label(row, labels, top) for row in label_totals.softmax(1).numpy()]
            shares |= zip(rows, distributions, strict=True)
            on_progress(len(shares))
        return [shares[row] for row in range(len(inputs))]


@torch.no_grad()
def _search(
    generator: Seq2SeqRunner, inputs: list[Ids], limit: int, options: GenerationOptions, banned: list[int]
) -> list[list[list[int]]]:
    decoder = generator.decoder
    constraints = Constraints(options, torch.tensor(banned, dtype=torch.int64), decoder.end_id)
    with generator.hardware.autocast(decoding=True):
        if options.samples:
            return sample(decoder, inputs, limit, constraints)
        if options.width > 1 and not options.is_plain:
            return n_best_search(decoder, inputs, limit, constraints)
        if options.width > 1:
            outputs = beam_search(decoder, inputs, limit, constraints.banned, options.width)
        elif options.is_plain:
            outputs = greedy(decoder, inputs, limit, constraints.banned)
        else:
            outputs = constrained_greedy(decoder, inputs, limit, constraints)
    return [[ids] for ids in outputs]


@torch.no_grad()
def _log_likelihoods(generator: Seq2SeqRunner, inputs: list[Ids], continuations: list[list[int]]) -> Tensor:
    with generator.hardware.autocast(decoding=True):
        starts = range(0, len(continuations), _MAX_CONTINUATIONS)
        parts = [continuations[start : start + _MAX_CONTINUATIONS] for start in starts]
        return torch.cat([log_likelihoods(generator.decoder, inputs, part) for part in parts], 1)


def input_slots(decoder: Decoder, limit: int, beams: int) -> int:
    """Return how many input tokens a batch may have."""
    return INPUT_SLOTS if decoder.caches_cross_attention(limit, beams) else _UNCACHED_INPUT_SLOTS


def banned_ids(tokenizer: Tokenizer, vocabulary: int, allow_sentinels: bool) -> list[int]:
    """Return the ids never to generate: the embedding's spare rows, and sentinels unless the input has some to fill."""
    return [*([] if allow_sentinels else tokenizer.sentinel_ids), *range(tokenizer.size, vocabulary)]


def generation_batches(
    rows: Ids, lengths: Ids, limit: int, beams: int, slots: int = INPUT_SLOTS
) -> Iterator[list[int]]:
    """Yield rows of similar length. The longest come first, so that a lack of memory shows at once."""
    ordered: list[int] = rows[np.argsort(-lengths[rows], kind="stable")].tolist()
    start = 0
    while start < len(ordered):
        size = max(1, min(_MAX_ROWS // beams, slots // lengths[ordered[start]], _OUTPUT_SLOTS // (limit * beams)))
        yield ordered[start : start + size]
        start += size
