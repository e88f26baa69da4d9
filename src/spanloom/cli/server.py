"""The `serve` command."""

from typing import Annotated

from typer import Context, Option

import spanloom
from spanloom.cli.options import Checkpoint, Model, Precision, api_keywords
from spanloom.serving.limits import MAX_BODY_BYTES, MAX_INPUTS, MAX_OUTPUT_TOKENS, MAX_QUEUE


def serve(
    context: Context,
    model: Model,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen; 0.0.0.0 is everywhere.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="The port; 0 takes a free one.")] = 8080,
    precision: Precision = None,
    api_key_env: Annotated[
        str | None, Option(metavar="NAME", help="Require the bearer key that is in this environment variable.")
    ] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="The task, for a model trained on several.")] = None,
    checkpoint: Checkpoint = None,
    raw: Annotated[bool, Option("--raw", help="Don't wrap inputs in the task's input template.")] = False,
    long_inputs: Annotated[
        str | None, Option(metavar="cut|windows|head_and_tail", help="What an encoder reads of a long text.")
    ] = None,
    calibrated: Annotated[bool, Option(help="Apply the model's fitted temperature, if it has one.")] = True,
    pipeline: Annotated[
        str | None, Option(metavar="NAME", help="What POST / does with an encoder-decoder, e.g. text-classification.")
    ] = None,
    max_body_bytes: Annotated[int, Option(metavar="N", help="The largest body of a request.")] = MAX_BODY_BYTES,
    max_inputs: Annotated[int, Option(metavar="N", help="The most inputs in one request.")] = MAX_INPUTS,
    max_output_tokens: Annotated[
        int | None, Option(metavar="N", help=f"The longest output to allow. Default: {MAX_OUTPUT_TOKENS}.")
    ] = None,
    max_queue: Annotated[int, Option(metavar="N", help="The most requests that are open at once.")] = MAX_QUEUE,
) -> None:
    """Answer requests over HTTP, in the formats of Hugging Face's Inference API, with a page to try the model."""
    spanloom.serve(**api_keywords(context))
