"""What is said and done when training has gone wrong."""

import shlex

from spanloom.errors import SpanloomError
from spanloom.planning.plan import Plan
from spanloom.runs.checkpoints import Checkpoints
from spanloom.runs.folder import RunFolder, RunRecord


class Diverged(SpanloomError):
    """With the rewind that would step over the batches from the last sound checkpoint to the step that failed."""

    def __init__(self, finding: str, since: int, step: int, plan: Plan, folder: RunFolder, record: RunRecord) -> None:
        """`since` is the first step that went wrong, and `step` the one at which it was certain."""
        checkpoint = Checkpoints(folder.checkpoints).newest_whole(before=since)
        self.finding, self.target = finding, checkpoint.step if checkpoint else 0
        self.skip = (
            step - self.target + sum(count for at, count in plan.recipe.skips.items() if self.target <= at < step)
        )
        made = sum(own["reason"] is not None for own in record.rewinds)
        self.may_rewind = made < plan.recipe.divergence.rewinds
        run, key = shlex.quote(folder.address), next(own.key for own in plan.phase_ranges if own.last >= step)
        kept = f"Checkpoint {self.target} is intact" if checkpoint else "No checkpoint is from before that"
        kept += f", and the run has used its {made} automatic rewinds" if made else ""
        super().__init__(
            f"{finding} {kept}. If bad data is the cause, step over it:\n"
            f"  spanloom checkpoints rewind {run} {self.target} --skip-batches {self.skip} && spanloom run {run}\n"
            f"If the rate is too high, rewind without skipping, and run with {key}.learning_rate=RATE --allow-change "
            f"{key}.learning_rate."
        )
