"""Works out which steps of a run belong to each training phase."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from spanloom.training.settings import TrainSettings


class PhaseRange(NamedTuple):
    """The steps of a phase, and of its learning rate schedule, which may span several phases."""

    key: str  # the phase's section in the recipe, such as "train.1"
    first: int  # the number of steps before the phase
    last: int  # the number of steps by the end of the phase
    schedule_first: int
    schedule_last: int


def phase_ranges(phases: Sequence[TrainSettings]) -> list[PhaseRange]:
    bounds = [0, *accumulate(phase.steps or 0 for phase in phases)]
    restarts = [bounds[index] for index, phase in enumerate(phases) if "schedule" in (phase.restart or ())]
    ranges = []
    for index, (start, end) in enumerate(pairwise(bounds)):
        schedule_start = max((step for step in restarts if step <= start), default=0)
        schedule_end = min((step for step in restarts if step >= end), default=bounds[-1])
        ranges.append(PhaseRange(phase_key(index, len(phases)), start, end, schedule_start, schedule_end))
    return ranges


def phase_key(index: int, num_phases: int) -> str:
    return f"train.{index}" if num_phases > 1 else "train"
