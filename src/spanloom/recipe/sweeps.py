"""Expands a recipe's `sweep` section into one recipe for each combination of a variant and swept values."""

import copy
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from spanloom.errors import suggest
from spanloom.models.released import STARTER_MODEL
from spanloom.recipe.document import Document, Keys
from spanloom.recipe.keys import find_key
from spanloom.recipe.overrides import Change, apply
from spanloom.runs.sweeps import VARIANT
from spanloom.storage.manifest import combined_hash

_MAX_MEMBERS = 1000
_MAX_VALUE_LENGTH = 40  # in a member's name
_VAGUE_NAMES = ("from", "preset", "name", "peak", "every")  # A member's name uses the section's name for these keys.
_VARIANT_NAME = re.compile(r"\w[\w.-]{0,59}")
Axes = dict[Keys, list[Change]]  # a change for each value of each swept key


@dataclass(frozen=True)
class Member:
    """One run of a sweep."""

    name: str  # also the name of its folder
    values: dict[str, str]  # the value of each swept key, as text
    document: Document
    after: str | None = None  # the member whose trained model it starts from


class _Variant(NamedTuple):
    changes: list[Change]
    after: str | None  # the variant whose trained model it starts from
    axes: Axes  # keys that are swept for this variant alone, and for those that start from it

    @property
    def tasks(self) -> set[str]:
        return {keys[1] for keys, _, _ in self.changes if keys[0] == "tasks" and len(keys) > 1}


def members_of(document: Document, overrides: list[Change]) -> list[Member] | None:
    """Return the sweep's members, or None if there is no sweep. An override of a swept key fixes it to one value."""
    document = copy.deepcopy(document)
    for change in overrides:
        if change.keys[0] == "sweep":
            apply(document, *change)
    section = document.values.pop("sweep", None)
    if section is None:
        return None
    if not isinstance(section, dict) or not section:
        raise document.error(("sweep",), "list values under keys, as in {seed: [1, 2, 3]}, or name `variants`.")
    variants = _parse_variants(section.pop("variants", None), document)
    shared_axes = _parse_axes(section, ("sweep",), document)
    if not shared_axes and "" in variants:
        return None
    for name, variant in variants.items():
        if repeated := [".".join(keys) for keys in variant.axes if keys in shared_axes]:
            problem = f"{repeated[0]} is swept for all variants too. Change it in sweep.variants.{name}.sweep alone."
            raise document.error(("sweep", "variants", name, "sweep"), problem)
    fixed = {change.keys: [change] for change in overrides}
    axes = {
        name: {keys: fixed.get(keys, changes) for keys, changes in (shared_axes | variant.axes).items()}
        for name, variant in variants.items()
    }
    count = sum(math.prod(map(len, variant_axes.values())) for variant_axes in axes.values())
    if count > _MAX_MEMBERS:
        raise document.error(("sweep",), f"that is {count:,} runs, and the limit is {_MAX_MEMBERS:,}.")

    all_keys = {keys for variant_axes in axes.values() for keys in variant_axes}
    combinations = [
        (name, choices)
        for name, variant_axes in axes.items()
        for choices in product(*(_name_values(keys, changes, all_keys) for keys, changes in variant_axes.items()))
    ]
    variant_tasks = {task for variant in variants.values() for task in variant.tasks}
    members = []
    for variant_name, choices in combinations:
        variant = variants[variant_name]
        common = [change for change in overrides if change.keys[0] != "sweep" and change.keys not in axes[variant_name]]
        name_parts = [part for part, _ in choices]
        swept = [change for _, change in choices]
        member = copy.deepcopy(document)
        # Changes to a task that only other variants declare don't apply to this member.
        foreign_tasks = variant_tasks - variant.tasks - set(document.values.get("tasks") or ())
        for change in (*variant.changes, *swept, *common):
            if change.keys[0] != "tasks" or foreign_tasks.isdisjoint(change.keys[1:2]):
                apply(member, change.keys, copy.deepcopy(change.value), change.origin)
        values = {VARIANT: variant_name} if variant_name else {}
        values |= {".".join(change.keys): _format_value(change.value) for change in swept}
        name = "_".join(filter(None, [variant_name, *name_parts]))
        shared_parts = [part for part, change in choices if variant.after and change.keys in axes[variant.after]]
        members.append(Member(name, values, member, variant.after and "_".join([variant.after, *shared_parts])))
    if len({member.name.casefold() for member in members}) < len(members):
        raise document.error(("sweep",), "two members would have one folder. Rename a variant.")
    return members


def _parse_variants(section: Any, document: Document) -> dict[str, _Variant]:
    """Return the variants by name. A sweep without any has a single one, named "", that changes nothing."""
    if section is None:
        return {"": _Variant([], None, {})}
    if not isinstance(section, dict) or not section:
        raise document.error(("sweep", "variants"), f"name each, as in {{small: {{model: {STARTER_MODEL}}}}}.")
    variants: dict[str, _Variant] = {}
    for name, values in section.items():
        if values is None:
            continue
        keys = ("sweep", "variants", name)
        if not _VARIANT_NAME.fullmatch(name):
            raise document.error(keys, "a name is up to 60 letters, digits, `_`, `.` and `-`, since it names folders.")
        if not isinstance(values, dict):
            raise document.error(keys, "a variant holds keys of the recipe; {} changes none.")
        after = values.pop("after", None)
        if after is not None and str(after) not in variants:
            raise document.error((*keys, "after"), f"name a variant above this one. {suggest(str(after), variants)}")
        own_section = values.pop("sweep", None) or {}
        if not isinstance(own_section, dict) or "variants" in own_section:
            raise document.error((*keys, "sweep"), "list values under keys, as in {seed: [1, 2, 3]}.")
        axes = _parse_axes(own_section, (*keys, "sweep"), document)
        inherited = variants[str(after)].axes if after else {}
        if axes.keys() & inherited.keys():
            raise document.error((*keys, "sweep"), f"{after} sweeps one of these keys already.")
        variants[name] = _Variant(list(_flatten(values, (), keys, document)), after, inherited | axes)
    if not variants:
        raise document.error(("sweep", "variants"), "every variant is empty. Write {} for one that changes nothing.")
    return variants


def _parse_axes(section: dict[str, Any], location: Keys, document: Document) -> Axes:
    """Parse the swept keys that are written at `location`. If a key is written twice, the last one counts."""
    axes = {}
    changes = {change.keys: change for change in _flatten(section, (), location, document)}
    for keys, values, origin in changes.values():
        if values is None:
            continue
        values = values if isinstance(values, list) else [values]
        if not values or len(set(map(_format_value, values))) < len(values):
            raise document.error((*location, ".".join(keys)), "list one value or more, and each of them once.")
        axes[keys] = [Change(keys, value, origin) for value in values]
    return axes


def _flatten(section: dict[str, Any], parent: Keys, location: Keys, document: Document) -> Iterator[Change]:
    """Yield a change for each nested or dotted key of a section, which is written at `location` in the document."""
    for name, value in section.items():
        keys = (*parent, *name.split("."))
        if isinstance(value, dict) and value and not find_key(keys).is_mapping:
            yield from _flatten(value, keys, (*location, name), document)
        else:
            yield Change(keys, value, document.origin((*location, name)) or "the sweep")


def _name_values(keys: Keys, changes: list[Change], all_keys: set[Keys]) -> list[tuple[str, Change]]:
    """Pair each value of a swept key with its part of a member's name, such as `seed-13`."""
    labels = {other: other[-2] if len(other) > 1 and other[-1] in _VAGUE_NAMES else other[-1] for other in all_keys}
    is_unique = list(labels.values()).count(labels[keys]) == 1
    label = labels[keys] if is_unique else ".".join(keys)
    named: list[tuple[str, Change]] = []
    for change in changes:
        text = _format_value(change.value)
        basename = text if re.fullmatch(r"\d+/\d+", text) else text.rstrip("/").rpartition("/")[2]
        name = re.sub(r"[^\w.+]+", "-", f"{label}-{basename[:_MAX_VALUE_LENGTH]}").strip("-.")
        if any(name.casefold() == other.casefold() for other, _ in named):  # A hash tells similar values apart.
            name += f"-{combined_hash([text])[:6]}"
        named.append((name, change))
    return named


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    return "null" if value is None else str(value)
