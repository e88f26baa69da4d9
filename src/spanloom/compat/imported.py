"""What every import does with the recipe that it makes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from spanloom.errors import InputError
from spanloom.recipe.loading import load_recipe, to_yaml
from spanloom.storage.files import expand_user


def checked(recipe: dict[str, Any], origin: str) -> dict[str, Any]:
    try:
        load_recipe(recipe)
    except InputError as error:
        raise InputError(f"{origin} would give a recipe that can't be run: {error}") from None
    return recipe


def commented(recipe: Mapping[str, Any], comments: Iterable[str]) -> str:
    """The recipe, under comments that say how to run it and what it leaves out."""
    return "\n".join([*(f"# {' '.join(line.splitlines())}".rstrip() for line in comments), to_yaml(recipe), ""])


def reasons(ignored: Mapping[str, str]) -> Iterator[str]:
    for reason in dict.fromkeys(ignored.values()):
        yield f"Ignored, as {reason}: {', '.join(key for key, own in ignored.items() if own == reason)}."


def absolute(name: str) -> Path:
    return Path(os.path.normpath(expand_user(name).absolute()))
