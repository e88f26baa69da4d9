"""The `export` command."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Context, Option

from spanloom.cli.options import AsJson, Checkpoint, api_keywords
from spanloom.cli.output import format_table, print_json_or_text
from spanloom.cli.terminal import terminal
from spanloom.exporters.check_results import DEFAULT_CHECK_ROWS

_FORMATS = "hf: a Hugging Face folder. adapter: LoRA, for peft. onnx, ctranslate2: for those runtimes."


def export(
    context: Context,
    run: Annotated[str, Argument(metavar="RUN", help="A run, checkpoint or model folder, or a hub name.")],
    out: Annotated[str | None, Option(metavar="DIR", help="A new folder for the model.")] = None,
    checkpoint: Checkpoint = None,
    shard_gb: Annotated[float, Option(metavar="GB", min=1e-6, help="Split the weights into files of this size.")] = 10,
    format: Annotated[str, Option(metavar="NAME", help=_FORMATS)] = "hf",
    precision: Annotated[str, Option(metavar="fp32|int8", help="int8 is for onnx and ctranslate2.")] = "fp32",
    check_rows: Annotated[int, Option(metavar="N", help="Check those on N rows of each task.")] = DEFAULT_CHECK_ROWS,
    to: Annotated[str | None, Option(metavar="hf://OWNER/NAME", help="Upload to the Hugging Face hub.")] = None,
    public: Annotated[bool, Option("--public", help="Let everyone see the upload. Default: private.")] = False,
    as_json: AsJson = False,
) -> None:
    """Save a checkpoint for transformers, peft, ONNX or CTranslate2, or upload it to the hub.

    An export for ONNX or CTranslate2 is run there on validation rows, and compared with the model.
    """
    from spanloom.api.export import run_export

    folder, check, hub_url = run_export(run, progress=terminal, **api_keywords(context, "run"))
    document: dict[str, Any] = {"folder": str(folder)}
    lines = []
    if check:
        document["check"] = asdict(check)
        lines += [format_table(check.table(), "<<>><>>>"), check.summary(), ""]
    if hub_url:
        document["url"] = hub_url
        lines.append(f"Uploaded to {hub_url}")
    print_json_or_text(as_json, document, "\n".join([*lines, str(folder)]))
