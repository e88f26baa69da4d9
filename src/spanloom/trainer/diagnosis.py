"""Computes the sections of a run's results.json that help to judge its scores."""

import logging
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from spanloom.diagnostics.baselines import Fit, baseline_entries
from spanloom.diagnostics.classes import class_entries
from spanloom.diagnostics.confidence import MAX_PROBABILITIES, calibration_entry, read_decisions
from spanloom.diagnostics.scored_split import ScoredSplit
from spanloom.errors import quote
from spanloom.evaluation.scoring import Evaluation
from spanloom.metrics.calibration import Decisions
from spanloom.planning.task_data import TaskData
from spanloom.reports.diagnostics import of_last_splits
from spanloom.runs.checkpoints import Checkpoint
from spanloom.runs.scores import ScoreFiles
from spanloom.tasks.fold_settings import FOLDS, FoldSettings
from spanloom.tasks.folds import fold_splits
from spanloom.tasks.split_names import split_role
from spanloom.trainer.session import Session

log = logging.getLogger(__name__)
_MAX_NAMED_LABELS = 5


def diagnose(session: Session, best: Checkpoint) -> dict[str, Any]:
    """Return the `baselines`, `classes` and `calibration` of the selected checkpoint."""
    baselines = []
    classes = []
    decisions = defaultdict(list)  # by the role of the split
    for name, splits in _scored_splits(session, best).items():
        task = session.plan.tasks[name]
        assert isinstance(task, TaskData)
        baselines += _baselines(task, splits)
        for scored in splits:
            classes += class_entries(scored)
            if part := _decisions(session, best, scored):
                decisions[split_role(scored.score.split)].append(part)
    fitted_split = FOLDS if decisions[FOLDS] else "validation"  # The folds have more rows.
    fitted = decisions[fitted_split]
    _warn_of_unpredicted_classes(classes, session)
    calibration = calibration_entry(fitted, decisions["test"], fitted_split) if fitted else None
    return {"baselines": baselines, "classes": classes, "calibration": calibration}


def _scored_splits(session: Session, best: Checkpoint) -> dict[str, list[ScoredSplit]]:
    """Return the labelled splits of each task that is not a corpus."""
    files = ScoreFiles(session.folder.path)
    labels = {name: task.labels for name, task in session.plan.provenance_at(best.step).tasks.items()}
    by_task = defaultdict(list)
    scores = session.validator.saved_scores(best, "validation")
    if session.plan.recipe.folds:
        scores += filter(None, (files.read_score(task, FOLDS, best.step) for task in session.plan.tasks))
    for score in scores + session.validator.saved_scores(best, "test"):
        if score.metrics and isinstance(session.plan.tasks[score.task], TaskData):
            by_task[score.task].append(ScoredSplit(score, files, labels.get(score.task, ())))
    return by_task


def _baselines(task: TaskData, splits: list[ScoredSplit]) -> list[dict[str, Any]]:
    """A baseline learns from the model's training rows, and is cross-validated on the model's folds."""
    if "train" not in task.splits:
        return []
    train = task.splits["train"].split
    entries = []
    if held_out := [scored for scored in splits if scored.score.split != FOLDS]:
        entries += baseline_entries(held_out, [Fit(train, np.arange(sum(item.score.examples for item in held_out)))])
    for scored in splits:
        if scored.score.split == FOLDS:
            numbers = np.array([line["fold"] for line in scored.lines()])
            folds = fold_splits(train, task.settings, FoldSettings(k=scored.score.settings[FOLDS]["k"]))
            fits = [Fit(fold_train, np.flatnonzero(numbers == fold.number)) for fold, fold_train, _ in folds]
            entries += baseline_entries([scored], fits)
    order = [scored.score.split for scored in splits]
    return sorted(entries, key=lambda entry: order.index(entry["split"]))


def _decisions(session: Session, best: Checkpoint, scored: ScoredSplit) -> Decisions | None:
    """Read a split's probabilities. With many labels only the likeliest were saved, so predict a sample again."""
    if "probabilities" not in next(scored.lines()):
        return None
    decisions = read_decisions(scored)
    if decisions or scored.score.split == FOLDS:  # The folds' models are gone.
        return decisions
    score = scored.score
    evaluations = session.plan.evaluations(score.split)
    evaluation = next(item for item in evaluations if (item.task, item.split) == (score.task, score.split))
    assert isinstance(evaluation, Evaluation)
    limit = min(score.examples, MAX_PROBABILITIES // len(scored.labels))
    evaluation = replace(evaluation, limit=limit, saves_all_probabilities=True)
    with tempfile.TemporaryDirectory() as folder:
        files = ScoreFiles(Path(folder))
        sample_score = evaluation.run(session.trainer.runner_for(best), best.step, best.fingerprint, files)
        return read_decisions(replace(scored, score=sample_score, files=files))


def _warn_of_unpredicted_classes(classes: list[dict[str, Any]], session: Session) -> None:
    """Warn for each task that was trained on, of the last split that was scored, or of each test set."""
    for (task, split), split_classes in of_last_splits(classes).items():
        rows = [row for row in split_classes if not row["predicted"]]
        if not rows or task not in session.plan.sizes:
            continue
        rows.sort(key=lambda row: -row["count"])
        names = ", ".join(quote(row["label"]) for row in rows[:_MAX_NAMED_LABELS])
        names += f" and {len(rows) - _MAX_NAMED_LABELS:,} more" if len(rows) > _MAX_NAMED_LABELS else ""
        log.warning(
            "%s, %s: the model never predicts %s, the target in %s cases. Train for longer, or give rare classes more "
            "weight with `class_weights`, as in tasks.%s.class_weights=balanced.",
            *(task, split, names, f"{sum(row['count'] for row in rows):,}", task),
        )
