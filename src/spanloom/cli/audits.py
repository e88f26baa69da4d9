"""The `audit` command."""

from typing import Annotated

from typer import Argument, Option

import spanloom
from spanloom.cli.options import AsJson
from spanloom.cli.output import escape_controls, print_json


def audit(
    run: Annotated[str, Argument(metavar="RUN", help="The folder or URL of a run with `folds`.")],
    out: Annotated[
        str | None, Option(metavar="FILE", help="The .csv or .xlsx file to write. Default: print CSV.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the training rows that are most likely to be mislabelled, worst first."""
    from spanloom.reports.audit_files import AuditTable, format_csv

    table = spanloom.audit(run, out=out)
    if as_json:
        print_json(table)
    elif out:
        print(out)
    else:
        print(escape_controls(format_csv(AuditTable(**table)).replace("\r\n", "\n")), end="")
