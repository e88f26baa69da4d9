"""Looks up the `Key` annotation of any recipe key. The table is derived from the settings classes."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin

from spanloom.models.architectures import CONFIG_KEYS, DROPOUT_KEYS
from spanloom.recipe.schema import Recipe
from spanloom.settings import Key, Settings


def collect_keys(annotation: Any, prefix: str = "") -> Iterator[tuple[str, Key | None]]:
    """Yield the dotted name and the `Key` of every field within a type. `*` stands for a name that the user chooses."""
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Settings):
        for attribute, field in annotation.model_fields.items():
            name = field.alias or attribute
            yield prefix + name, annotation.annotated_keys().get(name)
            yield from collect_keys(field.annotation, f"{prefix}{name}.")
    for argument in get_args(annotation):
        yield from collect_keys(argument, f"{prefix}*." if get_origin(annotation) is dict else prefix)


KEYS = {name: key for name, key in collect_keys(Recipe) if key}
# These keys are not fields: `model` accepts the keys of config.json, and `vars` is consumed before validation.
KEYS |= {f"model.{name}": Key(resume="guarded" if name in DROPOUT_KEYS else "fixed") for name in CONFIG_KEYS}
KEYS["vars"] = Key(resume="free", eval_override=True)
_SECTION_PREFIXES = {name.rpartition(".")[0] + "." for name in KEYS if "." in name} | {""}


def find_key(keys: Sequence[str]) -> Key:
    """Return the annotation of a key such as ("tasks", "nli", "train") or ("train", "1", "steps").

    An item inside a key's value has that key's annotation. An unknown key has the default `Key()`.
    """
    prefix = ""
    for part in keys:
        if f"{prefix}*." in _SECTION_PREFIXES:
            prefix += "*."
        elif prefix in _SECTION_PREFIXES and not part.isdecimal():  # A number is the index of a phase or a stage.
            prefix += f"{part}."
    return KEYS.get(prefix.removesuffix("."), Key())


def is_eval_override(keys: Sequence[str]) -> bool:
    """Return whether `spanloom eval` accepts an override of this key."""
    return find_key(keys[:1]).eval_override or find_key(keys).eval_override


def default_value(section: Any, keys: Sequence[str]) -> Any:
    """Return the default of a key that is set in a validated recipe or section, or None if it has no default."""
    name, *rest = keys
    if isinstance(section, list):  # A single phase or stage is written without its index.
        return default_value(section[int(name)], rest) if name.isdecimal() else default_value(section[0], keys)
    if rest:
        return default_value(dict(section)[name], rest)
    field = type(section).model_fields.get(name) if isinstance(section, Settings) else None
    return field.get_default(call_default_factory=True) if field and not field.is_required() else None
