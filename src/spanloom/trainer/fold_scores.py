"""Predicts a fold's held-out rows, and pools the predictions of all folds into the run's score on the split `folds`."""

import hashlib
import json
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from spanloom.errors import SpanloomError
from spanloom.evaluation.averages import score_entries
from spanloom.evaluation.generation import Seq2SeqRunner
from spanloom.evaluation.scoring import compare_labels, log_score
from spanloom.metrics.catalogue import is_custom_metric
from spanloom.metrics.folds import estimate_over_folds
from spanloom.planning.plan import Plan
from spanloom.planning.task_data import TaskData
from spanloom.progress import Bar
from spanloom.recipe.folds import folded_tasks
from spanloom.runs.checkpoints import Checkpoint
from spanloom.runs.folder import RunFolder
from spanloom.runs.folds import FoldFiles, discard_unfinished_folds
from spanloom.runs.scores import Score, ScoreFiles
from spanloom.runs.thresholds import THRESHOLD
from spanloom.storage.manifest import combined_hash
from spanloom.tasks.fold_settings import FOLDS, FoldSettings
from spanloom.tasks.folds import FoldSplits, fold_splits
from spanloom.tasks.seq2seq_examples import Seq2SeqSplit
from spanloom.tasks.split_names import split_role
from spanloom.trainer.recipe_changes import deciding_settings
from spanloom.trainer.session import Session

_MAX_COMPARED_LABELS = 100  # A decoder runs once for each label and row.


def fold_files(plan: Plan, folder: RunFolder) -> FoldFiles:
    """Return the files of the folds that have the plan's settings and data. More repeats keep the earlier ones."""
    recipe = plan.recipe
    assert recipe.folds is not None
    selection = {"beams": recipe.evaluate.beams} | recipe.evaluate.generation.given()
    if recipe.evaluate.select != "last":
        selection = recipe.evaluate.model_dump(exclude={"test_limit", "precision"})
    data = {key: digest for key, digest in plan.fingerprints.items() if split_role(key.rpartition(".")[2]) != "test"}
    tasks = {}
    for task in _folded(plan):
        train = task.splits["train"]
        partition = _partition_hash(list(fold_splits(train.split, task.settings, FoldSettings(k=recipe.folds.k))))
        tasks[task.name] = task.settings.prompt.score_settings(), train.fingerprint, partition
    identity = json.dumps([deciding_settings(plan), selection, data, tasks], sort_keys=True)
    return FoldFiles(folder, combined_hash([identity]))


def predict_fold(session: Session, best: Checkpoint, final_plan: Plan) -> dict[str, Any]:
    """Return the result of a fold's run: for each task, its predictions for the held-out rows and their scores."""
    runner = session.trainer.runner_for(best)
    files = ScoreFiles(session.folder.path)
    results = {}
    for final_task in _folded(final_plan):
        task = session.plan.tasks[final_task.name]
        assert isinstance(task, TaskData)
        # A user's metric may be undefined on one fold, so it is computed only once the predictions are pooled.
        metrics = {name: kind for name, kind in task.settings.named_metrics.items() if not is_custom_metric(kind)}
        task = replace(task, settings=task.settings.model_copy(update={"metrics": metrics}))
        evaluate = session.plan.recipe.evaluate
        evaluation = task.evaluation("test", None, evaluate.beams, evaluate.generation)
        with session.progress.bar(f"held-out {task.name}", len(evaluation.rows)) as bar:
            on_progress = partial(_advance, session, bar)
            score = evaluation.run(runner, best.step, best.fingerprint, files, on_progress)
            lines = list(files.read_predictions(task.name, "test", best.step))
            if labels := _labels_to_compare(final_task):
                assert isinstance(runner, Seq2SeqRunner) and isinstance(evaluation.data, Seq2SeqSplit)
                inputs = [evaluation.data.examples.inputs[row] for row in evaluation.rows.tolist()]
                predictions = compare_labels(runner, inputs, task.settings, labels, on_progress)
                for line, prediction in zip(lines, predictions, strict=True):
                    line["probabilities"] = prediction.probabilities
        values = {name: estimate["value"] for name, estimate in score.metrics.items()}
        results[task.name] = {"values": values, "seconds": score.seconds, "counts": score.counts, "note": score.note}
        results[task.name]["predictions"] = lines
    return {"step": best.step, "tasks": results}


def _advance(session: Session, bar: Bar, rows_done: int) -> None:
    session.trainer.raise_if_stopped()
    bar(rows_done)


def with_fold_scores(session: Session, best: Checkpoint, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Write eval/folds/, and add its scores to the `entries` for results.json, between validation and test.

    They bear the step of the selected checkpoint, whose quality they estimate.
    """
    plan = session.plan
    if plan.recipe.folds is None:
        discard_unfinished_folds(session.folder)
        return entries
    finished = fold_files(plan, session.folder)
    results = [result for fold in plan.recipe.folds.all() if (result := finished.read(fold))]
    if len(results) < len(plan.recipe.folds.all()):
        raise SpanloomError(f"A fold's predictions are missing from {session.folder.folds}. Run the command again.")
    files = ScoreFiles(session.folder.path)
    for path in (session.folder.scores / FOLDS).glob("*"):  # They may be of another step.
        path.unlink()
    scores = [_pool(plan, task, [r["tasks"][task.name] for r in results], best, files) for task in _folded(plan)]
    entries = entries + score_entries(scores, plan.recipe.mixtures)
    return sorted(entries, key=lambda entry: ["validation", FOLDS, "test"].index(split_role(entry["split"])))


def _folded(plan: Plan) -> list[TaskData]:
    return [task for name in folded_tasks(plan.recipe) if isinstance(task := plan.tasks[name], TaskData)]


def _labels_to_compare(task: TaskData) -> list[str]:
    """Return the labels of a task whose outputs are generated. `audit` needs their probabilities too."""
    settings = task.settings
    is_generated = isinstance(task.splits["train"], Seq2SeqSplit) and settings.scoring == "generate"
    if not is_generated or not settings.output.single_answer or settings.needs_numbers:
        return []
    labels = list(task.as_trained_task(None).labels)
    return labels if 2 <= len(labels) <= _MAX_COMPARED_LABELS else []


def _pool(plan: Plan, task: TaskData, results: list[dict[str, Any]], best: Checkpoint, files: ScoreFiles) -> Score:
    """Write one task's out-of-fold predictions and their score. `results` has that task's part of each fold's."""
    folds = plan.recipe.folds
    assert folds is not None
    splits = list(fold_splits(task.splits["train"].split, task.settings, folds))
    lines = _pooled_lines(splits, results)
    evaluate = plan.recipe.evaluate
    evaluation = replace(task.evaluation("train", None, evaluate.beams, evaluate.generation), split=FOLDS)
    settings = evaluation.settings | {FOLDS: folds.model_dump(), "partition": _partition_hash(splits)}
    metrics = {
        name: estimate_over_folds(evaluation.metrics[name], kind, lines, settings)._asdict()
        for name, kind, _ in evaluation.settings["metrics"]
    }
    totals: Counter[str] = Counter()
    for result in results:
        totals.update(result["counts"])
    counts = {key: round(total / folds.repeats) for key, total in totals.items() if key != THRESHOLD}
    note = next((f"in {split.fold}, {r['note']}" for split, r in zip(splits, results, strict=True) if r["note"]), "")
    seconds = round(sum(result["seconds"] for result in results), 3)
    examples = len(lines) // folds.repeats
    score = Score(task.name, FOLDS, best.step, best.fingerprint, settings, examples, seconds, {**counts}, metrics, note)
    files.write_predictions(task.name, FOLDS, best.step, lines)
    files.write_score(score)
    files.write_summary(task.name, FOLDS, settings)
    log_score(score)
    return score


def _pooled_lines(splits: list[FoldSplits], results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return all predictions, repeat by repeat in the order of the files, each with its origin and its fold."""
    all_rows = np.unique(np.concatenate([split.held_out.rows for split in splits]))
    groups = dict(zip(all_rows.tolist(), replace(splits[0].held_out, rows=all_rows).groups().tolist(), strict=True))
    lines = {}
    for (fold, _, held_out), result in zip(splits, results, strict=True):
        origins = held_out.store.origins(held_out.rows)
        for row, (path, number), line in zip(held_out.rows.tolist(), origins, result["predictions"], strict=True):
            origin = {"file": str(path), "row": number, "fold": fold.number, "repeat": fold.repeat}
            lines[fold.repeat, row] = line | {"group": groups[row]} | origin
    return [lines[key] for key in sorted(lines)]


def _partition_hash(splits: list[FoldSplits]) -> str:
    """Hash which rows each fold holds. Only runs that agree in this can be compared fold by fold."""
    keys = (np.sort(split.held_out.store.keys.rows[split.held_out.rows]) for split in splits)
    return combined_hash(hashlib.sha256(fold_keys.tobytes()).hexdigest() for fold_keys in keys)[:16]
