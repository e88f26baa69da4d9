"""`plan`: the checks of `run`, and then what it would take in memory, disk, hours and money."""

import logging
import math
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from spanloom.api.evaluation_recipe import evaluation_plan
from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import DeviceCapacity, MemoryPlan
from spanloom.errors import InputError
from spanloom.estimates import speeds
from spanloom.estimates.accelerators import Chip, Machine, chip_of, chips, find_machine
from spanloom.estimates.speeds import EXTRAPOLATED, MEASURED, Speeds, Work
from spanloom.estimates.workload import workload
from spanloom.models.config import ModelConfig
from spanloom.models.weights import meta_tensors, parameter_count
from spanloom.planning.plan import Plan, make_plan
from spanloom.planning.run_checks import required_disk_bytes
from spanloom.progress import SILENT, Progress
from spanloom.recipe.document import Document
from spanloom.recipe.loading import RecipeSource, errors_located_in, load_recipe
from spanloom.recipe.overrides import Overrides
from spanloom.recipe.schema import Recipe
from spanloom.runs.tracker import require_wandb
from spanloom.sweeps.members import find_members, planning_document

log = logging.getLogger(__name__)
Estimate = dict[str, Any]
COUNTED = "counted"
_SAMPLE = 2048  # examples, by which a phase's mean step is judged
_PROCESS_BYTES = {"cpu": 4.5e8}  # Python and torch. An accelerator's own libraries take about a gigabyte.


def plan(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    on: str | None = None,
    measure: bool = True,
    utilization: float | str | os.PathLike[str] | None = None,
    accelerators: str | os.PathLike[str] | None = None,
    only: Collection[str] = (),
    progress: Progress = SILENT,
) -> Estimate:
    """Check `recipe` and its data, fetch what it names, and estimate its run, here or `on` other hardware.

    `utilization` is a share of that hardware's peak, or an earlier run. `accelerators` adds a file to the table.
    """
    overrides = overrides if isinstance(overrides, str | dict) else list(overrides)
    table = chips(accelerators)
    planner = Planner(table, find_machine(on, table) if on else None, measure, _share_or_run(utilization), progress)
    if (members := find_members(recipe, overrides, only)) is None:
        return planner.estimate(planner.checked(load_recipe(recipe, overrides)[1]))
    estimates, recipes = list[Estimate](), dict[str, Recipe]()
    for member in members:
        log.info("== %s", member.name)
        try:
            recipes[member.name] = (own := planner.checked(planning_document(member, recipes))).recipe
            estimates.append({"name": member.name, "values": member.values} | planner.estimate(own))
        except InputError as error:
            raise InputError(f"{member.name}: {error}") from None
    costs = [own["cost"] for own in estimates]
    total = {"seconds": sum(own["seconds"] for own in estimates), "cost": None if None in costs else sum(costs)}
    return {"members": estimates} | total


@dataclass
class Planner:
    table: dict[str, Chip]
    machine: Machine | None  # None: this one
    measure: bool
    utilization: float | str | os.PathLike[str] | None
    progress: Progress

    def checked(self, document: Document) -> Plan:
        recipe = load_recipe(document)[0]
        with errors_located_in(document):
            plan = (
                make_plan(recipe, None, {}, None, self.progress)
                if recipe.trains
                else evaluation_plan(recipe, self.progress)
            )
            plan.check()
            require_wandb(recipe.log.wandb)
        return plan

    def estimate(self, plan: Plan) -> Estimate:
        config, settings = plan.initial_model.config, plan.recipe.hardware
        work = [Work(*plan.step_workload(phase, _SAMPLE)) for phase in plan.recipe.train]
        hardware = None if self.machine else Hardware.choose(settings)
        room, machine, about = self._room(plan, hardware)
        fit = plan.memory_estimator.plan_memory(room, settings)
        timed = None
        if hardware and self.measure and self.utilization is None:
            log.info("Timing a few steps.")
            timed = speeds.measured(plan, work, hardware, room, fit)
        speed = timed or speeds.stated(config, work, machine, room, fit, self.utilization, self.table)
        listed = self.machine.chip.price if self.machine else None
        price = settings.price_per_hour if settings.price_per_hour is not None else listed and listed * room.devices

        def priced(seconds: float) -> dict[str, float | None]:
            return {"seconds": seconds, "cost": None if price is None else price * seconds / 3600}

        steps = [phase.steps or 0 for phase in plan.recipe.train]
        tokens, flops, seconds = (
            float(np.dot(steps, own)) for own in ([w.tokens for w in work], [w.flops for w in work], speed.steps)
        )
        stages = {"train": {"steps": plan.steps, "tokens": round(tokens), "flops": flops} | priced(seconds)}
        for split, times in (("validation", plan.validations), ("test", 1)):
            load = workload(plan.evaluations(split), config)
            once = sum(amount * rate for amount, rate in zip(load, speed.rates, strict=True))
            times *= bool(once)
            stages[split] = {"times": times, "flops": times * (load.parallel + load.decoded)} | priced(times * once)
        weights = 4 * parameter_count(config)
        state = plan.memory_estimator.state_copies * weights or _factored_bytes(config)
        of_scoring = (
            f"{'by what was timed here' if timed else 'at a stated speed'}, with outputs as long as their targets"
        )
        return {
            "parameters": parameter_count(config),
            "hardware": about
            | speed.about
            | {"devices": room.devices, "precision": room.precision, "price_per_hour": price},
            **stages,
            **priced(sum(own["seconds"] or 0 for own in stages.values())),
            "memory": _memory(plan, work, room, fit, speed),
            "disk": {"bytes": required_disk_bytes(plan.recipe, weights, state, 0, plan.steps) if work else 0},
            "basis": {
                "parameters": [COUNTED, ""],
                "train.flops": [EXTRAPOLATED, f"from the first {_SAMPLE:,} examples"],
                "train.seconds": [speed.basis, speed.method],
                "validation.seconds": [EXTRAPOLATED, of_scoring],
                "test.seconds": [EXTRAPOLATED, of_scoring],
                "memory.bytes": [MEASURED, "the peak while timing"]
                if speed.peak_memory
                else [EXTRAPOLATED, "from the model's shape"],
                "disk.bytes": [COUNTED, "checkpoints and the export"],
            },
        }

    def _room(self, plan: Plan, hardware: Hardware | None) -> tuple[DeviceCapacity, Machine | None, dict[str, Any]]:
        settings = plan.recipe.hardware
        if self.machine:
            chip = self.machine.chip.held_to(settings.precision)
            room = DeviceCapacity(
                chip.kind, chip.memory * 2**30, self.machine.devices, chip.precision, chip.kind != "cpu"
            )
            return room, self.machine, {"name": self.machine.name, "source": chip.source, "date": chip.date}
        assert hardware is not None
        name, room = hardware.describe()["processor"], DeviceCapacity.of(hardware)._replace(devices=settings.devices)
        own = chip_of(name, self.table)
        room = room._replace(memory=room.memory / room.devices) if room.kind == "cpu" else room
        return room, Machine(name, own, room.devices) if own else None, {"name": name}


def _memory(plan: Plan, work: list[Work], room: DeviceCapacity, fit: MemoryPlan, speed: Speeds) -> dict[str, Any]:
    """Of each device."""
    needs, largest = (
        plan.memory_estimator,
        max(tensor.numel() for tensor in meta_tensors(plan.initial_model.config).values()),
    )
    if work:
        least = needs.minimum_bytes(room, fit)
        # The largest tensor's gradient comes in parts, and its update takes scratch.
        peak = (
            needs.fixed_bytes(room, fit)
            + 12 * largest
            + max(_kept(plan, index, step, room, fit) for index, step in enumerate(work))
        )
    else:
        weights = 4 * parameter_count(plan.initial_model.config)
        least = peak = (
            4 * largest
            + 8192 * needs.bytes_per_token(MemoryPlan(0, activation_checkpointing=True), 512)
            + weights / (room.devices if weights > 0.7 * room.memory else 1)
        )
    fits, size = least <= room.memory, speed.peak_memory or round(peak + _PROCESS_BYTES.get(room.kind, 1e9))
    advice = None if fits else needs.advice(room) if work else "It would fit on more devices, or on larger ones."
    how = {
        "micro_batch_tokens": fit.micro_batch_tokens,
        "shard": fit.shard,
        "activation_checkpointing": fit.activation_checkpointing,
    }
    return {"bytes": size, "available": round(room.memory), "fits": fits, "advice": advice} | (how if work else {})


def _kept(plan: Plan, index: int, step: Work, room: DeviceCapacity, fit: MemoryPlan) -> float:
    """The bytes of a micro-batch's activations."""
    examples = plan.order(plan.recipe.train[index]).examples(0, 256)
    inputs, targets = (sum(len(getattr(own, side)) for own in examples) for side in ("input", "target"))
    row = sum(len(own.input) ** 2 for own in examples) / inputs
    tokens = step.tokens / room.devices
    tokens /= math.ceil(tokens / fit.micro_batch_tokens)
    in_halves = 0.6 if room.precision == "bf16" else 1  # The residual stream and the softmax stay in fp32.
    return in_halves * tokens * plan.memory_estimator.bytes_per_token(fit, row, targets / (inputs + targets))


def _factored_bytes(config: ModelConfig) -> int:
    return 4 * sum(
        sum(own.shape) if own.ndim == 2 and min(own.shape) >= 128 else own.numel()
        for own in meta_tensors(config).values()
    )


def _share_or_run(given: float | str | os.PathLike[str] | None) -> float | str | os.PathLike[str] | None:
    try:
        share = float(str(given).removesuffix("%")) / (100 if str(given).endswith("%") else 1)
    except ValueError:
        return given
    if not 0 < share <= 1:
        raise InputError(f"--utilization is a share of the peak, above 0 and up to 1; this is {given}.")
    return share
