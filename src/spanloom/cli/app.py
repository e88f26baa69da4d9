"""The entry point and the `run` command. The API is imported only on first use, so that `--help` is fast."""

import gc
import os
import signal
import sys
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import spanloom
from spanloom.cli import checkpoints, importers, jobs
from spanloom.cli.audits import audit
from spanloom.cli.catalog import data_app, init, recipes, schema, tasks
from spanloom.cli.comparisons import compare, print_sweep, report
from spanloom.cli.corpora import corpus, repeat_validation_flag, tokenizer
from spanloom.cli.estimates import plan
from spanloom.cli.evaluation import evaluate
from spanloom.cli.exports import export
from spanloom.cli.options import AsJson, Only, Overrides
from spanloom.cli.output import print_results
from spanloom.cli.prediction import predict
from spanloom.cli.server import serve
from spanloom.cli.simulations import simulate
from spanloom.cli.terminal import terminal
from spanloom.errors import InputError, SpanloomError, Stopped, SweepFailed
from spanloom.processes import exit_with_parent
from spanloom.signals import STOP_SIGNALS, require_posix

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"spanloom {spanloom.__version__}")
        raise Exit


@app.callback()
def _spanloom(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Pre-train, fine-tune, evaluate and export encoder and encoder-decoder models from one YAML recipe.

    To try it: spanloom run demo --out runs/demo
    """


@app.command()
def run(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A YAML file, a shipped recipe, or a run to resume.")],
    overrides: Overrides = None,
    out: Annotated[str | None, Option(metavar="DIR", help="The folder or URL to write the run to.")] = None,
    stop_after: Annotated[
        str | None, Option(metavar="TIME", help="Save, and exit with status 75, after e.g. 23h.")
    ] = None,
    allow_change: Annotated[
        list[str] | None, Option(metavar="KEY", help="Resume although this key, which affects the weights, changed.")
    ] = None,
    parallel: Annotated[int, Option(metavar="N", help="Run N members of a sweep at a time.")] = 1,
    only: Only = None,
    as_json: AsJson = False,
) -> None:
    """Train, validate, test and export a model. Repeat the command to resume an interrupted run."""

    def show(results: dict[str, Any]) -> None:
        folder = (out or recipe).rstrip("/")
        if "members" in results:
            print_sweep(as_json, results, folder)
        else:
            print_results(as_json, results, f"{folder}/model" if results["train"]["steps"] else None)

    keywords: dict[str, Any] = {"allow_change": allow_change or [], "parallel": parallel, "only": only or []}
    try:
        show(spanloom.run(recipe, overrides or [], out=out, stop_after=stop_after, progress=terminal, **keywords))
    except SweepFailed as error:
        show(error.results)  # of the members that succeeded
        raise


app.command("eval")(evaluate)
_FOR_MODELS_AND_RUNS = (predict, serve, export, plan, compare, report, audit, simulate)
for command in (*_FOR_MODELS_AND_RUNS, tokenizer, corpus, init, tasks, recipes, schema, jobs.submit):
    app.command()(command)
app.add_typer(jobs.app, name="jobs")
app.add_typer(checkpoints.app, name="checkpoints")
app.add_typer(data_app, name="data")
app.add_typer(importers.app, name="import")


def main() -> None:
    gc.set_threshold(50_000)  # Importing torch creates many objects and no garbage, so collect less often.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # See devices/hardware.py. Here it precedes every tensor.
    terminal.install()
    if parent_pid := os.environ.pop("SPANLOOM_PARENT", None):  # A sweep started this process for one of its members.
        exit_with_parent(int(parent_pid))
    for signal_number in STOP_SIGNALS - {signal.SIGINT}:  # They act like Ctrl-C until a run installs its handlers.
        signal.signal(signal_number, signal.default_int_handler)
    try:
        require_posix()
        app(repeat_validation_flag(sys.argv[1:]), prog_name="spanloom")
    except SpanloomError as error:
        terminal.print(str(error) if isinstance(error, Stopped) else f"Error: {error}")
        sys.exit(error.exit_code)
    except OSError as error:
        terminal.print(f"Error: {error}. Everything saved earlier is intact.")
        sys.exit(InputError.exit_code if isinstance(error, PermissionError | NotADirectoryError) else 1)
    except SystemExit as error:
        if error.code != 130:
            raise
        # This is Ctrl-C or a signal outside a run's safe points. No half-written file is ever committed.
        terminal.print("Stopped before the end. Everything saved earlier is intact. To finish, run the same command.")
        sys.exit(Stopped.exit_code)
