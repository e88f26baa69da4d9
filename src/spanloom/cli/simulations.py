"""The `simulate` command."""

from typing import Annotated, Any

from typer import Argument, Option

import spanloom
from spanloom.cli.options import AsJson, Overrides
from spanloom.cli.output import format_table, print_json_or_text
from spanloom.cli.terminal import terminal
from spanloom.reports.tables import format_interval
from spanloom.units import format_score


def simulate(
    run: Annotated[str | None, Argument(metavar="RUN", help="A run whose model explains its predictions.")] = None,
    overrides: Overrides = None,
    out: Annotated[str | None, Option(metavar="DIR", help="The folder for the simulator and the results.")] = None,
    from_file: Annotated[
        str | None, Option("--from", metavar="FILE", help="Score a table of prediction, xe, x and e instead.")
    ] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="The task, if several have explanations.")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Use a fixed sample of N rows of each split.")] = None,
    shuffle: Annotated[bool, Option("--shuffle", help="A control: shuffle the explanations among the rows.")] = False,
    allow_change: Annotated[
        list[str] | None, Option(metavar="KEY", help="Resume the simulator although this key changed.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure how much a run's explanations help a simulator guess its predictions. Overrides are the simulator's."""
    options: dict[str, Any] = {"task": task, "limit": limit, "shuffle": shuffle, "allow_change": allow_change or []}
    results = spanloom.simulate(run, overrides or [], out=out, from_file=from_file, progress=terminal, **options)
    rows = [["task", "split", "rows", "LAS", "95% interval", "leaking", "not leaking"]]
    for score in results["scores"]:
        parts = [("all", score)]
        parts += [(f"{score['settings']['labels_by']} {part['label']}", part) for part in score["labels"]]
        for name, part in parts:
            value = "none" if part["value"] is None else format_score(part["value"])
            sizes = [f"{part['leaking']:,}", f"{part['not_leaking']:,}"]
            rows.append([score["task"], score["split"], name, value, format_interval(part), *sizes])
    print_json_or_text(as_json, results, format_table(rows, "<<<>>>>"))
