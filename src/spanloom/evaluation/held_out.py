"""Scores a model on a corpus's held-out part, by the loss of the true targets. The noise is the same every time."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from spanloom.batching.order import shuffled_rows
from spanloom.errors import SpanloomError
from spanloom.evaluation.batch_runner import BatchRunner, OnProgress
from spanloom.evaluation.encoder_runner import Runner
from spanloom.evaluation.scoring import BaseEvaluation, Measurement
from spanloom.metrics.catalogue import Metric
from spanloom.metrics.intervals import estimate_metric
from spanloom.metrics.outcomes import Outcomes
from spanloom.metrics.pretraining import HIDDEN_TOKEN_LOSS, PRETRAINING_METRICS, UNIGRAM_ENTROPY
from spanloom.runs.scores import ScoreFiles
from spanloom.tasks.corpus_settings import CorpusSettings
from spanloom.tasks.examples import MASKED_LM, NEXT_SENTENCE, Example
from spanloom.tasks.masked_lm import MaskedLmExamples
from spanloom.tasks.span_corruption import SpanCorruptionExamples
from spanloom.tokenization.tokenizer import Tokenizer

_DEFAULT_LIMIT = 1000  # examples
_BATCH_TOKENS = 4096
_MAX_LOGITS = 2**24  # held in memory at once


@dataclass(frozen=True)
class CorpusEvaluation(BaseEvaluation):
    task_settings: CorpusSettings
    data: SpanCorruptionExamples | MaskedLmExamples
    fingerprint: str  # of the data
    limit: int | None = None

    @cached_property
    def rows(self) -> list[int]:
        """The indices of a fixed random sample of the examples."""
        count = min(len(self.data), self.limit or _DEFAULT_LIMIT)
        return sorted(shuffled_rows(np.arange(count), len(self.data), 0).tolist())

    def _task_settings(self) -> dict[str, Any]:
        return self.task_settings.model_dump(exclude={"corpus", "fraction", "split_seed"}) | {
            "data": self.fingerprint,
            "limit": len(self.rows) if len(self.rows) < len(self.data) else None,
            "metrics": [[name, name, PRETRAINING_METRICS[name].method] for name in self.task_settings.named_metrics],
        }

    def trial(self) -> "CorpusEvaluation":
        """Return a quick version of this evaluation, on two examples."""
        return replace(self, limit=2)

    def _measure(self, runner: Runner, step: int, files: ScoreFiles, on_progress: OnProgress) -> Measurement:
        batch_size = max(1, _BATCH_TOKENS // sum(self.data.longest))
        batches = [self.rows[start : start + batch_size] for start in range(0, len(self.rows), batch_size)]
        examples = ([self.data.example(row, noise_seed=0) for row in rows] for rows in batches)
        lines: list[dict[str, Any]] = []
        for rows, results in zip(batches, runner.map_batches(_score_batch, examples), strict=True):
            lines += [{"row": row} | result for row, result in zip(rows, results, strict=True)]
            on_progress(len(lines))
        files.write_predictions(self.task, self.split, step, lines)

        outcomes = Outcomes([], [], np.arange(len(lines)))
        names = self.task_settings.named_metrics
        estimates = {name: estimate_metric(_metric_over(lines, name), outcomes) for name in names}
        counts = {}
        if hidden_tokens := sum(line["hidden_tokens"] for line in lines):
            counts[HIDDEN_TOKEN_LOSS] = sum(line["hidden_loss"] for line in lines) / hidden_tokens
            counts[UNIGRAM_ENTROPY] = self.data.unigram_entropy
        return Measurement(len(lines), estimates, counts)


def _metric_over(lines: list[dict[str, Any]], name: str) -> Metric:
    """Return a metric that reads the per-example sums in `lines`, since a corpus has no predicted texts."""
    ratio = PRETRAINING_METRICS[name]
    return Metric(lambda outcomes: ratio.statistic(lines), is_share=ratio.is_share)


@torch.no_grad()
def _score_batch(runner: BatchRunner, examples: list[Example]) -> list[dict[str, Any]]:
    """Return, for each example and head, the number of targets, their summed loss, and how many are predicted right."""
    batch, features_by_head = runner.features(examples)
    lines: list[dict[str, Any]] = [{} for _ in examples]
    slice_size = max(1, _MAX_LOGITS // runner.model.config.vocab_size)
    for name, features in features_by_head.items():
        head = runner.model.head(name)
        targets = batch.targets[name]
        slices = zip(features.split(slice_size), targets.labels.to(features.device).split(slice_size), strict=True)
        per_target = torch.cat([_loss_and_correctness(head(x), labels) for x, labels in slices]).cpu()
        counts = [example.target_counts[name] for example in examples]
        by_example = per_target[targets.weights > 0].double().split(counts)
        sums = torch.stack([rows.sum(0) for rows in by_example])
        if not sums.isfinite().all():
            raise SpanloomError("The model's loss is not finite. Its weights are broken.")
        keys = ("pairs", "pair_loss", "pair_right") if name == NEXT_SENTENCE else ("tokens", "loss", "right")
        for line, count, (loss, correct) in zip(lines, counts, sums.tolist(), strict=True):
            line |= zip(keys, (count, loss, int(correct)), strict=True)
        if name != NEXT_SENTENCE:
            for line, example, rows in zip(lines, examples, by_example, strict=True):
                losses = rows[:, 0].numpy()[_is_hidden(example, runner.tokenizer)]
                line |= {"hidden_tokens": len(losses), "hidden_loss": float(losses.sum())}
    return lines


def _is_hidden(example: Example, tokenizer: Tokenizer) -> NDArray[np.bool_]:
    """Return for each target whether it is under a [MASK], or is text within a span, as opposed to a sentinel."""
    if targets := example.head_targets.get(MASKED_LM):
        return np.asarray(example.input[targets.positions] == tokenizer.mask_id)
    return ~np.isin(example.target, [*tokenizer.span_sentinel_ids, tokenizer.end_id])


def _loss_and_correctness(logits: Tensor, labels: Tensor) -> Tensor:
    """From logits [N, classes] and labels [N], return [N, 2]: the loss, and 1 where the label is the most likely."""
    return torch.stack([F.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) == labels], 1)
