"""How fast a plan's work goes: as timed here, as an earlier run went, or at a stated share of a chip's peak."""

import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch

from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import DeviceCapacity, MemoryPlan
from spanloom.errors import InputError
from spanloom.estimates import timing
from spanloom.estimates.accelerators import Chip, Machine, chip_of, usual_utilization
from spanloom.estimates.timing import Rates
from spanloom.evaluation.encoder_runner import make_runner
from spanloom.metrics.custom import UndefinedScore
from spanloom.models.config import ModelConfig
from spanloom.models.weights import fresh_model, model_from_tensors, parameter_count
from spanloom.planning.plan import Plan
from spanloom.reports.stored_runs import open_without_weights
from spanloom.runs.scores import ScoreFiles

MEASURED, EXTRAPOLATED = "measured", "extrapolated"
_CORE_FLOPS = 4e10  # what a recent core reaches in training, in fp32
_LARGEST_TIMED_WHOLE = 4e8  # parameters, on a CPU. Past that, one micro-batch takes a minute.
_DECODING_SHARE, _SECONDS_A_LAYER = 0.1, 5e-4  # of training's speed; and for a pass, whatever its rows


class Work(NamedTuple):
    """A phase's mean step."""

    tokens: float
    flops: float


@dataclass
class Speeds:
    steps: list[float]  # the seconds of each phase's mean step
    rates: Rates
    basis: str  # MEASURED or EXTRAPOLATED
    method: str
    peak_memory: int | None = None
    about: dict[str, float] = field(default_factory=dict)


def measured(plan: Plan, work: list[Work], hardware: Hardware, room: DeviceCapacity, fit: MemoryPlan) -> Speeds | None:
    """None if not even one layer can be held."""
    config, alone = plan.initial_model.config, room._replace(memory=hardware.total_memory, devices=1)
    is_slow = room.kind == "cpu" and parameter_count(config) > _LARGEST_TIMED_WHOLE
    needs, own_fit = plan.memory_estimator, fit._replace(shard=False)
    is_whole = (
        not is_slow
        and (needs.minimum_bytes(alone, own_fit) if work else 6 * parameter_count(config)) <= 0.8 * alone.memory
    )
    if not is_whole:
        needs, own_fit = (
            replace(needs, config=timing.with_one_layer(config)),
            MemoryPlan(needs.longest, False, fit.activation_checkpointing),
        )
        if needs.minimum_bytes(alone, own_fit) > 0.8 * alone.memory:
            return None
    timing.forget_peak(hardware)
    seed, device = plan.recipe.seed, hardware.device
    model = (
        model_from_tensors(config, plan.initial_model.tensors(seed), device)
        if is_whole
        else fresh_model(needs.config, seed, device)
    )
    with tempfile.TemporaryDirectory() as scratch:
        for evaluation in plan.all_evaluations if is_whole else ():
            try:
                evaluation.trial().run(
                    make_runner(model, plan.initial_model.tokenizer, hardware), 0, "", ScoreFiles(Path(scratch))
                )
            except UndefinedScore:
                continue
    seconds = timing.SECONDS / max(1, len(work)) * is_whole
    times = [
        timing.time_step(plan, phase, model, hardware, own_fit, seconds)
        for phase, _ in zip(plan.recipe.train, work, strict=False)
    ]
    model.zero_grad()
    rates = timing.time_evaluation(model, config, hardware, plan.typical_input_length)
    # On a CPU the ranks share the cores that were timed.
    sharing = 1 if room.kind == "cpu" else room.devices
    steps = [
        (own.per_flop * step.flops + own.data) / sharing
        + own.update * (room.devices / sharing if not fit.shard else 1 / sharing)
        for own, step in zip(times, work, strict=True)
    ]
    count = sum(own.micro_batches for own in times)
    what = (
        f"{count} micro-batch{'es' * (count > 1)} and the optimizer's step" if work else "the encoder and the decoder"
    )
    method = f"timed here: {what}" + ("" if is_whole else ", on one layer of the model, and scaled by FLOPs")
    method += f"; on one device, and divided among {room.devices}" * (room.devices > 1)
    is_exact = is_whole and room.devices == 1
    peak = timing.peak_memory(hardware) if is_exact and work else None
    return Speeds(steps, Rates(*(own / sharing for own in rates)), MEASURED if is_exact else EXTRAPOLATED, method, peak)


def stated(
    config: ModelConfig,
    work: list[Work],
    machine: Machine | None,
    room: DeviceCapacity,
    fit: MemoryPlan,
    given: float | str | os.PathLike[str] | None,
    table: dict[str, Chip],
) -> Speeds:
    """`given` is a share of the peak, or an earlier run. `machine` is None for one that the table lacks."""
    peak = machine.chip.held_to(room.precision).tflops * 1e12 * room.devices if machine else None
    tokens = [step.tokens / room.devices for step in work] or [8192]
    if given is not None and not isinstance(given, int | float):
        speed, method = _of_an_earlier_run(given, machine, room, table)
        speeds = [speed] * len(tokens)
    elif peak:
        recomputing = 0.75 if fit.activation_checkpointing and work else 1  # The forward pass is made twice.
        speeds = [peak * (given or usual_utilization(config, own) * recomputing) for own in tokens]
        method = f"FLOPs at {'the given' if given else 'a stated'} {speeds[0] / peak:.0%} of {peak / 1e12:,.0f} TFLOP/s"
    elif room.kind == "cpu" and not given:
        speeds = [_CORE_FLOPS * torch.get_num_threads()] * len(tokens)
        method = f"FLOPs at a stated {_CORE_FLOPS / 1e9:.0f} GFLOP/s for each of {torch.get_num_threads()} threads"
    else:
        raise InputError(
            "The peak rate of this machine is not in the table. Let it be measured, or name one with --on."
        )
    layers = config.shape.decoder_layers
    slower = 0.5 if room.kind == "cpu" else _DECODING_SHARE
    rates = Rates(1 / speeds[0], 1 / speeds[0] / slower, _SECONDS_A_LAYER * layers / room.devices)
    steps = [step.flops / speed for step, speed in zip(work, speeds, strict=False)]
    return Speeds(steps, rates, EXTRAPOLATED, method, about={"utilization": speeds[0] / peak} if peak else {})


def _of_an_earlier_run(
    run: str | os.PathLike[str], machine: Machine | None, room: DeviceCapacity, table: dict[str, Chip]
) -> tuple[float, str]:
    """FLOP/s over all devices."""
    folder = open_without_weights(run)
    record, results = folder.read_record() if folder.exists else None, folder.read_results()
    if not (record and results and record.flops_per_token):
        raise InputError(f"--utilization {run}: give a share such as 0.3, or the folder of a run that has finished.")
    speed = record.flops_per_token * results["train"]["tokens"] / results["train"]["seconds"]
    processor, chip = record.hardware["processor"], chip_of(record.hardware["processor"], table)
    if machine and chip:
        share = speed / record.hardware["processes"] / (chip.held_to(record.hardware["precision"]).tflops * 1e12)
        return (
            share * machine.chip.held_to(room.precision).tflops * 1e12 * room.devices,
            f"FLOPs at the {share:.0%} of its peak that {run} reached",
        )
    if machine or record.hardware["device"] != room.kind:
        raise InputError(f"{run} ran on {processor}, whose peak is not in the table, so its speed does not carry over.")
    return speed, f"FLOPs at the {speed / 1e9:,.0f} GFLOP/s that {run} reached"
