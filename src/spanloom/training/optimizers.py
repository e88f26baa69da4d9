"""Adafactor, Adam and Muon. State is keyed by parameter name, and a step never reads a value back to the host."""

import re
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

# The constants of Adafactor (Shazeer and Stern, 2018), with the values that t5x uses.
_DECAY_EXPONENT = -0.8
_EPSILON = 1e-30
_MIN_PARAMETER_SCALE = 1e-3
_MIN_DIM_TO_FACTOR = 128
# The constants of Muon (Jordan et al., 2024). The RMS of an update is about AdamW's, as in Liu et al. (2025).
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
_NEWTON_SCHULZ_STEPS = 5
_MUON_UPDATE_RMS = 0.2


class Sharding(NamedTuple):
    """The full size of a parameter, and the ranks among which its rows are sharded, if any."""

    rows: int
    numel: int
    group: Group | None

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self.group.all_reduce(tensor) if self.group else tensor

    def rms(self, shard: Tensor) -> Tensor:
        """Return the root mean square over all shards of a tensor that is shaped like the parameter."""
        return (self.all_reduce((shard * shard).sum()) / self.numel).sqrt()


class Optimizer(ABC):
    """Updates named parameters, which may be sharded, one at a time."""

    def __init__(
        self, parameters: Mapping[str, Tensor], settings: OptimizerSettings, group: Group = SINGLE_PROCESS
    ) -> None:
        self.parameters = dict(parameters)
        self.settings = settings
        self._group = group
        self.state = {name: self._new_state(name, tensor.detach()) for name, tensor in parameters.items()}
        self.steps = local_shard(next(iter(parameters.values()))).new_zeros((), dtype=torch.int64)  # of this optimizer
        self.update: Callable[..., None] = self.eager_update  # The training loop may swap in a compiled version.

    @abstractmethod
    def _new_state(self, name: str, parameter: Tensor) -> State: ...

    @abstractmethod
    def eager_update(
        self, parameter: Tensor, grad: Tensor, state: State, lr: Tensor, step: Tensor, sharding: Sharding
    ) -> None:
        """Update this rank's shard of a parameter and its state in place. `lr` and `step` (from 1) are scalars."""

    @torch.no_grad()
    def step(self, lr: Tensor) -> None:
        self.steps += 1
        step = self.steps.to(lr.dtype)
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:  # A head has no gradient if none of its tasks is in the batch.
                sharding = Sharding(len(parameter), parameter.numel(), self._group if is_sharded(parameter) else None)
                state = {key: local_shard(tensor) for key, tensor in self.state[name].items()}
                update = self.eager_update if sharding.group else self.update
                update(local_shard(parameter.detach()), local_shard(parameter.grad), state, lr, step, sharding)

    def state_tensors(self) -> dict[str, Tensor]:
        """Return all state tensors by name, for a checkpoint to save or to load into."""
        tensors = {f"{name}.{key}": tensor for name, state in self.state.items() for key, tensor in state.items()}
        return tensors | {"steps": self.steps}

    def _scale_lr(self, lr: Tensor, parameter: Tensor, sharding: Sharding) -> Tensor:
        return lr * sharding.rms(parameter).clamp(min=_MIN_PARAMETER_SCALE) if self.settings.scale_parameter else lr


class Adafactor(Optimizer):
    """Adafactor as T5 uses it: no momentum, no weight decay, and each tensor's update clipped to an RMS of 1."""

    def _new_state(self, name: str, parameter: Tensor) -> State:
        """Return the second moment: by row and by column for a large matrix, and otherwise by element."""
        if parameter.ndim == 2 and min(parameter.shape) >= _MIN_DIM_TO_FACTOR:
            return {"rows": zeros_for_rows(parameter), "columns": local_shard(parameter).new_zeros(parameter.shape[1])}
        return {"squares": torch.zeros_like(parameter)}

    def eager_update(
        self, parameter: Tensor, grad: Tensor, state: State, lr: Tensor, step: Tensor, sharding: Sharding
    ) -> None:
        ema_weight = step**_DECAY_EXPONENT
        lr = self._scale_lr(lr, parameter, sharding)
        if "squares" in state:
            update = grad * _update_ema(state["squares"], grad * grad + _EPSILON, ema_weight).rsqrt()
            parameter.sub_(update * (lr / sharding.rms(update).clamp(min=1)))
            return
        use_kernels = kernels_support(parameter, grad, lr) and parameter.is_contiguous() and grad.is_contiguous()
        squares = GradientSquares(grad) if use_kernels else _TorchGradientSquares(grad)
        row_sums, column_sums = squares.sums()
        rows = _update_ema(state["rows"], row_sums / grad.shape[1] + _EPSILON, ema_weight)
        columns = _update_ema(state["columns"], sharding.all_reduce(column_sums) / sharding.rows + _EPSILON, ema_weight)
        # The update is grad * sqrt(mean(rows) / outer(rows, columns)). Its RMS follows from one matrix-vector product
        # with the squares, so the update itself is never stored.
        scaled_squares = (squares.matvec(columns.reciprocal()) / rows).sum()
        rows_total, scaled_squares = sharding.all_reduce(torch.stack([rows.sum(), scaled_squares])).unbind()
        rows_mean = rows_total / sharding.rows
        update_rms = (scaled_squares * rows_mean / sharding.numel).sqrt()
        row_scales = rows.rsqrt() * (rows_mean.sqrt() * lr / update_rms.clamp(min=1))
        squares.apply_update(parameter, row_scales, columns.rsqrt())


class _TorchGradientSquares:
    """The equivalent of `GradientSquares` in plain torch, which has to store the squares."""

    def __init__(self, grad: Tensor) -> None:
        self._grad = grad
        self._squares = grad * grad

    def sums(self) -> tuple[Tensor, Tensor]:
        return self._squares.sum(1), self._squares.sum(0)

    def matvec(self, vector: Tensor) -> Tensor:
        return self._squares @ vector

    def apply_update(self, parameter: Tensor, row_scales: Tensor, column_scales: Tensor) -> None:
        parameter.addcmul_(self._squares.copy_(self._grad).mul_(row_scales[:, None]), column_scales, value=-1)


class Adam(Optimizer):
    """Adam, AdamW, or BERT's Adam, which is AdamW without bias correction. Norms and biases are never decayed."""

    def _new_state(self, name: str, parameter: Tensor) -> State:
        """Return the first and the second moment."""
        return {"mean": torch.zeros_like(parameter), "squares": torch.zeros_like(parameter)}

    def eager_update(
        self, parameter: Tensor, grad: Tensor, state: State, lr: Tensor, step: Tensor, sharding: Sharding
    ) -> None:
        beta1, beta2 = self.settings.beta1, self.settings.beta2
        eps = self.settings.eps
        assert beta1 is not None and beta2 is not None and eps is not None
        lr = self._scale_lr(lr, parameter, sharding)
        decay = (self.settings.weight_decay or 0.0) if parameter.ndim > 1 else 0.0
        if decay and self.settings.name == "adam":
            grad = grad.add(parameter, alpha=decay)
            decay = 0.0
        if self.settings.name == "bert_adam":
            step = torch.full_like(step, 1e12)  # At so late a step, both bias corrections are 1.
        if _should_use_fused_adam(parameter, lr):
            # torch's kernel makes one pass over memory where the code below makes eight. It adds 1 to the step itself.
            tensors = [parameter], [grad], [state["mean"]], [state["squares"]]
            steps = [step.float() - 1]
            options: dict[str, Any] = {"beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": decay}
            return adamw(*tensors, [], steps, fused=True, amsgrad=False, maximize=False, lr=float(lr), **options)
        if decay:
            parameter.mul_(1 - lr * decay)
        mean = state["mean"].lerp_(grad, 1 - beta1)
        squares = state["squares"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        bias_correction = (1 - beta2**step).sqrt()
        step_size = lr * bias_correction / (1 - beta1**step)
        parameter.addcmul_(torch.div(mean, squares.sqrt().add_(eps * bias_correction)), step_size, value=-1)


class Muon(Adam):
    """Muon for the matrices of the layers, and AdamW for embeddings, heads, norms and biases."""

    def _new_state(self, name: str, parameter: Tensor) -> State:
        is_in_layer = re.search(r"\.\d+\.", name) is not None
        if is_in_layer and parameter.ndim == 2 and "bias" not in name:  # Relative positions are a table of biases.
            return {"momentum": torch.zeros_like(parameter)}
        return super()._new_state(name, parameter)

    def eager_update(
        self, parameter: Tensor, grad: Tensor, state: State, lr: Tensor, step: Tensor, sharding: Sharding
    ) -> None:
        if "momentum" not in state:
            return super().eager_update(parameter, grad, state, lr, step, sharding)
        beta1 = self.settings.beta1
        assert beta1 is not None
        lr = self._scale_lr(lr, parameter, sharding)
        momentum = state["momentum"].lerp_(grad, 1 - beta1)
        update = _orthogonalize(grad.lerp(momentum, beta1), sharding)  # Nesterov's momentum
        scale = _MUON_UPDATE_RMS * max(sharding.rows, parameter.shape[1]) ** 0.5
        parameter.mul_(1 - lr * (self.settings.weight_decay or 0.0)).sub_(update * (lr * scale))


def _orthogonalize(shard: Tensor, sharding: Sharding) -> Tensor:
    """Move all singular values of a matrix to about 1, by the Newton-Schulz iteration.

    The Gram matrix of the columns is a sum over rows, so sharded rows need not be gathered.
    """
    is_transposed = sharding.group is None and shard.shape[0] < shard.shape[1]  # The smaller Gram matrix is cheaper.
    matrix = shard.T if is_transposed else shard
    matrix = matrix / sharding.all_reduce((matrix * matrix).sum()).sqrt().clamp(min=1e-7)
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = sharding.all_reduce(matrix.T @ matrix)
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, matrix, polynomial, beta=linear)
    return matrix.T if is_transposed else matrix


def new_optimizer(
    parameters: Mapping[str, Tensor], settings: OptimizerSettings, group: Group = SINGLE_PROCESS
) -> Optimizer:
    classes: dict[str, type[Optimizer]] = {"adafactor": Adafactor, "muon": Muon}
    return classes.get(settings.name, Adam)(parameters, settings, group)


def _should_use_fused_adam(parameter: Tensor, lr: Tensor) -> bool:
    """Under `torch.compile` the fused kernel is not needed, because the compiler fuses the plain code."""
    return (parameter.is_cpu or parameter.is_cuda) and lr.is_cpu and not torch.compiler.is_compiling()


def _update_ema(average: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    return average.mul_(1 - weight).add_(value * weight)
