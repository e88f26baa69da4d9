"""Lists the training rows whose labels are likely to be wrong, from a run's out-of-fold predictions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.errors import InputError
from spanloom.metrics.label_noise import find_label_errors, find_outliers
from spanloom.metrics.label_sets import join_labels, split_labels
from spanloom.metrics.regression import parse_number
from spanloom.runs.folder import RunFolder
from spanloom.runs.scores import T5X_FEATURES, Score, ScoreFiles
from spanloom.tasks.fold_settings import FOLDS
from spanloom.tasks.outputs.table import OUTPUT_TYPES

_MAX_NAMED_DUPLICATES = 5
Line = dict[str, Any]  # of a file of predictions


class Suspect(NamedTuple):
    """A row whose label is in doubt."""

    file: str
    row: int  # The first row after any header is 1.
    given: str
    suggested: str
    score: float  # Higher is worse.
    reason: str
    text: str  # the model's input
    cells: dict[str, Any]


class Audit(NamedTuple):
    task: str
    examples: int
    suspects: list[Suspect]  # worst first
    files: list[str]  # that the task's training rows come from
    note: str  # what could not be checked, or empty


class _Verdicts(NamedTuple):
    """What the models of the folds say of each row."""

    is_error: NDArray[np.bool_]
    scores: NDArray[np.float64]
    suggestions: Sequence[str]


def audit_tasks(folder: RunFolder, entries: Iterable[dict[str, Any]]) -> list[Audit]:
    """Audit each task that has a cross-validated score among the `entries` of results.json."""
    files = ScoreFiles(folder.path)
    steps = {e["task"]: e["step"] for e in entries if e["split"] == FOLDS and "tasks" not in e["settings"]}
    return [_audit(score, files) for task, step in steps.items() if (score := files.read_score(task, FOLDS, step))]


def _audit(score: Score, files: ScoreFiles) -> Audit:
    try:
        lines = list(files.read_predictions(score.task, FOLDS, score.step))
    except ValueError:
        lines = []
    if len(lines) != score.examples * score.settings[FOLDS]["repeats"]:
        raise InputError(f"{files.predictions_path(score.task, FOLDS, score.step)} is damaged.")
    rows = lines[: score.examples]  # Each repeat has the same rows in the same order.
    note = ""
    verdicts = _judge(lines, score)
    if verdicts is None:
        note = "its predictions have no probability for each label, so only duplicates are checked"
        is_wrong = [line["prediction"] not in line.get("references", [line["target"]]) for line in lines]
        shares = np.reshape(is_wrong, (-1, len(rows))).mean(0)
        verdicts = _Verdicts(np.zeros(len(rows), bool), shares, [row["prediction"] for row in rows])
    conflicts = _conflicting_duplicates(rows)
    suspects = []
    for index in np.argsort(-verdicts.scores, kind="stable").tolist():
        reasons = ["the model disagrees"] if verdicts.is_error[index] else []
        if index in conflicts:
            reasons.append(_describe_conflict(rows[index], conflicts[index]))
        if reasons:
            suspects.append(_suspect(rows[index], verdicts.suggestions[index], verdicts.scores[index], reasons))
    return Audit(score.task, len(rows), suspects, list(dict.fromkeys(row["file"] for row in rows)), note)


def _judge(lines: list[Line], score: Score) -> _Verdicts | None:
    """Return None for a kind of output whose errors the predictions don't show, such as free text."""
    output = OUTPUT_TYPES[score.settings["predicts"]]
    targets = [line["target"] for line in lines[: score.examples]]
    if output.is_numeric:
        return _judge_numbers(lines, targets)
    if "probabilities" not in lines[0] or output.per_word:
        return None
    given = [split_labels(target) if output.target_is_list else [target] for target in targets]
    names = {label for line in lines for label in line["probabilities"]} | {label for row in given for label in row}
    columns = {label: column for column, label in enumerate(sorted(names))}
    # A label is missing from a line if it is unlikely among very many, or if its fold's model never saw it.
    probabilities = np.zeros((len(targets), len(columns)))
    for index, line in enumerate(lines):
        found = line["probabilities"]
        probabilities[index % len(targets), [columns[label] for label in found]] += list(found.values())
    probabilities /= len(lines) // len(targets)
    if output.target_is_list:
        flags = np.array([np.isin(np.arange(len(columns)), [columns[label] for label in row]) for row in given])
        return _judge_label_sets(flags, probabilities, list(columns))
    return _judge_classes(np.array([columns[target] for target in targets]), probabilities, list(columns))


def _judge_classes(labels: NDArray[np.int64], probabilities: NDArray[np.float64], names: list[str]) -> _Verdicts:
    doubts = 1 - probabilities[np.arange(len(labels)), labels]
    suggestions = [names[column] for column in probabilities.argmax(1).tolist()]
    return _Verdicts(find_label_errors(labels, probabilities), doubts, suggestions)


def _judge_label_sets(flags: NDArray[np.bool_], probabilities: NDArray[np.float64], names: list[str]) -> _Verdicts:
    """Treat each label as a yes-or-no task. A suggestion changes only the labels that are flagged."""
    is_error = np.zeros_like(flags)
    for column, present in enumerate(probabilities.T):
        is_error[:, column] = find_label_errors(flags[:, column].astype(np.int64), np.stack([1 - present, present], 1))
    suggestions = [join_labels(names[column] for column in np.flatnonzero(row).tolist()) for row in flags ^ is_error]
    return _Verdicts(np.asarray(is_error.any(1)), np.abs(flags - probabilities).max(1), suggestions)


def _judge_numbers(lines: list[Line], targets: list[str]) -> _Verdicts:
    outputs = np.array([parse_number(line["prediction"]) for line in lines], float).reshape(-1, len(targets)).mean(0)
    errors = np.nan_to_num(np.abs(outputs - np.array(list(map(parse_number, targets)), float)))
    return _Verdicts(find_outliers(errors), errors, [f"{output:.6g}" for output in outputs])


def _conflicting_duplicates(rows: list[Line]) -> dict[int, list[Line]]:
    """For each row whose input, apart from case and spacing, recurs with another target, return all of its copies."""
    indices_by_text = defaultdict(list)
    for index, row in enumerate(rows):
        indices_by_text[" ".join(row["input"]["inputs_pretokenized"].casefold().split())].append(index)
    conflicts: dict[int, list[Line]] = {}
    for indices in indices_by_text.values():
        copies = [rows[index] for index in indices]
        if len({copy["target"] for copy in copies}) > 1:
            conflicts |= dict.fromkeys(indices, copies)
    return conflicts


def _describe_conflict(row: Line, copies: list[Line]) -> str:
    others = list(islice((copy for copy in copies if copy["target"] != row["target"]), _MAX_NAMED_DUPLICATES + 1))
    places = [str(c["row"]) + ("" if c["file"] == row["file"] else f" of {Path(c['file']).name}") for c in others]
    listed = ", ".join(places[:_MAX_NAMED_DUPLICATES]) + (" and more" if len(places) > _MAX_NAMED_DUPLICATES else "")
    return f"the same input has another label in {'rows' if len(places) > 1 else 'row'} {listed}"


def _suspect(row: Line, suggested: str, score: float, reasons: list[str]) -> Suspect:
    cells = {name: cell for name, cell in row["input"].items() if name not in T5X_FEATURES}
    renamed = {f"{name}_column": name for name in T5X_FEATURES}
    cells = {renamed.get(name, name): cell for name, cell in cells.items()}
    text = row["input"]["inputs_pretokenized"]
    return Suspect(
        row["file"], row["row"], row["target"], suggested, round(float(score), 6), "; ".join(reasons), text, cells
    )
