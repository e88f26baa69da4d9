"""A run's stages: train, validate, select, test, export. Each reads the folder and does what is missing."""

import errno
import logging
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from spanloom.devices.hardware import Hardware
from spanloom.errors import SpanloomError, Stopped
from spanloom.evaluation.averages import entries
from spanloom.exporters.huggingface import write_export
from spanloom.models.weights import parameter_count
from spanloom.planning.plan import Plan
from spanloom.progress import Progress
from spanloom.reports.run_page import write_report
from spanloom.runs.checkpoints import Checkpoint, Checkpoints
from spanloom.runs.folder import RunFolder, RunRecord
from spanloom.runs.logs import TrainLog
from spanloom.runs.position import Position
from spanloom.runs.results import ResourceUsage, Results, results
from spanloom.runs.tracker import Tracker
from spanloom.signals import StopRequest
from spanloom.storage.files import new_folder, write_json
from spanloom.storage.stores import is_url
from spanloom.trainer.checkpointer import Checkpointer
from spanloom.trainer.divergence import Diverged
from spanloom.trainer.memory_plan import note_smaller
from spanloom.trainer.trainer import OutOfMemory, Trainer
from spanloom.trainer.validator import Validator
from spanloom.training.loop import NonFiniteError, StepResult

log = logging.getLogger(__name__)


@dataclass
class Stages:
    plan: Plan
    folder: RunFolder
    record: RunRecord
    hardware: Hardware
    progress: Progress
    spent: Callable[[], ResourceUsage]
    stop: StopRequest
    upload: Callable[[], None]

    def __post_init__(self) -> None:
        self._checkpoints = Checkpoints(self.folder.checkpoints)
        self._ends = [extent.last for extent in self.plan.phase_ranges]
        self._keeper = Checkpointer(self.plan, self.folder)
        self._judge = Validator(self.plan, self.folder, self.progress, self._check_stop)

    def carry_out(self, trainer: Trainer) -> Results:
        recipe, step = self.plan.recipe, trainer.position.step
        if watchman := self.hardware.group.heartbeat:
            watchman.on_no_memory = lambda: self._make_room_at_once(trainer)
        try:
            self._judge.cut_back(step)
            named = self.folder.path, self.record.id, self.folder.name, recipe.as_written()
            tracker = Tracker(recipe.log.wandb, *named) if recipe.log.wandb else None
            with self.stop, self._keeper, TrainLog(self.folder.path, step, tracker) as logs:
                self._validate(trainer, logs)
                self._train(trainer, logs)
                return self._finish(trainer, logs)
        except OutOfMemory as error:
            raise OutOfMemory(
                f"{error} The run goes on from step {self.record.step}, with {self._make_room(trainer)}."
            ) from None
        except (Stopped, KeyboardInterrupt):
            self._note("stopped")
            raise
        except (SpanloomError, RuntimeError, OSError) as error:
            with suppress(OSError):
                self._note("failed")
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                kept = f"Checkpoint {self.record.step} is intact. " if self.record.step else ""
                raise SpanloomError(
                    f"The disk of {self.folder.path} is full: {error.strerror}. {kept}"
                    f"{self._keeper.way_to_make_room()}, and the same command goes on."
                ) from None
            raise

    def _train(self, trainer: Trainer, logs: TrainLog) -> None:
        recipe, total = self.plan.recipe, self.plan.steps
        assert recipe.log.every and recipe.evaluate.every
        if trainer.position.step == total or self._ends_early(trainer):
            return
        if self.hardware.compile:
            log.info("Compiling, which makes the first step slow.")
        recent = deque([trainer.position], maxlen=20)
        with self.progress.bar("train", total, trainer.position.step) as bar:
            for result in self._watched(trainer):
                step = result.position.step
                recent.append(result.position)
                speed = _tokens_per_second(recent[0], recent[-1])
                bar(step, f"loss {result.loss:.3f}, {speed:,.0f} tokens/s")
                if step % recipe.log.every == 0 or step in self._ends:
                    _log_step(logs, result, speed)
                validate = step % recipe.evaluate.every == 0 or step in self._ends
                if validate or self.stop.is_set or self._keeper.is_due(step):
                    logs.sync()
                    try:
                        self._keeper.save(trainer, validate)
                    except NonFiniteError as error:
                        raise self._diverged(str(error), step, step) from None
                    self.record.step = step
                    self._note("running")
                    self._check_stop()
                    self._validate(trainer, logs)
                    if step < total and self._ends_early(trainer):
                        return

    def _watched(self, trainer: Trainer) -> Iterator[StepResult]:
        patience = self.plan.recipe.divergence.patience
        try:
            for result in trainer.steps():
                step, watch = result.position.step, trainer.watch
                if patience and watch.high >= patience:
                    finding = (
                        f"The loss has diverged: since step {step - watch.high + 1} it has been far above "
                        f"its best level, {watch.best:.3g}. At step {step} it is {result.loss:.3g}, with a gradient "
                        f"norm of {result.gradient_norm:.3g} and a rate of {result.learning_rate:.3g}. (To go on "
                        "all the same, set divergence.patience=0.)"
                    )
                    raise self._diverged(finding, step - watch.high + 1, step)
                yield result
        except NonFiniteError as error:
            step = trainer.position.step + 1
            raise self._diverged(f"{error} That step was not taken.", step - trainer.watch.high, step) from None

    def _diverged(self, finding: str, since: int, step: int) -> Diverged:
        return Diverged(finding, since, step, self.plan, self.folder, self.record)

    def _ends_early(self, trainer: Trainer) -> bool:
        if ends := self._judge.is_out_of_patience():
            settings, step = self.plan.recipe.evaluate, trainer.position.step
            log.info(
                "Training ends at step %d: %d validations brought no better %s.",
                step,
                settings.patience,
                settings.select,
            )
        return ends

    def _validate(self, trainer: Trainer, logs: TrainLog) -> None:
        """Score each checkpoint that is due, note the best, and delete what is no longer wanted."""
        for checkpoint in self._checkpoints.all():
            in_memory = checkpoint.step == trainer.position.step
            if self._is_due(checkpoint) and (in_memory or self._is_whole(checkpoint)):
                self.upload()  # The checkpoint need not wait for its scores.
                for score in self._judge.score(checkpoint, "validation", trainer.runner_of(checkpoint)):
                    values = {f"validation/{score.task}/{name}": own["value"] for name, own in score.metrics.items()}
                    logs.add_points(score.step, values)
        ranking = self._judge.ranking(self._checkpoints.all())
        self.record.best_step = ranking[0] if ranking else None
        self._note("running")
        # While the loss is in doubt, a rewind may need any of them.
        if not (trainer.watch.high and self.plan.recipe.divergence.patience):
            self._keeper.tidy(ranking, self.record.selected)
        self.upload()

    def _finish(self, trainer: Trainer, logs: TrainLog) -> Results:
        while not self._is_whole(best := Checkpoint(self.folder.checkpoints / str(self.record.best_step))):
            if best.step == trainer.position.step:
                raise SpanloomError(f"Checkpoint {best.step} was damaged after it was saved. Run the command again.")
            self._validate(trainer, logs)
        log.info("Selected step %d (%s).", best.step, self.plan.recipe.evaluate.select)
        if (better := self._judge.better_than(best.step)) is not None:
            log.warning("Step %d scored better, but its checkpoint is gone. See checkpoints.keep.", better)
        if not self._judge.is_scored(best, "test"):
            self._judge.score(best, "test", trainer.runner_of(best))
        for score in self._judge.saved_scores(best, "test"):
            logs.add_points(
                score.step, {f"test/{score.task}/{name}": own["value"] for name, own in score.metrics.items()}
            )
        saved = [*self._judge.saved_scores(best, "validation"), *self._judge.saved_scores(best, "test")]
        scores = entries(saved, self.plan.recipe.mixtures)
        with new_folder(self.folder.model) as folder:
            provenance = self.plan.provenance_at(best.step)
            recipe = self.plan.recipe
            write_export(folder, trainer.stored(best), provenance, scores, recipe.as_written(), seed=recipe.seed)
            own = sorted(path.name for path in folder.iterdir())
            _carry_over(self.folder.model, folder, {*own, *self.record.exported})
        self.record.exported, self.record.selected = own, sorted({*self.record.selected, best.step})
        self._tidy_last()
        parameters, price = parameter_count(self.plan.initial_model.config), self.plan.recipe.hardware.price_per_hour
        document = results(
            best.step, parameters, self.spent(), price, scores, trainer.position, self.hardware.group.size
        )
        write_json(self.folder.results, document)
        self._note("finished")
        write_report(self.folder)
        return document

    def _tidy_last(self) -> None:
        """Once to have all archived, and once to delete what was only waiting for that."""
        ranking = self._judge.ranking(self._checkpoints.all())
        self._keeper.tidy(ranking, self.record.selected)
        self._keeper.catch_up(lambda: self.stop.is_set)
        self._keeper.tidy(ranking, self.record.selected)

    def _is_due(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.is_unreadable():
            return True  # to be found damaged
        wanted = checkpoint.state.validate or checkpoint.step in self._ends
        return wanted and not self._judge.is_scored(checkpoint, "validation")

    def _is_whole(self, checkpoint: Checkpoint) -> bool:
        """Verify it, and set it aside if it is damaged."""
        if damage := checkpoint.damage():
            log.warning("Checkpoint %d is damaged, and is set aside: %s.", checkpoint.step, damage)
            self._checkpoints.set_aside(checkpoint)
        return damage is None

    def _make_room(self, trainer: Trainer) -> str:
        self._note("failed")  # in case nothing is left to try
        change = note_smaller(self.plan, trainer.fit, self.record)
        self._note("stopped")
        return change

    def _make_room_at_once(self, trainer: Trainer) -> bool:
        """The process ends next, so an upload gets a few seconds and no promise."""
        self._make_room(trainer)
        self.upload()
        time.sleep(10 * is_url(self.folder.address))
        return not is_url(self.folder.address)

    def _check_stop(self) -> None:
        if self.stop.is_set:
            raise Stopped(f"Stopped at step {self.record.step}. The same command continues from there.")

    def _note(self, state: str) -> None:
        self.record.state = state
        self.record.wall_seconds, self.record.machine_seconds = (round(own, 3) for own in self.spent())
        self.folder.write_record(self.record)


def _carry_over(old: Path, new: Path, own: set[str]) -> None:
    """What the user has put beside an export, such as a repository of it, outlives the export."""
    for entry in (entry for entry in old.glob("*") if entry.name not in own):
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, new / entry.name, symlinks=True)
        else:
            shutil.copy2(entry, new / entry.name, follow_symlinks=False)


def _tokens_per_second(earlier: Position, later: Position) -> float:
    return (later.tokens - earlier.tokens) / (later.seconds - earlier.seconds)


def _log_step(logs: TrainLog, result: StepResult, speed: float) -> None:
    position = result.position
    values = {"loss": result.loss, "learning_rate": result.learning_rate, "gradient_norm": result.gradient_norm}
    logs.add_step({"step": position.step} | values | {"tokens": position.tokens, "seconds": round(position.seconds, 4)})
    logs.add_points(
        position.step, {f"train/{name}": value for name, value in (values | {"tokens_per_second": speed}).items()}
    )
