"""How a run lays its model over the devices: as before, if they are the same; and with less after running out."""

import logging

from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import DeviceCapacity, MemoryPlan
from spanloom.errors import InputError, SpanloomError
from spanloom.planning.plan import Plan
from spanloom.runs.folder import RunRecord

log = logging.getLogger(__name__)


def fit_for(plan: Plan, hardware: Hardware, record: RunRecord, has_begun: bool) -> MemoryPlan:
    settings, room = plan.recipe.hardware, DeviceCapacity.of(hardware)
    is_alike = (record.hardware.get("device"), record.hardware.get("processes")) == (room.kind, room.devices)
    if is_alike and record.micro_batch_tokens and (has_begun or record.ran_out_of_memory):
        earlier = {"micro_batch_tokens": record.micro_batch_tokens, "shard": record.shard}
        earlier |= {"activation_checkpointing": record.activation_checkpointing}
        asked = {key: own for key in earlier if (own := getattr(settings, key)) is not None}
        if record.ran_out_of_memory and record.hardware["processor"] == hardware.describe()["processor"]:
            asked["micro_batch_tokens"] = min(asked.get("micro_batch_tokens", 2**48), record.micro_batch_tokens)
        settings = settings.model_copy(update=earlier | asked)
    fit = plan.memory_estimator.plan_memory(room, settings)
    if (need := plan.memory_estimator.minimum_bytes(room, fit)) > room.memory:
        raise InputError(
            f"Training needs {need / 2**30:.1f} GiB, and the device has {room.memory / 2**30:.1f} GiB. "
            + plan.memory_estimator.advice(room)
        )
    return fit


def note_smaller(plan: Plan, fit: MemoryPlan, record: RunRecord) -> str:
    """Half the micro-batch; and once that is one example, activation checkpointing. Returns what has changed."""
    longest = plan.memory_estimator.longest
    # A micro-batch that no batch fills is halved from the size that it really has.
    used = min(
        fit.micro_batch_tokens,
        max(plan.step_workload(phase, 128)[0] for phase in plan.recipe.train) / record.hardware["processes"],
    )
    if fit.micro_batch_tokens > longest:
        record.micro_batch_tokens = max(longest, int(used) // 2)
        change = f"micro-batches of {record.micro_batch_tokens:,} tokens"
    elif not fit.activation_checkpointing and plan.recipe.hardware.activation_checkpointing is None:
        record.activation_checkpointing, change = True, "activation checkpointing"
    else:
        raise SpanloomError("Not even one example fits in memory. Use more devices, shorter inputs or a smaller model.")
    record.ran_out_of_memory = True
    return change
