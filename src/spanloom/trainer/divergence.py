"""Stops training when the loss diverges, and works out the rewind that would get past the failure."""

import shlex
from collections.abc import Iterator

from spanloom.errors import SpanloomError
from spanloom.trainer.session import Session
from spanloom.training.loop import NonFiniteError, StepResult


class Diverged(SpanloomError):
    """The loss diverged. Rewinding to `step` and skipping `skip` batches would get past the step that failed."""

    def __init__(self, session: Session, reason: str, first_bad_step: int, failed_step: int) -> None:
        plan = session.plan
        checkpoint = session.checkpoints.newest_resumable(before=first_bad_step)
        self.reason = reason
        self.step = checkpoint.step if checkpoint else 0
        already_skipped = sum(count for step, count in plan.recipe.skips.items() if self.step <= step < failed_step)
        self.skip = failed_step - self.step + already_skipped
        automatic_rewinds = sum(rewind["reason"] is not None for rewind in session.record.rewinds)
        self.may_rewind = automatic_rewinds < plan.recipe.divergence.rewinds

        run = shlex.quote(session.folder.address)
        rate_key = next(f"{phase.key}.learning_rate" for phase in plan.phase_ranges if phase.last >= failed_step)
        status = f"Checkpoint {self.step} is intact" if checkpoint else "There is no checkpoint from before that"
        if automatic_rewinds:
            status += f", and the run has used its {automatic_rewinds} automatic rewinds"
        super().__init__(
            f"{reason} {status}. If bad data is the cause, skip it:\n"
            f"  spanloom checkpoints rewind {run} {self.step} --skip-batches {self.skip} && spanloom run {run}\n"
            f"If the rate is too high, rewind without skipping, and run with {rate_key}=RATE --allow-change {rate_key}."
        )


def guarded_steps(session: Session) -> Iterator[StepResult]:
    """Yield the trainer's steps. Raise `Diverged` if the loss is not finite, or stays far above its best level."""
    trainer = session.trainer
    patience = session.plan.recipe.divergence.patience
    try:
        for result in trainer.steps():
            if patience and trainer.detector.high >= patience:
                first_bad_step = trainer.step - trainer.detector.high + 1
                reason = (
                    f"The loss has diverged: since step {first_bad_step} it has been far above its best level, "
                    f"{trainer.detector.best:.3g}. At step {trainer.step} it is {result.loss:.3g}, with a gradient "
                    f"norm of {result.gradient_norm:.3g} and a learning rate of {result.learning_rate:.3g}. "
                    "(To continue anyway, set divergence.patience=0.)"
                )
                raise Diverged(session, reason, first_bad_step, trainer.step)
            yield result
    except NonFiniteError as error:
        step = trainer.step + 1
        raise Diverged(session, f"{error} That step was not taken.", step - trainer.detector.high, step) from None
