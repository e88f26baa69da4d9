"""One document over several runs: their scores, times and costs, and which of them won."""

import os
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import Any

from spanloom.errors import InputError, suggest
from spanloom.reports.groups import Group, Key, grouped
from spanloom.reports.stored import covers, find_stored
from spanloom.runs.sweeps import VARIANT
from spanloom.storage.files import expand_user
from spanloom.tasks.settings import SPLITS

Address = str | os.PathLike[str]
Comparison = dict[str, Any]
_LENGTHS = ("steps", "batch_size", "batch_tokens")


def compare(
    runs: Address | Sequence[Address],
    baseline: str | None = None,
    best_of: Collection[str] = (),
    split: str | None = None,
    metrics: Collection[str] = (),
    price_per_hour: float | None = None,
) -> Comparison:
    addresses = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if split not in (None, *SPLITS):
        raise InputError(f"There is no split {split!r}. {suggest(split or '', SPLITS)}")
    if baseline and expand_user(baseline).is_dir():  # It need not be named twice.
        addresses.append(baseline)
    groups = grouped(find_stored(addresses))
    chosen = [_known_key(name, groups) for name in best_of]
    free = _with_what_follows(chosen, groups)
    groups, choices = _best_of(groups, chosen, free) if chosen else (groups, [])
    bases = _baselines(groups, baseline) if baseline else []

    rows = []
    for key in _shown_keys(groups, split, metrics):
        for group in (group for group in groups if key in group.keys):
            base = None if group in bases else _counterpart(group, bases, free)
            theirs = base and _their_key(key, group, base)
            difference = group.against(key, base, theirs) if base and theirs else None
            own = {
                "baseline": base.name if base and theirs else None,
                "difference": difference and difference._asdict(),
            }
            about = {"run": group.name} | key._asdict() | {"lower_is_better": group.is_better_low(key)}
            rows.append(about | group.summary(key) | own)
    if not rows:
        raise InputError(f"None of these runs has a {f'{split} ' if split else ''}score.")
    if bases and not any(row["baseline"] for row in rows):
        raise InputError(f"No other run has a task and a metric in common with {baseline}, so nothing can be paired.")
    return {
        "runs": [_described(group, price_per_hour) for group in groups],
        "scores": rows,
        "baselines": [group.name for group in bases],
        "choices": choices,
    }


def _described(group: Group, price: float | None) -> dict[str, Any]:
    """Times and costs are those of one run: the mean over the seeds."""
    results, settings = [run.results for run in group.runs], group.runs[0].settings
    costs = [own["cost"] if price is None else price * own["machine_seconds"] / 3600 for own in results]
    fractions = [own for key, own in (group.values | settings).items() if key.endswith(".fraction")]
    return {
        "name": group.name,
        "folders": [run.folder.address for run in group.runs],
        "values": group.values,
        "seeds": len(group.runs),
        "parameters": results[0]["parameters"],
        "fraction": next(iter(fractions), None),
        "train_seconds": fmean(own["train"]["seconds"] for own in results),
        "wall_seconds": fmean(own["wall_seconds"] for own in results),
        "cost": None if None in costs else fmean(costs),
    }


def _shown_keys(groups: list[Group], split: str | None, metrics: Collection[str]) -> list[Key]:
    """By default each task's first metric, on the last split that all runs with that task have."""
    keys = list(dict.fromkeys(key for group in groups for key in group.keys))
    known = [*(key.metric for key in keys), "all"]
    for metric in (metric for metric in metrics if metric not in known):
        raise InputError(f"No run has the metric {metric!r}. {suggest(metric, known)}")
    shown: list[Key] = []
    for task in dict.fromkeys(key.task for key in keys):
        have = [one for group in groups if (one := {key.split for key in group.keys if key.task == task})]
        splits = [split] if split else [own for own in SPLITS if all(own in one for one in have)][-1:] or SPLITS
        for name in splits:
            own = [key for key in keys if key[:2] == (task, name)]
            firsts = {next((key for key in group.keys if key in own), None) for group in groups}
            shown += [key for key in own if ("all" in metrics or key.metric in metrics if metrics else key in firsts)]
    return shown


def _baselines(groups: list[Group], name: str) -> list[Group]:
    """By a run's name, by its folder or its sweep's, by a variant, or by KEY=VALUE."""
    key, _, value = name.partition("=")

    def is_named(group: Group) -> bool:
        is_folder = any(
            str(expand_user(name).resolve()) in (str(run.folder.path.resolve()), run.sweep) for run in group.runs
        )
        return is_folder or name.rstrip("/") in (
            group.name,
            *(own for run in group.runs for own in (run.name, run.folder.address)),
        )

    def has_value(group: Group) -> bool:
        own = group.runs[0].settings | group.values
        return group.values.get(VARIANT) == name or (bool(value) and value in (own.get(key), own.get(f"vars.{key}")))

    if found := list(filter(is_named, groups)) or list(filter(has_value, groups)):
        return found
    raise InputError(f"--baseline {name} is none of these runs. {suggest(name, [group.name for group in groups])}")


def _counterpart(group: Group, bases: list[Group], free: list[str]) -> Group | None:
    """Of several baselines, the one that agrees with `group` in all that they differ in, the keys `free` aside."""
    own, *theirs = (one.values or one.runs[0].settings for one in (group, *bases))
    keys = [key for key in (theirs[0] if theirs else ()) if len({other.get(key) for other in theirs}) > 1]
    keys = [key for key in keys if not any(covers(name, key) for name in free)]
    agreeing = (
        base
        for base, other in zip(bases, theirs, strict=True)
        if all(own.get(k) == other[k] for k in keys if k in other)
    )
    return next(agreeing, None)


def _their_key(key: Key, group: Group, base: Group) -> Key | None:
    """If each has one task, its name may differ. The examples are compared in any case."""
    ours, theirs = ({own.task for own in one.keys} for one in (group, base))
    key = key._replace(task=next(iter(theirs))) if len(ours) == len(theirs) == 1 else key
    return key if key in base.keys else None


def _best_of(groups: list[Group], names: list[str], free: list[str]) -> tuple[list[Group], list[dict[str, Any]]]:
    """Of the groups that differ in these keys alone, the best on validation. No test score has a say."""
    rivals: dict[str, list[Group]] = {}
    for group in groups:
        rivals.setdefault(group.runs[0].identity(without=free), []).append(group)
    if len(rivals) == len(groups):
        raise InputError(f"--best-of {', '.join(names)}: no two of these runs differ in that alone.")
    winners, choices = [], []
    for own in rivals.values():
        keys = _judged_by(own[0]) if len(own) > 1 else []
        for group, key in ((group, key) for group in own for key in keys):
            if key not in group.keys:
                raise InputError(f"--best-of chooses by validation, and {group.name} has no {key.task}/{key.metric}.")
            group.pairing(key, own[0], key)
        merits = [sum(group.mean(key) * (-1 if group.is_better_low(key) else 1) for key in keys) for group in own]
        winners.append(own[merits.index(max(merits))])
        if keys:
            by = ", ".join(f"{key.task}/{key.metric}" for key in keys)
            scores = {group.name: fmean(group.mean(key) for key in keys) for group in own}
            choices.append({"keys": names, "chosen": winners[-1].name, "by": by, "validation": scores})
    return winners, choices


def _known_key(name: str, groups: Iterable[Group]) -> str:
    swept = [key for group in groups for key in group.runs[0].values]
    keys = swept or [key for group in groups for key in group.runs[0].settings]
    if name == "seed":
        raise InputError("--best-of seed would report luck. Seeds are averaged.")
    spellings = (name, f"vars.{name}", name.removesuffix("s"), name.replace("epochs", "steps"))
    for own in (own for own in spellings if any(covers(own, key) for key in keys)):
        return own
    raise InputError(f"--best-of {name}: these runs have no such key. {suggest(name, keys)}")


def _with_what_follows(names: list[str], groups: list[Group]) -> list[str]:
    """A stored recipe has its epochs, and its shares of them, in steps. Those move with the length and the batch."""
    if not any(name.endswith(_LENGTHS) for name in names):
        return names
    keys = {key for group in groups if not group.runs[0].sweep for key in group.runs[0].settings}
    return [*names, *(key for key in keys if key.endswith((".steps", ".warmup", ".every")))]


def _judged_by(group: Group) -> list[Key]:
    """What the run selects its checkpoint by; or else each task's first metric."""
    run, keys = group.runs[0], [key for key in group.keys if key.split == "validation"]
    if not keys:
        raise InputError(f"--best-of chooses by validation score, and {group.name} has none.")
    selected = [
        key for key in keys if f"{key.task}/{key.metric}" == run.unseeded(run.settings.get("evaluate.select", ""))
    ]
    firsts = list({key.task: key for key in reversed(keys) if key.metric != "average"}.values())[::-1]
    return selected or [key for key in firsts if "objective" not in run.lines[key]["settings"]] or firsts
