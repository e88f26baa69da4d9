"""The `export` command."""

from typing import Annotated

from typer import Argument, Option

import spanloom
from spanloom.cli.options import AsJson, Checkpoint
from spanloom.cli.output import print_json_or_text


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
