"""All that users' scripts can name, and the page of recipe keys. `make docs` runs this to write both."""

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
PROMISED, KEYS = ROOT / "tests/surface.txt", ROOT / "docs/keys.md"


def commands(command=None, name="spanloom"):
    command = command or typer.main.get_command(app)
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def recipe_keys(schema=None, key=""):
    """Each dotted key with its entry. `*` stands for a name of the user's own."""
    for form in (schema or json_schema()).get("anyOf", [schema or json_schema()]):
        for name, entry in form.get("properties", {}).items():
            yield (inner := f"{key}.{name}".lstrip(".")), entry
            yield from recipe_keys(entry, inner)
        if isinstance(values := form.get("additionalProperties"), dict):
            yield from recipe_keys(values, f"{key}.*")


def choices(entry):
    return list(dict.fromkeys(choice for form in entry["anyOf"] for choice in form.get("enum", ())))


def surface():
    """A line for each thing. What is required is log_text by a line's absence, so that a new requirement is a loss."""
    for name, command in commands():
        yield name
        arguments = [own for own in command.params if own.param_type_name == "argument"]
        options = [own for own in command.params if own not in arguments]
        yield from (f"{name} argument {at}: {own.name}" for at, own in enumerate(arguments))
        yield from (f"{name} {flag}" for own in options for flag in (*own.opts, *own.secondary_opts))
        yield f"{name} needs only: {' '.join(own.name for own in command.params if own.required)}".strip()
    for key, entry in recipe_keys():
        yield from (f"recipe {key}", *(f"recipe {key}: {choice}" for choice in choices(entry)))
    yield from (
        f"cluster {own.__name__}.{key}" for own in (Cluster, Slurm, Kubernetes, Cloud) for key in own.model_fields
    )
    functions = {name: getattr(spanloom, name) for name in spanloom.__all__}
    for name, own in (functions | {f"load().{x}": getattr(Predictor, x) for x in ("predict", "probabilities")}).items():
        yield f"python {name}"
        parameters = list(inspect.signature(own).parameters.values()) if inspect.isfunction(own) else []
        for at, one in enumerate(parameters):
            yield f"python {name}: {one.name}" + f", at {at}" * (one.kind == one.POSITIONAL_OR_KEYWORD)
        if parameters:
            yield f"python {name} needs only: {' '.join(one.name for one in parameters if one.default is one.empty)}"
    for kind, names in (
        ("task", builtin.all_names()),
        ("metric", METRICS | ENTITY_METRICS),
        ("shipped", shipped_recipes()),
    ):
        yield from (f"{kind} {name}" for name in names)


def keys_page():
    entries, order = dict(recipe_keys()), described()
    lines = ["# Recipe keys", "", "Made from the schema by `make docs`. [Recipes](recipes.md) explains the language."]
    header = ["", "| Key | Default | Meaning |", "|---|---|---|"]
    lines += header
    for key in order:
        meaning, _, default = entries[key]["description"].partition("\n\nDefault: ")
        if any(other.startswith(f"{key}.") for other in order) and "." not in key:
            lines += ["", f"## `{key}`", *["", meaning] * bool(meaning), *header]
            continue
        listed = ", ".join(f"`{own}`" for own in choices(entries[key]) if key != "model.preset")
        name = key.partition(".")[2].removeprefix("*.") or key
        lines.append(f"| `{name}` | {default} | {f'{listed}. ' * bool(listed)}{meaning} |")
    return "\n".join(lines) + "\n"


def described():
    lines = (ROOT / "src/spanloom/recipe/keys.yaml").read_text().splitlines()
    return [line.partition(":")[0] for line in lines if line and not line.startswith("#")]


if __name__ == "__main__":
    KEYS.write_text(keys_page())
    promised = PROMISED.read_text().splitlines() if PROMISED.exists() else []
    PROMISED.write_text("".join(f"{line}\n" for line in sorted({*promised, *surface()})))
