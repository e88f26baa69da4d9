"""Times a little of a run on this machine: a few micro-batches, the optimizer's step, and some decoding."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch

from spanloom.batching.batch import Batch
from spanloom.batching.ragged import ragged_batch
from spanloom.devices.engines import Engine, engine_for
from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import MemoryPlan
from spanloom.models.config import ModelConfig
from spanloom.models.model import Model
from spanloom.models.weights import named_tensors, parameter_count
from spanloom.planning.flops import decoder_flops, encoder_flops, training_flops
from spanloom.planning.plan import Plan
from spanloom.runs.position import Position
from spanloom.tasks.examples import Example, HeadTargets
from spanloom.training.batches import new_phase
from spanloom.training.loop import train
from spanloom.training.optimizers import new_optimizer
from spanloom.training.settings import Stage, TrainSettings

P = ParamSpec("P")
R = TypeVar("R")
SECONDS = 12.0  # of timed steps, over all phases
_MOST_MICRO_BATCHES, _MOST_STEPS = 3, 200
_GOLDEN = 0.618034  # Its multiples fall evenly, however many are taken.


class StepTime(NamedTuple):
    per_flop: float  # seconds, in the micro-batches
    update: float  # seconds for the optimizer
    data: float  # seconds to build a batch, and all else
    micro_batches: int  # that were timed


class Rates(NamedTuple):
    """Of an evaluation, in seconds."""

    per_parallel_flop: float
    per_decoded_flop: float
    per_pass: float


def with_one_layer(config: ModelConfig) -> ModelConfig:
    """Without a decoder, the last layer does less work than the others, so such a model gets two."""
    layers = 1 if config.shape.decoder_layers else min(2, config.shape.encoder_layers)
    return config.changed(**dict.fromkeys(config.layer_keys, layers))


def time_step(
    plan: Plan, settings: TrainSettings, model: Model, hardware: Hardware, fit: MemoryPlan, seconds: float
) -> StepTime:
    """The real loop on the real batches, but on a few micro-batches of each. `model` may have fewer layers."""
    order, is_whole = plan.order(settings), model.config == plan.initial_model.config
    phase = new_phase(
        settings.model_copy(update={"steps": _MOST_STEPS, "learning_rate": [Stage(peak=1e-9)]}),
        order,
        hardware,
        fit.micro_batch_tokens,
    )
    work: list[tuple[float, int]] = []  # of each batch: the FLOPs and the number of the micro-batches that are run

    def a_few(examples: Sequence[Example]) -> Sequence[Batch]:
        batches = phase.micro_batches(examples)
        taken = min(len(batches), _MOST_MICRO_BATCHES if is_whole else 1)
        places = ((np.arange(taken) + len(work) * _GOLDEN % 1) * len(batches) / taken).astype(int)
        clock.pause(
            lambda: work.append(
                (sum(training_flops(model.config.shape, own) for own in examples) * taken / len(batches), taken)
            )
        )
        return [batches[place] for place in places]

    clock = _Clock(engine_for(hardware, fit.activation_checkpointing))
    optimizer = new_optimizer(named_tensors(model), settings.optimizer)
    # Compiling takes the first step, and recording a graph the second.
    warm_up, laps = 2 if hardware.compile else 1, list[dict[str, float]]()
    for _ in train(model, optimizer, replace(phase, micro_batches=a_few), clock.engine, 0, Position()):
        laps.append(clock.lap())
        if len(laps) > warm_up and sum(lap["all"] for lap in laps[warm_up:]) >= seconds:
            break
    laps, work = laps[warm_up:], work[warm_up : len(laps)]
    update = statistics.fmean(lap["update"] + lap["gradient_norm"] for lap in laps)
    data = statistics.fmean(lap["all"] - lap["backward"] - lap["paused"] for lap in laps) - update
    per_flop = sum(lap["backward"] for lap in laps) / sum(flops for flops, _ in work)
    larger = parameter_count(plan.initial_model.config) / parameter_count(model.config)
    return StepTime(per_flop, update * larger, data, sum(taken for _, taken in work))


class _Clock:
    """Times the functions that the loop hands to its engine, by their names."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self._repeated = engine, engine.wrap_step
        engine.wrap_step = self._timed  # type: ignore[method-assign]
        self._spent, self._began = dict[str, float](), time.perf_counter()
        self.lap()

    def _timed(self, function: Callable[P, R]) -> Callable[P, R]:
        repeated = self._repeated(function)

        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            began, result = time.perf_counter(), repeated(*arguments, **keywords)
            self.engine.hardware.synchronize()
            self._spent[function.__name__] += time.perf_counter() - began
            return result

        return call

    def pause(self, work: Callable[[], object]) -> None:
        began, _ = time.perf_counter(), work()
        self._spent["paused"] += time.perf_counter() - began

    def lap(self) -> dict[str, float]:
        spent, now = self._spent | {"all": time.perf_counter() - self._began}, time.perf_counter()
        self._spent, self._began = dict.fromkeys(("backward", "gradient_norm", "update", "paused"), 0.0), now
        return spent


@torch.no_grad()
def time_evaluation(model: Model, config: ModelConfig, hardware: Hardware, length: int) -> Rates:
    """On inputs of `length` tokens. A pass through the decoder is timed with few rows and with many."""
    inputs = [np.arange(length) % (model.config.vocab_size - 5) + 5] * max(2, min(64, 2048 // length))

    def timed(work: Callable[[], Any]) -> tuple[float, Any]:
        began, result = time.perf_counter(), work()
        hardware.synchronize()
        return time.perf_counter() - began, result

    flops = len(inputs) * encoder_flops(model.config.shape, length)
    with hardware.autocast(decoding=True):
        if not config.shape.decoder_layers:
            head = list(model.heads)[-1]
            batch = ragged_batch(
                [Example(ids, head_targets={head: HeadTargets(ids[:1] * 0, ids[:1])}) for ids in inputs]
            )
            return Rates(timed(lambda: model.features(batch.to(hardware.device)))[0] / flops, 0.0, 0.0)
        start = model.make_decoder().start
        encoding, decoder = timed(lambda: start(inputs, 8))
        tokens = torch.zeros(len(inputs), dtype=torch.int64, device=hardware.device)
        many = min(timed(lambda: decoder.step(tokens).max(1))[0] for _ in range(3))
        decoder.keep([0])
        one = min(timed(lambda: decoder.step(tokens[:1]).max(1))[0] for _ in range(3))
    of_a_row = decoder_flops(model.config.shape, length, 1)
    per_flop = max(encoding / flops, (many - one) / (len(inputs) - 1) / of_a_row)
    return Rates(encoding / flops, per_flop, one * decoder_flops(config.shape, length, 1) / of_a_row)


def forget_peak(hardware: Hardware) -> None:
    gc.collect()
    if hardware.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError, AttributeError):  # Linux with glibc
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory(hardware: Hardware) -> int | None:
    """Since `forget_peak`; None where the system does not say."""
    if hardware.device.type == "cuda":
        return torch.cuda.max_memory_reserved()
    with suppress(OSError):
        if hardware.device.type == "cpu" and (
            found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        ):
            return 1024 * int(found[1])
    return None
