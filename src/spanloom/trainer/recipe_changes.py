"""Decides which differences between a stored run and the recipe that resumes it are accepted."""

import json
import logging
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from spanloom.errors import InputError, suggest
from spanloom.planning.phase_keys import phase_boundaries, phase_of, renumber_phase_keys
from spanloom.planning.plan import Plan
from spanloom.recipe.document import Keys
from spanloom.recipe.keys import default_value, find_key
from spanloom.runs.folder import RunRecord
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import find_model
from spanloom.tasks.mixtures import expand_mixture
from spanloom.tasks.token_cache import TokenizedSplit

log = logging.getLogger(__name__)


class _Change(NamedTuple):
    key: str
    old: Any
    new: Any
    is_data: bool = False  # The values are fingerprints of a task's training rows.

    def __str__(self) -> str:
        if self.is_data:
            return f"{self.key} holds other rows"
        return f"{self.key} was {_format_value(self.old)} and is now {_format_value(self.new)}"


def deciding_settings(plan: Plan) -> dict[str, Any]:
    """Return the settings that determine the trained weights, by dotted key."""
    return {".".join(keys): value for keys, value in _deciding_values(plan)}


def _deciding_values(plan: Plan) -> Iterator[tuple[Keys, Any]]:
    """Yield each key that is compared on resume, with its value. Only the trained tasks and mixtures count."""
    recipe = plan.recipe
    written = recipe.as_written()
    used = [member for phase in recipe.train for member in expand_mixture(phase.task or "", recipe.mixtures)]
    written["tasks"] = {name: written["tasks"][name] for name in plan.sizes}
    written["mixtures"] = {name: written["mixtures"][name] for name in used if name in recipe.mixtures}
    return _flatten(written, ())


def _with_new_defaults(stored: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Add the defaults of the keys that a run's record lacks because a later version of Spanloom introduced them."""
    defaults = {}
    for keys, _ in _deciding_values(plan):
        key = ".".join(keys)
        # A task, mixture, phase or stage that the run never had gets no defaults.
        item = re.match(r"(tasks|mixtures)\.[^.]+\.|.*\.\d+\.", key)
        if not item or any(other.startswith(item[0]) for other in stored):
            defaults[key] = default_value(plan.recipe, keys)
    return defaults | stored


def review_changes(plan: Plan, record: RunRecord, step: int, allowed: Collection[str]) -> list[dict[str, Any]]:
    """Return the changes that take effect after `step`, for run.json. Refuse any that needs a missing permission."""
    before = _with_new_defaults(renumber_phase_keys(record.settings, len(plan.phase_ranges)), plan)
    after = deciding_settings(plan)
    known = [*after, *record.settings, *plan.fingerprints]
    for name in allowed:
        if not any(_covers(name, key) for key in known):  # It is probably misspelled.
            hint = suggest(name, known, None)
            raise InputError(f"--allow-change {name}: no such key affects this run's weights. {hint}")

    changes = _find_changes(plan, record, before, after)
    if fixed := [change for change in changes if find_key(change.key.split(".")).resume == "fixed"]:
        raise InputError(f"This run's model can't be replaced: {_join(fixed)}. Start another run with a new --out.")
    current_phase = _check_phases(plan, step, changes, before, after)
    # Two kinds of change need no permission: any change to a phase that has not begun, and more steps.
    immediate = [change for change in changes if (phase_of(change.key) or 0) <= current_phase]
    step_keys = [f"{phase.key}.steps" for phase in plan.phase_ranges]
    restricted = [change for change in immediate if not (change.key in step_keys and change.new > change.old)]
    if refused := [change for change in restricted if not any(_covers(name, change.key) for name in allowed)]:
        flags = " ".join(f"--allow-change {change.key}" for change in refused)
        raise InputError(
            f"This run has other settings: {_join(refused)}. Change that back, start another run with a new "
            f"--out, or resume from step {step} with {flags}.{_encoding_hint(plan, record, refused)}"
        )
    if plan.steps == step and (too_late := [change for change in immediate if change.key != step_keys[-1]]):
        raise InputError(f"No step is left for this to act on: {_join(too_late)}. Raise {step_keys[-1]} as well.")
    if immediate:
        log.info("From step %d on: %s.", step, _join(immediate))
    if len(immediate) < len(changes):
        log.info("The phases that are still to come have changed.")
    return [{"step": step, "key": change.key, "from": change.old, "to": change.new} for change in changes]


def _find_changes(plan: Plan, record: RunRecord, before: dict[str, Any], after: dict[str, Any]) -> list[_Change]:
    """Return the settings that differ, and the tasks whose training rows differ."""
    changes = {
        key: _Change(key, before.get(key), after.get(key))
        for key in after | before
        if before.get(key) != after.get(key)
        and _is_comparable(key, before, after)
        and not _was_moved(key, after, record, plan)
    }
    for key, fingerprint in plan.fingerprints.items():
        if record.fingerprints.get(key, fingerprint) != fingerprint:
            task, _, split = key.rpartition(".")
            if split != "train":
                log.warning("%s: the data has changed, so it is scored again.", key)
            # A changed template or filter gives other examples from the same files, and is already listed.
            elif _has_other_files(task, plan, record) or not any(other.startswith(f"{task}.") for other in changes):
                changes[key] = _Change(key, record.fingerprints[key], fingerprint, is_data=True)
    return list(changes.values())


def _check_phases(plan: Plan, step: int, changes: list[_Change], before: dict[str, Any], after: dict[str, Any]) -> int:
    """Refuse changes to a finished phase, and any that move `step` to another phase. Return the phase of `step`."""
    old_ends = phase_boundaries(before)[1:]
    current_phase = sum(end < step for end in old_ends)
    for index, phase in enumerate(plan.phase_ranges[: current_phase + 1]):
        key = f"{phase.key}.steps"
        is_over = index < current_phase
        conflicts = phase.last != old_ends[index] if is_over else phase.last < step
        if conflicts:
            raise InputError(
                f"{key} is {after[key]}, but the run has already reached step {step}. Set {key}={before[key]}, or "
                "name the run's folder in place of the recipe and leave the key out."
            )
        if is_over and (too_late := [change for change in changes if phase_of(change.key) == index]):
            raise InputError(f"That phase is over, so no step is left for this to act on: {_join(too_late)}.")
    if plan.steps < step:
        raise InputError(f"The recipe ends at step {plan.steps}, but the run has already reached step {step}.")
    return current_phase


def _encoding_hint(plan: Plan, record: RunRecord, refused: list[_Change]) -> str:
    """Version 0.1.0 read files that are not UTF-8 as Windows-1252. Later versions detect the encoding."""
    splits = {f"tasks.{name}.train": task.splits.get("train") for name, task in plan.tasks.items()}
    changed = [splits.get(change.key) for change in refused]
    is_detected = any(isinstance(data, TokenizedSplit) and data.split.is_legacy_encoding for data in changed)
    if record.versions.get("spanloom") != "0.1.0" or not is_detected:
        return ""
    return (
        " A file that is not UTF-8 may now be decoded differently than when the run began. "
        "To read it as Spanloom 0.1.0 did, set `format: {encoding: cp1252}` in its task."
    )


def _format_value(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _join(changes: list[_Change]) -> str:
    return "; ".join(map(str, changes))


def _has_other_files(task: str, plan: Plan, record: RunRecord) -> bool:
    key = f"files of {task}"
    return key in plan.file_fingerprints and record.fingerprints.get(key) != plan.file_fingerprints[key]


def _flatten(value: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    key = find_key(keys)
    is_data_file = key.path == "data" and not isinstance(value, float)  # Its rows are compared by fingerprint.
    if key.resume in ("free", "separate") or is_data_file:
        return
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {str(index): item for index, item in enumerate(value)}
    if isinstance(value, dict) and not key.is_mapping:
        for name, item in value.items():
            yield from _flatten(item, (*keys, name))
    else:
        yield keys, value


def _covers(allowed: str, key: str) -> bool:
    """Return whether `--allow-change ALLOWED` names `key`, its section, or its alternative (as epochs is to steps)."""
    parts = allowed.split(".")
    names = [allowed, *(".".join([*parts[:-1], other]) for other in find_key(parts).replaces)]
    return any(key == name or key.startswith(f"{name}.") for name in names)


def _is_comparable(key: str, before: dict[str, Any], after: dict[str, Any]) -> bool:
    """Return False for the keys of an added or removed task or mixture. The key that refers to it is listed instead."""
    if not key.startswith(("tasks.", "mixtures.")):
        return True
    prefix = ".".join(key.split(".")[:2]) + "."
    return all(any(other.startswith(prefix) for other in settings) for settings in (before, after))


def _was_moved(key: str, after: dict[str, Any], record: RunRecord, plan: Plan) -> bool:
    """Return whether `key` names the same model or tokenizer as before, at another path."""
    if key not in ("model.from", "model.tokenizer") or key not in after:
        return False
    try:
        if key == "model.from":
            return find_model(after[key]).fingerprint == record.fingerprints.get(key)
        found = find_tokenizer(after[key])
        # Release 0.1.0 wrote the same pipeline in other bytes, and so stored another fingerprint.
        return found.fingerprint == record.fingerprints.get(key) or found.is_equivalent_to(plan.initial_model.tokenizer)
    except InputError:
        return False
