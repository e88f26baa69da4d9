"""Expands the built-in tasks and mixtures that a recipe names, and each `like`, before the recipe is validated."""

from collections.abc import Iterable, Iterator
from typing import Any

from spanloom.errors import SettingError, suggest
from spanloom.tasks import builtin
from spanloom.tasks.prompt import parse_fraction
from spanloom.tasks.split_names import SPLITS

_FILE_KEYS = (*SPLITS, "test_sets")


def add_builtins(values: dict[str, Any], also: Iterable[str]) -> None:
    """Add to a recipe's raw `values` the declaration of each built-in that it uses, or that `also` names.

    Keys under a built-in's name override the built-in's, unless they make up a complete task or mixture.
    """
    tasks = values.setdefault("tasks", {})
    mixtures = values.setdefault("mixtures", {})
    if not isinstance(tasks, dict) or not isinstance(mixtures, dict):
        return
    sections = _flatten([values.get("train"), values.get("evaluate")], dict)
    named = [*also, *_flatten([section.get("task") for section in sections], str)]
    for name in [*mixtures, *named, *_mixture_members(mixtures)]:
        declaration = builtin.find_mixture(name)
        overrides = mixtures.get(name) or {}
        if declaration and name not in tasks and isinstance(overrides, dict) and "tasks" not in overrides:
            mixtures[name] = declaration | overrides
    for name in dict.fromkeys([*tasks, *named, *_mixture_members(mixtures)]):
        task = tasks.get(name) or {}
        if isinstance(task, dict) and name not in mixtures and (declaration := _expand_task(name, task, tasks, ())):
            tasks[name] = declaration


def _expand_task(name: str, task: dict[str, Any], tasks: dict[str, Any], visited: tuple[str, ...]) -> dict[str, Any]:
    """Merge `task` over the task that its `like` names, which defaults to the built-in of the same name."""
    has_files = any(task.get(split) and parse_fraction(task[split]) is None for split in _FILE_KEYS)
    like = task.get("like")
    is_complete = "corpus" in task or ({"input", "target"} <= task.keys() and (has_files or "dataset" in task))
    if like is None and is_complete:
        return task
    if like is not None and str(like) in tasks and like != name:
        if like in visited or not isinstance(tasks[like] or {}, dict):
            raise SettingError(f"tasks.{name}.like", f"{like} must be a task that does not lead back to {name}.")
        base = _expand_task(like, tasks[like] or {}, tasks, (*visited, name))
    elif base := builtin.find_task(str(like or name)) or {}:
        if not has_files:  # A few unknown characters are no reason to reject a benchmark, unlike the user's files.
            base["allow_unknown"] = "true"
    elif like is not None:
        suggestion = suggest(str(like), [*tasks, *builtin.all_names()])
        raise SettingError(f"tasks.{name}.like", f"there is no task {like!r}. {suggestion}")
    if like is not None and has_files:  # The other task's splits do not belong with these files.
        base = {key: value for key, value in base.items() if key not in (*_FILE_KEYS, "allow_unknown")}
        if "dataset" in base:
            base["splits"] = []
    if "input" in task:
        base = {key: value for key, value in base.items() if key != "encoder_input"}
    return base | {key: value for key, value in task.items() if key != "like"}


def _mixture_members(mixtures: dict[str, Any]) -> Iterator[str]:
    for mixture in _flatten(list(mixtures.values()), dict):
        yield from _flatten(mixture.get("tasks"), str)
        if isinstance(mixture.get("rates"), dict):
            yield from _flatten(list(mixture["rates"]), str)


def _flatten(value: Any, kind: type) -> Iterator[Any]:
    """Yield the items of type `kind` from a value or nested lists. Validation reports other types later."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _flatten(item, kind)
