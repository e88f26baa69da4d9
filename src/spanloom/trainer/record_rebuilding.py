"""Rebuilds what resuming needs from a damaged run.json: the settings and the data that the run was trained with."""

import logging

from spanloom.planning.plan import make_plan
from spanloom.planning.task_data import TaskData
from spanloom.progress import Progress
from spanloom.recipe.loading import load_recipe
from spanloom.runs.folder import RunFolder, RunRecord
from spanloom.runs.trained_rows import TrainedRows
from spanloom.sources.model_source import ModelSource
from spanloom.trainer.recipe_changes import deciding_settings

log = logging.getLogger(__name__)


def rebuild_settings(record: RunRecord, folder: RunFolder, resumed: ModelSource | None, progress: Progress) -> None:
    """Fill in `record` from the run's stored recipe, so that a changed setting or training file is still refused."""
    plan = make_plan(load_recipe(folder.path)[0], resumed, {}, None, progress)
    record.settings = deciding_settings(plan)
    record.skips = plan.recipe.as_written().get("skips", {})
    trained_rows = TrainedRows(folder.path)
    for name, task in plan.tasks.items():
        if "train" in task.fingerprints:
            is_changed = isinstance(task, TaskData) and trained_rows.lacks(task.splits["train"].fingerprint)
            record.fingerprints[f"tasks.{name}.train"] = "unknown" if is_changed else task.fingerprints["train"]
    log.warning(
        "The run's settings are taken from %s. Its history of changes is lost, as are the batches to skip of a rewind "
        "since its last start.",
        folder.recipe,
    )
