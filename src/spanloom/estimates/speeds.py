"""Finds how fast a run would go: by timing it here, from an earlier run, or from a fraction of a chip's peak rate."""

import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import DeviceCapacity, MemoryPlan
from spanloom.errors import InputError
from spanloom.estimates import timing
from spanloom.estimates.accelerators import Chip, find_chip
from spanloom.estimates.shallow import model_to_time, shallow_config, tokens_to_time
from spanloom.estimates.timing import EvaluationTime
from spanloom.estimates.workload import Search, evaluation_workload, search_of
from spanloom.evaluation.encoder_runner import make_runner
from spanloom.evaluation.generation import INPUT_SLOTS, Seq2SeqRunner, input_slots
from spanloom.metrics.custom import UndefinedScore
from spanloom.models.config import Shape
from spanloom.models.weights import model_from_tensors, parameter_count
from spanloom.planning.plan import Plan
from spanloom.recipe.folds import folded_tasks
from spanloom.reports.stored_runs import open_without_weights
from spanloom.runs.scores import ScoreFiles

Utilization = float | str | os.PathLike[str] | None  # a fraction of the peak rate, or a finished run that shows one
MEASURED = "measured"
EXTRAPOLATED = "extrapolated"
_CORE_FLOPS = 4e10  # the FLOP/s that a recent CPU core reaches in training, in fp32
_MAX_CPU_PARAMETERS = 2e7  # A larger model takes seconds per micro-batch, so only a few of its layers are timed.
_LARGE_MODEL = 1e9  # parameters, from which on even that takes long
_SECONDS_PER_DECODER_LAYER = 5e-4  # in each decoding step, however many rows it has


class Scenario(NamedTuple):
    """The training work to estimate, and the devices that would do it."""

    step_tokens: list[float]  # in the mean step of each phase; empty if the recipe only evaluates
    step_flops: list[float]
    capacity: DeviceCapacity
    memory: MemoryPlan
    chip: Chip | None  # None if the table lacks it


class Speeds(NamedTuple):
    step_seconds: list[float]  # of the mean step of each phase
    evaluation: EvaluationTime
    basis: str  # MEASURED or EXTRAPOLATED
    method: str  # a description for the user
    peak_memory: int | None = None  # in bytes, if it was measured
    utilization: float | None = None  # the assumed fraction of the peak rate, if that rate is known
    input_slots: int = INPUT_SLOTS  # the input tokens in a batch of the decoder that was timed


def parse_utilization(value: Utilization) -> Utilization:
    """Convert a number or a percentage to a fraction. Anything else names a run, and is returned as it is."""
    try:
        fraction = float(str(value).removesuffix("%")) / (100 if str(value).endswith("%") else 1)
    except ValueError:
        return value
    if not 0 < fraction <= 1:
        raise InputError(f"--utilization is a fraction of the peak, above 0 and up to 1, but {value} was given.")
    return fraction


def measure_speeds(plan: Plan, scenario: Scenario, hardware: Hardware) -> Speeds | None:
    """Time the model on one device, or a few layers if it is too large. Return None if not even those fit."""
    config = plan.initial_model.config
    phases = plan.recipe.train
    devices = scenario.capacity.devices
    device = scenario.capacity._replace(memory=hardware.total_memory, devices=1)
    memory = scenario.memory._replace(shard=False)
    needed = plan.memory_estimator.minimum_bytes(device, memory) if phases else 6 * parameter_count(config)
    is_too_slow = device.kind == "cpu" and parameter_count(config) > _MAX_CPU_PARAMETERS
    fits = needed <= 0.8 * device.memory
    is_full_model = fits and not is_too_slow
    timing.reset_peak_memory(hardware)
    if is_full_model:
        model = model_from_tensors(config, plan.initial_model.tensors(plan.recipe.seed), hardware.device)
    else:
        is_quick = device.kind == "cpu" and fits and parameter_count(config) <= _LARGE_MODEL
        shallow = shallow_config(config, encoder_layers=3 if is_quick else 2)
        # Small micro-batches would seem slower than they are, so they get the real size if there is time.
        tokens = min(memory.micro_batch_tokens, tokens_to_time(shallow)) if is_quick else 0
        memory = memory._replace(micro_batch_tokens=max(tokens, plan.memory_estimator.longest))
        if replace(plan.memory_estimator, config=shallow).minimum_bytes(device, memory) > 0.8 * device.memory:
            return None
        model = model_to_time(shallow, hardware.device)

    runner = make_runner(model, plan.initial_model.tokenizer, hardware)
    with tempfile.TemporaryDirectory() as scratch:  # Like `run`, check that each evaluation works.
        for evaluation in plan.all_evaluations:
            with suppress(UndefinedScore):
                evaluation.trial().run(runner, 0, "", ScoreFiles(Path(scratch)))
    step_times = [timing.time_step(plan, phase, model, hardware, memory) for phase in phases]
    model.zero_grad()
    search = _main_search(plan)
    evaluation_time = timing.time_evaluation(runner, config.shape, plan.typical_input_length, search)
    slots = input_slots(runner.decoder, *search) if isinstance(runner, Seq2SeqRunner) else INPUT_SLOTS
    speedup = 1 if device.kind == "cpu" else devices  # On a CPU, the ranks share the cores that were timed.
    updates = 1 if scenario.memory.shard else devices  # Without sharding, every rank updates all of the weights.
    step_seconds = [
        (time.per_flop * flops + time.overhead + time.update * updates) / speedup
        for time, flops in zip(step_times, scenario.step_flops, strict=True)
    ]
    count = sum(time.micro_batches for time in step_times)
    training = f"{count} {'micro-batches' if count > 1 else 'micro-batch'} and the optimizer's step"
    method = f"timed here: {training if phases else 'the encoder and the decoder'}"
    if not is_full_model:
        method += ", on a few of the model's layers, and scaled by FLOPs"
    if devices > 1:
        method += f"; on one device, and divided among {devices}"
    basis = MEASURED if is_full_model and devices == 1 else EXTRAPOLATED
    peak = timing.peak_memory(hardware) if basis == MEASURED and phases else None
    evaluation_time = EvaluationTime(*(time / speedup for time in evaluation_time))
    return Speeds(step_seconds, evaluation_time, basis, method, peak, input_slots=slots)


def _main_search(plan: Plan) -> Search:
    """Return the search of the evaluation that decodes the most."""
    shape = plan.initial_model.config.shape
    evaluations = plan.all_evaluations
    evaluations += [
        plan.tasks[name].evaluation("train", None, plan.recipe.evaluate.beams, plan.recipe.evaluate.generation)
        for name in folded_tasks(plan.recipe)
    ]
    if not (shape.decoder_layers and evaluations):
        return Search()
    return search_of(max(evaluations, key=lambda item: evaluation_workload(item, shape).decoding_flops))


def assume_speeds(shape: Shape, scenario: Scenario, utilization: Utilization, table: dict[str, Chip]) -> Speeds:
    """Derive the speeds from FLOPs, at the given `utilization` or else at a typical one."""
    capacity = scenario.capacity
    peak = _peak_rate(scenario.chip, capacity.precision, capacity.devices) if scenario.chip else None
    device_tokens = [tokens / capacity.devices for tokens in scenario.step_tokens] or [8192]
    if isinstance(utilization, str | os.PathLike):
        rate, method = _rate_from_run(utilization, capacity.kind, peak, table)
        rates = [rate] * len(device_tokens)  # in FLOP/s over all devices, for each phase
    elif peak:
        # Activation checkpointing repeats the forward pass, which is not counted as useful work.
        useful = 0.75 if scenario.memory.activation_checkpointing and scenario.step_tokens else 1
        rates = [peak * (utilization or _typical_utilization(shape, tokens) * useful) for tokens in device_tokens]
        origin = "the given" if utilization else "an assumed"
        method = f"FLOPs at {origin} {_figure(100 * rates[0] / peak)}% of {_figure(peak / 1e12)} TFLOP/s"
    elif capacity.kind == "cpu" and not utilization:
        rates = [_CORE_FLOPS * torch.get_num_threads()] * len(device_tokens)
        method = f"FLOPs at an assumed {_CORE_FLOPS / 1e9:.0f} GFLOP/s for each of {torch.get_num_threads()} threads"
    else:
        raise InputError("This machine's peak rate is not in the table. Let it be measured, or name one with --on.")
    decoding_rate = rates[0] * (0.5 if capacity.kind == "cpu" else 0.1)
    per_decoder_step = _SECONDS_PER_DECODER_LAYER * shape.decoder_layers / capacity.devices
    evaluation_time = EvaluationTime(1 / rates[0], 1 / decoding_rate, per_decoder_step)
    step_seconds = [flops / rate for flops, rate in zip(scenario.step_flops, rates, strict=False)]
    return Speeds(step_seconds, evaluation_time, EXTRAPOLATED, method, utilization=rates[0] / peak if peak else None)


def _figure(number: float) -> str:
    """Round to a whole number, but keep two significant digits of a small one."""
    return f"{number:,.0f}" if number >= 10 else np.format_float_positional(number, 2, fractional=False, trim="-")


def _typical_utilization(shape: Shape, tokens: float) -> float:
    """A rule of thumb for steps of `tokens` per device, chosen with the published runs in docs/planning.md in view."""
    # Narrow models and small batches leave a chip waiting for its memory and for its host.
    return min(0.35, shape.width / 3000) * tokens / (tokens + 4096)


def _peak_rate(chip: Chip, precision: str, devices: int) -> float:
    return chip.at_precision(precision).tflops * 1e12 * devices


def _rate_from_run(
    run: str | os.PathLike[str], kind: str, peak: float | None, table: dict[str, Chip]
) -> tuple[float, str]:
    """Return the FLOP/s that a finished run suggests for devices of this `kind` and total `peak`, and a description."""
    folder = open_without_weights(run)
    record = folder.read_record() if folder.exists else None
    results = folder.read_results()
    if not (record and results and record.flops_per_token):
        raise InputError(f"--utilization {run}: give a fraction such as 0.3, or the folder of a finished run.")
    rate = record.flops_per_token * results["train"]["tokens"] / results["train"]["seconds"]
    processor = record.hardware["processor"]
    if peak and (chip := find_chip(processor, table)):
        utilization = rate / _peak_rate(chip, record.hardware["precision"], record.hardware["processes"])
        return utilization * peak, f"FLOPs at the {_figure(100 * utilization)}% of its peak that {run} reached"
    if peak or record.hardware["device"] != kind:
        raise InputError(f"{run} ran on {processor}, whose peak is not in the table, so its speed does not carry over.")
    return rate, f"FLOPs at the {_figure(rate / 1e9)} GFLOP/s that {run} reached"
