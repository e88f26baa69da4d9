"""`checkpoints`: looking after a run's checkpoints."""

from typing import Annotated, Any

import typer

from spanloom.cli.output import AsJson, print_json, print_table
from spanloom.errors import SpanloomError

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Look after a run's checkpoints.")
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URL.")]
Step = Annotated[int, typer.Argument(metavar="STEP", min=0)]


@app.command("list")
def list_(run: Run, as_json: AsJson = False) -> None:
    """Show each checkpoint, and where it lives."""
    from spanloom.api.checkpoints import listing

    _print(listing(run), as_json)


@app.command()
def verify(run: Run, as_json: AsJson = False) -> None:
    """Hash each checkpoint in the run against its manifest."""
    from spanloom.api.checkpoints import listing

    _print(entries := listing(run, verify=True), as_json)
    if damaged := [str(entry["step"]) for entry in entries if entry["damage"]]:
        raise SpanloomError(f"Damaged: {', '.join(damaged)}.")


@app.command()
def rewind(
    run: Run,
    step: Step,
    skip_batches: Annotated[int | None, typer.Option(metavar="N", min=0, help="Step over the next N batches.")] = None,
    as_json: AsJson = False,
) -> None:
    """Set the later checkpoints and their scores aside. Step 0 is the start."""
    from spanloom.api.checkpoints import rewind

    rewind(run, step, skip_batches)
    print_json({"step": step}) if as_json else print(f"The run is back at step {step}. Go on with: spanloom run {run}")


@app.command()
def archive(
    run: Run,
    to: Annotated[str | None, typer.Option(metavar="PLACE", help="A folder, URL or rclone remote.")] = None,
    every: Annotated[int | None, typer.Option(metavar="M", min=1, help="Only steps that M divides.")] = None,
    move: Annotated[
        bool, typer.Option("--move", help="Then delete them here, but for the newest and the selected.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Copy or move checkpoints elsewhere, and verify them there. The defaults are the recipe's."""
    from spanloom.api.checkpoints import archive

    steps = archive(run, to, every, move)
    print_json({"archived": steps}) if as_json else print(f"Newly archived: {', '.join(map(str, steps)) or 'none'}")


@app.command()
def restore(run: Run, step: Step, as_json: AsJson = False) -> None:
    """Bring an archived checkpoint back."""
    from spanloom.api.checkpoints import restore

    restore(run, step)
    print_json({"step": step}) if as_json else print(f"Checkpoint {step} is back in {run}")


def _print(entries: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        return print_json({"checkpoints": entries})
    held = {"all": "yes", "weights": "weights only", None: "no"}
    rows = [
        [
            f"{'best ' * own['best']}{own['step']}",
            f"damaged: {own['damage']}" if own["damage"] else held[own["holds"]],
            ", ".join(own["archived"]),
        ]
        for own in entries
    ]
    print_table([["step", "in the run", "archived at"], *rows], ">")
