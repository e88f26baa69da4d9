"""Builds the content of results.json, which both `run` and `eval` write."""

from typing import Any, NamedTuple

from spanloom.runs.position import Position

Results = dict[str, Any]


class ResourceUsage(NamedTuple):
    wall_seconds: float
    machine_seconds: float  # the billed time, which is lower when the members of a sweep share a machine


def build_results(
    best_step: int | None,
    parameters: int,
    usage: ResourceUsage,
    price_per_hour: float | None,
    scores: list[dict[str, Any]],
    position: Position,
    devices: int,
) -> Results:
    return {
        "best_step": best_step,
        "parameters": parameters,
        "devices": devices,
        "wall_seconds": round(usage.wall_seconds, 3),
        "machine_seconds": round(usage.machine_seconds, 3),
        "cost": None if price_per_hour is None else round(price_per_hour * usage.machine_seconds / 3600, 6),
        "scores": scores,
        "train": {"steps": position.step, "tokens": position.tokens, "seconds": round(position.seconds, 3)},
    }
