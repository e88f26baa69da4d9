"""The commands that come before a run: start a recipe, see what is built in, fetch a benchmark."""

from typing import Annotated

import typer

from spanloom.cli.output import AsJson, harmless, print_json, print_table
from spanloom.cli.terminal import terminal
from spanloom.errors import InputError, suggest
from spanloom.storage.files import expand_user

data = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Fetch benchmarks, and see which are here.")
_LONGEST_SHOWN = 400
_MARKS = {"here": "{}", "stand-in": "{}*", "missing": "({})"}


def init(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A table, or a glob.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="The recipe to write; - prints it.")] = "recipe.yaml",
    target: Annotated[str | None, typer.Option(metavar="COLUMN", help="What the model should write.")] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="Of a workbook.")] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Of the file, if it can't be told.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a commented first recipe from a table's columns."""
    from spanloom.readers.rows import TableFormat
    from spanloom.recipe.starter import starter_recipe
    from spanloom.storage.files import write_lines

    path = expand_user(out)
    if out != "-" and path.exists():
        raise InputError(f"{path} exists already. Choose another name with --out.")
    text = starter_recipe(file, path.parent, target, TableFormat.model_construct(encoding=encoding, sheet=sheet))
    if out != "-":
        write_lines(path, [text.rstrip("\n")])
        terminal.say(f"Wrote {path}. Check its input and target, then: spanloom run {path} --out runs/first")
    print_json({"file": None if out == "-" else str(path), "recipe": text}) if as_json else print(text, end="")


def tasks(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A task or mixture to show.")] = None,
    examples: Annotated[int, typer.Option(metavar="N", min=0, help="How many of each split.")] = 2,
    recipe: Annotated[str | None, typer.Option(metavar="FILE", help="The recipe that declares the task.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the built-in tasks, or show one's template, splits and first examples."""
    from spanloom.api.builtins import describe_task, list_tasks
    from spanloom.recipe.loading import to_yaml

    if recipe and not name:
        raise InputError("Name the task to show, as in: spanloom tasks triage --recipe demo")
    document = describe_task(name, recipe, examples, terminal) if name else list_tasks()
    if as_json:
        print_json(document)
    elif name:
        if "source" in document:
            print(f"# {document['source']}")
        print(harmless(to_yaml(document["declaration"])))
        for split, own in document["splits"].items():
            if "missing" in own:
                print(f"\n{split}: not here. `spanloom data get {name}` fetches it. {own['missing']}")
                continue
            remarks = [f"{own['rows']:,} rows", own["note"], "" if own["labelled"] else "no labels"]
            print(f"\n{split}: {'; '.join(filter(None, remarks))}")
            for key, text in (pair for example in own["examples"] for pair in example.items() if pair[1]):
                shown = " ".join(text[:_LONGEST_SHOWN].split()) + "…" * (len(text) > _LONGEST_SHOWN)
                print(f"  {key:9}  {harmless(shown)}")
    else:
        rows = [[own["name"], _splits(own["splits"]), ", ".join(own["metrics"])] for own in document["tasks"]]
        print_table([["task", "splits", "metrics"], *rows])
        print()
        print_table([["mixture", "tasks"], *([own["name"], str(len(own["tasks"]))] for own in document["mixtures"])])
        _print_legend()
        print("Circa's options combine, and a number is the split seed: circa/unmatched/explain/948.")
        print("T5's and WT5's own names work too. `spanloom tasks NAME` shows one.")


def recipes(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The one to print.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the shipped recipes, or print one."""
    from spanloom.api.builtins import list_recipes

    shipped = {own["name"]: own for own in list_recipes()}
    if name is None:
        print_json({"recipes": list(shipped.values())}) if as_json else print_table(
            [[n, own["about"]] for n, own in shipped.items()]
        )
    elif name in shipped:
        print_json(shipped[name]) if as_json else print(shipped[name]["text"], end="")
    else:
        raise InputError(f"There is no shipped recipe {name!r}. {suggest(name, shipped)}")


def schema() -> None:
    """Print the recipe's JSON Schema, for an editor."""
    from spanloom.recipe.json_schema import json_schema

    print_json(json_schema())


@data.command("get")
def _get(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Tasks, mixtures or data sets.")],
    split: Annotated[list[str] | None, typer.Option(metavar="train|validation|test", help="Default: all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Download benchmarks into $SPANLOOM_DATA. The same command resumes."""
    from spanloom.api.builtins import get_data

    found = get_data(names, split or [], terminal)
    print_json({"splits": found}) if as_json else print_table(
        [[own["name"], own["split"], own["files"][0]] for own in found]
    )


@data.command("list")
def _list(as_json: AsJson = False) -> None:
    """Show which benchmarks are here."""
    from spanloom.api.builtins import list_data

    found = list_data()
    if as_json:
        print_json({"data": found})
    else:
        print_table(
            [["data set", "splits", "is"], *([own["name"], _splits(own["splits"]), own["title"]] for own in found)]
        )
        _print_legend()


def _splits(states: dict[str, str]) -> str:
    return " ".join(_MARKS[state].format(split) for split, state in states.items())


def _print_legend() -> None:
    from spanloom.tasks.benchmarks.fetching import data_folder

    print(f"\nA split in brackets is not in {data_folder()} yet, and one with * has only a stand-in there.")
