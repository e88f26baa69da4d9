"""Times a little of a run on this machine: a few micro-batches, the optimizer's step, and some decoding."""

import ctypes
import gc
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from spanloom.batching.batch import Batch
from spanloom.devices.engines import Engine, engine_for
from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import MemoryPlan, check_batch_memory
from spanloom.estimates.workload import Search
from spanloom.evaluation.encoder_runner import Runner
from spanloom.evaluation.generation import Seq2SeqRunner
from spanloom.models.config import Shape
from spanloom.models.cross_entropy import SlicedCrossEntropy
from spanloom.models.model import Model
from spanloom.models.weights import trained_count, trained_tensors
from spanloom.planning.flops import decoder_flops, encoder_flops
from spanloom.planning.plan import Plan
from spanloom.planning.tuned_flops import output_training_flops_of, training_flops_of
from spanloom.runs.position import Position
from spanloom.tasks.examples import Example, HeadTargets, Ids
from spanloom.training.batches import new_phase
from spanloom.training.loop import train
from spanloom.training.optimizers import new_optimizer
from spanloom.training.settings import Stage, TrainSettings

SECONDS = 1.5  # how long training is timed for, over all phases
_MAX_STEPS = 200
_MAX_MICRO_BATCHES = 3  # of each batch
_MAX_DECODED_ROWS = 256  # inputs times beams
_DECODER_STEPS = 3  # with all rows, and as many with one
_GOLDEN_RATIO = 0.618034  # Its multiples spread evenly modulo 1, however many are taken.


class StepTime(NamedTuple):
    """The seconds that the parts of a training step take."""

    per_flop: float  # in the forward and backward passes
    update: float  # for the gradient norm and the optimizer
    overhead: float  # for building the batch, and everything else
    micro_batches: int  # how many were timed


class EvaluationTime(NamedTuple):
    """The seconds for one unit of each field of a `Workload`."""

    per_parallel_flop: float
    per_decoding_flop: float
    per_decoder_step: float


class _Stopwatch:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._start_times: dict[str, float] = {}

    @contextmanager
    def measure(self, name: str) -> Iterator[None]:
        """Time a block, or each call of a decorated function, including the work that it queues on the device."""
        self.start(name)
        yield
        self.stop(name)

    def start(self, name: str) -> None:
        self._hardware.synchronize()
        self._start_times[name] = time.perf_counter()

    def stop(self, name: str) -> None:
        self._hardware.synchronize()
        self.seconds[name].append(time.perf_counter() - self._start_times[name])


def time_step(plan: Plan, settings: TrainSettings, model: Model, hardware: Hardware, memory: MemoryPlan) -> StepTime:
    """Run the real loop on a few micro-batches of each real batch. A model with fewer layers gets only one."""
    check_batch_memory("train", plan.batch_examples(settings), plan.step_workload(settings, 128)[0], hardware)
    is_full_model = model.config == plan.initial_model.config
    settings = settings.model_copy(update={"steps": _MAX_STEPS, "learning_rate": [Stage(peak=1e-9)]})
    phase = new_phase(settings, plan.order(settings), hardware, memory.micro_batch_tokens)
    stopwatch = _Stopwatch(hardware)
    full_config = plan.initial_model.config
    counters = training_flops_of(full_config), training_flops_of(model.config), output_training_flops_of(model.config)
    samples: list[list[float]] = []  # for each step, those three counts and its number of micro-batches

    def sample_micro_batches(examples: Sequence[Example]) -> Sequence[Batch]:
        batches = phase.micro_batches(examples)
        count = min(len(batches), _MAX_MICRO_BATCHES if is_full_model else 1)
        offset = len(samples) * _GOLDEN_RATIO % 1
        with stopwatch.measure("counting"):  # A real step does not spend this time.
            chosen = [batches[int((i + offset) * len(batches) / count)] for i in range(count)]
            share = sum(len(batch.inputs.ids) for batch in chosen) / sum(len(batch.inputs.ids) for batch in batches)
            samples.append([*(share * sum(map(counter, examples)) for counter in counters), count])
        return chosen

    engine = engine_for(hardware, memory.activation_checkpointing)
    _time_step_functions(engine, stopwatch)
    if not (is_full_model or hardware.compile):
        _time_output_layer(model, stopwatch)
    optimizer = new_optimizer(trained_tensors(model), settings.optimizer)
    steps = train(model, optimizer, replace(phase, micro_batches=sample_micro_batches), engine, 0, Position())
    warmup_steps = 2 if hardware.compile else 1  # The first step compiles, and the second records a CUDA graph.
    for _ in range(warmup_steps):
        next(steps)
    stopwatch.seconds.clear()
    min_steps = 1 if is_full_model else 2
    deadline = time.perf_counter() + SECONDS / len(plan.recipe.train)
    with stopwatch.measure("total"):
        for count, _ in enumerate(steps, 1):
            if count >= min_steps and time.perf_counter() >= deadline:
                break

    size_ratio = trained_count(full_config) / sum(map(torch.numel, optimizer.parameters.values()))
    return _scale_to_full_model(stopwatch, samples[warmup_steps:], size_ratio)


def _time_step_functions(engine: Engine, stopwatch: _Stopwatch) -> None:
    """Time each function that the loop hands to its engine, under that function's name."""
    wrap_step = engine.wrap_step
    engine.wrap_step = lambda function: stopwatch.measure(function.__name__)(wrap_step(function))  # type: ignore[method-assign]


def _time_output_layer(model: Model, stopwatch: _Stopwatch) -> None:
    for module in model.modules():
        if isinstance(module, SlicedCrossEntropy):  # Its forward pass computes its gradients too.
            module.register_forward_pre_hook(lambda *_: stopwatch.start("output"))
            module.register_forward_hook(lambda *_: stopwatch.stop("output"))


def _scale_to_full_model(stopwatch: _Stopwatch, samples: list[list[float]], size_ratio: float) -> StepTime:
    """Turn the timed steps into the times of the full model, which trains `size_ratio` times as many parameters."""
    num_steps = len(stopwatch.seconds["update"])
    mean = {name: sum(seconds) / num_steps for name, seconds in stopwatch.seconds.items()}
    update = mean["update"] + mean["gradient_norm"]
    overhead = mean["total"] - mean["backward"] - mean["counting"] - update
    full_flops, flops, output_flops, micro_batches = np.mean(samples[:num_steps], 0).tolist()
    # The output layer is timed whole, so only the rest grows with the layers that the model lacks.
    output_seconds = mean.get("output", 0.0)
    output_flops = output_flops if output_seconds else 0.0
    growth = (full_flops - output_flops) / (flops - output_flops)
    per_flop = (output_seconds + growth * (mean["backward"] - output_seconds)) / full_flops
    return StepTime(per_flop, update * size_ratio, overhead, round(micro_batches * num_steps))


@torch.no_grad()
def time_evaluation(runner: Runner, full_shape: Shape, length: int, search: Search) -> EvaluationTime:
    """Time the code that a run evaluates with, on inputs of `length` tokens. `full_shape` may have more layers."""
    shape = runner.model.config.shape
    beams = min(search.beams, _MAX_DECODED_ROWS // 2)
    rows = max(2, min(64, 2048 // max(length, search.limit), _MAX_DECODED_ROWS // beams))
    inputs = [np.arange(length) % (shape.vocabulary - 5) + 5] * rows  # Ids below 5 may be special tokens.
    stopwatch = _Stopwatch(runner.hardware)
    for _ in range(2 if runner.hardware.is_static else 1):  # The first pass compiles.
        if isinstance(runner, Seq2SeqRunner):
            _time_decoder(runner, inputs, Search(search.limit, beams), stopwatch)
        else:
            targets = {list(runner.model.heads)[-1]: HeadTargets(np.array([0]), inputs[0][:1])}
            with stopwatch.measure("encoder"):
                runner.features([Example(ids, head_targets=targets) for ids in inputs])
    fastest = {name: min(seconds) for name, seconds in stopwatch.seconds.items()}
    per_flop = fastest["encoder"] / (rows * encoder_flops(shape, length))
    if not shape.decoder_layers:
        return EvaluationTime(per_flop, 0.0, 0.0)
    row_flops = decoder_flops(shape, length, 1)
    per_extra_row = (fastest["all rows"] - fastest["one row"]) / (rows - 1) / beams
    first_row = max(fastest["one row"] - (beams - 1) * per_extra_row, fastest["one row"] / beams)
    per_step = first_row * decoder_flops(full_shape, length, 1) / row_flops
    return EvaluationTime(per_flop, max(per_flop, per_extra_row / row_flops), per_step)


def _time_decoder(generator: Seq2SeqRunner, inputs: list[Ids], search: Search, stopwatch: _Stopwatch) -> None:
    decoder = generator.decoder  # It may pack its weights, which a run does once for many batches.
    with generator.hardware.autocast(decoding=True):
        with stopwatch.measure("encoder"):
            state = decoder.start(inputs, max(search.limit, 2 * _DECODER_STEPS), search.beams)
        for name, count in (("all rows", len(inputs)), ("one row", 1)):
            tokens = torch.zeros(count * search.beams, dtype=torch.int64, device=state.device)
            for _ in range(_DECODER_STEPS):
                with stopwatch.measure(name):
                    state.step(tokens).max(1)
            state.keep([0])


def reset_peak_memory(hardware: Hardware) -> None:
    gc.collect()
    if hardware.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError, AttributeError):  # This works only on Linux with glibc.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # 5 resets the peak resident set size.


def peak_memory(hardware: Hardware) -> int | None:
    """Return the peak in bytes since `reset_peak_memory`, or None if the system does not report it."""
    if hardware.device.type == "cuda":
        return torch.cuda.max_memory_reserved()
    with suppress(OSError):
        match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        if match and hardware.device.type == "cpu":
            return 1024 * int(match[1])
    return None
