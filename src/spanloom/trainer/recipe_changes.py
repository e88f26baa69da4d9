"""What may differ between a run and the recipe that resumes it."""

import json
import logging
from collections.abc import Collection, Iterator
from typing import Any

from spanloom.errors import InputError, suggest
from spanloom.models.configs import DROPOUT_KEYS
from spanloom.planning.phase_keys import in_todays_terms, phase_ends, phase_of
from spanloom.planning.plan import Plan
from spanloom.runs.folder import RunRecord
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import find_model
from spanloom.tasks.mixtures import members
from spanloom.tasks.settings import SPLITS
from spanloom.training.settings import ALTERNATIVES

log = logging.getLogger(__name__)

# Keys of a task that don't decide the weights, or only through the rows, which have their fingerprint.
_FREE_IN_A_TASK = ("metrics", "allow_unknown", "format", "scoring", "explains", "references", "splits", "corpus")
_WHOLE_VALUES = ("labels", "where", "rates")  # mappings of the user's own keys
_DROPOUT = [f"model.{key}" for key in DROPOUT_KEYS]
_SAME_KEY = {a: b for pair in ALTERNATIVES for a, b in (pair, pair[::-1])}


def deciding_settings(plan: Plan) -> dict[str, Any]:
    """The dotted keys that decide the weights, with their values."""
    recipe, written = plan.recipe, plan.recipe.as_written()
    used = [member for phase in recipe.train for member in members(phase.task or "", recipe.mixtures)]
    tasks = {
        name: {
            key: value
            for key, value in written["tasks"][name].items()
            if key not in _FREE_IN_A_TASK and not (key in SPLITS and not isinstance(value, float))
        }
        for name in plan.sizes
    }
    mixtures = {
        name: {key: value for key, value in written["mixtures"][name].items() if key != "average"}
        for name in used
        if name in recipe.mixtures
    }
    sections = {
        "model": written["model"],
        "tokenizer": written.get("tokenizer", {}),
        "seed": recipe.seed,
        "tasks": tasks,
        "mixtures": mixtures,
    }
    return dict(_flattened(sections | {"train": written["train"]}, ()))


def check_allowed_keys(allowed: Collection[str], plan: Plan, record: RunRecord) -> None:
    """A misspelt --allow-change is a mistake, not a permission."""
    known = [*deciding_settings(plan), *record.settings, *plan.fingerprints]
    for given in allowed:
        if not any(_covers(given, key) for key in known):
            raise InputError(f"--allow-change {given}: no such key decides this run's weights. {suggest(given, known)}")


def review_changes(plan: Plan, record: RunRecord, step: int, allowed: Collection[str]) -> list[dict[str, Any]]:
    """The changes that take effect after `step`, for the record. Any that is neither free nor allowed is refused."""
    before, after = in_todays_terms(record.settings, len(plan.phase_ranges)), deciding_settings(plan)
    changed = {
        key: (before.get(key), after.get(key))
        for key in dict.fromkeys([*after, *before])
        if before.get(key) != after.get(key) and _in_both(key, before, after) and not _only_moved(key, after, record)
    }
    for key, fingerprint in plan.fingerprints.items():
        if record.fingerprints.get(key, fingerprint) != fingerprint:
            task, _, split = key.rpartition(".")
            if split != "train":
                log.warning("%s: the data is not what it was, so it is scored anew.", key)
            # Another template or filter gives other examples by itself, and has been named already.
            elif _has_other_files(task, plan, record) or not any(other.startswith(f"{task}.") for other in changed):
                changed[key] = (record.fingerprints[key], fingerprint)

    def listed(keys: list[str]) -> str:
        return "; ".join(
            f"{key} holds other rows"
            if key in plan.fingerprints and isinstance(changed[key][0], str)
            else f"{key} was {_shown(changed[key][0])} and is now {_shown(changed[key][1])}"
            for key in keys
        )

    if fixed := [key for key in changed if key.startswith(("model.", "tokenizer.")) and key not in _DROPOUT]:
        raise InputError(f"This run's model can't be exchanged: {listed(fixed)}. Start another run with a new --out.")
    # The steps that have been taken stay in their phases. A phase that has not begun decides no weights yet.
    ends, grown = phase_ends(before), list[str]()
    current = sum(end < step for end in ends[1:])
    for index, extent in enumerate(plan.phase_ranges[: current + 1]):
        key, is_past = f"{extent.key}.steps", index < current
        if extent.last != ends[index + 1] if is_past else extent.last < step:
            raise InputError(
                f"{key} is {after[key]}, but the run has already reached step {step}. Set {key}={before[key]}, or "
                "name the run's folder in place of the recipe and leave the key out."
            )
        grown += [key] * (after[key] > before[key])
        if is_past and (idle := [own for own in changed if phase_of(own) == index]):
            raise InputError(f"That phase is over, so no step is left for this to act on: {listed(idle)}.")
    if plan.steps < step:
        raise InputError(f"The recipe ends at step {plan.steps}, but the run has already reached step {step}.")
    ahead = [key for key in changed if (phase_of(key) or 0) > current]
    grown += ahead
    if refused := [key for key in changed if key not in grown and not any(_covers(name, key) for name in allowed)]:
        flags = " ".join(f"--allow-change {key}" for key in refused)
        raise InputError(
            f"This run has other settings: {listed(refused)}. Change that back, start another run with a new "
            f"--out, or go on from step {step} with {flags}."
        )
    length = f"{plan.phase_ranges[-1].key}.steps"
    if plan.steps == step and (idle := [key for key in changed if key not in (length, *ahead)]):
        raise InputError(f"No step is left for this to act on: {listed(idle)}. Raise {length} as well.")
    if now := [key for key in changed if key not in ahead]:
        log.info("From step %d on: %s.", step, listed(now))
    if ahead:
        log.info("The phases that are still to come have changed.")
    return [{"step": step, "key": key, "from": old, "to": new} for key, (old, new) in changed.items()]


def _has_other_files(task: str, plan: Plan, record: RunRecord) -> bool:
    return any(record.fingerprints.get(key) != own for key, own in plan.contents.items() if key == f"files of {task}")


def _flattened(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {str(index): item for index, item in enumerate(value)}
    if isinstance(value, dict) and not (len(keys) == 3 and keys[2] in _WHOLE_VALUES):
        for key, inner in value.items():
            yield from _flattened(inner, (*keys, key))
    else:
        yield ".".join(keys), value


def _covers(given: str, key: str) -> bool:
    section, _, last = given.rpartition(".")
    names = [given, f"{section}.{_SAME_KEY[last]}"] if section.startswith("train") and last in _SAME_KEY else [given]
    return any(key == name or key.startswith(f"{name}.") for name in names)


def _in_both(key: str, before: dict[str, Any], after: dict[str, Any]) -> bool:
    """False for the keys of a task or mixture that came or went, since the key that names it has changed too."""
    if not key.startswith(("tasks.", "mixtures.")):
        return True
    owner = ".".join(key.split(".")[:2]) + "."
    return all(any(other.startswith(owner) for other in settings) for settings in (before, after))


def _only_moved(key: str, after: dict[str, Any], record: RunRecord) -> bool:
    if key not in ("model.from", "model.tokenizer") or key not in after:
        return False
    try:
        found = find_model(after[key]) if key == "model.from" else find_tokenizer(after[key])
        return found.fingerprint == record.fingerprints.get(key)
    except InputError:
        return False


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
