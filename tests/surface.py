"""Lists the public surface, which is all that users' scripts can name. `make docs` records it."""

import inspect
from pathlib import Path

import typer

import spanloom
from spanloom.cli.app import app
from spanloom.inference.predictor import Predictor
from spanloom.launch.settings import Cloud, Cluster, Kubernetes, Slurm
from spanloom.metrics.catalogue import ENTITY_METRICS, METRICS
from spanloom.recipe.json_schema import json_schema
from spanloom.recipe.loading import shipped_recipes
from spanloom.tasks import builtin

ROOT = Path(__file__).parents[1]
SURFACE_FILE = ROOT / "tests/surface.txt"
PREDICTOR_METHODS = ("predict", "probabilities", "predict_file", "predict_to_file", "stream")


def commands(command=None, name="spanloom"):
    """Yield every command and subcommand, with its full name."""
    command = command or typer.main.get_command(app)
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{name} {word}")


def recipe_keys(schema=None, parent=""):
    """Yield each dotted key with its entry in the JSON Schema. `*` stands for a name that the user chooses."""
    schema = schema or json_schema()
    for form in schema.get("anyOf", [schema]):
        for name, entry in form.get("properties", {}).items():
            key = f"{parent}.{name}".lstrip(".")
            yield key, entry
            yield from recipe_keys(entry, key)
        if isinstance(form.get("additionalProperties"), dict):
            yield from recipe_keys(form["additionalProperties"], f"{parent}.*")


def choices(entry):
    return list(dict.fromkeys(choice for form in entry["anyOf"] for choice in form.get("enum", ())))


def surface():
    """Yield a line for each public name. Required arguments share one line, which a new requirement would remove."""
    yield from command_lines()
    yield from python_lines()
    for key, entry in recipe_keys():
        yield f"recipe {key}"
        yield from (f"recipe {key}: {choice}" for choice in choices(entry))
    for section in (Cluster, Slurm, Kubernetes, Cloud):
        yield from (f"cluster {section.__name__}.{key}" for key in section.model_fields)
    yield from (f"task {name}" for name in builtin.all_names())
    yield from (f"metric {name}" for name in METRICS | ENTITY_METRICS)
    yield from (f"shipped {name}" for name in shipped_recipes())


def command_lines():
    for name, command in commands():
        yield name
        arguments = [param for param in command.params if param.param_type_name == "argument"]
        options = [param for param in command.params if param not in arguments]
        yield from (f"{name} argument {index}: {argument.name}" for index, argument in enumerate(arguments))
        yield from (f"{name} {flag}" for option in options for flag in (*option.opts, *option.secondary_opts))
        yield f"{name} needs only: {' '.join(param.name for param in command.params if param.required)}".strip()


def python_lines():
    exported = {name: getattr(spanloom, name) for name in spanloom.__all__}
    exported |= {f"load().{method}": getattr(Predictor, method) for method in PREDICTOR_METHODS}
    for name, value in exported.items():
        yield f"python {name}"
        parameters = inspect.signature(value).parameters.values() if inspect.isfunction(value) else []
        for index, parameter in enumerate(parameters):
            position = f", at {index}" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"python {name}: {parameter.name}{position}"
        if parameters:
            required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
            yield f"python {name} needs only: {' '.join(required)}"


def described_keys():
    lines = (ROOT / "src/spanloom/recipe/keys.yaml").read_text().splitlines()
    return [line.partition(":")[0] for line in lines if line and not line.startswith("#")]


def record_surface():
    recorded = SURFACE_FILE.read_text().splitlines() if SURFACE_FILE.exists() else []
    SURFACE_FILE.write_text("".join(f"{line}\n" for line in sorted({*recorded, *surface()})))
