"""The stages that follow the checks: train, select, test, export and report. Each does only what is still missing."""

import logging
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from spanloom.errors import SpanloomError
from spanloom.evaluation.averages import score_entries
from spanloom.exporters.formats import Export
from spanloom.models.weights import parameter_count
from spanloom.reports.run_page import write_report
from spanloom.runs.checkpoints import Checkpoint
from spanloom.runs.corrections import corrected_results
from spanloom.runs.folder import RunFolder
from spanloom.runs.logs import TrainLog
from spanloom.runs.results import Results, build_results
from spanloom.runs.scores import Score
from spanloom.runs.temperature import with_temperature
from spanloom.storage.files import atomic_folder, read_json, write_json
from spanloom.storage.temporary_names import recover_folder
from spanloom.trainer.divergence import Diverged, guarded_steps
from spanloom.trainer.session import Session
from spanloom.training.loop import NonFiniteError, StepResult

log = logging.getLogger(__name__)


def train(session: Session) -> None:
    """Take the remaining steps. Between them, log, save checkpoints, validate, and stop if asked to."""
    plan = session.plan
    trainer = session.trainer
    assert plan.recipe.log.every and plan.recipe.evaluate.every
    _validate(session)  # The last attempt may have ended between a checkpoint and its scores.
    if trainer.step == plan.steps or _should_stop_early(session):
        return
    if trainer.workers.hardware.compile:
        log.info("Compiling, which makes the first step slow.")
    recent = deque([trainer.position], maxlen=20)
    with session.progress.bar("train", plan.steps, trainer.step) as bar:
        for result in guarded_steps(session):
            step = trainer.step
            recent.append(result.position)
            speed = (recent[-1].tokens - recent[0].tokens) / (recent[-1].seconds - recent[0].seconds)
            bar(step, f"loss {result.loss:.3f}, {speed:,.0f} tokens/s")
            if step % plan.recipe.log.every == 0 or step in trainer.phase_ends:
                _log_step(session.logs, result, speed)
            needs_validation = step % plan.recipe.evaluate.every == 0 or step in trainer.phase_ends
            if needs_validation or trainer.should_stop() or session.checkpointer.is_due():
                _save_checkpoint(session, needs_validation)
                if trainer.should_stop():
                    session.upload()  # Closing the tracker and the archive can take a while.
                trainer.raise_if_stopped()
                _validate(session)
                if step < plan.steps and _should_stop_early(session):
                    return


def select(session: Session) -> Checkpoint:
    """Return the best checkpoint that is intact."""
    while not _verify(session, best := Checkpoint(session.folder.checkpoints / str(session.record.best_step))):
        if best.step == session.trainer.step:
            raise SpanloomError(f"Checkpoint {best.step} was damaged after it was saved. Run the command again.")
        _validate(session)
    log.info("Selected step %d (%s).", best.step, session.plan.recipe.evaluate.select)
    if (better_step := session.validator.better_step_than(best.step)) is not None:
        log.warning("Step %d scored better, but its checkpoint is gone. See checkpoints.keep.", better_step)
    return best


def test(session: Session, best: Checkpoint) -> list[dict[str, Any]]:
    """Score `best` on the test splits. Return its validation and test scores as results.json lists them."""
    session.validator.score(best, "test")
    test_scores = session.validator.saved_scores(best, "test")
    _log_scores(session.logs, test_scores)
    return score_entries(session.validator.saved_scores(best, "validation") + test_scores, session.plan.recipe.mixtures)


def export(session: Session, best: Checkpoint, scores: list[dict[str, Any]], diagnosis: dict[str, Any]) -> None:
    """Write `best` to model/ as a Hugging Face folder, and then archive and prune the checkpoints one last time."""
    recipe = session.plan.recipe
    record = session.record
    model = session.trainer.model_at(best).merged()
    if session.plan.initial_model.config.tuning.lora:  # Merging adapters makes another copy of the weights.
        session.trainer.release()
    with atomic_folder(session.folder.model) as folder:
        provenance = with_temperature(session.plan.provenance_at(best.step), diagnosis["calibration"])
        Export(model, provenance, scores, recipe.as_written(), seed=recipe.seed).write(folder)
        exported = sorted(path.name for path in folder.iterdir())
        _copy_user_files(session.folder.model, folder, {*exported, *record.exported})
    record.exported = exported
    record.selected = sorted({*record.selected, best.step})
    session.checkpointer.finish(session.validator.rank(session.checkpoints.all()), record.selected)


def report(session: Session, best: Checkpoint, scores: list[dict[str, Any]], diagnosis: dict[str, Any]) -> Results:
    """Write results.json, mark the run as finished, and write report.html."""
    parameters = parameter_count(session.plan.initial_model.config)
    price = session.plan.recipe.hardware.price_per_hour
    devices = session.trainer.workers.hardware.group.size
    document = build_results(best.step, parameters, session.usage(), price, scores, session.trainer.position, devices)
    document |= diagnosis
    write_json(session.folder.results, document)
    session.save_record("finished")
    write_report(session.folder)
    session.upload()  # Closing the tracker can take a while.
    return document


def report_finished_run(folder: RunFolder) -> Results:
    """Return the stored results, and write report.html if it is missing."""
    log.info("%s is finished.", folder.address)
    if not folder.report.exists():
        with suppress(OSError):  # The folder may be someone else's, and read-only.
            recover_folder(folder.path, f".{folder.report.name}.*")
            write_report(folder)
    return corrected_results(folder, read_json(folder.results))


def _save_checkpoint(session: Session, needs_validation: bool) -> None:
    step = session.trainer.step
    session.logs.sync()
    try:
        session.checkpointer.save(needs_validation)
    except NonFiniteError as error:
        raise Diverged(session, str(error), step, step) from None
    session.record.step = step
    session.save_record("running")


def _validate(session: Session) -> None:
    """Score each checkpoint that is due for validation, record the best one, and prune the rest."""
    for checkpoint in session.checkpoints.all():
        is_in_memory = checkpoint.step == session.trainer.step
        if session.validator.is_due(checkpoint) and (is_in_memory or _verify(session, checkpoint)):
            session.upload()  # The checkpoint need not wait for its scores.
            _log_scores(session.logs, session.validator.score(checkpoint, "validation"))
    ranking = session.validator.rank(session.checkpoints.all())
    session.record.best_step = ranking[0] if ranking else None
    session.save_record("running")
    # While the loss may be diverging, a rewind could need any of the checkpoints.
    if not (session.trainer.detector.high and session.plan.recipe.divergence.patience):
        session.checkpointer.prune(ranking, session.record.selected)
    session.upload()


def _should_stop_early(session: Session) -> bool:
    if not session.validator.is_out_of_patience():
        return False
    settings = session.plan.recipe.evaluate
    reason = f"{settings.patience} validations brought no better {settings.select}"
    log.info("Training ends at step %d: %s.", session.trainer.step, reason)
    return True


def _verify(session: Session, checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint matches its manifest. If it does not, move it to damaged/."""
    if damage := checkpoint.find_damage():
        log.warning("Checkpoint %d is damaged, and is set aside: %s.", checkpoint.step, damage)
        session.checkpoints.quarantine(checkpoint)
    return damage is None


def _copy_user_files(old_export: Path, new_export: Path, exported_names: set[str]) -> None:
    """Keep what the user has added to an export, such as a git repository, when the export is replaced."""
    for entry in old_export.glob("*"):
        if entry.name in exported_names:
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, new_export / entry.name, symlinks=True)
        else:
            shutil.copy2(entry, new_export / entry.name, follow_symlinks=False)


def _log_step(logs: TrainLog, result: StepResult, tokens_per_second: float) -> None:
    position = result.position
    values = {"loss": result.loss, "learning_rate": result.learning_rate, "gradient_norm": result.gradient_norm}
    logs.add_step({"step": position.step} | values | {"tokens": position.tokens, "seconds": round(position.seconds, 4)})
    values["tokens_per_second"] = tokens_per_second
    logs.add_scalars(position.step, {f"train/{name}": value for name, value in values.items()})


def _log_scores(logs: TrainLog, scores: list[Score]) -> None:
    for score in scores:
        values = {f"{score.split}/{score.task}/{name}": metric["value"] for name, metric in score.metrics.items()}
        logs.add_scalars(score.step, values)
