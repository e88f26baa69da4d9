"""One run: check everything, open or resume the run folder, and hand over to the stages."""

import gc
import logging
import os
import platform
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import import_module

from spanloom.devices.hardware import Hardware
from spanloom.distributed.worker import Worker
from spanloom.distributed.worker_group import is_leading, worker_group_for
from spanloom.errors import InputError, Stopped
from spanloom.models.weights import parameter_count
from spanloom.planning.findings import recorded
from spanloom.planning.plan import Plan, make_plan
from spanloom.planning.run_checks import check_disk, disk_need
from spanloom.processes import machine_share
from spanloom.progress import SILENT, Progress
from spanloom.recipe.document import Document
from spanloom.recipe.loading import RecipeSource, errors_located_in, load_recipe, to_yaml
from spanloom.recipe.overrides import Overrides
from spanloom.recipe.schema import Recipe
from spanloom.reports.run_page import write_report
from spanloom.runs.checkpoints import Checkpoints
from spanloom.runs.divergence_detector import DivergenceDetector
from spanloom.runs.folder import RunFolder, RunRecord, require_unused
from spanloom.runs.results import ResourceUsage, Results
from spanloom.runs.rewinding import complete_rewind, rewind
from spanloom.runs.tracker import check_tracker
from spanloom.runs.trained import TrainedRows
from spanloom.signals import StopRequest
from spanloom.sources.model_source import ModelSource
from spanloom.storage.files import read_json, remove_leftovers, write_lines
from spanloom.storage.lock import locked
from spanloom.storage.manifest import combined_hash
from spanloom.storage.stores import open_store
from spanloom.trainer.divergence import Diverged
from spanloom.trainer.memory_plan import fit_for
from spanloom.trainer.recipe_changes import check_allowed_keys, deciding_settings, review_changes
from spanloom.trainer.resume import resumable, with_skips
from spanloom.trainer.run_location import opened
from spanloom.trainer.stages import Stages
from spanloom.trainer.trainer import OutOfMemory, Trainer
from spanloom.version import __version__

log = logging.getLogger(__name__)


def run_training(
    given: tuple[Recipe, Document] | None,
    overrides: Overrides,
    out: str | os.PathLike[str],
    is_resume: bool,
    allowed: list[str],
    stop: StopRequest,
    progress: Progress,
) -> Results:
    """With no recipe `given`, that of the run in `out` is taken, with the `overrides`."""
    began = time.monotonic()
    with opened(out) as (folder, upload):
        if given is None and not folder.exists:
            raise InputError(f"There is no run at {folder.address}.")
        settings, document = given or load_recipe(folder.path, overrides)
        if not settings.trains:
            raise document.error(("train",), "a run can't go on without this. To score it, use `spanloom eval`.")
        job = _Job(folder, allowed, progress, began, stop, upload)
        try:
            with errors_located_in(document):
                return _through_rewinds(settings, job)
        except InputError as error:
            if not (is_resume and _is_finished(folder, {"recipe": _fingerprint(settings)})):
                raise
            # `run DIR` with nothing changed: the data need not even be at hand.
            log.warning("The result could not be checked against today's data. %s", error)
            return _earlier_results(folder)


@dataclass
class _Job:
    folder: RunFolder
    allowed: list[str]
    progress: Progress
    began: float
    stop: StopRequest
    upload: Callable[[], None]


def _through_rewinds(recipe: Recipe, job: _Job) -> Results:
    while True:
        with ExitStack() as locks:
            try:
                return _start_or_resume(recipe, job, locks)
            except Diverged as error:
                if not error.may_rewind:
                    raise
                log.warning(
                    "%s Rewinding to step %d, and skipping %d batches.", error.finding, error.target, error.skip
                )
                rewind(job.folder, job.folder.read_record(), error.target, error.skip, error.finding)
            except OutOfMemory as error:
                if is_leading():  # The ranks are no longer in step, and only their launcher can start them anew.
                    raise Stopped(str(error)) from None
                log.warning("%s", error)
        job.began = time.monotonic()  # The time so far is in the record.
        gc.collect()  # The last model must go before the next one comes.


def check(recipe: RecipeSource, overrides: Overrides = (), progress: Progress = SILENT) -> None:
    """Make the checks that come before a run's first step, and write nothing."""
    settings, document = load_recipe(recipe, overrides)
    with errors_located_in(document):
        plan = make_plan(settings, None, {}, None, progress)
        plan.check()
        with worker_group_for(plan.recipe.hardware) as crew:
            trainer = Trainer(plan, crew, None, fit_for(plan, crew.hardware, RunRecord(), False))
            trainer.try_evaluation()
            _announce(plan, crew.hardware, trainer, None)


def _start_or_resume(recipe: Recipe, job: _Job, locks: ExitStack) -> Results:
    folder, allowed, progress = job.folder, job.allowed, job.progress
    is_new = not folder.exists
    if is_new:
        require_unused(folder.path)
    else:
        locks.enter_context(locked(folder.path))
    record, checkpoints = RunRecord() if is_new else folder.read_record(), Checkpoints(folder.checkpoints)
    complete_rewind(folder, record)
    resumed = resumable(folder)
    step = resumed.step if resumed else 0
    # Until there is a checkpoint there is nothing to be consistent with, and any key may change.
    has_begun = record.step > 0 or bool(checkpoints.all())

    trained = TrainedRows(folder.path)
    plan = make_plan(
        with_skips(recipe, record, step),
        ModelSource(resumed.path) if resumed else None,
        record.settings if has_begun else {},
        trained if has_begun else None,
        progress,
    )
    fingerprints = plan.fingerprints | {"recipe": _fingerprint(plan.recipe)}
    if has_begun:
        check_allowed_keys(allowed, plan, record)
        changes = review_changes(plan, record, step, allowed)
        if _is_finished(folder, fingerprints):
            return _earlier_results(folder)
        if record.state == "finished" and not resumed:
            raise InputError(
                f"{folder.path} is finished and has no checkpoint to go on from. See `spanloom checkpoints restore`."
            )
        if record.step > step:
            log.warning(
                "The run had reached step %d, but its newest whole checkpoint is of step %d.", record.step, step
            )
        # Steps that are taken again are taken under today's settings.
        record.changes = [change | {"step": min(change["step"], step)} for change in record.changes] + changes

    with recorded() as record.checks:
        plan.check()
    check_tracker(plan.recipe.log.wandb)
    if plan.recipe.checkpoints.archive:
        open_store(plan.recipe.checkpoints.archive.to)  # A client that is missing shows now; an outage stops nothing.
    crew = locks.enter_context(worker_group_for(plan.recipe.hardware))
    hardware, job.stop.elsewhere = crew.hardware, lambda: crew.is_asked_to_stop
    locks.callback(setattr, job.stop, "elsewhere", bool)
    trainer = Trainer(plan, crew, resumed, fit_for(plan, hardware, record, has_begun))
    if any(change["step"] == step and not change["key"].endswith("steps") for change in record.changes):
        trainer.watch = DivergenceDetector()  # Other settings have another level of loss.
    check_disk(disk_need(plan.recipe, *trainer.sizes, len(checkpoints.all()), plan.steps - step), folder.path)
    trainer.try_evaluation()
    _announce(plan, hardware, trainer, record if resumed else None)

    # All is well. Only now is anything written, so that a refused command leaves the folder as it was.
    if is_new:
        locks.enter_context(locked(folder.path))
        require_unused(folder.path)
    if not resumed:
        record.fingerprints = {
            "model.tokenizer": (plan.initial_model.before_added_tokens or plan.initial_model).tokenizer.fingerprint
        }
        record.fingerprints |= (
            {"model.from": plan.initial_model.source.fingerprint} if plan.initial_model.source else {}
        )
    record.fingerprints |= fingerprints | plan.contents
    record.state, record.step, record.settings = "running", step, deciding_settings(plan)
    record.hardware = hardware.describe()
    record.micro_batch_tokens, record.shard, record.activation_checkpointing = trainer.fit
    record.versions, record.skips = _versions(), plan.recipe.as_written().get("skips", {})
    record.flops_per_token = plan.flops_per_token
    folder.write_record(record)
    write_lines(folder.recipe, [to_yaml(plan.recipe.as_written())])
    _clear_the_way(folder, checkpoints, step)
    if not has_begun:
        trained.forget()
    if step < plan.steps:
        plan.note_rows(trained)

    before = ResourceUsage(record.wall_seconds, record.machine_seconds)

    def spent() -> ResourceUsage:
        seconds = time.monotonic() - job.began
        return ResourceUsage(before.wall_seconds + seconds, before.machine_seconds + seconds * machine_share())

    return Stages(plan, folder, record, hardware, progress, spent, job.stop, job.upload).carry_out(trainer)


def _fingerprint(recipe: Recipe) -> str:
    return combined_hash([to_yaml(recipe.as_written())])


def _is_finished(folder: RunFolder, fingerprints: dict[str, str]) -> bool:
    """Whether the run is through, and was so with the recipe and the data that have these fingerprints."""
    if not folder.exists or not folder.recipe.exists() or folder.read_results() is None:
        return False
    record = folder.read_record()
    has_export = all((folder.model / name).is_file() for name in record.exported)
    return has_export and record.state == "finished" and fingerprints.items() <= record.fingerprints.items()


def _earlier_results(folder: RunFolder) -> Results:
    log.info("%s is finished.", folder.address)
    if not folder.report.exists():
        with suppress(OSError):  # The folder may be another's, and read-only.
            write_report(folder)
    return read_json(folder.results)


def _clear_the_way(folder: RunFolder, checkpoints: Checkpoints, step: int) -> None:
    remove_leftovers(folder.path)
    for checkpoint in checkpoints.all():
        if checkpoint.step > step:
            checkpoints.set_aside(checkpoint)
    for path in (folder.results, folder.report):  # A run that goes on has no result until it is through.
        path.unlink(missing_ok=True)


def _announce(plan: Plan, hardware: Hardware, trainer: Trainer, earlier: RunRecord | None) -> None:
    """Say what the run will do, defaults included."""
    written = plan.recipe.as_written()
    for section, value in written.items():
        if section in ("tasks", "mixtures"):
            for name in value:
                log.info("%s.%s: %s", section, name, to_yaml(value[name], one_line=True))
        else:
            log.info("%s: %s", section, to_yaml(value, one_line=True))
    now = hardware.describe() | {"micro_batch_tokens": trainer.fit.micro_batch_tokens, "shard": trainer.fit.shard}
    parameters, size = parameter_count(plan.initial_model.config), hardware.group.size
    log.info(
        "%s parameters in %s on %s%s, in micro-batches of up to %s tokens.",
        *(f"{parameters:,}", hardware.precision, f"{size} × " * (size > 1) + str(now["processor"])),
        *(
            f", {now['threads']} threads" if hardware.device.type == "cpu" else "",
            f"{trainer.fit.micro_batch_tokens:,}",
        ),
    )
    if size > 1:
        way, held = "Sharded" if trainer.fit.shard else "Data parallel", max(trainer.crew.call(Worker.held_bytes))
        log.info("%s: a rank holds %.3g%% of the weights and optimizer state.", way, 100 * held / sum(trainer.sizes))
    if trainer.fit.activation_checkpointing:
        log.info("Activations are recomputed in the backward pass, to save memory.")
    if earlier:
        log.info("Resuming from step %d of %d.", trainer.position.step, plan.steps)
        then = earlier.hardware | {"micro_batch_tokens": earlier.micro_batch_tokens, "shard": earlier.shard}
        if differences := [
            f"{key} was {then.get(key)}, now {value}" for key, value in now.items() if then.get(key) != value
        ]:
            log.warning("The run goes on, but not bit for bit as it would have: %s.", "; ".join(differences))


def _versions() -> dict[str, str]:
    packages = {name: str(import_module(name).__version__) for name in ("torch", "numpy", "tokenizers", "safetensors")}
    return {"spanloom": __version__, "python": platform.python_version()} | packages
