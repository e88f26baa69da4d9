"""A `Linear` with a low-rank adapter, and the names and initial values of the adapter's tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spanloom.batching.order import derive_seed
from spanloom.models.dropout import dropout
from spanloom.models.layers import Linear, parameter
from spanloom.models.tuning_settings import LoraSettings

# What follows the module's Hugging Face name, as in peft's files.
LORA_A = ".lora_A.weight"
LORA_B = ".lora_B.weight"


class LoraLinear(Linear):
    """Computes Wx + scale * BA dropout(x), with A [rank, inputs] and B [outputs, rank]."""

    def __init__(self, base: Linear, settings: LoraSettings) -> None:
        outputs, inputs = base.weight.shape
        super().__init__(inputs, outputs, bias=False)
        self.weight = base.weight
        self.bias = base.bias
        self.lora_A = parameter(settings.rank, inputs)
        self.lora_B = parameter(outputs, settings.rank)
        self.scale = settings.scale
        self.dropout_rate = settings.dropout
        self.dropout_key: Tensor | None = None  # of the latest training pass, which the backward pass may recompute

    def forward(self, x: Tensor) -> Tensor:
        """[T, inputs] -> [T, outputs]"""
        key = self.dropout_key if torch.is_grad_enabled() else None
        low_rank = F.linear(dropout(x, self.dropout_rate, key), self.lora_A) * self.scale
        output = super().forward(x)
        # Adding in place saves a pass over the output. Autocast does not cast for in-place operations.
        return output.addmm_(low_rank.to(output.dtype), self.lora_B.T.to(output.dtype))

    def merged_weight(self) -> Tensor:
        return merge(self.weight, self.lora_A, self.lora_B, self.scale)


def merge(weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> Tensor:
    """Return W + scale * BA, in the precision of W even under autocast."""
    with torch.autocast(weight.device.type, enabled=False):
        return torch.addmm(weight, lora_b.to(weight.dtype), lora_a.to(weight.dtype), alpha=scale)


def is_adapter_tensor(name: str) -> bool:
    return name.endswith((LORA_A, LORA_B))


def initial_adapter(name: str, shape: torch.Size, seed: int) -> Tensor:
    """A is uniform in ±1/sqrt(inputs), and B is zero, so that training starts from the base model."""
    if name.endswith(LORA_B):
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, name)))


def enable_dropout(model: nn.Module) -> None:
    """Give each adapter a dropout key of its own whenever the model is called, since `Linear.forward` takes none."""
    modules = [(path, module) for path, module in model.named_modules() if isinstance(module, LoraLinear)]
    salts = [(module, derive_seed(0, "lora_dropout", path) & 0x7FFFFFFF) for path, module in modules]
    model.register_forward_pre_hook(partial(_set_dropout_keys, salts), with_kwargs=True)


def _set_dropout_keys(
    salts: Sequence[tuple[LoraLinear, int]], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    dropout_keys = args[1] if len(args) > 1 else kwargs.get("dropout_keys")
    for module, salt in salts:
        module.dropout_key = None if dropout_keys is None else dropout_keys[0] ^ salt
