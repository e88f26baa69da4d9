"""The keys of a run's phases, as run.json records them: `train.KEY` for one phase, and `train.N.KEY` for several."""

import re
from collections.abc import Mapping
from itertools import count
from typing import Any

from spanloom.training.phases import phase_key

_KEY = re.compile(r"train\.(?:(\d+)\.)?(.+)")


def phase_of(key: str) -> int | None:
    return int(parts[1] or 0) if (parts := _KEY.fullmatch(key)) else None


def renumber_phase_keys(settings: Mapping[str, Any], phases: int) -> dict[str, Any]:
    """For a recipe that now has so many `phases`."""

    def renamed(key: str) -> str:
        parts = _KEY.fullmatch(key)
        return f"{phase_key(0, phases)}.{parts[2]}" if parts and not phase_of(key) else key

    return {renamed(key): value for key, value in settings.items()}


def phase_ends(settings: Mapping[str, Any]) -> list[int]:
    """0, and then the last step of each phase."""
    ends = [0]
    for index in count():
        if not (steps := settings.get(f"train.{index}.steps") or (not index and settings.get("train.steps"))):
            break
        ends.append(ends[-1] + steps)
    return ends


def started_phase_keys(settings: Mapping[str, Any], step: int) -> dict[str, Any]:
    ends = phase_ends(settings)
    return {
        key: own for key, own in settings.items() if (at := phase_of(key)) is not None and (not at or ends[at] < step)
    }
