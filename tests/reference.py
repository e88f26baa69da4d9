"""Renders the pages of the manual that follow from the code. `make docs` writes them."""

import inspect
import re

import spanloom
from spanloom.exporters.formats import FORMATS, RUNTIMES
from spanloom.inference.predictor import Predictor
from spanloom.inference.table_writers import WRITERS
from spanloom.metrics.catalogue import ENTITY_METRICS, METRICS
from spanloom.models.architectures import ARCHITECTURES
from spanloom.readers.tables import READERS
from tests.surface import PREDICTOR_METHODS, ROOT, choices, commands, described_keys, recipe_keys, record_surface


def escaped(text):
    """Make text safe in a table's cell."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"([*\[\]])", r"\\\1", part).replace("<", "&lt;") for part in parts[::2]]
    return "`".join(parts).replace("|", "\\|")


def table(header, rows):
    return ["", *(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))]


def code_list(names):
    return ", ".join(f"`{name}`" for name in names)


def keys_page():
    entries = dict(recipe_keys())
    keys = described_keys()
    header = ["", "| Key | Default | Meaning |", "|---|---|---|"]
    introduction = "`make docs` generates this page from the schema. [Recipes](recipes.md) explains the syntax."
    lines = ["# Recipe keys", "", introduction, *header]
    for key in keys:
        meaning, _, default = entries[key]["description"].partition("\n\nDefault: ")
        if "." not in key and any(other.startswith(f"{key}.") for other in keys):
            lines += ["", f"## `{key}`"]
            lines += ["", meaning, *header] if meaning else header
            continue
        if key != "model.preset" and choices(entries[key]):
            meaning = f"{code_list(choices(entries[key]))}. {meaning}"
        name = key.partition(".")[2].removeprefix("*.") or key
        lines.append(f"| `{name}` | {default} | {meaning} |")
    return lines


def options_page():
    lines = ["# Commands and options", ""]
    lines.append(
        "`make docs` generates this page from the commands' help. [Commands](../commands.md) has what they share."
    )
    for name, command in commands():
        if getattr(command, "commands", None) or command.hidden:
            continue
        lines += ["", f"## `{name.removeprefix('spanloom ')}`", "", escaped(command.help)]
        rows = []
        for parameter in command.params:
            is_option = parameter.param_type_name == "option"
            words = [*parameter.opts, *parameter.secondary_opts] if is_option else []
            value = parameter.metavar or ("" if is_option else parameter.name.upper())
            has_default = parameter.default not in (None, False, "") and not parameter.secondary_opts
            default = "required" if parameter.required else f"`{parameter.default}`" if has_default else ""
            usage = " ".join([code_list(words), escaped(value)]).strip()
            rows.append([usage, default, escaped(getattr(parameter, "help", None) or "")])
        lines += table(["Argument", "Default", "Meaning"], rows) if rows else []
    return lines


def function_section(name, function):
    signature = inspect.signature(function)
    parameters = [value.replace(annotation=value.empty) for key, value in signature.parameters.items() if key != "self"]
    call = re.sub(r"<[^>]*>", "…", str(inspect.Signature(parameters)))
    summary, _, arguments = inspect.getdoc(function).partition("\n\nArgs:\n")
    arguments, _, ending = arguments.partition("\n\n")
    rows = [[f"`{key}`", escaped(text)] for key, text in re.findall(r"(?ms)^    (\S+): (.*?)(?=^    \S|\Z)", arguments)]
    lines = ["", f"## `{name}`", "", "```text", name + call, "```", "", escaped(summary)]
    return lines + (table(["Argument", "Meaning"], rows) if rows else []) + (["", escaped(ending)] if ending else [])


def python_page():
    lines = ["# Python functions", ""]
    lines.append(
        "`make docs` generates this page from the docstrings. [Commands](../commands.md#python) has an example."
    )
    for name in spanloom.__all__:
        if inspect.isfunction(getattr(spanloom, name)):
            lines += function_section(f"spanloom.{name}", getattr(spanloom, name))
    for name in PREDICTOR_METHODS:
        lines += function_section(f"load(…).{name}", getattr(Predictor, name))
    return lines


def supported_page():
    lines = ["# Families, metrics and formats", "", "`make docs` generates this page from the code's own tables."]
    lines += ["", "## Model families", "", "[Models](../models.md) says how they differ."]
    rows = []
    for model_type, family in ARCHITECTURES.items():
        presets = [name for name, config in family.presets.items() if config.model_type == model_type]
        rows.append([f"`{model_type}`", family.name, code_list(sorted(family.outputs)), code_list(presets)])
    lines += table(["`model_type`", "Family", "Outputs and pre-training heads", "Presets"], rows)
    lines += [
        "",
        "## Metrics",
        "",
        "Each score stores this method. [Evaluation](../evaluation.md#metrics) defines them.",
    ]
    rows = [[f"`{name}`", escaped(metric.method), metric.needs] for name, metric in (METRICS | ENTITY_METRICS).items()]
    lines += table(["Metric", "Method", "Needs"], rows)
    lines += ["", "## Files", "", "[Data](../data.md#files) says how each is read."]
    rows = [[name, code_list(reader.suffixes) or "Its content"] for name, reader in READERS.items()]
    lines += table(["Reader", "Recognized by"], rows)
    lines += ["", f"`predict --out` writes {code_list(WRITERS)}.", "", "## Exports"]
    rows = [[f"`{name}`", f"`spanloom[{name}]`" if name in RUNTIMES else ""] for name in FORMATS]
    lines += table(["[`--format`](../exports.md)", "Needs"], rows)
    limits = (
        "[recipes](../recipes.md#limits), [files](../data.md#files) and [requests](../serving.md#limits-and-errors)"
    )
    return [*lines, "", "## Limits", "", f"There are limits on {limits}."]


def generated_pages():
    """Return the text of each page, by its path."""
    pages = {
        "keys": keys_page,
        "reference/options": options_page,
        "reference/python": python_page,
        "reference/supported": supported_page,
    }
    return {ROOT / f"docs/{name}.md": "\n".join(render()) + "\n" for name, render in pages.items()}


if __name__ == "__main__":
    record_surface()
    for path, text in generated_pages().items():
        path.write_text(text)
