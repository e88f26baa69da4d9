"""From a file, a shipped recipe's name or a run folder, with overrides, to a checked `Recipe`; and back to YAML."""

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
from spanloom.recipe.document import Document, Keys, from_mapping, read_document
from spanloom.recipe.overrides import Overrides, apply_overrides
from spanloom.recipe.paths import RelativePath, anchor_paths
from spanloom.recipe.schema import Recipe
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


def find_recipe(name: str | os.PathLike[str]) -> Path:
    if is_url(name):
        url = str(name) if str(name).endswith((".yaml", ".yml")) else join_address(str(name), "recipe.yaml")
        return cached_download(*next(iter(list_remote_files(url).items())))
    path, shipped = expand_user(name), shipped_recipes()
    if ((run := RunFolder(path)).exists or run.is_evaluation) and run.recipe.is_file():
        return run.recipe
    if path.exists() and not path.is_dir():
        return path
    if str(name) in shipped:
        return shipped[str(name)]
    if path.is_dir():
        raise InputError(f"{path} is a folder, but not a run: it lacks run.json or recipe.yaml. Name a recipe file.")
    nearby = [str(file) for file in sorted(path.parent.glob("*.y*ml"))]
    raise InputError(f"{str(name)!r} is neither a file nor a shipped recipe. {suggest(str(name), [*shipped, *nearby])}")


def load_recipe(source: RecipeSource, overrides: Overrides = (), also: Iterable[str] = ()) -> tuple[Recipe, Document]:
    """The recipe, and the document that knows its lines. Built-in tasks that it uses, or `also` names, are added."""
    document = read_recipe(source)
    apply_overrides(document, overrides)
    if document.values.get("sweep") is not None:
        raise document.error(("sweep",), "this command takes one recipe. Name a member's run, or set sweep=null.")
    return parse_recipe(document, also), document


def read_recipe(source: RecipeSource) -> Document:
    if isinstance(source, Document):
        return copy.deepcopy(source)
    if isinstance(source, Mapping):
        document, base = from_mapping(dict(source)), Path.cwd()
    else:
        path = find_recipe(source)
        document, base = read_document(path), path.absolute().parent
    document.values = anchor_paths(document.values, (), base)
    return document


def resolve_values(document: Document) -> dict[str, Any]:
    """Its values as they stand anywhere: with variables filled in and paths made absolute, but no default."""
    values = {key: value for key, value in document.values.items() if value is not None}
    variables = values.pop("vars", {})
    if not isinstance(variables, dict) or any(isinstance(value, dict | list) for value in variables.values()):
        raise document.error(("vars",), "give each variable one value, as in {kind: matched}.")
    return dict(_filled(values, {"seed": _filled(values.get("seed", 0), variables)} | variables))


def parse_recipe(document: Document, also: Iterable[str] = ()) -> Recipe:
    values = resolve_values(document)
    with errors_located_in(document):
        add_builtins(values, also)
        _add_config_file(values.get("model"))
    recipe = validate_settings(Recipe, values, document)
    with errors_located_in(document):
        _check_references(recipe)
    return recipe


def validate_settings(kind: type[S], values: dict[str, Any], document: Document) -> S:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise _explain(error.errors(), values, document) from None


@contextmanager
def errors_located_in(document: Document) -> Iterator[None]:
    """Give the recipe's file and line to any error that names one of its keys."""
    try:
        yield
    except SettingError as error:
        raise document.located(error) from None


def to_yaml(values: Any, one_line: bool = False, for_others: bool = False) -> str:
    """Other programs read YAML 1.1, in which `no` and `1:30` are not text unless they are quoted."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = one_line or None, 2**20
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda data: True
    if for_others:
        yaml.version, yaml.default_flow_style = (1, 1), False
        values = _with_blocks(values)
        yaml.representer.add_representer(
            LiteralScalarString, lambda own, x: own.represent_scalar("tag:yaml.org,2002:str", str(x), "|")
        )
    yaml.dump(values, text)
    return text.getvalue().removeprefix("%YAML 1.1\n---\n").removesuffix("...\n").rstrip("\n")


def _with_blocks(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_blocks(inner) for key, inner in value.items()}
    return LiteralScalarString(value) if isinstance(value, str) and "\n" in value else value


def unknown_task(name: str, recipe: Recipe) -> str:
    unset = " A variable in it is not set under `vars`." if _VARIABLE.search(name) else ""
    near = suggest(name, [*recipe.tasks, *recipe.mixtures, *builtin.all_names()], 0)
    own = suggest(name, [*recipe.tasks, *recipe.mixtures])
    return f"there is no task {name!r}.{unset} {near or f'{own} `spanloom tasks` lists the built-in ones.'.strip()}"


def _filled(value: Any, variables: Mapping[str, Any]) -> Any:
    """Variables filled in and paths made absolute. Any other `${name}` stays: in a template it is `$` and a column."""
    if isinstance(value, dict):
        return {_filled(key, variables): _filled(inner, variables) for key, inner in value.items()}
    if isinstance(value, list):
        return [_filled(inner, variables) for inner in value]
    if not isinstance(value, str):
        return value
    text = str(_VARIABLE.sub(lambda found: str(variables.get(found[1], found[0])), value))
    return value.absolute(text) if isinstance(value, RelativePath) else text


def _add_config_file(model: Any) -> None:
    """`config: FILE` is short for a preset with that file's keys. The vocabulary's size stays the tokenizer's."""
    if isinstance(model, dict) and (file := model.pop("config", None)):
        try:
            config = parse_config(read_json(Path(str(file))), file)
        except (InputError, OSError) as error:
            raise SettingError("model.config", str(error)) from None
        if architecture_of(config).generates or model.get("from") or model.get("preset"):
            raise SettingError(
                "model.config", "this gives fresh weights to an encoder, in place of `from` or `preset`."
            )
        left_out = {"vocab_size", "pad_token_id", *(DROPOUT_KEYS if "dropout_rate" in model else ())}
        preset = next(name for name, size in PRESETS.items() if size == type(config).model_validate({}))
        model |= {"preset": preset} | config.model_dump(exclude=left_out, exclude_none=True) | model


def _check_references(recipe: Recipe) -> None:
    references = [
        (f"{phase_key(at, len(recipe.train))}.task", own.task) for at, own in enumerate(recipe.train) if own.task
    ]
    references += [("evaluate.task", name) for name in recipe.evaluate.task or ()]
    references += [(f"mixtures.{name}.tasks", part) for name, m in recipe.mixtures.items() for part in m.tasks]
    for key, name in references:
        if name not in recipe.tasks and name not in recipe.mixtures:
            raise SettingError(key, unknown_task(name, recipe))
    for name in recipe.mixtures:
        expand_mixture(name, recipe.mixtures)
    if recipe.trains and recipe.evaluate.split:
        raise SettingError("evaluate.split", "this is for a recipe with no `train`. A run validates, and tests once.")


def _explain(errors: list[ErrorDetails], values: dict[str, Any], document: Document) -> InputError:
    """The first fault, under the keys that the user wrote and not the ones that validation took on its way."""
    # Of a union's complaints, the one that got furthest is about the form that was meant.
    first_keys = _written_keys(errors[0], values)
    error = max(
        (error for error in errors if _written_keys(error, values)[: len(first_keys)] == first_keys),
        key=lambda error: len(_written_keys(error, values)),
    )
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        problem = "this key is needed."
    elif error["type"] not in ("invalid_key", "value_error"):
        if error["type"] in ("model_type", "dict_type"):
            problem = "Input should be a section of `key: value` pairs"
        given = "empty" if error["input"] is None else quote(str(error["input"]))
        problem = f"{problem.replace('Input', 'it').partition(', unable')[0]}; this is {given}."
    return document.error(_written_keys(error, values), problem)


def _written_keys(error: ErrorDetails, values: Any) -> Keys:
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
