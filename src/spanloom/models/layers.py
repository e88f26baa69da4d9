"""The layers that all families share. They are built on the meta device; `weights.py` gives them values."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spanloom.kernels.matmul import linear

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # under the names of config.json
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


def parameter(*shape: int) -> nn.Parameter:
    """Return a parameter on the meta device."""
    return nn.Parameter(torch.empty(shape, device="meta"))


class TensorModule(nn.Module):
    """An `nn.Module` whose call is known to the type checker to return a tensor."""

    if TYPE_CHECKING:
        __call__: Callable[..., Tensor]


class Linear(TensorModule):
    """Every weight matrix is applied through this module, so that LoRA or int8 need only replace it."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        """[T, inputs] -> [T, outputs]"""
        return linear(x, self.weight, self.bias)

    def merged_weight(self) -> Tensor:
        """Return the one matrix [outputs, inputs] that `forward` amounts to, for code that packs or slices it."""
        return self.weight


def replace_linears(model: nn.Module, match: Callable[[str], bool], make: Callable[[Linear], Linear]) -> None:
    """Replace each `Linear` whose module path `match` accepts by what `make` returns for it."""
    for path, module in list(model.named_modules()):
        if isinstance(module, Linear) and match(path):
            model.set_submodule(path, make(module))


class Embedding(TensorModule):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = parameter(rows, width)

    def forward(self, ids: Tensor) -> Tensor:
        """[T] -> [T, D]"""
        return F.embedding(ids, self.weight)

    def matrix(self) -> Tensor:
        """Return the table. A tied head keeps this method, since sharding replaces the parameter itself."""
        return self.weight


class LayerNorm(TensorModule):
    def __init__(self, width: int, epsilon: float, bias: bool = True) -> None:
        super().__init__()
        self.weight = parameter(width)
        self.bias = parameter(width) if bias else None
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        """[T, D] -> [T, D], in the weights' precision even under autocast."""
        return F.layer_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.bias, self.epsilon)
