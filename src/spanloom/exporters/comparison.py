"""Runs a model and its export on the same inputs, and measures how far their outputs are apart.

Each side is a `Runner`, so that evaluation tokenizes, decodes and scores for both alike. The measure is of logits and
not of predictions, since rounding alone can decide a tie either way.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from spanloom.batching.ragged import ragged_batch
from spanloom.evaluation.encoder_runner import EncoderRunner, Runner
from spanloom.evaluation.generation import Seq2SeqRunner, banned_ids
from spanloom.exporters.formats import CPU
from spanloom.exporters.runtimes import EncoderRuntime, Seq2SeqRuntime, pad
from spanloom.models.encoder import EncoderModel
from spanloom.models.model import Decoder, Model
from spanloom.tasks.examples import MASKED_LM, TEXT, Example, HeadTargets, Ids
from spanloom.tokenization.tokenizer import Tokenizer

STATES = "states"  # stands for a head's name where there is none
_MAX_LOGITS = 2**25  # held in memory at once
_PROBE_LENGTH = 300  # past the windows of attention, and the distances that have a bucket each
_PROBE_TARGET_LENGTH = 20
_FORCED_ROWS = 8  # of each batch, whose log-probabilities are compared


class Comparison(ABC):
    """Whatever the two runners are given counts toward `difference`. Give both the same, the original first."""

    original: Runner
    exported: Runner

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._largest_error = 0.0
        self._largest_output = 0.0

    @property
    def difference(self) -> float:
        """The largest difference between two outputs, as a share of the largest output. It may be infinite."""
        return self._largest_error / (self._largest_output or 1.0)

    def probe(self) -> None:
        """Compare on random tokens, in shapes that the data may lack: one short input, and a long one with padding."""
        generator = np.random.default_rng(0)
        longest = min(self.model.config.shape.longest_input or _PROBE_LENGTH, _PROBE_LENGTH)
        for lengths in ([2], [longest, 2, longest // 3 + 1]):
            self._probe([self._random_ids(generator, length) for length in lengths], generator)

    @abstractmethod
    def _probe(self, inputs: list[Ids], generator: np.random.Generator) -> None: ...

    def _random_ids(self, generator: np.random.Generator, length: int) -> Ids:
        ordinary_ids = np.setdiff1d(np.arange(self.tokenizer.size), self.tokenizer.special_ids)
        return np.append(generator.choice(ordinary_ids, length - 1), self.tokenizer.end_id)

    def _record(self, original: Tensor, exported: Tensor) -> None:
        if original.numel():
            error = (exported - original).abs().nan_to_num(torch.inf, torch.inf).max()
            self._largest_error = max(self._largest_error, float(error))
            self._largest_output = max(self._largest_output, float(original.abs().max()))


class EncoderComparison(Comparison):
    original: EncoderRunner
    exported: EncoderRunner

    def __init__(self, model: EncoderModel, tokenizer: Tokenizer, runtime: EncoderRuntime) -> None:
        super().__init__(model, tokenizer)
        self.head = runtime.head or STATES
        self.original = _FunctionRunner(model, tokenizer, self._run_original)
        self.exported = _FunctionRunner(model, tokenizer, self._run_export)
        self._encoder = model.encoder
        self._runtime = runtime
        self._original_outputs: list[Tensor] = []  # of the batches that the export has yet to run

    def _probe(self, inputs: list[Ids], generator: np.random.Generator) -> None:
        is_pooled = self.head != STATES and self.model.head(self.head).pooled
        examples = []
        for ids in inputs:
            positions = np.zeros(1, np.int64) if is_pooled else np.arange(len(ids) - 1, -1, -7)
            targets = {self.head: HeadTargets(positions, np.zeros_like(positions))}
            examples.append(Example(ids, head_targets=targets, second_length=len(ids) // 2))
        self._run_original(examples)
        self._run_export(examples)

    def _run_original(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        if self.head == STATES:
            batch = ragged_batch(examples)
            outputs = self._encoder(batch.inputs, None, batch.targets[STATES].positions)
        else:
            outputs = EncoderRunner(self.model, self.tokenizer, CPU).logits(examples)[self.head]
        self._original_outputs.append(outputs)
        return {self.head: outputs}

    def _run_export(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        config = self.model.config
        ids, mask = pad([example.input for example in examples])
        second_starts = np.array([len(example.input) - example.second_length for example in examples])
        types = mask * (np.arange(ids.shape[1]) >= second_starts[:, None]) * config.takes_token_types(self.tokenizer)
        rows = max(1, _MAX_LOGITS // (ids.shape[1] * config.vocab_size)) if self.head == MASKED_LM else len(ids)
        parts = []
        for start in range(0, len(ids), rows):
            part = slice(start, start + rows)
            length = mask[part].sum(1).max()
            results = self._runtime.run(*(array[part, :length] for array in (ids, mask, types)))
            for example, result in zip(examples[part], results, strict=True):
                parts.append(result[example.head_targets[self.head].positions] if result.ndim > 1 else result[None])
        outputs = torch.from_numpy(np.concatenate(parts))
        self._record(self._original_outputs.pop(0), outputs)
        return {self.head: outputs.nan_to_num()}


class _FunctionRunner(EncoderRunner):
    """Takes its logits from a function."""

    def __init__(
        self, model: Model, tokenizer: Tokenizer, function: Callable[[Sequence[Example]], dict[str, Tensor]]
    ) -> None:
        super().__init__(model, tokenizer, CPU)
        self._function = function

    def logits(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        return self._function(examples)


class Seq2SeqComparison(Comparison):
    """The export searches in its own runtime, and the original then scores each token that it chose.

    A token counts as differing by as much as the original prefers another one. So a tie costs nothing, even though the
    two outputs part ways after it. This class is the `Decoder` of the exported side.
    """

    original: Seq2SeqRunner
    exported: Seq2SeqRunner

    def __init__(self, model: Model, tokenizer: Tokenizer, runtime: Seq2SeqRuntime) -> None:
        super().__init__(model, tokenizer)
        self.original = Seq2SeqRunner(model, tokenizer, CPU)
        self.exported = _DecoderRunner(model, tokenizer, self)
        self.start_id = self.original.decoder.start_id
        self.end_id = self.original.decoder.end_id
        self._runtime = runtime

    def start(self, inputs: Sequence[Ids], limit: int, beams: int = 1) -> "_Replay":
        vocabulary = self.model.config.vocab_size
        has_sentinels = bool(np.isin(inputs[0], self.tokenizer.sentinel_ids).any())  # All rows of a batch agree.
        banned = banned_ids(self.tokenizer, vocabulary, has_sentinels)
        outputs = self._runtime.generate(inputs, limit, banned)
        targets = [np.array(ids, np.int64) for ids in outputs]
        self._record(*self._original_log_probs(inputs, targets, banned))
        complete = [ids if ids[-1] == self.end_id else np.append(ids, self.end_id) for ids in targets]
        self._compare_log_probs(inputs[:_FORCED_ROWS], complete[:_FORCED_ROWS])
        return _Replay(outputs, vocabulary)

    def caches_cross_attention(self, limit: int, beams: int) -> bool:
        return True

    def _probe(self, inputs: list[Ids], generator: np.random.Generator) -> None:
        self._compare_log_probs(inputs, [self._random_ids(generator, _PROBE_TARGET_LENGTH) for _ in inputs])

    def _compare_log_probs(self, inputs: Sequence[Ids], targets: Sequence[Ids]) -> None:
        _, original = self._original_log_probs(inputs, targets, [])
        self._record(original, torch.from_numpy(np.concatenate(self._runtime.log_probs(inputs, targets))))

    def _original_log_probs(
        self, inputs: Sequence[Ids], targets: Sequence[Ids], banned: list[int]
    ) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities [T] of the best token that is not banned, and of the target's own token."""
        batch, features = self.original.features(list(map(Example, inputs, targets)))
        size = max(1, _MAX_LOGITS // self.model.config.vocab_size)
        best = []
        chosen = []
        for x, ids in zip(features[TEXT].split(size), batch.targets[TEXT].labels.split(size), strict=True):
            log_probs = self.model.head(TEXT)(x).log_softmax(1)
            chosen.append(log_probs.gather(1, ids[:, None])[:, 0])
            log_probs[:, banned] = -torch.inf
            best.append(log_probs.amax(1))
        return torch.cat(best), torch.cat(chosen)


class _DecoderRunner(Seq2SeqRunner):
    """Searches with the decoder that it is given."""

    def __init__(self, model: Model, tokenizer: Tokenizer, decoder: Decoder) -> None:
        super().__init__(model, tokenizer, CPU)
        self.decoder = decoder


class _Replay:
    """A `DecodeState` that leads a greedy search to outputs which are known already."""

    device = CPU.device

    def __init__(self, outputs: list[list[int]], vocabulary: int) -> None:
        self._outputs = [iter(ids) for ids in outputs]
        self._vocabulary = vocabulary

    def step(self, tokens: Tensor) -> Tensor:
        next_tokens = torch.tensor([[next(ids)] for ids in self._outputs])
        return torch.zeros(len(tokens), self._vocabulary).scatter_(1, next_tokens, 1.0)

    def keep(self, rows: list[int]) -> None:
        self._outputs = [self._outputs[row] for row in rows]

    def reorder_beams(self, parents: Tensor) -> None:
        """A single beam is its own parent."""
