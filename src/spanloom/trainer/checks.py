"""The check stage: try everything that could fail before step 1, without writing to the run folder."""

import logging
from dataclasses import replace

from spanloom.distributed.worker import Worker
from spanloom.distributed.worker_group import open_worker_group
from spanloom.models.weights import meta_tensors, parameter_count, trained_count
from spanloom.planning.log_capture import capture_logs
from spanloom.planning.plan import Plan
from spanloom.planning.run_checks import check_disk
from spanloom.recipe.summary import summarize
from spanloom.runs.checkpoints import Checkpoints
from spanloom.runs.divergence_detector import DivergenceDetector
from spanloom.runs.folder import RunRecord
from spanloom.runs.tracker import require_wandb
from spanloom.storage.stores import open_store
from spanloom.trainer.memory_plan import choose_memory_plan
from spanloom.trainer.resolving import Attempt, ResolvedRun
from spanloom.trainer.trainer import Trainer

log = logging.getLogger(__name__)


def check(run: ResolvedRun, attempt: Attempt) -> Trainer:
    """Check the data, services, memory, disk and metrics. That needs the model, so return the loaded trainer."""
    run.record.carries_draws = _carries_draws(run)
    plan = replace(run.plan, carries_draws=run.record.carries_draws)
    _log_summary(plan)  # This comes first, so that the warnings of the checks are close to the progress bar.
    with capture_logs() as run.record.checks:
        plan.check()
    require_wandb(plan.recipe.log.wandb)
    if plan.recipe.checkpoints.archive:
        open_store(plan.recipe.checkpoints.archive.to)  # This fails on a missing client library, but not on an outage.

    workers = attempt.resources.enter_context(open_worker_group(plan.recipe.hardware))
    memory_plan = choose_memory_plan(plan, workers.hardware, run.record, run.has_begun)
    trainer = Trainer(plan, workers, run.checkpoint, memory_plan, attempt.options.stop)
    if any(change["step"] == trainer.step and not change["key"].endswith("steps") for change in run.record.changes):
        trainer.detector = DivergenceDetector()  # With other settings, the loss settles at another level.
    saved = len(Checkpoints(attempt.folder.checkpoints).all())
    check_disk(plan.disk_bytes(trainer.optimizer_bytes, saved, plan.steps - trainer.step), attempt.folder.path)
    trainer.try_evaluation()

    _log_hardware(plan, trainer)
    if run.checkpoint:
        log.info("Resuming from step %d of %d.", trainer.step, plan.steps)
        if run.record.hardware:  # A record that was rebuilt has none.
            _warn_if_hardware_changed(trainer, run.record)
    return trainer


def _carries_draws(run: ResolvedRun) -> bool:
    """A run keeps the order of data that it began with, even after a rewind to step 0."""
    if run.checkpoint:
        return run.checkpoint.state.position.task_draws is not None
    return run.is_new or run.record.carries_draws


def log_settings(plan: Plan, trainer: Trainer) -> None:
    _log_summary(plan)
    _log_hardware(plan, trainer)


def _log_summary(plan: Plan) -> None:
    for line in summarize(plan.recipe):
        log.info("%s", line)


def _log_hardware(plan: Plan, trainer: Trainer) -> None:
    """Log the hardware, and how the model is laid out on it."""
    hardware = trainer.workers.hardware
    description = hardware.describe()
    devices = f"{hardware.group.size} × " if hardware.group.size > 1 else ""
    devices += str(description["processor"])
    if hardware.device.type == "cpu":
        devices += f", {description['threads']} threads"
    config = plan.initial_model.config
    trained = f" ({trained_count(config):,} train)" if config.tuning.is_partial else ""
    model = f"{parameter_count(config):,} parameters{trained} in {hardware.precision}"
    log.info("%s on %s, in micro-batches of up to %s tokens.", model, devices, f"{trainer.memory.micro_batch_tokens:,}")
    if hardware.group.size > 1:
        strategy = "Sharded" if trainer.memory.shard else "Data parallel"
        total = sum(tensor.nbytes for tensor in meta_tensors(config).values()) + trainer.optimizer_bytes
        percent = 100 * max(trainer.workers.call(Worker.held_bytes)) / total
        log.info("%s: a rank holds %.3g%% of the weights and optimizer state.", strategy, percent)
    if trainer.memory.activation_checkpointing:
        log.info("Activations are recomputed in the backward pass, to save memory.")


def _warn_if_hardware_changed(trainer: Trainer, record: RunRecord) -> None:
    old = record.hardware | {"micro_batch_tokens": record.micro_batch_tokens, "shard": record.shard}
    new = trainer.workers.hardware.describe()
    new |= {"micro_batch_tokens": trainer.memory.micro_batch_tokens, "shard": trainer.memory.shard}
    if differences := [f"{key} was {old.get(key)}, now {new[key]}" for key in new if old.get(key) != new[key]]:
        log.warning("The run continues, but not bit for bit as it would have: %s.", "; ".join(differences))
