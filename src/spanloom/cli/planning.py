"""`plan`."""

from typing import Annotated, Any

import typer

from spanloom.cli.output import AsJson, harmless, print_json, print_table
from spanloom.cli.terminal import terminal
from spanloom.units import count, duration, gigabytes

Only = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Of a sweep, the members whose names match. Repeat it.")
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in train.steps=50.")]
RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or a shipped recipe.")]


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    on: Annotated[str | None, typer.Option(metavar="HARDWARE", help="Such as 8xH100 or v3-8. Default: here.")] = None,
    no_measure: Annotated[bool, typer.Option("--no-measure", help="Time nothing, as on a login node.")] = False,
    utilization: Annotated[
        str | None, typer.Option(metavar="SHARE|RUN", help="Of the peak; or that of an earlier run.")
    ] = None,
    accelerators: Annotated[str | None, typer.Option(metavar="FILE", help="Your own peaks, memory and prices.")] = None,
    only: Only = None,
    as_json: AsJson = False,
) -> None:
    """Check a recipe, fetch what it names, and estimate memory, disk, hours and cost."""
    from spanloom.api.plan import plan

    estimate = plan(
        recipe,
        overrides or [],
        on=on,
        measure=not no_measure,
        utilization=utilization,
        accelerators=accelerators,
        only=only or [],
        progress=terminal,
    )
    if as_json:
        print_json(estimate)
    elif "members" in estimate:
        _print_members(estimate)
    else:
        _print_one(estimate)


def time_and_cost(figures: dict[str, Any]) -> str:
    return duration(figures["seconds"]) + ("" if figures["cost"] is None else f", costing {figures['cost']:,.2f}")


def _print_one(estimate: dict[str, Any]) -> None:
    train, memory = estimate["train"], estimate["memory"]
    work = f"{train['steps']:,} steps, {count(train['tokens'])} tokens, {train['flops']:.2e} FLOPs"
    rows = [("parameters", f"{estimate['parameters']:,}", "parameters")]
    rows += [("work", work, "train.flops"), ("training", time_and_cost(train), "train.seconds")] * bool(train["steps"])
    for split in (split for split in ("validation", "test") if estimate[split]["times"]):
        times = f" for {estimate[split]['times']:,} rounds" * (estimate[split]["times"] > 1)
        rows.append((split, time_and_cost(estimate[split]) + times, f"{split}.seconds"))
    rows.append(("memory", f"{gigabytes(memory['bytes'])} of {gigabytes(memory['available'])}", "memory.bytes"))
    rows += [("disk", gigabytes(estimate["disk"]["bytes"]), "disk.bytes")] * bool(train["steps"])
    print_table([[name, figure, ", ".join(filter(None, estimate["basis"][key]))] for name, figure, key in rows])
    print(f"\nIn all {time_and_cost(estimate)}, without starting and saving.")
    _print_hardware([estimate])


def _print_members(estimate: dict[str, Any]) -> None:
    """An increase is over the row above."""
    members, rows = estimate["members"], []
    for above, own in zip([None, *members], members, strict=False):
        stage = "train" if own["train"]["steps"] else "validation"
        stages = ["train"] if stage == "train" else ["validation", "test"]
        seconds, before = (sum(one[name]["seconds"] for name in stages) if one else 0 for one in (own, above))
        rows.append(
            {
                "run": own["name"],
                "parameters": f"{own['parameters']:,}",
                "size increase": f"{own['parameters'] / above['parameters']:.2f}x" if above else "",
                "training": duration(own["train"]["seconds"]) * (stage == "train"),
                "evaluation": duration(own["validation"]["seconds"] + own["test"]["seconds"]),
                "time increase": f"{seconds / before:.2f}x" if before else "",
                "cost": "" if own["cost"] is None else f"{own['cost']:,.2f}",
                "memory": gigabytes(own["memory"]["bytes"]) + ("" if own["memory"]["fits"] else ": too much"),
                "time is": own["basis"][f"{stage}.seconds"][0],
                "memory is": own["basis"]["memory.bytes"][0],
            }
        )
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    print_table([header, *([row[name] for name in header] for row in rows)], "<".ljust(len(header) - 2, ">"))
    print(f"\nIn all {time_and_cost(estimate)}, without starting and saving.")
    methods: dict[str, list[str]] = {}
    for own in members:
        methods.setdefault(own["basis"]["train.seconds"][1], []).append(own["name"])
    for method, names in methods.items():
        print(harmless(f"{', '.join(names[:4])}{', …' * (len(names) > 4)}: {method}."))
    _print_hardware(members)


def _print_hardware(estimates: list[dict[str, Any]]) -> None:
    notes = []
    for own in estimates:
        hardware, memory, name = own["hardware"], own["memory"], own.get("name", "The model")
        price, devices = hardware["price_per_hour"], hardware["devices"]
        rate = "Set hardware.price_per_hour for the cost" if price is None else f"{price:,.2f} an hour"
        notes.append(
            f"On {hardware['name']}{f' ({devices} devices)' * (devices > 1)}, in {hardware['precision']}. {rate}."
        )
        notes += [f"The table's source: {hardware.get('source')} ({hardware.get('date') or 'no date'})."] * (
            "source" in hardware
        )
        ways = ["sharded"] * memory.get("shard", 0) + ["recomputed in the backward pass"] * memory.get(
            "activation_checkpointing", 0
        )
        if not memory["fits"]:
            notes.append(f"{name} won't fit. {memory['advice']}")
        elif ways:
            notes.append(f"{name} is {' and '.join(ways)}.")
    print(harmless("\n".join(dict.fromkeys(notes))))
