"""`KEY=VALUE` on the command line."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from spanloom.errors import InputError
from spanloom.readers.objects import parse_index
from spanloom.recipe.document import DEEPEST, Document, Keys, from_mapping, parse, whole_characters
from spanloom.recipe.paths import RelativePath, anchor_paths
from spanloom.storage.stores import is_url, reject_credentials
from spanloom.tasks.settings import TEMPLATES
from spanloom.training.settings import ALTERNATIVES, inherited

Overrides = Iterable[str] | Mapping[str, Any]

# The key that a section's short form stands for, by the section's own key.
_SHORT_FOR = {"model": "from", "optimizer": "name", "learning_rate": "peak"}
_EITHER = (*ALTERNATIVES, ("from", "preset", "config"))  # Each key displaces the others of its group.


class Change(NamedTuple):
    keys: Keys
    value: Any
    origin: str


def apply_overrides(document: Document, overrides: Overrides) -> None:
    for change in changes_in(overrides):
        apply(document, *change)


def changes_in(overrides: Overrides) -> list[Change]:
    if isinstance(overrides, Mapping):
        given = from_mapping(dict(overrides)).values
        return [Change(tuple(key.split(".")), value, f"the override {key}") for key, value in given.items()]
    changes = []
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = (reject_credentials(override) if is_url(override) else override).partition("=")
        key, text = whole_characters(key, "An override"), whole_characters(text, "An override", may_name_a_file=True)
        keys, origin = tuple(key.strip().split(".")), f"the override {override}"
        if not equals or not all(keys):
            raise InputError(f"{override!r} is not an override. Write KEY=VALUE, as in train.steps=50.")
        changes.append(Change(keys, _value(keys, text.strip(), origin), origin))
    return changes


def _value(keys: Keys, text: str, origin: str) -> Any:
    """Lists, mappings and quoted text are YAML. The rest stands as typed, so that templates need no second quotes."""
    is_template = (keys[0] == "tasks" and ".".join(keys[2:]) in TEMPLATES) or keys == ("tokenizer", "add")
    if text in ("", "null") or text.startswith(("[", '"', "'") if is_template else ("[", '"', "'", "{")):
        return parse(text, origin, {}, keys)
    return text


def _refuse_stray_bytes(value: Any, key: str) -> None:
    """A terminal in another encoding sends them, and only a path can use them."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _refuse_stray_bytes(inner, key)
    elif isinstance(value, str) and (not isinstance(value, RelativePath) or value.kind == "metric"):
        whole_characters(value, f"the override {key}")


def apply(document: Document, keys: Keys, value: Any, origin: str) -> None:
    if len(keys) > DEEPEST:
        raise InputError(f"{origin}: its key is past the limit of {DEEPEST} levels.")
    section: Any = document.values
    if keys == ("model",) and isinstance(value, str) and isinstance(model := section.get("model"), dict):
        # It is short for `model.from`. Only a preset's sizes have nothing to say about another model.
        is_fresh = model.get("preset") or model.get("config")
        section["model"] = {key: own for key, own in model.items() if key == "dropout_rate" or not is_fresh}
        keys = ("model", "from")
    for depth, key in enumerate(keys):
        slot: Any = key
        if isinstance(section, list) and len(section) == 1 and isinstance(section[0], dict) and not key.isdecimal():
            section = section[0]  # One stage or phase may be addressed without its number.
        if isinstance(section, list):
            if (slot := parse_index(key, len(section))) is None:
                where = ".".join(keys[:depth])
                raise InputError(f"{origin}: {where} is a list of {len(section)}. Name an item by its number, from 0.")
        elif not isinstance(section, dict):
            raise InputError(f"{origin}: {'.'.join(keys[:depth])} is a single value, and has no key {key!r}.")

        if depth == len(keys) - 1:
            if keys[0] in ("train", "model") and isinstance(section, dict) and value is not None:
                for other in next((group for group in _EITHER if key in group), ()):
                    section.pop(other, None)
            if (
                keys[0] == "mixtures"
                and keys[2:] == ("rates",)
                and isinstance(section.get("rates"), dict)
                and isinstance(value, str)
            ):
                section.setdefault("tasks", list(section["rates"]))
            section[slot] = anchor_paths(value, keys, Path.cwd())
            if keys[0] not in ("vars", "sweep"):  # These may yet become part of a path.
                _refuse_stray_bytes(section[slot], ".".join(keys))
            break
        inner = section[slot] if isinstance(section, list) else section.get(key)
        if (
            inner is None
            and depth == 2
            and keys[0] == "train"
            and isinstance(document.values["train"], list)
            and keys[1].isdecimal()
        ):
            # One key of a section that the phase inherits is changed, and the others stay.
            phase = inherited(document.values["train"])[int(keys[1])]
            inner = copy.deepcopy(phase.get(key)) if isinstance(phase, dict) else None
        if inner is None:
            inner = {}
        elif not isinstance(inner, dict | list) and key in _SHORT_FOR and keys[0] in ("train", "model"):
            inner = {_SHORT_FOR[key]: inner}
        section[slot] = inner
        section = inner
        document.origins.setdefault(keys[: depth + 1], origin)
    document.origins = {place: text for place, text in document.origins.items() if place[: len(keys)] != keys}
    document.origins[keys] = origin
