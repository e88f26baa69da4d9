"""One timed pre-training run of a tiny model, with Spanloom or with transformers, and its held-out losses."""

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
from torch.nn.utils.rnn import pad_sequence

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
from spanloom.tasks.examples import MASKED_LM, Example
from spanloom.tasks.masked_lm import MaskedLmExamples
from spanloom.tasks.span_corruption import SpanCorruptionExamples
from spanloom.training.batches import new_phase
from spanloom.training.loop import train
from spanloom.training.optimizers import new_optimizer
from spanloom.training.schedules import learning_rate
from spanloom.training.settings import Stage, TrainSettings

CPU = torch.device("cpu")
HELD_OUT_PIECES, BATCH, TURNS = 500, 64, 20
Weights = dict[str, Tensor]
Curve = list[tuple[float, float]]  # seconds of training, and the held-out loss after them


@dataclass(frozen=True)
class Method:
    optimizer: Any
    schedule: str
    rates: tuple[float, ...]
    clip_norm: float | None = 1.0
    task: dict[str, float] = field(default_factory=dict)  # keys that differ from those of the held-out pieces


@dataclass(frozen=True)
class Trial:
    config: ModelConfig
    task: CorpusSettings
    method: Method
    rate: float
    seed: int
    seconds: float

    def rate_after(self, seconds: float) -> float:
        """The schedule follows the clock, so that it ends with the run. All but T5's flat one warm up for a tenth."""
        schedule = self.method.schedule
        stage = Stage(schedule=schedule, peak=self.rate, warmup=1000 * (schedule != "constant"), steps=10_000)
        return learning_rate([stage], int(10_000 * seconds / self.seconds))

    def examples(self, split: str) -> SpanCorruptionExamples | MaskedLmExamples:
        task = self.task.model_copy(update=self.method.task) if split == "train" else self.task
        return (MaskedLmExamples if isinstance(task, MaskedLmSettings) else SpanCorruptionExamples)(
            task.open(), split, task
        )

    def order(self) -> DataOrder:
        return DataOrder({"text": self.examples("train")}, {"text": 1.0}, self.seed)


Learner = Callable[[Trial, Callable[[], float]], Iterator[Weights]]  # asks for the rate of each step


def with_spanloom(trial: Trial, rate: Callable[[], float]) -> Iterator[Weights]:
    hardware, method = Hardware.choose(HardwareSettings(device="cpu", precision="fp32")), trial.method
    model = fresh_model(trial.config, trial.seed, CPU)
    keys = {"optimizer": method.optimizer, "learning_rate": rate(), "clip_norm": method.clip_norm}
    settings, weights = TrainSettings(task="text", steps=10**9, batch_size=BATCH, **keys), named_tensors(model)
    phase, optimizer = new_phase(settings, trial.order(), hardware, 4096), new_optimizer(weights, settings.optimizer)
    for _ in train(model, optimizer, phase, engine_for(hardware), trial.seed, Position()):
        yield weights
        settings.learning_rate[0] = Stage(peak=rate())


def with_transformers(trial: Trial, rate: Callable[[], float]) -> Iterator[Weights]:
    """From the same first weights, on the same examples."""
    from transformers import Adafactor

    model, order, method = _their_model(trial).train(), trial.order(), trial.method
    weights = dict(model.named_parameters())
    if isinstance(trial.config, BertConfig):
        groups = [
            {"params": [own for own in weights.values() if (own.ndim > 1) == decays], "weight_decay": 0.01 * decays}
            for decays in (True, False)
        ]
        optimizer = torch.optim.AdamW(groups, eps=1e-6, fused=True)
    else:
        optimizer = Adafactor(weights.values(), lr=trial.rate, scale_parameter=True, relative_step=False)
    for step in count():
        model(**_padded(order.examples(step * BATCH, BATCH))).loss.backward()
        if method.clip_norm:
            nn.utils.clip_grad_norm_(weights.values(), method.clip_norm)
        for group in optimizer.param_groups:
            group["lr"] = rate()
        optimizer.step()
        optimizer.zero_grad()
        yield weights


def in_turns(learner: Learner, trial: Trial, _: object) -> Iterator[Curve]:
    """A contender for a race. Loading, the first step and the scoring are off the clock."""
    points, spent = Curve(), 0.0
    judge, running = _judge(trial), learner(trial, lambda: trial.rate_after(spent))
    weights = next(running)
    for turn in range(TURNS + 1):
        while spent < trial.seconds * turn / TURNS:
            began = time.perf_counter()
            next(running)
            spent += time.perf_counter() - began
        if 2 * turn >= TURNS:  # Scoring is slow. Whoever arrives sooner is seen at half time.
            points.append((spent, judge(weights)))
        yield points


def _judge(trial: Trial) -> Callable[[Weights], float]:
    """transformers scores everyone's weights, on the same pieces with the same noise."""
    model, held = _their_model(trial), trial.examples("validation")
    rows = shuffled_rows(np.arange(HELD_OUT_PIECES), len(held), 0).reshape(-1, 50).tolist()
    batches = [_padded([held.example(row, 0) for row in own]) for own in rows]
    counts = [int((batch["labels"] >= 0).sum()) for batch in batches]

    @torch.no_grad()
    def loss(weights: Weights) -> float:
        for name, own in model.named_parameters():
            own.copy_(weights[name])
        return float(np.average([model(**batch).loss for batch in batches], weights=counts))

    return loss


def _their_model(trial: Trial) -> nn.Module:
    from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

    with tempfile.TemporaryDirectory() as folder:
        save_pretrained(trial.config, initial_tensors(trial.config, trial.seed), Path(folder))
        family = AutoModelForMaskedLM if isinstance(trial.config, BertConfig) else AutoModelForSeq2SeqLM
        return family.from_pretrained(folder, use_cache=False, attn_implementation="sdpa")


def _padded(examples: list[Example]) -> dict[str, Tensor]:
    def stacked(rows: list[np.ndarray], filler: int = 0) -> Tensor:
        return pad_sequence([torch.as_tensor(row) for row in rows], True, filler)

    ids = stacked([own.input for own in examples])
    if examples[0].head_targets:
        positions, answers = zip(*(own.head_targets[MASKED_LM] for own in examples), strict=True)
        labels = torch.full_like(ids, -100).scatter_(1, stacked(positions), stacked(answers, -100))
    else:
        labels = stacked([own.target for own in examples], -100)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": labels}
