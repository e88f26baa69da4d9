"""The contenders of `time_to_loss.py`. Each pre-trains a tiny model for a fixed time, and records held-out losses."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.training import IGNORE_INDEX, masked_lm_labels, pad
from spanloom.batching.order import DataOrder, shuffled_rows
from spanloom.devices.engines import engine_for
from spanloom.devices.hardware import Hardware
from spanloom.devices.settings import HardwareSettings
from spanloom.models.bert.config import BertConfig
from spanloom.models.config import ModelConfig
from spanloom.models.huggingface import save_pretrained
from spanloom.models.weights import fresh_model, initial_tensors, named_tensors
from spanloom.runs.position import Position
from spanloom.tasks.corpus_settings import CorpusSettings, MaskedLmSettings
from spanloom.tasks.examples import Example
from spanloom.tasks.masked_lm import MaskedLmExamples
from spanloom.tasks.span_corruption import SpanCorruptionExamples
from spanloom.training.batches import new_phase
from spanloom.training.loop import train
from spanloom.training.optimizers import new_optimizer
from spanloom.training.schedules import learning_rate
from spanloom.training.settings import Stage, TrainSettings

BATCH_SIZE = 64
MICRO_BATCH_TOKENS = 4096
HELD_OUT_EXAMPLES = 500
HELD_OUT_BATCH_SIZE = 50
SCHEDULE_STEPS = 10_000  # A trial's time is mapped onto a schedule of this many steps.
TURNS = 20  # A trial's time is divided into this many turns, between which the other contenders run.

Weights = dict[str, nn.Parameter]
LossCurve = list[tuple[float, float]]  # seconds of training, and the held-out loss after them


@dataclass(frozen=True)
class Method:
    """A way to train, with the peak learning rates to try it at."""

    optimizer: str | dict[str, Any]  # as a recipe writes it
    schedule: str
    peak_rates: tuple[float, ...]
    clip_norm: float | None = 1.0
    task_overrides: dict[str, float] = field(default_factory=dict)  # for training, but not for the held-out examples


@dataclass(frozen=True)
class Trial:
    """One run of a method, which lasts for `seconds`."""

    config: ModelConfig
    task: CorpusSettings
    method: Method
    peak_rate: float
    seed: int
    seconds: float

    def learning_rate_after(self, seconds: float) -> float:
        """The schedule follows the clock, so that it ends with the run. Unless constant, it warms up for a tenth."""
        warmup = 0 if self.method.schedule == "constant" else SCHEDULE_STEPS // 10
        stage = Stage(schedule=self.method.schedule, peak=self.peak_rate, warmup=warmup, steps=SCHEDULE_STEPS)
        return learning_rate([stage], int(SCHEDULE_STEPS * seconds / self.seconds))

    def examples(self, split: str) -> SpanCorruptionExamples | MaskedLmExamples:
        task = self.task.model_copy(update=self.method.task_overrides) if split == "train" else self.task
        if isinstance(task, MaskedLmSettings):
            return MaskedLmExamples(task.open(), split, task)
        return SpanCorruptionExamples(task.open(), split, task)

    def order(self) -> DataOrder:
        return DataOrder({"text": self.examples("train")}, {"text": 1.0}, self.seed)


# A loop is given a function that returns the current learning rate. It yields the weights after each step.
TrainingLoop = Callable[[Trial, Callable[[], float]], Iterator[Weights]]


def spanloom_loop(trial: Trial, current_rate: Callable[[], float]) -> Iterator[Weights]:
    hardware = Hardware.choose(HardwareSettings(device="cpu", precision="fp32"))
    model = fresh_model(trial.config, trial.seed, hardware.device)
    weights = named_tensors(model)
    settings = TrainSettings(
        task="text",
        steps=10**9,
        batch_size=BATCH_SIZE,
        optimizer=trial.method.optimizer,
        learning_rate=current_rate(),
        clip_norm=trial.method.clip_norm,
    )
    phase = new_phase(settings, trial.order(), hardware, MICRO_BATCH_TOKENS)
    optimizer = new_optimizer(weights, settings.optimizer)
    for _ in train(model, optimizer, phase, engine_for(hardware), trial.seed, Position()):
        yield weights
        settings.learning_rate[0] = Stage(peak=current_rate())


def transformers_loop(trial: Trial, current_rate: Callable[[], float]) -> Iterator[Weights]:
    """Train from the same initial weights and on the same examples as Spanloom, with the paper's optimizer."""
    from transformers import Adafactor

    model = _transformers_model(trial).train()
    order = trial.order()
    weights = dict(model.named_parameters())
    optimizer: torch.optim.Optimizer
    if isinstance(trial.config, BertConfig):
        groups = [
            {"params": [weight for weight in weights.values() if weight.ndim > 1], "weight_decay": 0.01},
            {"params": [weight for weight in weights.values() if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, eps=1e-6, fused=True)
    else:
        optimizer = Adafactor(weights.values(), lr=trial.peak_rate, scale_parameter=True, relative_step=False)
    for step in count():
        model(**_collate(order.examples(step * BATCH_SIZE, BATCH_SIZE))).loss.backward()
        if trial.method.clip_norm:
            nn.utils.clip_grad_norm_(weights.values(), trial.method.clip_norm)
        for group in optimizer.param_groups:
            group["lr"] = current_rate()
        optimizer.step()
        optimizer.zero_grad()
        yield weights


def run_trial(loop: TrainingLoop, trial: Trial, _workload: object) -> Iterator[LossCurve]:
    """Yield the curve so far, once as a warm-up and then after each turn.

    Loading, the first step and scoring are not timed.
    """
    curve: LossCurve = []
    elapsed = 0.0
    held_out_loss = _make_scorer(trial)
    steps = loop(trial, lambda: trial.learning_rate_after(elapsed))
    weights = next(steps)
    for turn in range(TURNS + 1):
        while elapsed < trial.seconds * turn / TURNS:
            start = time.perf_counter()
            next(steps)
            elapsed += time.perf_counter() - start
        # Scoring is slow, so it starts at half time. A loss that was reached earlier is recorded then.
        if 2 * turn >= TURNS:
            curve.append((elapsed, held_out_loss(weights)))
        yield curve


def _make_scorer(trial: Trial) -> Callable[[Weights], float]:
    """Return a function for the held-out loss. All contenders are scored by transformers, on the same noised text."""
    model = _transformers_model(trial)
    examples = trial.examples("validation")
    batch_rows = shuffled_rows(np.arange(HELD_OUT_EXAMPLES), len(examples), 0).reshape(-1, HELD_OUT_BATCH_SIZE)
    batches = [_collate([examples.example(row, 0) for row in rows]) for rows in batch_rows.tolist()]
    label_counts = [int((batch["labels"] >= 0).sum()) for batch in batches]

    @torch.no_grad()
    def held_out_loss(weights: Weights) -> float:
        for name, parameter in model.named_parameters():
            parameter.copy_(weights[name])
        return float(np.average([model(**batch).loss for batch in batches], weights=label_counts))

    return held_out_loss


def _transformers_model(trial: Trial) -> nn.Module:
    """Return a transformers model with Spanloom's initial weights for the trial."""
    from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

    with tempfile.TemporaryDirectory() as folder:
        save_pretrained(trial.config, initial_tensors(trial.config, trial.seed), Path(folder))
        model_class = AutoModelForMaskedLM if isinstance(trial.config, BertConfig) else AutoModelForSeq2SeqLM
        return model_class.from_pretrained(folder, use_cache=False, attn_implementation="sdpa")


def _collate(examples: list[Example]) -> dict[str, Tensor]:
    """Return the padded arguments of a transformers model's `forward`."""
    ids = pad([example.input for example in examples])
    if examples[0].head_targets:
        labels = masked_lm_labels(examples, ids)
    else:
        labels = pad([example.target for example in examples], IGNORE_INDEX)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": labels}
