"""Scores a corpus's held-out part: the loss of its true targets, under noise that is always the same."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.batching.batch import Batch
from spanloom.batching.order import shuffled_rows
from spanloom.batching.packed import fixed_batch
from spanloom.batching.ragged import ragged_batch
from spanloom.errors import SpanloomError
from spanloom.evaluation.encoder_runner import EncoderRunner, Runner
from spanloom.evaluation.generation import Generator
from spanloom.metrics.catalogue import Metric
from spanloom.metrics.intervals import estimates
from spanloom.metrics.outcomes import Outcomes, Statistic
from spanloom.metrics.ratios import RATIOS
from spanloom.runs.scores import Score, ScoreFiles
from spanloom.tasks.corpus_settings import CorpusSettings
from spanloom.tasks.examples import MASKED_LM, NEXT_SENTENCE, Example
from spanloom.tasks.masked_lm import MaskedLmExamples
from spanloom.tasks.span_corruption import SpanCorruptionExamples

EXAMPLES = 1000  # unless a limit is given
_TOKENS_AT_ONCE = 4096
_LOGITS_AT_ONCE = 2**24


_COLUMNS = {MASKED_LM: ("tokens", "loss", "right"), NEXT_SENTENCE: ("pairs", "pair_loss", "pair_right")}


@dataclass(frozen=True)
class CorpusEvaluation:
    task: str
    split: str
    task_settings: CorpusSettings
    data: SpanCorruptionExamples | MaskedLmExamples
    fingerprint: str
    limit: int | None = None

    @cached_property
    def rows(self) -> list[int]:
        count = min(len(self.data), self.limit or EXAMPLES)
        return sorted(shuffled_rows(np.arange(count), len(self.data), 0).tolist())

    @cached_property
    def settings(self) -> dict[str, Any]:
        own = {"data": self.fingerprint, "limit": len(self.rows) if len(self.rows) < len(self.data) else None}
        metrics = [[name, name, RATIOS[name].method] for name in self.task_settings.named_metrics]
        return self.task_settings.model_dump(exclude={"corpus", "fraction", "split_seed"}) | own | {"metrics": metrics}

    def trial(self) -> "CorpusEvaluation":
        return replace(self, limit=2)

    def run(
        self,
        generator: Runner,
        step: int,
        checkpoint: str,
        files: ScoreFiles,
        on_progress: Callable[[int], None] = lambda done: None,
    ) -> Score:
        began, lines = time.perf_counter(), list[dict[str, Any]]()
        size = max(1, _TOKENS_AT_ONCE // sum(self.data.longest))
        batches = [self.rows[start : start + size] for start in range(0, len(self.rows), size)]
        examples = ([self.data.example(row, noise=0) for row in rows] for rows in batches)
        judged = (
            generator.map_batches(_of_encoder, examples)
            if isinstance(generator, EncoderRunner)
            else generator.map_batches(_of_t5, examples)
        )
        for rows, sums in zip(batches, judged, strict=True):
            lines += [{"row": row} | own for row, own in zip(rows, sums, strict=True)]
            on_progress(len(lines))
        files.write_predictions(self.task, self.split, step, lines)

        metrics = {
            name: Metric(partial(_statistic, name, lines), extremes=()) for name in self.task_settings.named_metrics
        }
        values = {
            name: own._asdict() for name, own in estimates(metrics, Outcomes([], [], np.arange(len(lines))))[0].items()
        }
        seconds = round(time.perf_counter() - began, 3)
        score = Score(self.task, self.split, step, checkpoint, self.settings, len(lines), seconds, {}, values, 0.0, "")
        files.write_score(score)
        files.write_summary(self.task, self.split, self.settings)
        return score


def _statistic(name: str, lines: Sequence[dict[str, Any]], _: Outcomes) -> Statistic:
    return RATIOS[name].statistic(lines)


@torch.no_grad()
def _of_t5(generator: Generator, examples: list[Example]) -> list[dict[str, Any]]:
    laid_out = (fixed_batch if generator.hardware.is_static else ragged_batch)(examples)
    assert isinstance(laid_out, Batch)
    model, batch = generator.model, laid_out.to(generator.hardware.device)
    with generator.hardware.autocast(decoding=True):
        size = max(1, _LOGITS_AT_ONCE // len(model.head))
        slices = zip(model.states(batch).split(size), batch.targets.split(size), strict=True)
        judged = torch.cat([_judged((states @ model.head.T).float(), targets) for states, targets in slices])
    return _summed(
        judged.cpu()[laid_out.weights > 0], [len(example.target) for example in examples], _COLUMNS[MASKED_LM]
    )


def _of_encoder(labeller: EncoderRunner, examples: list[Example]) -> list[dict[str, Any]]:
    lines: list[dict[str, Any]] = [{} for _ in examples]
    for head, logits in labeller.logits(examples).items():
        answers = [example.head_targets[head].labels for example in examples]
        judged = _judged(logits, torch.from_numpy(np.concatenate(answers)))
        for line, own in zip(lines, _summed(judged, [len(own) for own in answers], _COLUMNS[head]), strict=True):
            line |= own
    return lines


def _judged(logits: Tensor, answers: Tensor) -> Tensor:
    """[N, classes] and [N] -> [N, 2]: the loss, and whether the answer is the likeliest."""
    return torch.stack([F.cross_entropy(logits, answers, reduction="none"), logits.argmax(1) == answers], 1)


def _summed(judged: Tensor, lengths: list[int], names: Sequence[str]) -> list[dict[str, Any]]:
    """For each example: its answers, their summed loss, and how many of them are the likeliest."""
    sums = torch.stack([own.sum(0) for own in judged.double().split(lengths)])
    if not sums.isfinite().all():
        raise SpanloomError("The model's loss is not finite. Its weights are broken.")
    rows = zip(lengths, sums.tolist(), strict=True)
    return [dict(zip(names, (length, loss, int(right)), strict=True)) for length, (loss, right) in rows]
