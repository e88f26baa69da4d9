"""The `predict` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import spanloom
from spanloom.cli.options import AsJson, Checkpoint, Encoding, Model
from spanloom.cli.output import print_json
from spanloom.cli.terminal import terminal
from spanloom.errors import InputError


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
