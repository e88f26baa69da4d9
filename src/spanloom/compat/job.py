"""The result of `spanloom import`, as far as it is the same for every tool."""

import os
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from spanloom.errors import InputError
from spanloom.recipe.loading import load_recipe, to_yaml
from spanloom.storage.files import expand_user

TASK = "text"  # The name of the only task in an imported recipe.
ALWAYS_RESUMES = "a run always resumes from its newest complete checkpoint"


@dataclass(frozen=True)
class ImportedJob(ABC):
    recipe: dict[str, Any]
    ignored: dict[str, str]  # The reason why each ignored flag or key is ignored.
    corpus: dict[str, Any]  # The arguments of `build_corpus`.

    @property
    def text(self) -> str:
        """The recipe as YAML, below comments that say how to run it and what was ignored."""
        comments = list(self._instructions())
        for reason in dict.fromkeys(self.ignored.values()):
            keys = [key for key in self.ignored if self.ignored[key] == reason]
            comments.append(f"Ignored, because {reason}: {', '.join(keys)}.")
        header = [f"# {' '.join(comment.splitlines())}".rstrip() for comment in comments]
        return "\n".join([*header, to_yaml(self.recipe), ""])

    @abstractmethod
    def _instructions(self) -> Iterator[str]: ...


def check_recipe(recipe: dict[str, Any], origin: str) -> None:
    try:
        load_recipe(recipe)
    except InputError as error:
        raise InputError(f"{origin} would give an invalid recipe: {error}") from None


def format_command(*arguments: str) -> str:
    return shlex.join(["spanloom", *arguments])


def absolute_path(path: str) -> str:
    return os.path.abspath(expand_user(path))  # noqa: PTH100
