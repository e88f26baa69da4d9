"""The `checkpoints` commands."""

from typing import Annotated, Any

from typer import Argument, Option, Typer

from spanloom.cli.options import AsJson
from spanloom.cli.output import format_table, print_json_or_text
from spanloom.errors import SpanloomError

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="List, verify, rewind and archive a run's checkpoints.")
Run = Annotated[str, Argument(metavar="RUN", help="A run's folder or URL.")]
Step = Annotated[int, Argument(metavar="STEP", min=0, help="The checkpoint's training step.")]


@app.command("list")
def _list(run: Run, as_json: AsJson = False) -> None:
    """List the checkpoints and where each is stored."""
    from spanloom.api.checkpoints import list_checkpoints

    _print_checkpoints(as_json, list_checkpoints(run))


@app.command()
def verify(run: Run, as_json: AsJson = False) -> None:
    """Check the checkpoints' files against their saved hashes."""
    from spanloom.api.checkpoints import list_checkpoints

    entries = list_checkpoints(run, verify=True)
    _print_checkpoints(as_json, entries)
    if damaged := [str(entry["step"]) for entry in entries if entry["damage"]]:
        raise SpanloomError(f"Damaged: {', '.join(damaged)}.")


@app.command()
def rewind(
    run: Run,
    step: Step,
    skip_batches: Annotated[int | None, Option(metavar="N", min=0, help="Skip the N batches after STEP.")] = None,
    as_json: AsJson = False,
) -> None:
    """Roll a run back to an earlier step. Later checkpoints and scores move to rewound/. Step 0 is the start."""
    from spanloom.api.checkpoints import rewind

    rewind(run, step, skip_batches)
    print_json_or_text(as_json, {"step": step}, f"The run is back at step {step}. Resume with: spanloom run {run}")


@app.command()
def archive(
    run: Run,
    to: Annotated[str | None, Option(metavar="DEST", help="The destination: a folder, URL or rclone remote.")] = None,
    every: Annotated[int | None, Option(metavar="M", min=1, help="Archive only steps that are multiples of M.")] = None,
    move: Annotated[bool, Option("--move", help="Then delete the originals, except the newest and selected.")] = False,
    as_json: AsJson = False,
) -> None:
    """Copy or move checkpoints, and verify the copies. The defaults come from the recipe's checkpoints.archive."""
    from spanloom.api.checkpoints import archive

    steps = archive(run, to, every, move)
    print_json_or_text(as_json, {"archived": steps}, f"Newly archived: {', '.join(map(str, steps)) or 'none'}")


@app.command()
def restore(run: Run, step: Step, as_json: AsJson = False) -> None:
    """Copy an archived checkpoint back into the run."""
    from spanloom.api.checkpoints import restore

    restore(run, step)
    print_json_or_text(as_json, {"step": step}, f"Checkpoint {step} is back in {run}")


def _print_checkpoints(as_json: bool, entries: list[dict[str, Any]]) -> None:
    presence = {"all": "yes", "weights": "weights only", None: "no"}
    rows = [["step", "in the run", "archived at"]]
    for entry in entries:
        step = f"best {entry['step']}" if entry["best"] else str(entry["step"])
        state = f"damaged: {entry['damage']}" if entry["damage"] else presence[entry["holds"]]
        rows.append([step, state, ", ".join(entry["archived"])])
    print_json_or_text(as_json, {"checkpoints": entries}, format_table(rows, ">"))
