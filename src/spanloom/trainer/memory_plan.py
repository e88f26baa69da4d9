"""Chooses a run's micro-batch size, sharding and activation checkpointing, and shrinks them when memory runs out."""

from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import DeviceCapacity, MemoryPlan, check_batch_memory
from spanloom.errors import InputError, SpanloomError
from spanloom.planning.plan import Plan
from spanloom.runs.folder import RunRecord

_SAMPLE_EXAMPLES = 128  # from which the tokens of a step are estimated


def choose_memory_plan(plan: Plan, hardware: Hardware, record: RunRecord, has_begun: bool) -> MemoryPlan:
    """Return a plan that fits the devices. A resumed run reuses its recorded values for keys that are not set."""
    for phase, steps in zip(plan.recipe.train, plan.phase_ranges, strict=True):
        key = f"{steps.key}.{'batch_size' if phase.batch_size else 'batch_tokens'}"
        check_batch_memory(key, plan.batch_examples(phase), plan.step_workload(phase, _SAMPLE_EXAMPLES)[0], hardware)
    settings = plan.recipe.hardware
    capacity = DeviceCapacity.of(hardware)
    recorded_devices = record.hardware.get("device"), record.hardware.get("processes")
    has_recorded_plan = has_begun or record.ran_out_of_memory
    if has_recorded_plan and record.micro_batch_tokens and recorded_devices == (capacity.kind, capacity.devices):
        kept = {key: getattr(record, key) for key in MemoryPlan._fields if getattr(settings, key) is None}
        if record.ran_out_of_memory and record.hardware["processor"] == hardware.describe()["processor"]:
            kept["micro_batch_tokens"] = min(filter(None, [settings.micro_batch_tokens, record.micro_batch_tokens]))
        settings = settings.model_copy(update=kept)
    memory = plan.memory_estimator.plan_memory(capacity, settings)
    needed = plan.memory_estimator.minimum_bytes(capacity, memory)
    if needed > capacity.memory:
        sizes = f"Training needs {needed / 2**30:,.1f} GiB, and the device has {capacity.memory / 2**30:,.1f} GiB."
        raise InputError(f"{sizes} {plan.memory_estimator.advice(capacity)}")
    return memory


def shrink_memory_plan(plan: Plan, memory: MemoryPlan, record: RunRecord) -> str:
    """Halve the micro-batch in `record` or, if it is one example, turn on activation checkpointing. Describe which."""
    longest_example = plan.memory_estimator.longest
    if memory.micro_batch_tokens > longest_example:
        # If no batch fills the micro-batch, halve the size that it really has.
        batch_tokens = max(plan.step_workload(phase, _SAMPLE_EXAMPLES)[0] for phase in plan.recipe.train)
        used_tokens = min(memory.micro_batch_tokens, batch_tokens / record.hardware["processes"])
        record.micro_batch_tokens = max(longest_example, int(used_tokens) // 2)
        description = f"micro-batches of {record.micro_batch_tokens:,} tokens"
    elif not memory.activation_checkpointing and plan.recipe.hardware.activation_checkpointing is None:
        record.activation_checkpointing = True
        description = "activation checkpointing"
    else:
        raise SpanloomError("Not even one example fits in memory. Use more devices, shorter inputs or a smaller model.")
    record.ran_out_of_memory = True
    return description
