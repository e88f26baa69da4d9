"""Adafactor and Adam. State is kept by parameter name, and no value is ever read back to the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from spanloom.devices.group import SINGLE_PROCESS, Group
from spanloom.devices.sharding import is_sharded, local_shard, zeros_for_rows
from spanloom.kernels.library import kernels_support
from spanloom.kernels.pointwise import GradientSquares
from spanloom.training.settings import OptimizerSettings

State = dict[str, Tensor]
Update = Callable[[Tensor, Tensor, State, Tensor, Tensor, "Whole"], None]

# Constants of Adafactor (Shazeer and Stern, 2018), as t5x sets them.
_DECAY_EXPONENT = -0.8
_TINY = 1e-30
_SMALLEST_SCALE = 1e-3
_SMALLEST_FACTORED = 128
_NEVER_CORRECTED = 1e12  # a step at which Adam's corrections are 1


class Whole(NamedTuple):
    """The parameter of which a rank may hold only some rows."""

    rows: int
    size: int
    group: Group | None = None  # that shares its rows

    def total(self, part: Tensor) -> Tensor:
        return self.group.all_reduce(part) if self.group else part

    def rms(self, tensor: Tensor) -> Tensor:
        return (self.total((tensor * tensor).sum()) / self.size).sqrt()


class Optimizer(ABC):
    def __init__(
        self, parameters: Mapping[str, Tensor], settings: OptimizerSettings, group: Group = SINGLE_PROCESS
    ) -> None:
        self.parameters, self.settings, self._group = dict(parameters), settings, group
        self.state = {name: self.new_state(tensor.detach()) for name, tensor in parameters.items()}
        # Counted from the creation of the state.
        self.steps = local_shard(next(iter(parameters.values()))).new_zeros((), dtype=torch.int64)
        self.update: Update = self.plain_update  # A compiled form may be put here.

    @abstractmethod
    def new_state(self, parameter: Tensor) -> State: ...

    @abstractmethod
    def plain_update(
        self, parameter: Tensor, gradient: Tensor, state: State, rate: Tensor, step: Tensor, whole: Whole
    ) -> None:
        """Update one tensor and its state in place. `rate` and `step`, which counts from 1, are []."""

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        self.steps += 1
        step = self.steps.to(rate.dtype)
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:  # A head that the batch has no task for rests.
                whole = Whole(len(parameter), parameter.numel(), self._group if is_sharded(parameter) else None)
                state = {key: local_shard(tensor) for key, tensor in self.state[name].items()}
                update = self.plain_update if whole.group else self.update
                update(local_shard(parameter.detach()), local_shard(parameter.grad), state, rate, step, whole)

    def tensors(self) -> dict[str, Tensor]:
        """The whole state, to be saved, or copied into."""
        named = {f"{name}.{key}": tensor for name, state in self.state.items() for key, tensor in state.items()}
        return named | {"steps": self.steps}

    def _rate_for(self, parameter: Tensor, rate: Tensor, whole: Whole) -> Tensor:
        return rate * whole.rms(parameter).clamp(min=_SMALLEST_SCALE) if self.settings.scale_parameter else rate


class Adafactor(Optimizer):
    """As in T5: no momentum, no weight decay, and each tensor's update clipped to an RMS of 1."""

    def new_state(self, parameter: Tensor) -> State:
        if parameter.ndim == 2 and min(parameter.shape) >= _SMALLEST_FACTORED:
            return {"rows": zeros_for_rows(parameter), "columns": local_shard(parameter).new_zeros(parameter.shape[1])}
        return {"squares": torch.zeros_like(parameter)}

    def plain_update(
        self, parameter: Tensor, gradient: Tensor, state: State, rate: Tensor, step: Tensor, whole: Whole
    ) -> None:
        fresh, rate = step**_DECAY_EXPONENT, self._rate_for(parameter, rate, whole)
        if "squares" in state:
            update = gradient * _average_into(state["squares"], gradient * gradient + _TINY, fresh).rsqrt()
            parameter.sub_(update * (rate / whole.rms(update).clamp(min=1)))
            return
        is_native = (
            kernels_support(parameter, gradient, rate) and parameter.is_contiguous() and gradient.is_contiguous()
        )
        squares = GradientSquares(gradient) if is_native else _StoredSquares(gradient)
        of_rows, of_columns = squares.sums()
        rows = _average_into(state["rows"], of_rows / gradient.shape[1] + _TINY, fresh)
        columns = _average_into(state["columns"], whole.total(of_columns) / whole.rows + _TINY, fresh)
        # The update is gradient * sqrt(mean(rows) / (rows x columns)). Its RMS follows from one product of the
        # squares with a vector, so the update itself is never stored or read again.
        spread = (squares.times(columns.reciprocal()) / rows).sum()
        level, spread = whole.total(torch.stack([rows.sum(), spread])).unbind()
        level = level / whole.rows
        rms = (spread * level / whole.size).sqrt()
        by_row = rows.rsqrt() * (level.sqrt() * rate / rms.clamp(min=1))
        squares.descend(parameter, by_row, columns.rsqrt())


class _StoredSquares:
    """The plain form of the kernels' `Squares`."""

    def __init__(self, gradient: Tensor) -> None:
        self._gradient, self._squares = gradient, gradient * gradient

    def sums(self) -> tuple[Tensor, Tensor]:
        return self._squares.sum(1), self._squares.sum(0)

    def times(self, vector: Tensor) -> Tensor:
        return self._squares @ vector

    def descend(self, parameter: Tensor, by_row: Tensor, by_column: Tensor) -> None:
        parameter.addcmul_(self._squares.copy_(self._gradient).mul_(by_row[:, None]), by_column, value=-1)


class Adam(Optimizer):
    """Adam; AdamW, whose weight decay is decoupled from the moments; or BERT's, which is that with no bias correction.

    Vectors, which norms and biases are, are never decayed.
    """

    def new_state(self, parameter: Tensor) -> State:
        return {"mean": torch.zeros_like(parameter), "squares": torch.zeros_like(parameter)}

    def plain_update(
        self, parameter: Tensor, gradient: Tensor, state: State, rate: Tensor, step: Tensor, whole: Whole
    ) -> None:
        beta1, beta2, eps = self.settings.beta1, self.settings.beta2, self.settings.eps
        assert beta1 is not None and beta2 is not None and eps is not None
        rate = self._rate_for(parameter, rate, whole)
        decay = (self.settings.weight_decay or 0.0) * (parameter.ndim > 1)
        if decay and self.settings.name == "adam":
            gradient, decay = gradient.add(parameter, alpha=decay), 0.0
        if self.settings.name == "bert_adam":
            step = torch.full_like(step, _NEVER_CORRECTED)
        if _is_fused(parameter, rate):
            # torch's kernel makes one pass over memory where the lines below make eight. It counts the step itself.
            tensors = [parameter], [gradient], [state["mean"]], [state["squares"]], list[Tensor](), [step.float() - 1]
            options: dict[str, Any] = {"beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": decay}
            return adamw(*tensors, fused=True, amsgrad=False, maximize=False, lr=float(rate), **options)
        if decay:
            parameter.mul_(1 - rate * decay)
        mean = state["mean"].lerp_(gradient, 1 - beta1)
        squares = state["squares"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        correction = (1 - beta2**step).sqrt()
        size = rate * correction / (1 - beta1**step)
        parameter.addcmul_(torch.div(mean, squares.sqrt().add_(eps * correction)), size, value=-1)


def new_optimizer(
    parameters: Mapping[str, Tensor], settings: OptimizerSettings, group: Group = SINGLE_PROCESS
) -> Optimizer:
    return (Adafactor if settings.name == "adafactor" else Adam)(parameters, settings, group)


def _is_fused(parameter: Tensor, rate: Tensor) -> bool:
    """A compiler fuses the plain form by itself."""
    return (parameter.is_cpu or parameter.is_cuda) and rate.is_cpu and not torch.compiler.is_compiling()


def _average_into(average: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    return average.mul_(1 - weight).add_(value * weight)
