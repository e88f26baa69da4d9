"""Where each phase of a run lies among its steps."""

from collections.abc import Sequence
from typing import NamedTuple

from spanloom.training.settings import TrainSettings


class PhaseRange(NamedTuple):
    key: str  # of its section in the recipe
    first: int  # the steps before it
    last: int
    schedule_first: int  # the steps before its schedule began
    schedule_last: int  # of the last phase that goes on with that schedule


def phase_ranges(phases: Sequence[TrainSettings]) -> list[PhaseRange]:
    bounds = [sum(phase.steps or 0 for phase in phases[:index]) for index in range(len(phases) + 1)]
    restarts = [0, *(bounds[at] for at, phase in enumerate(phases) if "schedule" in (phase.restart or ())), bounds[-1]]
    return [
        PhaseRange(
            phase_key(index, len(phases)),
            bounds[index],
            bounds[index + 1],
            max(step for step in restarts if step <= bounds[index]),
            min(step for step in restarts if step >= bounds[index + 1]),
        )
        for index in range(len(phases))
    ]


def phase_key(index: int, count: int) -> str:
    return f"train.{index}" if count > 1 else "train"
