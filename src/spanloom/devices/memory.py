"""What training needs of each device's memory, and so how the model is laid over the devices."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from spanloom.devices.hardware import Hardware
from spanloom.devices.settings import HardwareSettings
from spanloom.models.config import ModelConfig
from spanloom.models.weights import meta_tensors

# Past these sizes matrix products get no faster, so more would only cost memory.
_ENOUGH_TOKENS = {"cpu": 2048, "cuda": 131_072, "tpu": 32_768, "mps": 8192}
_FEWEST_WORTH_HAVING = 4096  # tokens on an accelerator; with less room, sharding or recomputing is the faster way
_USABLE = 0.6  # of what the weights leave: the rest is for the loss, evaluation, fragmentation and the system


class DeviceCapacity(NamedTuple):
    kind: str  # of device
    memory: float  # bytes of each
    devices: int
    precision: str
    is_packed: bool

    @classmethod
    def of(cls, hardware: Hardware) -> "DeviceCapacity":
        return cls(
            hardware.device.type, hardware.total_memory, hardware.group.size, hardware.precision, hardware.compile
        )


class MemoryPlan(NamedTuple):
    micro_batch_tokens: int  # input and target tokens of a micro-batch
    shard: bool = False
    activation_checkpointing: bool = False  # activation checkpointing


@dataclass(frozen=True)
class MemoryEstimator:
    config: ModelConfig
    longest: int  # example, in tokens
    state_copies: int  # the optimizer's tensors of each parameter's size

    def plan_memory(self, room: DeviceCapacity, settings: HardwareSettings) -> MemoryPlan:
        """The plainest way that leaves room for a fair micro-batch; or else the one that leaves the most."""
        ways = [
            MemoryPlan(0, shard, recompute)
            for recompute in (False, True)
            for shard in ((False, True) if room.devices > 1 else (False,))
            if settings.activation_checkpointing in (None, recompute)
            and (settings.shard in (None, shard) or room.devices == 1)
        ]
        row = max(self.longest, 512 if room.is_packed else 0)
        fitting = [
            _USABLE * (room.memory - self.fixed_bytes(room, way)) / self.bytes_per_token(way, row) for way in ways
        ]
        fair = settings.micro_batch_tokens or max(self.longest, 0 if room.kind == "cpu" else _FEWEST_WORTH_HAVING)
        tokens, way = max(zip(fitting, ways, strict=True), key=lambda pair: min(pair[0], fair))
        derived = max(self.longest, min(int(tokens) // 256 * 256, _ENOUGH_TOKENS[room.kind]))
        return way._replace(micro_batch_tokens=settings.micro_batch_tokens or derived)

    def minimum_bytes(self, room: DeviceCapacity, fit: MemoryPlan) -> float:
        """The bytes without which not even one example can be trained on."""
        return self.fixed_bytes(room, fit) + self.longest * self.bytes_per_token(fit, self.longest)

    def advice(self, room: DeviceCapacity) -> str:
        """What would make it fit."""

        def fits(needs: "MemoryEstimator", room: DeviceCapacity) -> bool:
            return needs.minimum_bytes(room, needs.plan_memory(room, HardwareSettings())) <= room.memory

        ways = ["hardware.shard=auto and hardware.activation_checkpointing=auto"] * fits(self, room)
        ways += ["train.optimizer=adafactor"] * bool(self.state_copies and fits(replace(self, state_copies=0), room))
        if room.kind != "cpu":
            counts = (2**power for power in range(1, 11) if 2**power > room.devices)
            ways += [f"{count} such devices" for count in counts if fits(self, room._replace(devices=count))][:1]
        need = self.minimum_bytes(room, self.plan_memory(room._replace(memory=0), HardwareSettings())) / 2**30
        return f"It would fit with {'; or '.join([*ways, f'{need:,.1f} GiB on each device'])}."

    def fixed_bytes(self, room: DeviceCapacity, fit: MemoryPlan) -> float:
        """The bytes of weights, gradients and optimizer state, and of the copies that are in use."""
        sizes = [tensor.numel() for tensor in meta_tensors(self.config).values()]
        total, largest, layers = (
            sum(sizes),
            max(sizes),
            self.config.shape.encoder_layers + self.config.shape.decoder_layers,
        )
        own = 4 * total * (2 + self.state_copies) / (room.devices if fit.shard else 1)
        whole = 8 * (2 * largest + 2 * total / layers) * fit.shard  # the embeddings, and two blocks
        casts = 2 * (total / layers + largest if fit.activation_checkpointing else total) * (room.precision == "bf16")
        return own + whole + casts

    def bytes_per_token(self, fit: MemoryPlan, row: float, of_targets: float = 1.0) -> float:
        """The bytes kept for the backward pass, for a token that attends to a `row` of others.

        A decoder's block is the dearer, so by default all tokens count as its own.
        """
        shape = self.config.shape
        cross_attention = 3 * of_targets if shape.decoder_layers else 0
        feed_forward = shape.feed_forward * (4 if shape.gated else 2 + shape.feed_forward_dropout / 4)
        values = (7 + cross_attention) * (shape.width + shape.attention_width) + feed_forward + 2.5 * shape.heads * row
        layers = max(shape.encoder_layers, shape.decoder_layers)
        return 4 * (values + layers * shape.width if fit.activation_checkpointing else layers * values)
