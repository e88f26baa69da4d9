"""Loads a validated `Recipe` from a file, a shipped recipe's name or a run folder, and writes values back as YAML."""

import copy
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import LiteralScalarString

from spanloom.errors import InputError, SettingError, quote, suggest
from spanloom.models.architectures import DROPOUT_KEYS, PRESETS, architecture_of, parse_config
from spanloom.recipe.builtins import add_builtins
from spanloom.recipe.document import Document, Keys, copy_values, map_strings, read_document
from spanloom.recipe.overrides import Overrides, apply_overrides
from spanloom.recipe.paths import RelativePath, anchor_paths, explain_lost_input
from spanloom.recipe.schema import Recipe
from spanloom.recipe.tables_in_memory import with_tables_as_files
from spanloom.runs.folder import RunFolder
from spanloom.settings import Settings
from spanloom.storage.files import expand_user, read_json
from spanloom.storage.remote_files import cached_download, list_remote_files
from spanloom.storage.stores import is_url, join_address
from spanloom.tasks import builtin
from spanloom.tasks.mixtures import expand_mixture
from spanloom.training.phases import phase_key

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Document
S = TypeVar("S", bound=Settings)
SHIPPED = Path(__file__).with_name("shipped")
_VARIABLE = re.compile(r"\$\{([\w-]+)\}")


def shipped_recipes() -> dict[str, Path]:
    return {file.stem: file for file in sorted(SHIPPED.glob("*.yaml"), key=lambda file: file.stem)}


def _find_recipe_file(name: str | os.PathLike[str]) -> Path:
    if is_url(name):
        url = str(name) if str(name).endswith((".yaml", ".yml")) else join_address(str(name), "recipe.yaml")
        return cached_download(*next(iter(list_remote_files(url).items())))
    path = expand_user(name)
    run = RunFolder(path)
    if (run.exists or run.is_evaluation) and run.recipe.is_file():
        return run.recipe
    if path.exists() and not path.is_dir():
        return path
    shipped = shipped_recipes()
    if str(name) in shipped:
        return shipped[str(name)]
    if path.is_dir():
        raise InputError(f"{path} is a folder, but not a run: it lacks run.json or recipe.yaml. Name a recipe file.")
    nearby = [str(file) for file in sorted(path.parent.glob("*.y*ml"))]
    raise InputError(f"{str(name)!r} is neither a file nor a shipped recipe. {suggest(str(name), [*shipped, *nearby])}")


def load_recipe(source: RecipeSource, overrides: Overrides = (), also: Iterable[str] = ()) -> tuple[Recipe, Document]:
    """Read a recipe, apply the overrides and parse it. Return it with its document, which knows each key's line."""
    document = read_recipe(source)
    apply_overrides(document, overrides)
    if document.values.get("sweep") is not None:
        raise document.error(("sweep",), "this command takes one recipe. Name a member's run, or set sweep=null.")
    return parse_recipe(document, also), document


def read_recipe(source: RecipeSource) -> Document:
    """Read a recipe without validating it. Its paths are relative to its file, or else to the current folder."""
    if isinstance(source, Document):
        return copy.deepcopy(source)
    if isinstance(source, Mapping):
        return Document(anchor_paths(copy_values(with_tables_as_files(dict(source))), (), Path.cwd()))
    path = _find_recipe_file(source)
    document = read_document(path)
    return Document(anchor_paths(document.values, (), path.absolute().parent), document.origins)


def resolve_values(document: Document) -> dict[str, Any]:
    """Return the document's values with variables substituted and paths made absolute, but without defaults."""
    values = {key: value for key, value in document.values.items() if value is not None}
    variables = values.pop("vars", {})
    if not isinstance(variables, dict) or any(isinstance(value, dict | list) for value in variables.values()):
        raise document.error(("vars",), "give each variable one value, as in {kind: matched}.")
    return dict(_substitute(values, {"seed": _substitute(values.get("seed", 0), variables)} | variables))


def parse_recipe(document: Document, also: Iterable[str] = ()) -> Recipe:
    """Validate a document. The built-in tasks that it uses, and any others that the caller names, are added."""
    values = resolve_values(document)
    with errors_located_in(document):
        add_builtins(values, also)
        _expand_config_file(values.get("model"))
        recipe = validate_settings(Recipe, values, document)
        _check_references(recipe)
    return recipe


def validate_settings(settings_class: type[S], values: dict[str, Any], document: Document) -> S:
    """Validate `values`, and report the first error with its line in `document`."""
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        raise document.error(*_explain_first_error(error.errors(), values)) from None


@contextmanager
def errors_located_in(document: Document) -> Iterator[None]:
    """Add the recipe's file and line to any error that names one of its keys."""
    try:
        yield
    except SettingError as error:
        problem = explain_lost_input(document.values, error.key) or error.problem
        raise document.error(tuple(error.key.split(".")), problem) from None


def to_yaml(values: Any, one_line: bool = False, yaml_1_1: bool = False) -> str:
    """Format values as YAML. Other programs read YAML 1.1, in which the strings `no` and `1:30` need quotes."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = one_line or None
    yaml.width = 2**20
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda data: True
    if yaml_1_1:
        yaml.version = (1, 1)
        yaml.default_flow_style = False
        values = map_strings(lambda _, text: LiteralScalarString(text) if "\n" in text else text, values)
        yaml.representer.add_representer(
            LiteralScalarString, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), "|")
        )
    stream = io.StringIO()
    yaml.dump(values, stream)
    return stream.getvalue().removeprefix("%YAML 1.1\n---\n").removesuffix("...\n").rstrip("\n")


def unknown_task(name: str, recipe: Recipe) -> str:
    """Return the message for a task name that is neither in the recipe nor built in."""
    declared = [*recipe.tasks, *recipe.mixtures]
    variable_hint = " A variable in it is not set under `vars`." if _VARIABLE.search(name) else ""
    hint = suggest(name, [*declared, *builtin.all_names()], max_listed=0)
    hint = hint or f"{suggest(name, declared)} `spanloom tasks` lists the built-in ones.".strip()
    return f"there is no task {name!r}.{variable_hint} {hint}"


def _substitute(value: Any, variables: Mapping[str, Any]) -> Any:
    """Substitute variables and make paths absolute. An undefined `${name}` stays, since a template can contain it."""
    if isinstance(value, dict):
        return {_substitute(key, variables): _substitute(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_substitute(item, variables) for item in value]
    if not isinstance(value, str):
        return value
    text = str(_VARIABLE.sub(lambda match: str(variables.get(match[1], match[0])), value))
    return value.absolute(text) if isinstance(value, RelativePath) else text


def _expand_config_file(model: Any) -> None:
    """Replace `config: FILE` with a preset and that file's keys. The vocabulary size still comes from the tokenizer."""
    file = model.pop("config", None) if isinstance(model, dict) else None
    if not file:
        return
    try:
        config = parse_config(read_json(Path(str(file))), file)
    except (InputError, OSError) as error:
        raise SettingError("model.config", str(error)) from None
    if architecture_of(config).generates or model.get("from") or model.get("preset"):
        raise SettingError("model.config", "this gives fresh weights to an encoder, in place of `from` or `preset`.")
    excluded = {"vocab_size", "pad_token_id", *(DROPOUT_KEYS if "dropout_rate" in model else ())}
    default_preset = next(name for name, preset in PRESETS.items() if preset == type(config).model_validate({}))
    model |= {"preset": default_preset} | config.model_dump(exclude=excluded, exclude_none=True) | model


def _check_references(recipe: Recipe) -> None:
    """Check that every task that the recipe names exists, and that no mixture contains itself."""
    phases = recipe.train
    references = [(f"{phase_key(i, len(phases))}.task", phase.task) for i, phase in enumerate(phases) if phase.task]
    references += [("evaluate.task", name) for name in recipe.evaluate.task or ()]
    for name, mixture in recipe.mixtures.items():
        references += [(f"mixtures.{name}.tasks", task) for task in mixture.tasks]
    for key, name in references:
        if name not in recipe.tasks and name not in recipe.mixtures:
            raise SettingError(key, unknown_task(name, recipe))
    for name in recipe.mixtures:
        expand_mixture(name, recipe.mixtures)
    if recipe.trains and recipe.evaluate.split:
        raise SettingError("evaluate.split", "this is for a recipe with no `train`. A run validates, and tests once.")
    if recipe.trains and recipe.evaluate.precision:
        raise SettingError("evaluate.precision", "this is for a recipe with no `train`. Use `eval --precision`.")


def _explain_first_error(errors: list[ErrorDetails], values: dict[str, Any]) -> tuple[Keys, str]:
    """Return the key and a plain description of the first of pydantic's errors."""
    # A union reports an error for each member. The deepest one is about the form that the user meant.
    first_keys = _written_keys(errors[0], values)
    related = [error for error in errors if _written_keys(error, values)[: len(first_keys)] == first_keys]
    error = max(related, key=lambda error: len(_written_keys(error, values)))
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        problem = "this key is needed."
    elif error["type"] not in ("invalid_key", "value_error"):
        if error["type"] in ("model_type", "dict_type"):
            problem = "Input should be a section of `key: value` pairs"
        actual = "empty" if error["input"] is None else quote(str(error["input"]))
        problem = f"{problem.replace('Input', 'it').partition(', unable')[0]}; this is {actual}."
    return _written_keys(error, values), problem


def _written_keys(error: ErrorDetails, values: Any) -> Keys:
    """Return an error's location as the user wrote it, without union tags or the indices of implied lists."""
    keys = []
    for part in error["loc"]:
        if (isinstance(values, dict) and part in values) or (isinstance(values, list) and isinstance(part, int)):
            keys.append(str(part))
            values = values[part]  # type: ignore[index]
    if error["type"] == "missing":
        keys.append(str(error["loc"][-1]))
    elif error["type"] == "invalid_key" and (isinstance(values, dict | list) or not error["ctx"]["key"].isdecimal()):
        keys.append(error["ctx"]["key"])
    return tuple(keys)
