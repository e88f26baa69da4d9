"""Commands that help to set up a run: `init`, `tasks`, `recipes`, `schema` and `data`."""

import shlex
from typing import Annotated, Any

from typer import Argument, Option, Typer

from spanloom.cli.options import AsJson, Encoding
from spanloom.cli.output import escape_controls, format_table, print_json, print_json_or_text
from spanloom.cli.terminal import terminal
from spanloom.errors import InputError, suggest
from spanloom.storage.files import expand_user, write_lines

data_app = Typer(no_args_is_help=True, rich_markup_mode=None, help="Download and list benchmark data sets.")
_MAX_EXAMPLE_CHARS = 400
_SPLIT_FORMATS = {"here": "{}", "stand-in": "{}*", "missing": "({})"}  # by the state of the split's data on disk


def init(
    file: Annotated[str, Argument(metavar="FILE", help="A table of training data, or a glob of such tables.")],
    out: Annotated[str, Option(metavar="FILE", help="The recipe file to write, or - to only print.")] = "recipe.yaml",
    inputs: Annotated[
        list[str] | None, Option("--input", metavar="COLUMN", help="A column for the model to read. Repeatable.")
    ] = None,
    target: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="The column to predict. Repeat it if each label has a column.")
    ] = None,
    predicts: Annotated[
        str | None,
        Option(metavar="label|labels|number|tags|entities|span|text", help="What kind of value the target is."),
    ] = None,
    decimal: Annotated[str | None, Option(metavar="point|comma", help="The decimal mark of a numeric target.")] = None,
    header: Annotated[bool | None, Option("--header/--no-header", help="Whether a row names the columns.")] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", help="The sheet to read from a workbook.")] = None,
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Write a commented starter recipe for a table of data. Whatever no option states is inferred from the table."""
    from spanloom.readers.rows import TableFormat
    from spanloom.starter.recipe_text import starter_recipe
    from spanloom.starter.task_choice import Choice

    path = expand_user(out)
    if out != "-" and path.exists():
        raise InputError(f"{path} exists already. Choose another name with --out.")
    if decimal not in (None, "point", "comma"):
        raise InputError("--decimal is `point` or `comma`.")
    format = TableFormat().model_copy(update={"encoding": encoding, "sheet": sheet, "decimal": decimal})
    choice = Choice(inputs or (), target or (), predicts)
    text, columns = starter_recipe(file, path.parent, choice, format, header, terminal)
    if out != "-":
        write_lines(path, [text.rstrip("\n")])
        terminal.print(f"Wrote {path}. Check it, then: spanloom run {shlex.quote(str(path))} --out runs/first")
    document = {"file": None if out == "-" else str(path), "recipe": text, "columns": columns}
    print_json_or_text(as_json, document, text, end="")


def tasks(
    name: Annotated[str | None, Argument(metavar="NAME", help="A task or mixture to show.")] = None,
    examples: Annotated[int, Option(metavar="N", min=0, max=10**6, help="How many examples to show per split.")] = 2,
    recipe: Annotated[str | None, Option(metavar="FILE", help="A recipe that declares the task.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the built-in tasks. With a name, show that task's templates, splits and first examples."""
    from spanloom.api.builtins import describe_task, list_tasks

    if recipe and not name:
        raise InputError("Name the task to show, as in: spanloom tasks triage --recipe demo")
    document = describe_task(name, recipe, examples, terminal) if name else list_tasks()
    if as_json:
        print_json(document)
    elif name:
        _print_task(document)
    else:
        rows = [[task["name"], _format_splits(task), ", ".join(task["metrics"])] for task in document["tasks"]]
        print(format_table([["task", "splits", "metrics"], *rows]), end="\n\n")
        rows = [[mixture["name"], str(len(mixture["tasks"]))] for mixture in document["mixtures"]]
        print(format_table([["mixture", "tasks"], *rows]) + _split_legend())
        print("Circa's options can be combined, and a number is the split seed: circa/unmatched/explain/948.")
        print("The task names in the papers' own code work too. `spanloom tasks NAME` shows one task.")


def recipes(
    name: Annotated[str | None, Argument(metavar="NAME", help="The recipe to print.")] = None, as_json: AsJson = False
) -> None:
    """List the recipes shipped with Spanloom, or print one."""
    from spanloom.api.builtins import list_recipes

    shipped = {recipe["name"]: recipe for recipe in list_recipes()}
    if name is None:
        table = format_table([[recipe["name"], recipe["about"]] for recipe in shipped.values()])
        print_json_or_text(as_json, {"recipes": list(shipped.values())}, table)
    elif name in shipped:
        print_json_or_text(as_json, shipped[name], shipped[name]["text"], end="")
    else:
        raise InputError(f"There is no shipped recipe {name!r}. {suggest(name, shipped)}")


def schema() -> None:
    """Print the JSON Schema of recipes, for use in an editor."""
    from spanloom.recipe.json_schema import json_schema

    print_json(json_schema())


@data_app.command("get")
def _get_data(
    names: Annotated[list[str], Argument(metavar="NAME", help="Built-in tasks, mixtures or data sets.")],
    split: Annotated[
        list[str] | None, Option(metavar="train|validation|test", help="Repeatable. Default: all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Download benchmark data into $SPANLOOM_DATA. Repeat the command to resume an interrupted download."""
    from spanloom.api.builtins import download_data

    downloads = download_data(names, split or [], terminal)
    table = format_table([[download["name"], download["split"], download["files"][0]] for download in downloads])
    print_json_or_text(as_json, {"splits": downloads}, table)


@data_app.command("list")
def _list_data(as_json: AsJson = False) -> None:
    """List the data sets and show which are downloaded."""
    from spanloom.api.builtins import list_data

    datasets = list_data()
    rows = [[dataset["name"], _format_splits(dataset), dataset["title"]] for dataset in datasets]
    table = format_table([["data set", "splits", "description"], *rows])
    print_json_or_text(as_json, {"data": datasets}, table + _split_legend())


def _print_task(task: dict[str, Any]) -> None:
    from spanloom.recipe.loading import to_yaml

    if "source" in task:
        print(f"# {task['source']}")
    print(escape_controls(to_yaml(task["declaration"])))
    for name, split in task["splits"].items():
        if "missing" in split:
            print(f"\n{name}: not downloaded. `spanloom data get {task['name']}` fetches it. {split['missing']}")
            continue
        details = [f"{split['rows']:,} rows", split["note"], "" if split["labelled"] else "no labels"]
        print(f"\n{name}: {'; '.join(filter(None, details))}")
        for example in split["examples"]:
            for field, text in example.items():
                if text:
                    ellipsis = "…" if len(text) > _MAX_EXAMPLE_CHARS else ""
                    print(escape_controls(f"  {field:9}  {' '.join(text[:_MAX_EXAMPLE_CHARS].split())}{ellipsis}"))


def _format_splits(task_or_dataset: dict[str, Any]) -> str:
    return " ".join(_SPLIT_FORMATS[state].format(split) for split, state in task_or_dataset["splits"].items())


def _split_legend() -> str:
    from spanloom.tasks.benchmarks.fetching import data_folder

    return f"\n\nA split in parentheses is not in {data_folder()} yet; one with * has only a stand-in there."
