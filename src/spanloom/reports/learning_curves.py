"""Finds the runs of a comparison that differ only in their `fraction` of the data, and so form a learning curve."""

from collections import defaultdict
from contextlib import suppress
from fractions import Fraction
from typing import Any

from spanloom.errors import InputError
from spanloom.reports.groups import SeedGroup
from spanloom.reports.stored_runs import ScoreKey

Curve = dict[str, Any]  # an item of "learning_curves" in what `compare --json` prints
_FOLLOWING_KEYS = (".steps", ".warmup", ".every", ".target_length")  # A stored recipe derives them from the rows.


def learning_curves(groups: list[SeedGroup], scores: list[dict[str, Any]]) -> list[Curve]:
    """Return a curve for each shown score and each set of runs. `scores` are the rows of the comparison."""
    groups_by_name = {group.name: group for group in groups}
    candidates: dict[tuple[ScoreKey, str], list[tuple[SeedGroup, dict[str, Any]]]] = defaultdict(list)
    for score in scores:
        group = groups_by_name[score["run"]]
        key = ScoreKey(score["task"], score["split"], score["metric"])
        candidates[key, _experiment_apart_from_fraction(group)].append((group, score))
    curves = []
    for (key, _), members in candidates.items():
        if len(members) > 1 and len({_fraction(group) for group, _ in members}) == len(members):
            curves.append(_curve(key, sorted(members, key=lambda member: _fraction(member[0]))))
    return curves


def _curve(key: ScoreKey, members: list[tuple[SeedGroup, dict[str, Any]]]) -> Curve:
    points = [
        {"run": group.name, "fraction": float(_fraction(group)), "rows": _training_rows(group, key)}
        | {"steps": group.runs[0].results["train"]["steps"]}
        | {name: score[name] for name in ("value", "low", "high")}
        for group, score in members
    ]
    (smaller, _), (largest, _) = members[-2:]
    gain = None
    with suppress(InputError):  # They were scored on different rows.
        gain = largest.paired_difference(key, smaller, key)
    others = [value for name, value in largest.swept_values.items() if not name.endswith("fraction")]
    return {
        **key._asdict(),
        "name": ", ".join(others) if largest.swept_values else largest.name,
        "lower_is_better": largest.is_lower_better(key),
        "points": points,
        "last_difference": gain._asdict() if gain else None,
    }


def _experiment_apart_from_fraction(group: SeedGroup) -> str:
    run = group.runs[0]
    keys = [key for key in run.recipe | run.swept_values if key.endswith("fraction")]
    keys += [f"tasks.{key.split('.')[1]}.fraction" for key in run.recipe if key.startswith("tasks.")]
    return run.experiment_id(keys if run.sweep else keys + [key for key in run.recipe if key.endswith(_FOLLOWING_KEYS)])


def _fraction(group: SeedGroup) -> Fraction:
    """Return the group's fraction of the data. A swept value counts even if it is that of the run it started from."""
    settings = group.swept_values | group.runs[0].recipe
    for text in (value for key, value in settings.items() if key.endswith(".fraction")):
        with suppress(ValueError, ZeroDivisionError):
            return Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    return Fraction(1)


def _training_rows(group: SeedGroup, key: ScoreKey) -> int | None:
    """Return the number of the task's training rows, if it is that task whose fraction varies."""
    run = group.runs[0]
    task = run.scores[key]["task"]
    varied = {
        name.split(".")[1]
        for name in run.recipe | run.swept_values
        if name.endswith(".fraction") and name.startswith("tasks.")
    }
    return run.folder.read_record().training_rows.get(task) if run.folder.exists and varied <= {task} else None
