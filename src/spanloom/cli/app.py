"""The commands. Each imports what it needs when it is called, so that `--help` is quick."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from spanloom.cli import browsing, checkpoints, comparing, importing, launching, planning, preparing
from spanloom.cli.output import AsJson, print_json, print_results
from spanloom.cli.planning import Only
from spanloom.cli.terminal import terminal
from spanloom.errors import InputError, SpanloomError, Stopped, SweepFailed
from spanloom.processes import end_with
from spanloom.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, a model's folder, a run or a checkpoint.")]
Checkpoint = Annotated[str | None, typer.Option(metavar="best|last|STEP", help="Which of a run's checkpoints.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"spanloom {__version__}")
        raise typer.Exit


@app.callback()
def _spanloom(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Pre-train, fine-tune, score and export T5 and BERT from one recipe.

    To see it work: spanloom run demo --out runs/demo
    """


@app.command()
def run(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, a shipped recipe, or a run to resume.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in train.steps=50.")
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The run's folder, or a URL.")] = None,
    stop_after: Annotated[str | None, typer.Option(metavar="TIME", help="Save and exit 75, as after 23h.")] = None,
    allow_change: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Resume although this key, which decides the weights, differs."),
    ] = None,
    parallel: Annotated[int, typer.Option(metavar="N", help="Run N members of a sweep at a time.")] = 1,
    only: Only = None,
    as_json: AsJson = False,
) -> None:
    """Train, validate, select, test and export. The same command resumes."""
    from spanloom.api.run import run

    def show(results: dict[str, Any]) -> None:
        place = (out or recipe).rstrip("/")
        if as_json:
            print_json(results)
        elif "members" in results:
            comparing.print_sweep(results, place)
        else:
            print_results(results, f"{place}/model" if results["train"]["steps"] else None)

    options: dict[str, Any] = {"allow_change": allow_change or [], "parallel": parallel, "only": only or []}
    try:
        show(run(recipe, overrides or [], out=out, stop_after=stop_after, progress=terminal, **options))
    except SweepFailed as error:
        show(error.results)
        raise


@app.command("eval")
def evaluate(
    model: Model,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="TASK... [KEY=VALUE]...", help="Built-in, the run's or the recipe's.")
    ] = None,
    split: Annotated[str, typer.Option(metavar="train|validation|test")] = "validation",
    limit: Annotated[int | None, typer.Option(metavar="N", help="Score a fixed sample of N rows.")] = None,
    beams: Annotated[int | None, typer.Option(metavar="N", help="Search with N beams; 1 is greedy.")] = None,
    likelihood: Annotated[bool, typer.Option("--likelihood", help="Take the likeliest label; don't generate.")] = False,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="best|last|all|STEP", help="Which of a run's checkpoints.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Score a live run's checkpoints until it ends.")] = False,
    recipe: Annotated[str | None, typer.Option(metavar="FILE", help="The recipe that declares the tasks.")] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Keep predictions and results here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on tasks. A run's own results stay as they are."""
    from spanloom.api.evaluate import evaluate

    tasks, overrides = ([word for word in arguments or [] if ("=" in word) == kind] for kind in (False, True))
    results = evaluate(
        model,
        tasks,
        overrides,
        split=split,
        limit=limit,
        beams=beams,
        likelihood=likelihood,
        checkpoint=checkpoint,
        follow=follow,
        recipe=recipe,
        out=out,
        progress=terminal,
    )
    print_json(results) if as_json else print_results(results)


@app.command()
def predict(
    model: Model,
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="Lines of text, or a table. Default: standard input.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Don't apply the model's template.")] = False,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", help="The longest output.")] = None,
    beams: Annotated[int, typer.Option(metavar="N", help="Search with N beams; 1 is greedy.")] = 1,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Give each label's probability.")] = False,
    label: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A label to compare, if not the model's own. Repeat it.")
    ] = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Whose template, for a model with several.")] = None,
    checkpoint: Checkpoint = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Of the file, if it can't be told.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print an output for each line, or the table with a prediction column."""
    from spanloom.readers.files import TextFile, find_files

    if file is None or str(file) == "-":
        source = TextFile(Path("standard input"), encoding, sys.stdin.buffer.read())
    elif len(files := find_files(str(file))) > 1:
        raise InputError(f"{file} matches {len(files)} files, and predict takes one.")
    else:
        source = TextFile(files[0], encoding)

    from spanloom.api.load import load

    predictor = load(model, checkpoint=checkpoint, task=task, progress=terminal)
    answers, lines = predictor.predict_file(
        source, raw=raw, max_tokens=max_tokens, beams=beams, probabilities=probabilities, labels=label
    )
    shares = {"probabilities": answers.probabilities} if answers.probabilities else {}
    print_json({"predictions": answers.outputs} | shares) if as_json else sys.stdout.writelines(f"{x}\n" for x in lines)


@app.command()
def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, or any other model.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder for the model.")],
    checkpoint: Checkpoint = None,
    shard_gb: Annotated[float, typer.Option(metavar="GB", min=1e-6, help="Split the weights past this size.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint as a plain Hugging Face folder."""
    from spanloom.api.export import export

    folder = export(run, out=out, checkpoint=checkpoint, shard_gb=shard_gb)
    print_json({"folder": str(folder)}) if as_json else print(folder)


app.command()(planning.plan)
app.command()(comparing.compare)
app.command()(comparing.report)
app.command()(preparing.tokenizer)
app.command()(preparing.corpus)
app.command()(browsing.init)
app.command()(browsing.tasks)
app.command()(browsing.recipes)
app.command()(browsing.schema)
app.command()(launching.submit)
app.add_typer(launching.jobs, name="jobs")
app.add_typer(checkpoints.app, name="checkpoints")
app.add_typer(browsing.data, name="data")
app.add_typer(importing.app, name="import")


def main() -> None:
    gc.set_threshold(50_000)  # Importing torch makes a great many objects, and no garbage.
    terminal.take_over_logging()
    if parent := os.environ.pop("SPANLOOM_PARENT", None):  # This is a member of a sweep.
        end_with(int(parent))
    for number in (signal.SIGTERM, signal.SIGUSR1):  # as Ctrl-C, until a run takes them over
        signal.signal(number, signal.default_int_handler)
    try:
        app(preparing.with_each_validation_file_named(sys.argv[1:]), prog_name="spanloom")
    except SpanloomError as error:
        terminal.say(str(error) if isinstance(error, Stopped) else f"Error: {error}")
        sys.exit(error.exit_code)
    except OSError as error:
        terminal.say(f"Error: {error}. What was saved before is intact.")
        sys.exit(InputError.exit_code if isinstance(error, PermissionError | NotADirectoryError) else 1)
    except SystemExit as exit:
        # Ctrl-C outside a run's safe points: nothing half-written is ever committed, so it resumes all the same.
        sys.exit(Stopped.exit_code if exit.code == 130 else exit.code)
