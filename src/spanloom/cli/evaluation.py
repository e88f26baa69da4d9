"""The `eval` command."""

from typing import Annotated

from typer import Argument, Context, Option

import spanloom
from spanloom.cli import generation_flags as flags
from spanloom.cli.options import AsJson, Model, Precision, api_keywords
from spanloom.cli.output import print_results
from spanloom.cli.terminal import terminal


def evaluate(
    context: Context,
    model: Model,
    arguments: Annotated[list[str] | None, Argument(metavar="TASK|KEY=VALUE", help="Tasks and overrides.")] = None,
    split: Annotated[str, Option(metavar="train|validation|test", help="The split to score.")] = "validation",
    limit: Annotated[int | None, Option(metavar="N", help="Score only a fixed sample of N rows.")] = None,
    beams: flags.Beams = None,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    seed: flags.Seed = None,
    min_tokens: flags.MinTokens = None,
    no_repeat_ngram: flags.NoRepeatNgram = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    length_penalty: flags.LengthPenalty = None,
    n_best: flags.NBest = None,
    likelihood: Annotated[bool, Option("--likelihood", help="Pick the most likely label; don't generate.")] = False,
    precision: Precision = None,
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
