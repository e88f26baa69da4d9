"""Parses `KEY=VALUE` overrides, and applies them to a recipe before it is validated."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from spanloom.errors import InputError
from spanloom.readers.objects import parse_index
from spanloom.recipe.derived import unmark_overridden
from spanloom.recipe.document import MAX_DEPTH, Document, Keys, copy_values, find_strings, join_surrogates, parse_yaml
from spanloom.recipe.keys import find_key
from spanloom.recipe.paths import RelativePath, anchor_paths
from spanloom.recipe.tables_in_memory import with_tables_as_files
from spanloom.storage.stores import is_url, reject_credentials
from spanloom.training.settings import inherit_phase_keys

Overrides = Iterable[str] | Mapping[str, Any]


class Change(NamedTuple):
    """A new value for one key, from an override or a sweep."""

    keys: Keys
    value: Any
    origin: str  # where the change was written, for error messages


def apply_overrides(document: Document, overrides: Overrides) -> None:
    for change in changes_in(overrides):
        apply(document, *change)


def changes_in(overrides: Overrides) -> list[Change]:
    """Parse `KEY=VALUE` strings, or a mapping from dotted keys to values."""
    if isinstance(overrides, Mapping):
        values = copy_values(with_tables_as_files(dict(overrides)))
        return [Change(tuple(key.split(".")), value, f"the override {key}") for key, value in values.items()]
    return [_parse_override(override) for override in ([overrides] if isinstance(overrides, str) else overrides)]


def _parse_override(override: str) -> Change:
    """Lists, mappings and quoted text are read as YAML. The rest is taken as typed, so templates need no quotes."""
    key, equals, text = (reject_credentials(override) if is_url(override) else override).partition("=")
    keys = tuple(join_surrogates(key, "An override").strip().split("."))
    text = join_surrogates(text, "An override", may_be_path=True).strip()
    if not equals or not all(keys):
        raise InputError(f"{override!r} is not an override. Write KEY=VALUE, as in train.steps=50.")
    origin = f"the override {override}"
    is_mapping = text.startswith("{") and find_key(keys).syntax == "yaml"
    is_yaml = is_mapping or text in ("", "null") or text.startswith(("[", '"', "'"))
    return Change(keys, parse_yaml(text, origin, keys)[0] if is_yaml else text, origin)


def apply(document: Document, keys: Keys, value: Any, origin: str) -> None:
    """Set one key of the document, and create the sections above it."""
    if len(keys) > MAX_DEPTH:
        raise InputError(f"{origin}: its key is past the limit of {MAX_DEPTH} levels.")
    model = document.values.get("model")
    if keys == ("model",) and isinstance(value, str) and isinstance(model, dict):
        keys = ("model", "from")
        if model.get("preset") or model.get("config"):  # The sizes of fresh weights don't apply to another model.
            document.values["model"] = {"dropout_rate": model["dropout_rate"]} if "dropout_rate" in model else {}
    section, slot = _find_slot(document.values, keys[:1], origin)
    for depth in range(1, len(keys)):
        child = section[slot] if isinstance(section, list) else section.get(slot)
        section[slot] = _as_section(child, keys[:depth], document)
        document.origins.setdefault(keys[:depth], origin)
        section, slot = _find_slot(section[slot], keys[: depth + 1], origin)

    unmark_overridden(document.values, keys, section)
    if isinstance(section, dict) and value is not None:
        for name in find_key(keys).replaces:
            section.pop(name, None)
        sets_rates = keys[0] == "mixtures" and keys[2:] == ("rates",)
        if sets_rates and isinstance(value, str) and isinstance(section.get("rates"), dict):
            section.setdefault("tasks", list(section["rates"]))  # The old rates may be the only list of the tasks.
    section[slot] = anchor_paths(value, keys, Path.cwd())
    if keys[0] not in ("vars", "sweep"):  # Their values may still become part of a path.
        for _, text in find_strings(section[slot]):
            # A terminal with another encoding sends bytes that are not UTF-8, and only a path may contain those.
            if not isinstance(text, RelativePath) or text.kind == "metric":
                join_surrogates(text, f"the override {'.'.join(keys)}")
    document.origins = {other: text for other, text in document.origins.items() if other[: len(keys)] != keys}
    document.origins[keys] = origin


def _find_slot(section: Any, keys: Keys, origin: str) -> tuple[Any, Any]:
    """Return the dictionary or list that holds the last part of `keys`, and the name or index of that part in it."""
    name = keys[-1]
    parent = ".".join(keys[:-1])
    if isinstance(section, dict):
        return section, name
    if not isinstance(section, list):
        raise InputError(f"{origin}: {parent} is a single value, and has no key {name!r}.")
    if len(section) == 1 and isinstance(section[0], dict) and not name.isdecimal():
        return section[0], name  # A single stage or phase can be addressed without its index.
    index = parse_index(name, len(section))
    if index is None:
        raise InputError(f"{origin}: {parent} is a list of {len(section)}. Name an item by its number, from 0.")
    return section, index


def _as_section(value: Any, keys: Keys, document: Document) -> Any:
    """Return the current value of `keys` in a form in which a key below it can be set."""
    phases = document.values.get("train")
    if value is None and len(keys) == 3 and keys[0] == "train" and keys[1].isdecimal() and isinstance(phases, list):
        # The phase inherits this section. One of its keys changes, and the others keep their inherited values.
        phase = inherit_phase_keys(phases)[int(keys[1])]
        value = copy.deepcopy(phase.get(keys[2])) if isinstance(phase, dict) else None
    if value is None:
        return {}
    short_for = find_key(keys).short_for
    return {short_for: value} if short_for and not isinstance(value, dict | list) else value
