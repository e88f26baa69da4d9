"""Arguments and options that several commands share."""

from typing import Annotated, Any

from typer import Argument, Context, Option

Precision = Annotated[
    str | None, Option(metavar="fp32|bf16|int8", help="The arithmetic. Default: fp32, or bf16 on a GPU that has it.")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Checkpoint = Annotated[str | None, Option(metavar="best|last|STEP", help="A run's checkpoint. Default: best.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the job file without submitting it.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The input's encoding, e.g. cp1252. Default: detected.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face hub name, or a model, run or checkpoint folder.")]
Only = Annotated[list[str] | None, Option(metavar="PATTERN", help="Select sweep members by name (glob). Repeatable.")]
Overrides = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Recipe overrides, e.g. train.steps=50.")]
RecipeName = Annotated[str, Argument(metavar="RECIPE", help="A YAML file, or a name from `spanloom recipes`.")]


def api_keywords(context: Context, *excluded: str) -> dict[str, Any]:
    """Return a command's parameters as keywords for the Python function behind it, which uses the same names."""
    return {name: value for name, value in context.params.items() if name not in ("as_json", *excluded)}
