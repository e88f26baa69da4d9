"""The `plan` command, which prints estimates of a recipe's memory, disk, time and cost."""

from collections import defaultdict
from typing import Annotated, Any

from typer import Option

import spanloom
from spanloom.cli.options import AsJson, Only, Overrides, RecipeName
from spanloom.cli.output import escape_controls, format_table, print_json
from spanloom.cli.terminal import terminal
from spanloom.units import format_count, format_duration, format_gigabytes

Estimate = dict[str, Any]  # Its "basis" maps each figure to a pair: how it was obtained, and from what.


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    on: Annotated[str | None, Option(metavar="HARDWARE", help="E.g. 8xH100 or v3-8. Default: this machine.")] = None,
    no_measure: Annotated[bool, Option("--no-measure", help="Don't time any steps, e.g. on a login node.")] = False,
    utilization: Annotated[
        str | None, Option(metavar="FRACTION|RUN", help="The assumed fraction of peak FLOP/s, or that of a past run.")
    ] = None,
    accelerators: Annotated[str | None, Option(metavar="FILE", help="Custom peak FLOP/s, memory and prices.")] = None,
    only: Only = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a recipe's memory, disk, time and cost. This also checks it and downloads its model and data."""
    keywords: dict[str, Any] = {"on": on, "utilization": utilization, "accelerators": accelerators, "only": only or []}
    estimate = spanloom.plan(recipe, overrides or [], measure=not no_measure, progress=terminal, **keywords)
    if as_json:
        return print_json(estimate)
    members = estimate.get("members", [])  # Only a sweep has members.
    print(_sweep_table(members) if members else _run_table(estimate))
    print(f"\nTotal: {format_time_and_cost(estimate)}, excluding startup and saving.")
    notes = _method_notes(members) + [note for run in members or [estimate] for note in _hardware_notes(run)]
    print(escape_controls("\n".join(dict.fromkeys(notes))))


def format_time_and_cost(estimate: Estimate) -> str:
    cost = "" if estimate["cost"] is None else f", costing {estimate['cost']:,.2f}"
    return format_duration(estimate["seconds"]) + cost


def _run_table(estimate: Estimate) -> str:
    train = estimate["train"]
    rows = [("parameters", f"{estimate['parameters']:,}", "parameters")]  # a label, a figure and its key in "basis"
    if train["steps"]:
        work = f"{train['steps']:,} steps, {format_count(train['tokens'])} tokens, {train['flops']:.2e} FLOPs"
        rows += [("work", work, "train.flops"), ("training", format_time_and_cost(train), "train.seconds")]
    for split in ("validation", "test"):
        if rounds := estimate[split]["times"]:
            suffix = f" for {rounds:,} rounds" if rounds > 1 else ""
            rows.append((split, format_time_and_cost(estimate[split]) + suffix, f"{split}.seconds"))
    if folds := estimate.get("folds"):
        rows.append(("folds", f"{format_time_and_cost(folds)} for {folds['times']:,} runs", "folds.seconds"))
    needed, available = (format_gigabytes(estimate["memory"][key]) for key in ("bytes", "available"))
    rows.append(("memory", f"{needed} of {available}", "memory.bytes"))
    if train["steps"]:
        rows.append(("disk", format_gigabytes(estimate["disk"]["bytes"]), "disk.bytes"))
    return format_table([[label, text, ", ".join(filter(None, estimate["basis"][key]))] for label, text, key in rows])


def _sweep_table(members: list[Estimate]) -> str:
    """Format one row per member. The increases in size and time are relative to the previous row."""
    rows = []
    for previous, member in zip([None, *members], members, strict=False):
        trains = member["train"]["steps"] > 0
        stages = ["train"] if trains else ["validation", "test"]
        seconds = sum(member[stage]["seconds"] for stage in stages)
        previous_seconds = sum(previous[stage]["seconds"] for stage in stages) if previous else 0
        row = {
            "run": member["name"],
            "parameters": f"{member['parameters']:,}",
            "size increase": f"{member['parameters'] / previous['parameters']:.2f}x" if previous else "",
            "training": format_duration(seconds) if trains else "",
            "evaluation": format_duration(member["validation"]["seconds"] + member["test"]["seconds"]),
            "folds": format_duration(member["folds"]["seconds"]) if "folds" in member else "",
            "time increase": f"{seconds / previous_seconds:.2f}x" if previous_seconds else "",
            "cost": "" if member["cost"] is None else f"{member['cost']:,.2f}",
            "memory": format_gigabytes(member["memory"]["bytes"]) + ("" if member["memory"]["fits"] else ": too much"),
            "time is": member["basis"][f"{stages[0]}.seconds"][0],
            "memory is": member["basis"]["memory.bytes"][0],
        }
        rows.append(row)
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    alignments = "<".ljust(len(header) - 2, ">")
    return format_table([header, *([row[column] for column in header] for row in rows)], alignments)


def _method_notes(members: list[Estimate]) -> list[str]:
    """Say how the training times of a sweep's members were estimated, with one note per method."""
    members_by_method = defaultdict(list)
    for member in members:
        members_by_method[member["basis"]["train.seconds"][1]].append(member["name"])
    return [
        f"{', '.join(names[:4])}{', …' if len(names) > 4 else ''}: {method}."
        for method, names in members_by_method.items()
    ]


def _hardware_notes(estimate: Estimate) -> list[str]:
    hardware = estimate["hardware"]
    memory = estimate["memory"]
    name = estimate.get("name", "The model")
    devices = f" ({hardware['devices']} devices)" if hardware["devices"] > 1 else ""
    price = hardware["price_per_hour"]
    price_text = "Set hardware.price_per_hour for the cost" if price is None else f"{price:,.2f} an hour"
    notes = [f"On {hardware['name']}{devices}, in {hardware['precision']}. {price_text}."]
    if "source" in hardware:
        notes.append(f"Source of the hardware figures: {hardware['source']} ({hardware.get('date') or 'no date'}).")
    memory_savers = {"shard": "sharded", "activation_checkpointing": "recomputed in the backward pass"}
    if not memory["fits"]:
        notes.append(f"{name} won't fit. {memory['advice']}")
    elif used := [text for key, text in memory_savers.items() if memory.get(key)]:
        notes.append(f"{name} is {' and '.join(used)}.")
    return notes
