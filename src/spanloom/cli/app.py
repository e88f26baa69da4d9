"""The entry point and the main commands. The API is imported only on first use, so that `--help` is fast."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option, Typer

import spanloom
from spanloom.cli import checkpoints, importers, jobs
from spanloom.cli.catalog import data_app, init, recipes, schema, tasks
from spanloom.cli.comparisons import compare, print_sweep, report
from spanloom.cli.corpora import corpus, repeat_validation_flag, tokenizer
from spanloom.cli.estimates import plan
from spanloom.cli.options import AsJson, Encoding, Only, Overrides, api_keywords
from spanloom.cli.output import print_json, print_json_or_text, print_results
from spanloom.cli.terminal import terminal
from spanloom.errors import InputError, SpanloomError, Stopped, SweepFailed
from spanloom.processes import exit_with_parent
from spanloom.signals import STOP_SIGNALS, require_posix

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Model = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face hub name, or a model, run or checkpoint folder.")]
Checkpoint = Annotated[str | None, Option(metavar="best|last|STEP", help="A run's checkpoint. Default: best.")]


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


@app.command("eval")
def evaluate(
    context: Context,
    model: Model,
    arguments: Annotated[list[str] | None, Argument(metavar="TASK|KEY=VALUE", help="Tasks and overrides.")] = None,
    split: Annotated[str, Option(metavar="train|validation|test", help="The split to score.")] = "validation",
    limit: Annotated[int | None, Option(metavar="N", help="Score only a fixed sample of N rows.")] = None,
    beams: Annotated[int | None, Option(metavar="N", help="The beam search width; 1 is greedy.")] = None,
    likelihood: Annotated[bool, Option("--likelihood", help="Pick the most likely label; don't generate.")] = False,
    checkpoint: Annotated[str | None, Option(metavar="best|last|all|STEP", help="A run's checkpoint, or all.")] = None,
    follow: Annotated[bool, Option("--follow", help="Score each new checkpoint until the run ends.")] = False,
    recipe: Annotated[str | None, Option(metavar="FILE", help="A recipe that declares the tasks.")] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="Save the predictions and results here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on tasks, without changing its run.

    A task may be built in, or declared by the model's run or by --recipe. The default is the recipe's tasks.
    """
    names = [argument for argument in arguments or [] if "=" not in argument]
    overrides = [argument for argument in arguments or [] if "=" in argument]
    keywords = api_keywords(context, "model", "arguments")
    print_results(as_json, spanloom.evaluate(model, names, overrides, progress=terminal, **keywords))


@app.command()
def predict(
    model: Model,
    file: Annotated[Path | None, Argument(metavar="FILE", help="Text lines or a table. Default: stdin.")] = None,
    raw: Annotated[bool, Option("--raw", help="Don't wrap inputs in the task's input template.")] = False,
    max_tokens: Annotated[int | None, Option(metavar="N", help="The maximum output length, in tokens.")] = None,
    beams: Annotated[int, Option(metavar="N", help="The beam search width; 1 is greedy.")] = 1,
    probabilities: Annotated[bool, Option("--probabilities", help="Also print each label's probability.")] = False,
    label: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A label to choose among, in place of the model's. Repeatable.")
    ] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="The task, for a model trained on several.")] = None,
    entities: Annotated[bool, Option("--entities", help="Have a tagger print entities with their offsets.")] = False,
    long_inputs: Annotated[
        str | None, Option(metavar="cut|windows|head_and_tail", help="What an encoder reads of a long text.")
    ] = None,
    checkpoint: Checkpoint = None,
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Run a model on new inputs. Prints an output per input line, or the input table with a prediction column."""
    from spanloom.readers.files import TextFile, find_files

    if file is None or str(file) == "-":
        source = TextFile(Path("standard input"), encoding, sys.stdin.buffer.read())
    elif len(files := find_files(str(file))) > 1:
        raise InputError(f"{file} matches {len(files)} files, but predict takes one.")
    else:
        source = TextFile(files[0], encoding)
    # Loading the model is slow, so a wrong file name is reported first.
    predictor = spanloom.load(model, checkpoint=checkpoint, task=task, long_inputs=long_inputs, progress=terminal)
    answers, lines = predictor.predict_file(
        source,
        raw=raw,
        max_tokens=max_tokens,
        beams=beams,
        probabilities=probabilities,
        labels=label,
        entities=entities,
    )
    if as_json:
        extra = {"probabilities": answers.probabilities} if answers.probabilities else {}
        print_json({"predictions": answers.outputs} | extra)
    else:
        sys.stdout.writelines(f"{line}\n" for line in lines)


@app.command()
def export(
    run: Annotated[str, Argument(metavar="RUN", help="A run, checkpoint or model folder, or a hub name.")],
    out: Annotated[str, Option(metavar="DIR", help="A new folder for the model.")],
    checkpoint: Checkpoint = None,
    shard_gb: Annotated[float, Option(metavar="GB", min=1e-6, help="Split the weights into files of this size.")] = 10,
    format: Annotated[str, Option(metavar="NAME", help="hf: a Hugging Face folder. adapter: LoRA, for peft.")] = "hf",
    as_json: AsJson = False,
) -> None:
    """Save a checkpoint as a Hugging Face model folder."""
    folder = str(spanloom.export(run, out=out, checkpoint=checkpoint, shard_gb=shard_gb, format=format))
    print_json_or_text(as_json, {"folder": folder}, folder)


for command in (plan, compare, report, tokenizer, corpus, init, tasks, recipes, schema, jobs.submit):
    app.command()(command)
app.add_typer(jobs.app, name="jobs")
app.add_typer(checkpoints.app, name="checkpoints")
app.add_typer(data_app, name="data")
app.add_typer(importers.app, name="import")


def main() -> None:
    gc.set_threshold(50_000)  # Importing torch creates many objects and no garbage, so collect less often.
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
