"""The contenders in the training rows of `speed.py`. Each is a generator that yields after every step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.limits import onednn_linear
from benchmarks.workloads import ExampleList
from spanloom.batching.order import DataOrder
from spanloom.devices.engines import engine_for
from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import DeviceCapacity, MemoryEstimator
from spanloom.devices.settings import HardwareSettings
from spanloom.models.architectures import PRESETS
from spanloom.models.config import Heads
from spanloom.models.tuning_settings import LoraSettings, Tuning
from spanloom.models.weights import fresh_model, model_from_tensors, trained_tensors
from spanloom.runs.position import Position
from spanloom.sources.initial_model import InitialModel
from spanloom.sources.model_source import find_model
from spanloom.tasks.examples import CLASSIFIER, MASKED_LM, NEXT_SENTENCE, Example
from spanloom.training.batches import new_phase
from spanloom.training.loop import train
from spanloom.training.optimizers import new_optimizer
from spanloom.training.settings import TrainSettings

LEARNING_RATES = {"adafactor": 1e-3, "adamw": 3e-4, "bert_adam": 1e-4}
IGNORE_INDEX = -100  # the label that transformers leaves out of the loss


@dataclass(frozen=True)
class TrainingWorkload:
    """The model, settings and examples that all contenders get."""

    model: str  # a released model, or a preset, which has fresh weights
    optimizer: str
    device: str
    precision: str  # that of the limit: what Spanloom chooses here
    grouped_batches: list[list[Example]]  # one pass over the examples, grouped by length
    heads: Heads | None = None  # for an encoder
    dropout: float = 0.1  # For an encoder it must be that of the config, which the peer keeps.
    lora: LoraSettings | None = None  # on every matrix of every layer

    @property
    def steps(self) -> int:
        return len(self.grouped_batches)

    @property
    def batch_size(self) -> int:
        return len(self.grouped_batches[0])

    @property
    def learning_rate(self) -> float:
        return LEARNING_RATES[self.optimizer]

    @property
    def examples(self) -> list[Example]:
        return [example for batch in self.grouped_batches for example in batch]

    def shuffled_order(self) -> DataOrder:
        """Return an order that reshuffles the examples on each pass."""
        return DataOrder({"all": ExampleList(self.examples)}, {"all": 1.0}, seed=0)


class PeerSettings(NamedTuple):
    """One way to run transformers."""

    precision: str
    compile: bool = False
    onednn: bool = False  # for the linear layers in fp32, in place of MKL

    @property
    def name(self) -> str:
        options = [self.precision, "compiled" if self.compile else "", "oneDNN" if self.onednn else ""]
        return ", ".join(filter(None, ["transformers", *options]))

    def prepare(self, model: torch.nn.Module) -> torch.nn.Module:
        if self.onednn:
            for module in model.modules():
                if isinstance(module, torch.nn.Linear):
                    module.forward = lambda x, layer=module: _OneDnnLinear.apply(x, layer.weight, layer.bias)
        return torch.compile(model, dynamic=True) if self.compile else model


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        weight_gradient = onednn_linear(rows.T, x.flatten(0, -2).T) if ctx.needs_input_grad[1] else None
        return onednn_linear(gradient, weight.T), weight_gradient, rows.sum(0) if ctx.needs_input_grad[2] else None


def train_spanloom(workload: TrainingWorkload, precision: str = "auto") -> Iterator[None]:
    """Train with the loop of `spanloom run`, which chooses the layout, compilation and micro-batch size itself."""
    hardware = Hardware.choose(HardwareSettings(device=workload.device, precision=precision))
    keys = {"dropout_rate": workload.dropout, "tuning": Tuning(lora=workload.lora)}
    if workload.model in PRESETS:
        model = fresh_model(
            PRESETS[workload.model].changed(**keys, heads=workload.heads or Heads()), 0, hardware.device
        )
    else:
        source = find_model(workload.model)
        config = source.config.changed(**keys, heads=workload.heads or source.config.heads)
        model = model_from_tensors(config, InitialModel(source, config, source.tokenizer).tensors(0), hardware.device)
    settings = TrainSettings(
        task="all",
        steps=10**9,
        batch_size=workload.batch_size,
        optimizer=workload.optimizer,
        learning_rate=workload.learning_rate,
    )
    order = workload.shuffled_order()
    optimizer_state_copies = 0 if workload.optimizer == "adafactor" else 2
    estimator = MemoryEstimator(model.config, max(order.longest), optimizer_state_copies)
    memory_plan = estimator.plan_memory(DeviceCapacity.of(hardware), HardwareSettings())
    phase = new_phase(settings, order, hardware, memory_plan.micro_batch_tokens)
    optimizer = new_optimizer(trained_tensors(model), settings.optimizer)
    for _ in train(model, optimizer, phase, engine_for(hardware), 0, Position()):
        yield


def train_transformers_t5(workload: TrainingWorkload, settings: PeerSettings) -> Iterator[None]:
    """Train T5 in a plain loop, without the overhead of `Trainer`. Each batch is padded to its longest example."""
    from transformers import Adafactor, T5Config, T5ForConditionalGeneration

    if workload.model in PRESETS:
        config = PRESETS[workload.model].changed(dropout_rate=workload.dropout)
        keys = config.model_dump(exclude={"model_type", "norm"}, exclude_none=True)
        model = T5ForConditionalGeneration(T5Config(**keys, attn_implementation="sdpa"))
    else:
        model = T5ForConditionalGeneration.from_pretrained(workload.model, dropout_rate=workload.dropout)
    if lora := workload.lora:
        from peft import LoraConfig, get_peft_model

        options = {"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout}
        model = get_peft_model(model, LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules="all-linear", **options))
    model.to(workload.device).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if workload.optimizer == "adafactor":
        optimizer = Adafactor(parameters, lr=workload.learning_rate, scale_parameter=False, relative_step=False)
    else:
        optimizer = torch.optim.AdamW(parameters, lr=workload.learning_rate, fused=True)
    forward = settings.prepare(model)

    for batch in cycle(workload.grouped_batches):
        ids = pad([example.input for example in batch]).to(workload.device, non_blocking=True)
        labels = pad([example.target for example in batch], IGNORE_INDEX).to(workload.device, non_blocking=True)
        with torch.autocast(workload.device, torch.bfloat16, enabled=settings.precision == "bf16"):
            loss = forward(input_ids=ids, attention_mask=ids != 0, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def train_transformers_bert(workload: TrainingWorkload, settings: PeerSettings) -> Iterator[None]:
    """Train an encoder in a plain loop with SDPA and fused AdamW. Each batch is padded to its longest example."""
    from transformers import AutoConfig, AutoModelForPreTraining, AutoModelForSequenceClassification

    assert workload.heads
    device = workload.device
    is_pretraining = workload.heads.masked_lm
    model_class = AutoModelForPreTraining if is_pretraining else AutoModelForSequenceClassification
    if workload.model in PRESETS:
        model = model_class.from_config(AutoConfig.for_model(**PRESETS[workload.model].model_dump(exclude_none=True)))
    else:
        model = model_class.from_pretrained(workload.model)
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), workload.learning_rate, fused=True)
    forward = settings.prepare(model)

    for batch in cycle(workload.grouped_batches):
        ids = pad([example.input for example in batch]).to(device)
        mask = pad([np.ones(len(example.input), bool) for example in batch]).to(device)
        # The last `second_length` tokens of a pair have type 1.
        types = pad([np.arange(len(example.input))[::-1] < example.second_length for example in batch]).to(device)
        if is_pretraining:
            targets = {"labels": masked_lm_labels(batch, ids), "next_sentence_label": head_labels(batch, NEXT_SENTENCE)}
        else:
            targets = {"labels": head_labels(batch, CLASSIFIER)}
        targets |= {"token_type_ids": types.long()} if model.config.model_type == "bert" else {}
        targets = {name: labels.to(device) for name, labels in targets.items()}
        with torch.autocast(device, torch.bfloat16, enabled=settings.precision == "bf16"):
            loss = forward(ids, attention_mask=mask, **targets).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def pad(rows: Sequence[np.ndarray[Any, Any]], padding_value: int = 0) -> Tensor:
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_value=padding_value)


def head_labels(batch: Sequence[Example], head: str) -> Tensor:
    return pad([example.head_targets[head].labels for example in batch], IGNORE_INDEX)


def masked_lm_labels(batch: Sequence[Example], ids: Tensor) -> Tensor:
    """Return labels shaped like the padded `ids`: the original token where it was masked, and ignored elsewhere."""
    positions = pad([example.head_targets[MASKED_LM].positions for example in batch]).to(ids.device)
    return torch.full_like(ids, IGNORE_INDEX).scatter_(1, positions, head_labels(batch, MASKED_LM).to(ids.device))
