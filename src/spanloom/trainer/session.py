"""Opens a checked run for writing, holds what its stages share, and records in run.json how it ended."""

import errno
import logging
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from spanloom.errors import SpanloomError, Stopped
from spanloom.processes import machine_share
from spanloom.recipe.loading import to_yaml
from spanloom.recipe.moved_inputs import describe_inputs
from spanloom.runs.checkpoints import Checkpoints
from spanloom.runs.folder import RunFolder, require_unused
from spanloom.runs.logs import TrainLog
from spanloom.runs.results import ResourceUsage
from spanloom.runs.tracker import WandbTracker
from spanloom.runs.trained_rows import TrainedRows
from spanloom.storage.files import write_lines
from spanloom.storage.lock import lock_folder
from spanloom.storage.temporary_names import recover_folder
from spanloom.trainer.checkpointer import Checkpointer
from spanloom.trainer.memory_plan import shrink_memory_plan
from spanloom.trainer.recipe_changes import deciding_settings
from spanloom.trainer.resolving import Attempt, ResolvedRun, recipe_fingerprint
from spanloom.trainer.trainer import OutOfMemory, Trainer
from spanloom.trainer.validator import Validator
from spanloom.version import __version__

log = logging.getLogger(__name__)

_LAST_UPLOAD_SECONDS = 10


class Session:
    """The state that the train, select, test, export and report stages share."""

    logs: TrainLog  # set by `open_session`

    def __init__(self, run: ResolvedRun, trainer: Trainer, attempt: Attempt) -> None:
        self.plan = run.plan
        self.record = run.record
        self.trainer = trainer
        self.folder = attempt.folder
        self.progress = attempt.options.progress
        self.checkpoints = Checkpoints(self.folder.checkpoints)
        self.checkpointer = Checkpointer(self.plan, self.folder, trainer)
        self.validator = Validator(self.plan, self.folder, trainer, self.progress)
        self._attempt = attempt
        self._earlier_usage = ResourceUsage(self.record.wall_seconds, self.record.machine_seconds)

    def usage(self) -> ResourceUsage:
        """Return the time that the run has taken, including earlier attempts."""
        seconds = time.monotonic() - self._attempt.start_time
        wall_seconds, machine_seconds = self._earlier_usage
        return ResourceUsage(wall_seconds + seconds, machine_seconds + seconds * machine_share())

    def save_record(self, state: str) -> None:
        self.record.state = state
        self.record.wall_seconds, self.record.machine_seconds = (round(seconds, 3) for seconds in self.usage())
        self.folder.write_record(self.record)

    def upload(self) -> None:
        """Start uploading the folder in the background, if the run is stored under a URL."""
        if self._attempt.mirror:
            self._attempt.mirror.sync()

    def reduce_memory(self) -> str:
        """Record a smaller memory plan for the next attempt, and return a description of it."""
        self.save_record("failed")  # This stays if there is nothing smaller to try.
        description = shrink_memory_plan(self.plan, self.trainer.memory, self.record)
        self.save_record("stopped")
        return description

    def reduce_memory_before_exit(self) -> bool:
        """Do the same just before the process exits. Return whether the next start is sure to see the new plan."""
        self.reduce_memory()
        return self._attempt.mirror is None or self._attempt.mirror.upload_within(_LAST_UPLOAD_SECONDS)


@contextmanager
def open_session(run: ResolvedRun, trainer: Trainer, attempt: Attempt) -> Iterator[Session]:
    """Mark the run as running, discard its work after the resumed step, and open its logs."""
    folder = attempt.folder
    if run.is_new:
        attempt.resources.enter_context(lock_folder(folder.path))
        require_unused(folder.path)  # Another process may have taken the folder during the checks.
    _update_record(run, trainer, folder)
    session = Session(run, trainer, attempt)
    if heartbeat := trainer.workers.hardware.group.heartbeat:
        heartbeat.on_out_of_memory = session.reduce_memory_before_exit  # Its thread calls this if rank 0 is stuck.
    with _record_failure(session):
        folder.write_record(run.record)
        write_lines(folder.recipe, [to_yaml(run.plan.recipe.as_stored())])
        _prepare_folder(run, trainer.step, folder)
        session.validator.drop_scores_after(trainer.step)
        tracker = None
        if wandb := run.plan.recipe.log.wandb:
            tracker = WandbTracker(wandb, folder.path, run.record.id, folder.name, run.plan.recipe.as_written())
        with attempt.options.stop, session.checkpointer, TrainLog(folder.path, trainer.step, tracker) as session.logs:
            _warn_of_missing_lines(session)
            yield session


@contextmanager
def _record_failure(session: Session) -> Iterator[None]:
    """If the block raises, mark the run as stopped or failed, and add advice to the errors that have a remedy."""
    try:
        yield
    except OutOfMemory as error:
        remedy = session.reduce_memory()
        raise OutOfMemory(f"{error} The run resumes from step {session.record.step}, with {remedy}.") from None
    except (Stopped, KeyboardInterrupt):
        session.save_record("stopped")
        raise
    except BaseException as error:
        with suppress(Exception):  # A second failure must not hide the first.
            session.save_record("failed")
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            intact = f"Checkpoint {session.record.step} is intact. " if session.record.step else ""
            raise SpanloomError(
                f"The disk of {session.folder.path} is full: {error.strerror}. {intact}"
                f"{session.checkpointer.full_disk_advice()}, and run the same command to resume."
            ) from None
        raise


def _warn_of_missing_lines(session: Session) -> None:
    step = session.trainer.step
    expected = step if step in session.trainer.phase_ends else step - step % (session.plan.recipe.log.every or 1)
    if (last := session.logs.last_kept_step) < expected:
        log.warning("%s has no intact line for steps %d to %d.", session.folder.train_log, last + 1, step)


def _update_record(run: ResolvedRun, trainer: Trainer, folder: RunFolder) -> None:
    """Describe this start in the record, which is not written yet."""
    plan = run.plan
    record = run.record
    if not run.checkpoint:
        model = plan.initial_model
        record.fingerprints = {"model.tokenizer": (model.before_added_tokens or model).tokenizer.fingerprint}
        if model.source:
            record.fingerprints["model.from"] = model.source.fingerprint
    record.fingerprints |= plan.fingerprints | {"recipe": recipe_fingerprint(plan.recipe)} | plan.file_fingerprints
    record.state = "running"
    record.step = trainer.step
    record.settings = deciding_settings(plan)
    record.hardware = trainer.workers.hardware.describe()
    record.micro_batch_tokens, record.shard, record.activation_checkpointing = trainer.memory
    record.versions = {"spanloom": __version__, "python": platform.python_version()}
    for package in ("torch", "numpy", "tokenizers", "safetensors"):
        record.versions[package] = str(import_module(package).__version__)
    record.skips = plan.recipe.as_written().get("skips", {})
    record.flops_per_token = plan.flops_per_token
    record.inputs |= describe_inputs(plan.recipe.as_written(), folder.path)


def _prepare_folder(run: ResolvedRun, step: int, folder: RunFolder) -> None:
    """Clear away partial files and everything after `step`, and record which rows are about to be trained on."""
    recover_folder(folder.path)
    checkpoints = Checkpoints(folder.checkpoints)
    for checkpoint in checkpoints.all():
        if checkpoint.step > step:
            checkpoints.quarantine(checkpoint)
    for path in (folder.results, folder.report):  # A resumed run has no result until it finishes again.
        path.unlink(missing_ok=True)
    trained_rows = TrainedRows(folder.path)
    if not run.has_begun:
        trained_rows.clear()
    if step < run.plan.steps:
        run.plan.record_trained_rows(trained_rows)
