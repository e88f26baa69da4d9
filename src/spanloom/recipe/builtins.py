"""Writes the built-in tasks and mixtures that a recipe names into it."""

from collections.abc import Iterable, Iterator
from typing import Any

from spanloom.errors import SettingError, suggest
from spanloom.tasks import builtin
from spanloom.tasks.settings import SPLITS, parse_fraction


def add_builtins(values: dict[str, Any], also: Iterable[str]) -> None:
    """Keys given under a built-in name change it, unless they declare a whole task or mixture of their own."""
    tasks, mixtures = values.setdefault("tasks", {}), values.setdefault("mixtures", {})
    if not isinstance(tasks, dict) or not isinstance(mixtures, dict):
        return
    sections = [values.get(key) for key in ("train", "evaluate")]
    named = [*also, *_strings([_values_of(section, "task") for section in sections])]
    for name in [*mixtures, *named, *_members(mixtures)]:
        declared, own = builtin.find_mixture(name), mixtures.get(name) or {}
        if declared and name not in tasks and isinstance(own, dict) and "tasks" not in own:
            mixtures[name] = declared | own
    for name in dict.fromkeys([*tasks, *named, *_members(mixtures)]):
        own = tasks.get(name) or {}
        if isinstance(own, dict) and name not in mixtures and (declared := _resolved(name, own, tasks, ())):
            tasks[name] = declared


def _resolved(name: str, own: dict[str, Any], tasks: dict[str, Any], within: tuple[str, ...]) -> dict[str, Any]:
    """`own` over the task that it is `like`, which by default is the built-in one of its name."""
    has_files = any(own.get(split) and parse_fraction(own[split]) is None for split in SPLITS)
    like = own.get("like")
    if like is None and ("corpus" in own or ({"input", "target"} <= own.keys() and (has_files or "dataset" in own))):
        return own
    if like is not None and str(like) in tasks and like != name:
        if like in within or not isinstance(tasks[like] or {}, dict):
            raise SettingError(f"tasks.{name}.like", f"{like} must be a task that does not lead back to {name}.")
        base = _resolved(like, tasks[like] or {}, tasks, (*within, name))
    elif base := builtin.find_task(str(like or name)) or {}:
        # The odd character that T5 lacks is no reason to refuse a benchmark. In the user's own files it may be.
        base |= {} if has_files else {"allow_unknown": "true"}
    elif like is not None:
        raise SettingError(
            f"tasks.{name}.like", f"there is no task {like!r}. {suggest(str(like), [*tasks, *builtin.all_names()])}"
        )
    if like is not None and has_files:  # Another task's splits are no match for these files.
        base = {key: value for key, value in base.items() if key not in (*SPLITS, "allow_unknown")}
        base |= {"splits": []} if "dataset" in base else {}
    if "input" in own:
        base = {key: value for key, value in base.items() if key != "encoder_input"}
    return base | {key: value for key, value in own.items() if key != "like"}


def _members(mixtures: dict[str, Any]) -> list[str]:
    sections = [own for own in mixtures.values() if isinstance(own, dict)]
    return list(
        _strings(
            [[own.get("tasks"), list(own["rates"]) if isinstance(own.get("rates"), dict) else []] for own in sections]
        )
    )


def _values_of(section: Any, key: str) -> list[Any]:
    return [own.get(key) for own in (section if isinstance(section, list) else [section]) if isinstance(own, dict)]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner)
