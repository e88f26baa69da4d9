"""Estimates the memory that training needs on each device, and chooses how to make it fit."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from spanloom.devices.hardware import Hardware, device_kind
from spanloom.devices.settings import HardwareSettings
from spanloom.errors import InputError, SettingError
from spanloom.kernels.library import kernels_available
from spanloom.models.config import ModelConfig
from spanloom.models.tuning import backward_shape
from spanloom.models.weights import meta_tensors, parameter_count, trained_count

# Matmuls get no faster beyond these sizes, so a larger micro-batch would only cost memory.
_MAX_USEFUL_TOKENS = {"cpu": 2048, "cuda": 131_072, "tpu": 32_768, "mps": 8192}
_LORA_CPU_TOKENS = 1024  # With no large gradients to accumulate, smaller micro-batches cost little time.
_MIN_EFFICIENT_TOKENS = 4096  # If an accelerator holds fewer, sharding or activation checkpointing is faster.
_ACTIVATION_FRACTION = 0.6  # of the free memory; the rest is for the loss, evaluation, fragmentation and the system
_PROCESS_BYTES = 150e6  # the least that a process with torch does not share with the others
# The least that a batch takes in the host's memory, as examples and then as micro-batches.
_EXAMPLE_BYTES = 300
_TOKEN_BYTES = 24


def check_process_count(settings: HardwareSettings) -> None:
    """Refuse to start more processes than this machine has memory for. Accelerators are limited by their number."""
    if settings.devices == 1 or device_kind(settings) != "cpu":
        return
    memory = Hardware(torch.device("cpu"), "fp32", compile=False).total_memory
    if settings.devices * _PROCESS_BYTES > memory:
        problem = f"this machine's {memory / 2**30:.1f} GiB hold at most {int(memory / _PROCESS_BYTES):,} processes."
        raise SettingError("hardware.devices", problem)


def check_batch_memory(key: str, examples: float, tokens: float, hardware: Hardware) -> None:
    """Refuse a batch that does not fit in the host's memory, where a rank holds its part of two batches at a time."""
    needed = 2 * (examples * _EXAMPLE_BYTES + tokens * _TOKEN_BYTES) / hardware.group.size
    memory = replace(hardware, device=torch.device("cpu")).total_memory
    if needed > memory:
        sizes = f"{needed / 2**30:,.1f} GiB of main memory, and a process has {memory / 2**30:,.1f} GiB"
        raise SettingError(key, f"batches of {tokens:,.0f} tokens need {sizes}. Use smaller ones.")


def check_weights_fit(config: ModelConfig, hardware: Hardware, shard: bool = False) -> None:
    """Refuse to allocate a model whose weights alone are larger than the device's memory."""
    parameters = parameter_count(config)
    needed = 4 * parameters / (hardware.group.size if shard else 1)
    if needed > hardware.total_memory:
        raise InputError(
            f"By its config the model has {parameters:,} parameters, which need {needed / 2**30:,.1f} GiB, and the "
            f"device has {hardware.total_memory / 2**30:,.1f} GiB."
        )


class DeviceCapacity(NamedTuple):
    """What memory planning needs to know of the devices, which need not be on this machine."""

    kind: str  # "cpu", "cuda", "mps" or "tpu"
    memory: float  # the bytes of each device
    devices: int
    precision: str
    packs_batches: bool  # whether examples are packed into rows of a fixed length, for compilation

    @classmethod
    def of(cls, hardware: Hardware) -> "DeviceCapacity":
        kind = hardware.device.type
        return cls(kind, hardware.total_memory, hardware.group.size, hardware.precision, hardware.compile)


class MemoryPlan(NamedTuple):
    """How training fits into memory. `HardwareSettings`, `RunRecord` and `plan --json` use the same field names."""

    micro_batch_tokens: int  # input and target tokens together
    shard: bool = False
    activation_checkpointing: bool = False


@dataclass(frozen=True)
class MemoryEstimator:
    """Estimates the memory that training a model takes, from its shape alone."""

    config: ModelConfig
    longest: int  # the tokens of the longest example
    state_copies: int  # how many tensors of each parameter's size the optimizer keeps

    def plan_memory(self, capacity: DeviceCapacity, settings: HardwareSettings) -> MemoryPlan:
        """Return the simplest plan that allows an efficient micro-batch, or else the one that allows the largest."""
        candidates = [
            MemoryPlan(0, shard, checkpointing)
            for checkpointing in (False, True)
            for shard in ((False, True) if capacity.devices > 1 else (False,))
            if settings.activation_checkpointing in (None, checkpointing)
            and (settings.shard in (None, shard) or capacity.devices == 1)
        ]
        context = max(self.longest, 512 if capacity.packs_batches else 0)
        max_tokens = {}
        for plan in candidates:
            free_bytes = capacity.memory - self.fixed_bytes(capacity, plan)
            max_tokens[plan] = _ACTIVATION_FRACTION * free_bytes / self.bytes_per_token(capacity, plan, context)
        efficient = max(self.longest, 0 if capacity.kind == "cpu" else _MIN_EFFICIENT_TOKENS)
        best = max(candidates, key=lambda plan: min(max_tokens[plan], settings.micro_batch_tokens or efficient))
        is_lora_on_cpu = self.config.tuning.lora and capacity.kind == "cpu"
        useful = _LORA_CPU_TOKENS if is_lora_on_cpu else _MAX_USEFUL_TOKENS[capacity.kind]
        tokens = max(self.longest, min(int(max_tokens[best]) // 256 * 256, useful))
        return best._replace(micro_batch_tokens=settings.micro_batch_tokens or tokens)

    def minimum_bytes(self, capacity: DeviceCapacity, plan: MemoryPlan) -> float:
        """Return the memory that training on the longest example alone needs."""
        return self.fixed_bytes(capacity, plan) + self.longest * self.bytes_per_token(capacity, plan, self.longest)

    def advice(self, capacity: DeviceCapacity) -> str:
        """Return a sentence that lists the changes, each of which would make training fit."""
        options = []
        if self._can_fit(capacity):
            options.append("hardware.shard=auto and hardware.activation_checkpointing=auto")
        if self.state_copies and replace(self, state_copies=0)._can_fit(capacity):
            options.append("train.optimizer=adafactor")
        for devices in (2**power for power in range(1, 11) if 2**power > capacity.devices):
            if capacity.kind != "cpu" and self._can_fit(capacity._replace(devices=devices)):
                options.append(f"{devices} such devices")
                break
        smallest_plan = self.plan_memory(capacity._replace(memory=0), HardwareSettings())
        options.append(f"{self.minimum_bytes(capacity, smallest_plan) / 2**30:,.1f} GiB on each device")
        return f"It would fit with {'; or '.join(options)}."

    def fixed_bytes(self, capacity: DeviceCapacity, plan: MemoryPlan) -> float:
        """Return the memory that does not depend on the batch: weights, gradients, optimizer state and their copies."""
        sizes = self._tensor_sizes
        shape = self.config.shape
        per_layer = sum(sizes) / (shape.distinct_layers or shape.encoder_layers + shape.decoder_layers)
        floats = sum(sizes) + self._trained_count * (1 + self.state_copies)
        total = 4 * floats / (capacity.devices if plan.shard else 1)
        if plan.shard:  # The embeddings and two layers are gathered at a time, with their gradients.
            total += 8 * (2 * max(sizes) + 2 * per_layer)
        if capacity.precision == "bf16":  # Autocast copies the weights.
            total += 2 * (per_layer + max(sizes) if plan.activation_checkpointing else sum(sizes))
        return total

    def bytes_per_token(
        self, capacity: DeviceCapacity, plan: MemoryPlan, context: float, target_fraction: float = 1.0
    ) -> float:
        """Return the bytes that are saved for the backward pass, for a token that attends to `context` tokens.

        A decoder's layer costs more than an encoder's, so by default all tokens count as target tokens.
        """
        shape = self.config.shape
        cross_attention = 3 * target_fraction if shape.decoder_layers else 0
        projections = (7 + cross_attention) * (shape.width + shape.attention_width)
        feed_forward = shape.feed_forward * (4 if shape.gated else 2 + shape.feed_forward_dropout / 4)
        if not plan.activation_checkpointing:  # Take the mean over the layers. A local one reads three blocks of keys.
            context -= max(0, context - 3 * shape.window) * shape.local_layers / shape.encoder_layers
        per_layer = projections + feed_forward + self._floats_per_key(capacity) * context
        backward = backward_shape(self.config)
        layers = max(1, backward.encoder_layers, backward.decoder_layers)
        return 4 * (per_layer + layers * shape.width if plan.activation_checkpointing else layers * per_layer)

    def _floats_per_key(self, capacity: DeviceCapacity) -> float:
        """Return what attention saves for one query and one key: the weights of each head, or at most a mask."""
        shape = self.config.shape
        if shape.fused_attention and capacity.kind in ("cpu", "cuda"):
            return float(capacity.packs_batches)
        # The C kernel saves no weights either. Only models of long texts count on it, where that decides what fits.
        if shape.local_layers and capacity.kind == "cpu" and not capacity.packs_batches and kernels_available():
            return 0.0
        return 2.5 * shape.heads

    @cached_property
    def _tensor_sizes(self) -> list[int]:
        return [tensor.numel() for tensor in meta_tensors(self.config).values()]

    @cached_property
    def _trained_count(self) -> int:
        return trained_count(self.config)

    def _can_fit(self, capacity: DeviceCapacity) -> bool:
        return self.minimum_bytes(capacity, self.plan_memory(capacity, HardwareSettings())) <= capacity.memory
