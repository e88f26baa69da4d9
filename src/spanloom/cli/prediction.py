"""The `predict` command."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

import spanloom
from spanloom.cli import generation_flags as flags
from spanloom.cli.options import AsJson, Checkpoint, Encoding, Model, Precision, api_keywords
from spanloom.cli.output import escape_controls, print_json_or_text
from spanloom.cli.terminal import terminal
from spanloom.errors import InputError
from spanloom.progress import SILENT

if TYPE_CHECKING:
    from spanloom.inference.file_job import Predictions


def predict(
    context: Context,
    model: Model,
    file: Annotated[Path | None, Argument(metavar="FILE", help="Text lines or a table. Default: stdin.")] = None,
    out: Annotated[
        str | None, Option(metavar="FILE", help="Write .csv, .tsv, .jsonl, .parquet or .xlsx. A killed job resumes.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out, or another job's unfinished work.")] = False,
    raw: Annotated[bool, Option("--raw", help="Don't wrap inputs in the task's input template.")] = False,
    max_tokens: Annotated[int | None, Option(metavar="N", help="The maximum output length, in tokens.")] = None,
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
    probabilities: Annotated[bool, Option("--probabilities", help="Also print each label's probability.")] = False,
    calibrated: Annotated[bool, Option("--calibrated", help="Print probabilities that match the accuracy.")] = False,
    label: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A label to choose among, in place of the model's. Repeatable.")
    ] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="The task, for a model trained on several.")] = None,
    entities: Annotated[bool, Option("--entities", help="Have a tagger print entities with their offsets.")] = False,
    long_inputs: Annotated[
        str | None, Option(metavar="cut|windows|head_and_tail", help="What an encoder reads of a long text.")
    ] = None,
    precision: Precision = None,
    checkpoint: Checkpoint = None,
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Run a model on new inputs. Prints an output per input line, or the input table with a prediction column."""
    from spanloom.readers.files import TextFile, find_one_file
    from spanloom.readers.pipes import open_pipe

    # Loading the model is slow, so a wrong file name is reported first.
    path = None if file is None or str(file) == "-" else find_one_file(file)
    if out and not path and Path(out).exists() and os.path.samestat(Path(out).stat(), os.fstat(sys.stdin.fileno())):
        raise InputError(f"{out} is the input. Choose another --out.")
    progress = SILENT if not path and sys.stdin.isatty() else terminal  # A bar would be drawn over what is typed.
    loading: dict[str, Any] = {
        "checkpoint": checkpoint,
        "task": task,
        "long_inputs": long_inputs,
        "precision": precision,
    }
    predictor = spanloom.load(model, progress=progress, **loading)
    options = api_keywords(context, "model", "file", "out", "overwrite", "label", *loading)
    options["labels"] = label
    with ExitStack() as stack:
        source: Path | TextFile = path or stack.enter_context(
            open_pipe(sys.stdin.fileno(), Path("standard input"), encoding, whole=out is not None)
        )
        if out is not None:
            written = predictor.predict_to_file(source, out, overwrite=overwrite, **options)
            print_json_or_text(as_json, written._asdict() | {"path": str(written.path)}, str(written.path))
            return
        chunks = stack.enter_context(closing(predictor.stream(source, **options)))
        if as_json:
            _print_as_json(predictions for predictions, _ in chunks)
        else:
            for _, lines in chunks:
                _write("".join(f"{line}\n" for line in lines))


def _write(text: str) -> None:
    if sys.stdout.isatty():
        with terminal.without_bars():
            print(escape_controls(text), end="", flush=True)
    else:
        print(text, end="", flush=True)


def _print_as_json(chunks: Iterable["Predictions"]) -> None:
    """Print what `print_json` would for all chunks together. The probabilities wait in a temporary file."""
    is_first = True
    has_probabilities = False
    with tempfile.TemporaryFile("w+", encoding="utf-8") as waiting:
        for outputs, probabilities in chunks:
            if outputs:
                _write(('{\n  "predictions": [' if is_first else ",") + _items(outputs))
                waiting.write(("" if is_first else ",") + _items(probabilities or [{} for _ in outputs]))
                is_first = False
                has_probabilities |= bool(probabilities)
        _write('{\n  "predictions": []' if is_first else "\n  ]")
        if has_probabilities:
            _write(',\n  "probabilities": [')
            waiting.seek(0)
            while text := waiting.read(2**20):
                _write(text)
            _write("\n  ]")
    _write("\n}\n")


def _items(values: list[Any]) -> str:
    """Return a list's JSON without its brackets, indented for the second level."""
    return json.dumps(values, indent=2, ensure_ascii=False)[1:-2].replace("\n", "\n  ")
