"""The training loop. It knows of no model family and no task, and leaves saving and validating to its caller."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from spanloom.batching.batch import Batch
from spanloom.batching.order import derive_seed
from spanloom.devices.engines import Engine
from spanloom.devices.sharding import is_sharded, local_shard
from spanloom.errors import SpanloomError
from spanloom.models.dropout import dropout_keys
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
    """A step's loss or gradient was not finite, and so the step was not taken."""


def train(
    model: Model, optimizer: Optimizer, phase: Phase, engine: Engine, seed: int, position: Position
) -> Iterator[StepResult]:
    """Take the steps of `phase` that remain after `position`, and yield after each."""
    forward, group = engine.wrap_model(model), engine.hardware.group
    optimizer.update = engine.compile(optimizer.eager_update)
    parameters: list[Tensor] = list(model.parameters())
    model.zero_grad()

    def backward(batch: Batch, keys: Tensor, counts: dict[str, Tensor]) -> Tensor:
        """Add a micro-batch's part of the whole batch's loss to the gradients, and return that part."""
        with engine.autocast():
            loss = torch.stack(
                [total / counts[name] for name, total in forward(batch, keys, phase.loss_fn).items()]
            ).sum()
        loss.backward()
        return loss.detach()

    def gradients() -> list[Tensor]:
        return [local_shard(tensor.grad) for tensor in parameters if tensor.grad is not None]

    def gradient_norm() -> Tensor:
        norm = torch.nn.utils.get_total_norm(gradients())
        return group.all_reduce(norm**2).sqrt() if is_sharded(parameters[0]) else norm

    def update(rate: Tensor, norm: Tensor, largest_norm: float | None) -> None:
        if largest_norm:
            torch._foreach_mul_(gradients(), (largest_norm / (norm + 1e-6)).clamp(max=1))
        optimizer.step(rate)
        engine.clear_gradients(parameters)

    settings = phase.settings
    assert settings.steps is not None and settings.task is not None
    run_backward, run_update = engine.wrap_step(backward), engine.wrap_step(update)
    run_gradient_norm = engine.wrap_step(gradient_norm)
    upcoming = None
    while position.step < phase.first + settings.steps:
        began, step, drawn = time.perf_counter(), position.step + 1, position.drawn.get(settings.task, 0)
        if position.step in phase.skips:
            drawn, upcoming = phase.past_skips(position.step, drawn), None
        share = upcoming or phase.rank_batch(drawn)
        drawn += share.examples

        # Gradients are averaged over the ranks, so each divides by its part of the count.
        # A packed micro-batch has every head, even one that this batch has no targets for.
        totals = dict.fromkeys(model.heads, 0.0) | dict(share.counts)
        counts = {name: torch.tensor(max(1.0, total) / group.size) for name, total in totals.items()}
        parts = []
        for index, batch in enumerate(share.micro_batches):
            keys = dropout_keys(derive_seed(seed, "dropout", step, group.rank, index), model.dropout_sites)
            with engine.accumulating(is_last=index == len(share.micro_batches) - 1):
                parts.append(run_backward(batch, keys, counts))
        norm, mean = run_gradient_norm(), group.all_reduce(torch.stack(parts).sum()) / group.size

        # An accelerator is still busy with the above, so the next batch is built in time that is free.
        upcoming = phase.rank_batch(drawn)
        loss, norm_value = torch.stack([mean, norm]).tolist()  # the step's one wait
        if not math.isfinite(loss + norm_value):
            raise NonFiniteError(f"Step {step} has a loss of {loss:g} and a gradient norm of {norm_value:g}.")
        rate = learning_rate(settings.learning_rate, position.step - phase.schedule_first)
        run_update(torch.tensor(rate), norm, settings.clip_norm)

        position = Position(
            step,
            position.drawn | {settings.task: drawn},
            position.tokens + share.tokens,
            position.seconds + time.perf_counter() - began,
        )
        yield StepResult(position, loss, rate, norm_value)
