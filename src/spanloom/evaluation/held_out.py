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

from spanloom.batching.order import shuffled_rows
from spanloom.errors import SpanloomError
from spanloom.evaluation.batch_runner import BatchRunner
from spanloom.evaluation.encoder_runner import Runner
from spanloom.metrics.catalogue import Metric
from spanloom.metrics.intervals import estimate_metrics
from spanloom.metrics.outcomes import Outcomes, Statistic
from spanloom.metrics.pretraining import PRETRAINING_METRICS
from spanloom.runs.scores import Score, ScoreFiles
from spanloom.tasks.corpus_settings import CorpusSettings
from spanloom.tasks.examples import NEXT_SENTENCE, Example
from spanloom.tasks.masked_lm import MaskedLmExamples
from spanloom.tasks.span_corruption import SpanCorruptionExamples

EXAMPLES = 1000  # unless a limit is given
_TOKENS_AT_ONCE = 4096
_LOGITS_AT_ONCE = 2**24


_TOKEN_COLUMNS = ("tokens", "loss", "right")
_PAIR_COLUMNS = ("pairs", "pair_loss", "pair_right")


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
        metrics = [[name, name, PRETRAINING_METRICS[name].method] for name in self.task_settings.named_metrics]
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
        judged = generator.map_batches(_score_batch, examples)
        for rows, sums in zip(batches, judged, strict=True):
            lines += [{"row": row} | own for row, own in zip(rows, sums, strict=True)]
            on_progress(len(lines))
        files.write_predictions(self.task, self.split, step, lines)

        metrics = {
            name: Metric(partial(_statistic, name, lines), extremes=()) for name in self.task_settings.named_metrics
        }
        values = {
            name: own._asdict()
            for name, own in estimate_metrics(metrics, Outcomes([], [], np.arange(len(lines))))[0].items()
        }
        seconds = round(time.perf_counter() - began, 3)
        score = Score(self.task, self.split, step, checkpoint, self.settings, len(lines), seconds, {}, values, 0.0, "")
        files.write_score(score)
        files.write_summary(self.task, self.split, self.settings)
        return score


def _statistic(name: str, lines: Sequence[dict[str, Any]], _: Outcomes) -> Statistic:
    return PRETRAINING_METRICS[name].statistic(lines)


@torch.no_grad()
def _score_batch(runner: BatchRunner, examples: list[Example]) -> list[dict[str, Any]]:
    """Return, for each example and head, the number of targets, their summed loss, and how many are predicted right."""
    batch, all_features = runner.features(examples)
    lines: list[dict[str, Any]] = [{} for _ in examples]
    for name, features in all_features.items():
        head = runner.model.head(name)
        size = max(1, _LOGITS_AT_ONCE // runner.model.config.vocab_size)
        slices = zip(features.split(size), batch.targets[name].labels.to(features.device).split(size), strict=True)
        judged = torch.cat([_judged(head(rows), labels) for rows, labels in slices]).cpu()
        counts = [example.target_counts[name] for example in examples]
        columns = _PAIR_COLUMNS if name == NEXT_SENTENCE else _TOKEN_COLUMNS
        for line, sums in zip(lines, _summed(judged[batch.targets[name].weights > 0], counts, columns), strict=True):
            line |= sums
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
