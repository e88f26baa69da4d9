"""The commands that come after runs."""

from typing import Annotated, Any

import typer

from spanloom.cli.output import AsJson, harmless, print_json, print_table
from spanloom.cli.terminal import terminal


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs, evaluations or sweeps.")],
    baseline: Annotated[
        str | None, typer.Option(metavar="RUN", help="Test against this run, variant or KEY=VALUE.")
    ] = None,
    best_of: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Choose this setting by validation score.")
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="validation|test", help="Default: test, if all have it.")] = None,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME|all", help="Default: each task's first.")] = None,
    price_per_hour: Annotated[float | None, typer.Option(metavar="PRICE", help="In place of the recipes' own.")] = None,
    form: Annotated[
        str, typer.Option("--format", metavar="NAME", help="markdown, csv, latex, json or html.")
    ] = "table",
    out: Annotated[
        str | None, typer.Option(metavar="FILE|DIR", help="Also write a .html, .md, .csv, .tex or .json, or all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare runs by quality, time and cost."""
    from spanloom.api.compare import compare
    from spanloom.reports.formats import formatted

    result = compare(
        runs,
        baseline=baseline,
        best_of=best_of or (),
        split=split,
        metrics=metric or (),
        price_per_hour=price_per_hour,
        out=out,
    )
    if as_json:
        print_json(result)
    elif form == "table":
        print_comparison(result)
    else:
        print(harmless(formatted(result, form)))
    if out:
        terminal.say(f"Wrote {out}")


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run, an evaluation or a sweep.")],
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Default: report.html in its folder.")] = None,
    as_json: AsJson = False,
) -> None:
    """Draw report.html as the run stands, also while it is live."""
    from spanloom.api.compare import report

    path = report(run, out=out)
    print_json({"file": str(path)}) if as_json else print(path)


def print_comparison(comparison: dict[str, Any]) -> None:
    from spanloom.reports.tables import readable

    table = readable(comparison)
    # What is the same as in the row above is said once.
    rows = [
        ["" if at < 3 and row[: at + 1] == above[: at + 1] else cell for at, cell in enumerate(row)]
        for above, row in zip([[], *table.rows], table.rows, strict=False)
    ]
    print_table([table.header, *rows], table.sides)
    for note in table.notes:
        print(harmless(note))


def print_sweep(results: dict[str, Any], folder: str) -> None:
    if results["comparison"]:
        print_comparison(results["comparison"])
        print(f"\nThe page is {folder}/report.html")
    else:
        print_table([["member", "state"], *([own["name"], own["state"]] for own in results["members"])])
