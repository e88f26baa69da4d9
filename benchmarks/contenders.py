"""Training steps with Spanloom and with transformers. Each is a generator that yields after every step."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, cycle

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.workloads import Listed
from spanloom.batching.order import DataOrder
from spanloom.devices.engines import engine_for
from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import DeviceCapacity, MemoryEstimator
from spanloom.devices.settings import HardwareSettings
from spanloom.models.architectures import PRESETS
from spanloom.models.config import Heads
from spanloom.models.huggingface import load_model
from spanloom.models.weights import fresh_model, named_tensors
from spanloom.runs.position import Position
from spanloom.sources.model_source import find_model
from spanloom.tasks.examples import Example
from spanloom.training.batches import new_phase
from spanloom.training.loop import train
from spanloom.training.optimizers import new_optimizer
from spanloom.training.settings import TrainSettings

RATES = {"adafactor": 1e-3, "adamw": 3e-4, "bert_adam": 1e-4}


@dataclass(frozen=True)
class Job:
    model: str  # a preset's name gives fresh weights
    optimizer: str
    device: str
    precision: str
    grouped: list[list[Example]]
    heads: Heads | None = None  # of a BERT
    dropout: float = 0.1

    @property
    def steps(self) -> int:
        return len(self.grouped)

    @property
    def batch_size(self) -> int:
        return len(self.grouped[0])

    @property
    def order(self) -> DataOrder:
        """The same examples, shuffled anew on each pass."""
        return DataOrder({"all": Listed(e for batch in self.grouped for e in batch)}, {"all": 1.0}, seed=0)


def spanloom(job: Job, compile: bool | None = None) -> Iterator[None]:
    """The loop of `spanloom run`, with every setting of the hardware left to it."""
    hardware = Hardware.choose(HardwareSettings(device=job.device, precision=job.precision, compile=compile))
    if job.model in PRESETS:
        model = fresh_model(PRESETS[job.model].changed(dropout_rate=job.dropout), 0, hardware.device)
    else:
        source = find_model(job.model)
        config = source.config.changed(dropout_rate=job.dropout, **({"heads": job.heads} if job.heads else {}))
        model = load_model(source.folder, config, hardware.device)
    settings = TrainSettings(
        task="all", steps=10**9, batch_size=job.batch_size, optimizer=job.optimizer, learning_rate=RATES[job.optimizer]
    )
    order = job.order
    tokens = (
        MemoryEstimator(model.config, max(order.longest), 2 * (job.optimizer != "adafactor"))
        .plan_memory(DeviceCapacity.of(hardware), HardwareSettings())
        .micro_batch_tokens
    )
    phase = new_phase(settings, order, hardware, tokens)
    optimizer = new_optimizer(named_tensors(model), settings.optimizer)
    for _ in train(model, optimizer, phase, engine_for(hardware), 0, Position()):
        yield


def transformers_t5(job: Job, grouped: bool, compile: bool = False) -> Iterator[None]:
    """A plain loop, with each batch padded to its own longest example and none of `Trainer`'s overhead."""
    from transformers import Adafactor, T5Config, T5ForConditionalGeneration

    if job.model in PRESETS:
        config = (
            PRESETS[job.model]
            .changed(dropout_rate=job.dropout)
            .model_dump(exclude={"model_type", "norm"}, exclude_none=True)
        )
        model = T5ForConditionalGeneration(T5Config(**config, attn_implementation="sdpa"))
    else:
        model = T5ForConditionalGeneration.from_pretrained(job.model, dropout_rate=job.dropout)
    model.to(job.device).train()
    rate = RATES[job.optimizer]
    if job.optimizer == "adafactor":
        optimizer = Adafactor(model.parameters(), lr=rate, scale_parameter=False, relative_step=False)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    forward = torch.compile(model, dynamic=True) if compile else model

    order = job.order
    shuffled = (order.examples(start, job.batch_size) for start in count(0, job.batch_size))
    for batch in cycle(job.grouped) if grouped else shuffled:
        inputs, labels = (
            pad_sequence([torch.from_numpy(ids) for ids in side], True, padding).to(job.device, non_blocking=True)
            for side, padding in zip(([e.input for e in batch], [e.target for e in batch]), (0, -100), strict=True)
        )
        with torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16"):
            loss = forward(input_ids=inputs, attention_mask=inputs != 0, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def transformers_bert(job: Job, grouped: bool, compile: bool = False) -> Iterator[None]:
    """A plain loop with SDPA and fused AdamW, each batch padded to its own longest example."""
    from transformers import BertForPreTraining, BertForSequenceClassification

    model = (BertForPreTraining if job.heads.masked_lm else BertForSequenceClassification).from_pretrained(job.model)
    optimizer = torch.optim.AdamW(model.to(job.device).train().parameters(), RATES[job.optimizer], fused=True)
    forward = torch.compile(model, dynamic=True) if compile else model

    def padded(rows: list[np.ndarray], filler: int = 0) -> torch.Tensor:
        return pad_sequence([torch.as_tensor(row) for row in rows], True, filler).to(job.device)

    order = job.order
    for batch in (
        cycle(job.grouped) if grouped else (order.examples(at, job.batch_size) for at in count(0, job.batch_size))
    ):
        ids, types = (
            padded([e.input for e in batch]),
            padded([np.arange(len(e.input))[::-1] < e.second_length for e in batch]),
        )
        answers = {head: padded([e.head_targets[head].labels for e in batch], -100) for head in batch[0].head_targets}
        given = {"labels": answers.get("classifier")}
        if job.heads.masked_lm:
            positions = padded([e.head_targets["masked_lm"].positions for e in batch])
            labels = torch.full_like(ids, -100).scatter_(1, positions, answers["masked_lm"])
            given = {"labels": labels, "next_sentence_label": answers["next_sentence"]}
        with torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16"):
            loss = forward(ids, attention_mask=ids != 0, token_type_ids=types.long(), **given).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield
