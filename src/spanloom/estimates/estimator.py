"""Assembles the estimate of a run: the time and cost of each stage, the peak memory and the disk space."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import DeviceCapacity, MemoryPlan
from spanloom.estimates.accelerators import Chip, Machine, find_chip
from spanloom.estimates.speeds import (
    EXTRAPOLATED,
    MEASURED,
    Scenario,
    Speeds,
    Utilization,
    assume_speeds,
    measure_speeds,
)
from spanloom.estimates.workload import evaluation_workload
from spanloom.models.weights import meta_tensors, parameter_count
from spanloom.planning.folds import plan_fold
from spanloom.planning.plan import Plan
from spanloom.progress import SILENT
from spanloom.recipe.folds import folded_tasks

log = logging.getLogger(__name__)
Estimate = dict[str, Any]  # what `plan --json` prints
_SAMPLE_SIZE = 2048  # the number of examples from which a phase's mean step is estimated


@dataclass
class Estimator:
    table: dict[str, Chip]
    machine: Machine | None  # None stands for this machine.
    measure: bool = False  # whether to time a few steps, when the estimate is for this machine
    utilization: Utilization = None

    def estimate(self, plan: Plan) -> Estimate:
        config = plan.initial_model.config
        settings = plan.recipe.hardware
        price = settings.price_per_hour
        hardware = None
        if self.machine:
            chip = self.machine.chip.at_precision(settings.precision)
            devices = self.machine.devices
            capacity = DeviceCapacity(chip.kind, chip.memory * 2**30, devices, chip.precision, chip.kind != "cpu")
            description: Estimate = {"name": self.machine.name, "source": chip.source, "date": chip.date}
            if price is None and chip.price is not None:
                price = chip.price * devices
            scenario = _scenario(plan, capacity, chip)
        else:
            hardware = Hardware.choose(settings)
            capacity = DeviceCapacity.of(hardware)._replace(devices=settings.devices)
            if capacity.kind == "cpu":  # The ranks share the machine's memory.
                capacity = capacity._replace(memory=capacity.memory / capacity.devices)
            description = {"name": hardware.describe()["processor"]}
            scenario = _scenario(plan, capacity, find_chip(description["name"], self.table))

        measured = None
        if hardware and self.measure and self.utilization is None:
            log.info("Timing a few steps.")
            measured = measure_speeds(plan, scenario, hardware)
        speeds = measured or assume_speeds(config.shape, scenario, self.utilization, self.table)
        if speeds.utilization is not None:
            description["utilization"] = speeds.utilization
        description |= {"devices": capacity.devices, "precision": capacity.precision, "price_per_hour": price}

        steps = [phase.steps or 0 for phase in plan.recipe.train]
        train = {"steps": plan.steps, "tokens": round(np.dot(steps, scenario.step_tokens))}
        train["flops"] = float(np.dot(steps, scenario.step_flops))
        stages = {"train": train | _time_and_cost(float(np.dot(steps, speeds.step_seconds)), price)}
        for split, rounds in (("validation", plan.validations), ("test", 1)):
            workloads = [
                evaluation_workload(item, config.shape, speeds.input_slots) for item in plan.evaluations(split)
            ]
            flops = rounds * math.fsum(work.parallel_flops + work.decoding_flops for work in workloads)
            seconds = rounds * math.fsum(np.dot(work, speeds.evaluation) for work in workloads)
            stages[split] = {"times": rounds if seconds else 0, "flops": flops} | _time_and_cost(seconds, price)
        fold_basis = {}
        if folds := plan.recipe.folds:
            seconds = sum(_fold_seconds(plan, plan_fold(plan, fold, SILENT), speeds) for fold in folds.all())
            stages["folds"] = {"times": len(folds.all())} | _time_and_cost(seconds, price)
            fold_basis["folds.seconds"] = [EXTRAPOLATED, "from the speeds of training and evaluation"]

        origin = "by what was timed here" if measured else "at an assumed speed"
        evaluation_method = f"{origin}, with outputs as long as their targets"
        memory_basis = [MEASURED, "the peak while timing"] if speeds.peak_memory else None
        return {
            "parameters": parameter_count(config),
            "hardware": description,
            **stages,
            **_time_and_cost(sum(stage["seconds"] for stage in stages.values()), price),
            "memory": _estimate_memory(plan, scenario, speeds.peak_memory),
            "disk": {"bytes": _disk_bytes(plan) if plan.recipe.train else 0},
            "basis": {
                "parameters": ["counted", ""],
                "train.flops": [EXTRAPOLATED, f"from the first {_SAMPLE_SIZE:,} examples"],
                "train.seconds": [speeds.basis, speeds.method],
                "validation.seconds": [EXTRAPOLATED, evaluation_method],
                "test.seconds": [EXTRAPOLATED, evaluation_method],
                **fold_basis,
                "memory.bytes": memory_basis or [EXTRAPOLATED, "from the model's shape"],
                "disk.bytes": ["counted", "checkpoints and the export"],
            },
        }


def _scenario(plan: Plan, capacity: DeviceCapacity, chip: Chip | None) -> Scenario:
    steps = [plan.step_workload(phase, _SAMPLE_SIZE) for phase in plan.recipe.train]
    memory = plan.memory_estimator.plan_memory(capacity, plan.recipe.hardware)
    return Scenario([tokens for tokens, _ in steps], [flops for _, flops in steps], capacity, memory, chip)


def _fold_seconds(plan: Plan, fold_plan: Plan, speeds: Speeds) -> float:
    """Return the time to train and validate one fold's model, and to predict its held-out rows."""
    shape = plan.initial_model.config.shape
    held_out = [item for item in fold_plan.evaluations("test") if item.task in folded_tasks(plan.recipe)]
    seconds = float(np.dot([phase.steps or 0 for phase in fold_plan.recipe.train], speeds.step_seconds))
    for rounds, evaluations in ((fold_plan.validations, fold_plan.evaluations("validation")), (1, held_out)):
        workloads = [evaluation_workload(item, shape, speeds.input_slots) for item in evaluations]
        seconds += rounds * math.fsum(np.dot(work, speeds.evaluation) for work in workloads)
    return seconds


def _time_and_cost(seconds: float, price_per_hour: float | None) -> Estimate:
    return {"seconds": seconds, "cost": None if price_per_hour is None else price_per_hour * seconds / 3600}


def _estimate_memory(plan: Plan, scenario: Scenario, measured_peak: int | None) -> Estimate:
    """Return the peak memory of each device, whether the run fits, and the memory plan that training would use."""
    estimator = plan.memory_estimator
    capacity = scenario.capacity
    largest_tensor = max(tensor.numel() for tensor in meta_tensors(estimator.config).values() if tensor.requires_grad)
    if plan.recipe.train:
        activations = max(_activation_bytes(plan, scenario, index) for index in range(len(plan.recipe.train)))
        # The largest tensor's gradient arrives in parts, and its update needs scratch space.
        peak = estimator.fixed_bytes(capacity, scenario.memory) + 12 * largest_tensor + activations
        fits = estimator.minimum_bytes(capacity, scenario.memory) <= capacity.memory
        details = {"advice": None if fits else estimator.advice(capacity)} | scenario.memory._asdict()
    else:
        weights = 4 * parameter_count(estimator.config)
        shards = capacity.devices if weights > 0.7 * capacity.memory else 1
        # Like activation checkpointing, evaluation holds the activations of only one layer at a time.
        activations = 8192 * estimator.bytes_per_token(capacity, MemoryPlan(0, activation_checkpointing=True), 512)
        peak = 4 * largest_tensor + activations + weights / shards
        fits = peak <= capacity.memory
        details = {"advice": None if fits else "It would fit on more devices, or on larger ones."}
    peak += 4.5e8 if capacity.kind == "cpu" else 1e9  # for Python and torch, or for an accelerator's libraries
    return {"bytes": measured_peak or round(peak), "available": round(capacity.memory), "fits": fits} | details


def _activation_bytes(plan: Plan, scenario: Scenario, phase_index: int) -> float:
    """Return the size of the activations of a typical micro-batch in this phase."""
    examples = plan.order(plan.recipe.train[phase_index]).examples(0, 256)
    inputs = sum(len(example.input) for example in examples)
    targets = sum(len(example.target) for example in examples)
    mean_context = sum(len(example.input) ** 2 for example in examples) / inputs
    target_fraction = targets / (inputs + targets)
    per_token = plan.memory_estimator.bytes_per_token(scenario.capacity, scenario.memory, mean_context, target_fraction)
    device_tokens = scenario.step_tokens[phase_index] / scenario.capacity.devices
    tokens = device_tokens / math.ceil(device_tokens / scenario.memory.micro_batch_tokens)
    # The residual stream and the softmax stay in fp32, and on the CPU's kernels everything does.
    scale = 0.6 if scenario.capacity.precision == "bf16" and scenario.capacity.kind != "cpu" else 1
    return scale * tokens * per_token


def _disk_bytes(plan: Plan) -> int:
    trained = [tensor for tensor in meta_tensors(plan.initial_model.config).values() if tensor.requires_grad]
    # Adafactor keeps no full copy of a large matrix, only one value for each row and column.
    state = 4 * plan.memory_estimator.state_copies * sum(tensor.numel() for tensor in trained) or 4 * sum(
        sum(tensor.shape) if tensor.ndim == 2 and min(tensor.shape) >= 128 else tensor.numel() for tensor in trained
    )
    return plan.disk_bytes(state, 0, plan.steps)
