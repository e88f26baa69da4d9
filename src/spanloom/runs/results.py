"""Builds the content of results.json, which both `run` and `eval` write."""

from typing import Any, NamedTuple

from spanloom.runs.position import Position

Results = dict[str, Any]


class ResourceUsage(NamedTuple):
    wall_seconds: float
    machine_seconds: float  # the billed time, which is lower when the members of a sweep share a machine


def results(
    best_step: int | None,
    parameters: int,
    spent: ResourceUsage,
    price_per_hour: float | None,
    scores: list[dict[str, Any]],
    trained: Position,
    devices: int,
) -> Results:
    return {
        "best_step": best_step,
        "parameters": parameters,
        "devices": devices,
        "wall_seconds": round(spent.wall_seconds, 3),
        "machine_seconds": round(spent.machine_seconds, 3),
        "cost": None if price_per_hour is None else round(price_per_hour * spent.machine_seconds / 3600, 6),
        "scores": scores,
        "train": {"steps": trained.step, "tokens": trained.tokens, "seconds": round(trained.seconds, 3)},
    }
