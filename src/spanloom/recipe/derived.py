"""Marks the values of a run's stored recipe that were derived from other keys, so that they can follow those keys.

The recipe's `derived` section maps each such key to a hash of its value, followed by what the user wrote in its place,
as in `train.0.steps: 6b51d431 epochs=3.0`. A value that no longer has that hash was edited, and is the user's own.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from spanloom.errors import SettingError
from spanloom.recipe.document import Keys
from spanloom.recipe.keys import find_key
from spanloom.recipe.schema import Recipe
from spanloom.settings import Settings
from spanloom.storage.manifest import combined_hash
from spanloom.training.settings import is_default_constant

_TRAINING = "training"  # the entry with the hash of all the sections that affect the weights
# Keys whose default depends on other keys. `*` is each task, phase or stage.
_DEFAULTED = (
    "model.dropout_rate",
    "model.tokenizer",
    "model.classifier_pooling",
    "model.freeze",
    "tasks.*.input_length",
    "tasks.*.target_length",
    "tasks.*.mean_span_length",
    "tasks.*.next_sentence",
    "tasks.*.predicts",
    "tasks.*.metrics",
    "train.*.optimizer",
    "train.*.optimizer.scale_parameter",
    "train.*.learning_rate",
    "train.*.learning_rate.*.peak",
    "train.*.clip_norm",
    "train.*.restart",
    "evaluate.task",
    "evaluate.select",
)
# Keys that are converted to steps, with the keys of the same section that they are converted from.
_CONVERTED = {
    "train.*.steps": ("epochs",),
    "train.*.learning_rate.*.steps": (),
    "train.*.learning_rate.*.warmup": ("warmup", "max_warmup"),
    "checkpoints.every": ("every",),
    "evaluate.every": (),
    "log.every": (),
}


def with_derived_marks(resolved: Recipe, given: Recipe, unconverted: Recipe) -> Recipe:
    """Mark the values that `resolved` has and `given` left open. `unconverted` is the recipe between the two."""
    marks = dict(given.derived)
    for pattern in _DEFAULTED:
        for keys in _expand(resolved, pattern.split(".")):
            if _is_unset(given, keys):
                marks[".".join(keys)] = _hash(_value(resolved, keys))
    for pattern, sources in _CONVERTED.items():
        for keys in _expand(resolved, pattern.split(".")):
            if _value(unconverted, keys) != _value(resolved, keys):
                written = {name: _value(unconverted, (*keys[:-1], name)) for name in sources}
                pairs = [f"{name}={value}" for name, value in written.items() if value is not None]
                marks[".".join(keys)] = " ".join([_hash(_value(resolved, keys)), *pairs])
    marks[_TRAINING] = _training_hash(resolved)
    return resolved.model_copy(update={"derived": dict(sorted(marks.items()))})


def without_derived_values(recipe: Recipe, is_kept: Callable[[Keys], bool]) -> Recipe:
    """Return the recipe with what the user wrote in place of each derived value, unless that `is_kept`.

    Values that affect the weights also stay for as long as no key that affects the weights has changed, so that the
    recipe trains the same model in any later version.
    """
    is_unchanged = recipe.derived.get(_TRAINING) == _training_hash(recipe)
    kept_marks = {}
    sections: dict[Keys, dict[str, list[str]]] = defaultdict(dict)
    for key, mark in recipe.derived.items():
        keys = tuple(key.split("."))
        digest, *written = mark.split(" ")
        value = _value(recipe, keys)
        if len(keys) < 2 or value is None or digest != _hash(value):
            continue
        if is_kept(keys) or (is_unchanged and find_key(keys[:1]).resume != "free"):
            kept_marks[key] = mark
        else:
            sections[keys[:-1]][keys[-1]] = written
    for keys in sorted(sections, key=len, reverse=True):  # A stage comes before the phase that may drop it.
        recipe = _replace(recipe, keys, _as_given(_value(recipe, keys), sections[keys]))
    return recipe.model_copy(update={"derived": kept_marks})


def unmark_overridden(values: dict[str, Any], keys: Keys, section: Any) -> None:
    """Update a stored recipe's raw `values` before an override sets `keys`, whose last part is a key of `section`."""
    marks = values.get("derived")
    if not isinstance(marks, dict):
        return
    overridden = _with_indices(keys)
    if keys[-2:] == ("optimizer", "name") and isinstance(section, dict):  # Validation fills in the new one's constants.
        overridden = overridden[:-1]
        for name in list(section):
            if is_default_constant(section, name) or ".".join([*overridden, name]) in marks:
                del section[name]
    for key in list(marks):
        if all(a == b for a, b in zip(key.split("."), overridden, strict=False)):  # One of them contains the other.
            del marks[key]


def _with_indices(keys: Keys) -> list[str]:
    """Add the index that an override may leave out for a single phase or stage."""
    key = re.sub(r"^train\.(?=\D)", "train.0.", ".".join(keys))
    return re.sub(r"^(train\.\d+\.learning_rate)\.(?=\D)", r"\1.0.", key).split(".")


def _as_given(section: Any, derived: dict[str, list[str]]) -> Settings:
    """Return the section without its `derived` keys, and with the NAME=VALUE pairs that are listed for those."""
    try:
        written = dict(pair.partition("=")[::2] for pairs in derived.values() for pair in pairs)
        given = section.model_dump(by_alias=True, exclude_unset=True, exclude=set(derived))
        validated: Settings = type(section).model_validate(written | given)
    except (ValidationError, AttributeError):
        names = ", ".join(derived)
        raise SettingError("derived", f"{names} can't be derived again. Set derived=null to keep all values.") from None
    return validated


def _expand(section: Any, pattern: Sequence[str]) -> Iterator[Keys]:
    """Yield each key that matches the pattern and has a value."""
    if not pattern:
        yield ()
        return
    for name, child in _children(section).items():
        if pattern[0] in ("*", name) and child is not None:
            yield from ((name, *rest) for rest in _expand(child, pattern[1:]))


def _children(section: Any) -> dict[str, Any]:
    if isinstance(section, list):
        return {str(index): item for index, item in enumerate(section)}
    return dict(section) if isinstance(section, dict | Settings) else {}


def _value(section: Any, keys: Keys) -> Any:
    return _value(_children(section).get(keys[0]), keys[1:]) if keys else section


def _replace(section: Any, keys: Keys, value: Any) -> Any:
    if not keys:
        return value
    children = _children(section)
    update = {keys[0]: _replace(children[keys[0]], keys[1:], value)}
    if isinstance(section, Settings):
        return section.model_copy(update=update)
    return list((children | update).values()) if isinstance(section, list) else children | update


def _is_unset(recipe: Recipe, keys: Keys) -> bool:
    section = _value(recipe, keys[:-1])
    if keys[-1] not in section.model_fields_set:
        return True
    if keys[-1] == "metrics":  # Validation has filled in the default already.
        return bool(section.metrics == list(section.output.default_metrics))
    return _value(recipe, keys) is None and keys[-1] != "clip_norm"  # There, `null` turns clipping off.


def _training_hash(recipe: Recipe) -> str:
    sections = recipe.as_written().items()
    return _hash({name: section for name, section in sections if find_key([name]).resume in ("guarded", "fixed")})


def _hash(value: Any) -> str:
    return combined_hash([json.dumps(to_jsonable_python(value, exclude_none=True), sort_keys=True)])[:8]
