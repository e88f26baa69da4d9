"""The training loop. It knows of no model family and no task, and leaves saving and validating to its caller."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from spanloom.batching.batch import Batch
from spanloom.batching.order import derive_seed
from spanloom.devices.engines import Engine
from spanloom.devices.sharding import is_sharded, local_shard
from spanloom.errors import SpanloomError
from spanloom.models.dropout import draw_dropout_keys
from spanloom.models.model import Model
from spanloom.runs.position import Position
from spanloom.training.batches import Phase
from spanloom.training.optimizers import Optimizer
from spanloom.training.schedules import learning_rate


class StepResult(NamedTuple):
    position: Position  # after the step
    loss: float
    learning_rate: float
    gradient_norm: float  # before clipping


class NonFiniteError(SpanloomError):
    """A step's loss or gradient was not finite, so the weights were not updated."""


def train(
    model: Model, optimizer: Optimizer, phase: Phase, engine: Engine, seed: int, position: Position
) -> Iterator[StepResult]:
    """Take the steps of `phase` that remain after `position`, and yield after each."""
    settings = phase.settings
    assert settings.steps is not None and settings.task is not None
    task_draws = position.task_draws
    if task_draws is not None:
        phase = replace(phase, order=phase.order.continuing(task_draws, position.drawn.get(settings.task, 0)))
    group = engine.hardware.group
    wrapped_model = engine.wrap_model(model)
    optimizer.update = engine.compile(optimizer.eager_update)
    parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.zero_grad()

    def local_gradients() -> list[Tensor]:
        return [local_shard(parameter.grad) for parameter in parameters if parameter.grad is not None]

    @engine.wrap_step
    def backward(batch: Batch, dropout_keys: Tensor, divisors: dict[str, Tensor]) -> Tensor:
        """Accumulate the gradients of a micro-batch, and return its part of the batch's loss."""
        with engine.hardware.autocast():
            loss_sums = wrapped_model(batch, dropout_keys, phase.loss_fn)
            loss = torch.stack([total / divisors[name] for name, total in loss_sums.items()]).sum()
        loss.backward()
        return loss.detach()

    @engine.wrap_step
    def gradient_norm() -> Tensor:
        norm = torch.nn.utils.get_total_norm(local_gradients())
        return group.all_reduce(norm**2).sqrt() if is_sharded(parameters[0]) else norm

    @engine.wrap_step
    def update(lr: Tensor, norm: Tensor) -> None:
        if settings.clip_norm:
            torch._foreach_mul_(local_gradients(), (settings.clip_norm / (norm + 1e-6)).clamp(max=1))
        optimizer.step(lr)
        engine.clear_gradients(parameters)

    prefetched = None
    while position.step < phase.start_step + settings.steps:
        start_time = time.perf_counter()
        step = position.step + 1
        drawn = position.drawn.get(settings.task, 0)  # the number of examples used so far
        for _ in range(phase.skips.get(position.step, 0)):
            drawn += phase.batch_size(drawn)
            prefetched = None
        batch = prefetched or phase.rank_batch(drawn)
        drawn += batch.examples

        # A packed micro-batch runs every head, even one for which this batch has no targets.
        counts = dict.fromkeys(model.heads, 0.0) | dict(batch.loss_counts)
        # Gradients are averaged over the ranks, so each rank divides by its part of the count.
        divisors = {name: torch.tensor((count or 1.0) / group.size) for name, count in counts.items()}
        losses = []
        for index, micro_batch in enumerate(batch.micro_batches):
            dropout_keys = draw_dropout_keys(derive_seed(seed, "dropout", step, group.rank, index), model.dropout_sites)
            with engine.gradient_sync(enabled=index == len(batch.micro_batches) - 1):
                losses.append(backward(micro_batch, dropout_keys, divisors))
        norm = gradient_norm()
        mean_loss = group.all_reduce(torch.stack(losses).sum()) / group.size

        # An accelerator is still busy with the above, so building the next batch now costs no time.
        prefetched = phase.rank_batch(drawn)
        loss, norm_value = torch.stack([mean_loss, norm]).tolist()  # the step's only wait for the device
        if not math.isfinite(loss + norm_value):
            raise NonFiniteError(f"Step {step} has a loss of {loss:g} and a gradient norm of {norm_value:g}.")
        lr = learning_rate(settings.learning_rate, position.step - phase.schedule_start_step)
        update(torch.tensor(lr), norm)

        seconds = position.seconds + time.perf_counter() - start_time
        if task_draws is not None:
            task_draws = task_draws | phase.order.task_draws(drawn)
        tokens = position.tokens + batch.tokens
        position = Position(step, position.drawn | {settings.task: drawn}, tokens, seconds, task_draws)
        yield StepResult(position, loss, lr, norm_value)
