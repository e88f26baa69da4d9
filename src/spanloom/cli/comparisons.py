"""The `compare` and `report` commands."""

from typing import Annotated, Any

from typer import Argument, Option

import spanloom
from spanloom.cli.options import AsJson
from spanloom.cli.output import escape_controls, format_table, print_json, print_json_or_text, print_table
from spanloom.cli.terminal import terminal
from spanloom.reports.tables import comparison_table, model_table


def compare(
    runs: Annotated[list[str], Argument(metavar="RUN", help="Folders or URLs of runs, evaluations or sweeps.")],
    baseline: Annotated[
        str | None, Option(metavar="RUN", help="Test the differences from this run, sweep variant or KEY=VALUE.")
    ] = None,
    best_of: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="Of runs that differ only in KEY, keep the best on folds or validation."),
    ] = None,
    split: Annotated[
        str | None, Option(metavar="validation|folds|test", help="Default: the last of these that all runs have.")
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(metavar="NAME|all", help="A metric to show. Repeatable. Default: the first of each task."),
    ] = None,
    price_per_hour: Annotated[float | None, Option(metavar="PRICE", help="Overrides the recipes' prices.")] = None,
    output_format: Annotated[
        str, Option("--format", metavar="NAME", help="What to print: table, markdown, csv, latex, json or html.")
    ] = "table",
    out: Annotated[
        str | None, Option(metavar="FILE|DIR", help="Also write a .html, .md, .csv, .tex or .json file, or all to DIR.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare runs by score, time and cost. Runs that differ only in their seed are averaged."""
    from spanloom.reports.formats import format_comparison

    keywords: dict[str, Any] = {"best_of": best_of or (), "metrics": metric or (), "price_per_hour": price_per_hour}
    comparison = spanloom.compare(runs, baseline=baseline, split=split, out=out, **keywords)
    if as_json:
        print_json(comparison)
    elif output_format == "table":
        _print_comparison(comparison)
    else:
        print(escape_controls(format_comparison(comparison, output_format)))
    if out:
        terminal.print(f"Wrote {out}")


def report(
    run: Annotated[str, Argument(metavar="RUN", help="The folder or URL of a run, an evaluation or a sweep.")],
    out: Annotated[str | None, Option(metavar="FILE", help="The page to write. Default: RUN/report.html.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write an HTML report of a run, even while it trains."""
    path = str(spanloom.report(run, out=out))
    print_json_or_text(as_json, {"file": path}, path)


def print_sweep(as_json: bool, results: dict[str, Any], folder: str) -> None:
    if as_json:
        print_json(results)
    elif results["comparison"]:
        _print_comparison(results["comparison"])
        print(f"\nThe report is in {folder}/report.html")
    else:
        rows = [[member["name"], member["state"]] for member in results["members"]]
        print(format_table([["member", "state"], *rows]))


def _print_comparison(comparison: dict[str, Any]) -> None:
    table = comparison_table(comparison)
    # The first three columns (task, split and metric) stay blank where they repeat the previous row.
    rows = [
        ["" if i < 3 and row[: i + 1] == previous[: i + 1] else cell for i, cell in enumerate(row)]
        for previous, row in zip([[], *table.rows], table.rows, strict=False)
    ]
    print_table(table._replace(rows=rows))
    if models := model_table(comparison):
        print()
        print_table(models)
