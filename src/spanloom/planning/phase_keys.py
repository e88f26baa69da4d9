"""Reads the phases' settings in run.json, whose keys are `train.KEY` for one phase and `train.N.KEY` for several."""

import re
from collections.abc import Mapping
from typing import Any

from spanloom.training.phases import phase_key

_PREFIX = re.compile(r"^train\.(?:(\d+)\.)?")


def phase_of(key: str) -> int | None:
    """Return the index of the phase that `key` belongs to, or None if it is not under `train`."""
    match = _PREFIX.match(key)
    return int(match[1] or 0) if match else None


def renumber_phase_keys(settings: Mapping[str, Any], num_phases: int) -> dict[str, Any]:
    """Spell the first phase's keys as a recipe with `num_phases` phases does."""
    prefix = f"{phase_key(0, num_phases)}."
    return {_PREFIX.sub(prefix, key) if phase_of(key) == 0 else key: value for key, value in settings.items()}


def phase_boundaries(settings: Mapping[str, Any]) -> list[int]:
    """Return 0, followed by the last step of each phase."""
    boundaries = [0]
    steps = settings.get("train.0.steps") or settings.get("train.steps")
    while steps:
        boundaries.append(boundaries[-1] + steps)
        steps = settings.get(f"train.{len(boundaries) - 1}.steps")
    return boundaries


def started_phase_keys(settings: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Return the settings of the first phase, and of each later one that has started by `step`."""
    started = [index for index, start in enumerate(phase_boundaries(settings)) if index == 0 or start < step]
    return {key: value for key, value in settings.items() if phase_of(key) in started}
