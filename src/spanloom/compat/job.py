"""The result of `spanloom import`, as far as it is the same for every tool."""

import os
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from spanloom.api.run import run
from spanloom.errors import InputError
from spanloom.progress import Progress
from spanloom.recipe.loading import load_recipe, to_yaml
from spanloom.runs.results import Results
from spanloom.storage.files import expand_user

TASK = "text"  # The name of the only task in an imported recipe.
ALWAYS_RESUMES = "a run always resumes from its newest complete checkpoint"


@dataclass(frozen=True)
class ImportedJob(ABC):
    """A job of another tool, as a recipe and the corpus that it needs."""

    ALLOWED_CHANGES: ClassVar[tuple[str, ...]] = ()  # The recipe keys that may change when the run resumes.
    recipe: dict[str, Any]
    ignored: dict[str, str]  # The reason why each ignored flag or key is ignored.
    corpus: dict[str, Any]  # The arguments of `build_corpus`.
    out: str  # The run's folder or URL.
    trains: bool  # If not, the job only evaluates.
    checkpoint: str | None  # The model to evaluate. None means the newest checkpoint in `out`.

    @property
    def text(self) -> str:
        """The recipe as YAML, below comments that say how to run it and what was ignored."""
        comments = list(self._instructions())
        for reason in dict.fromkeys(self.ignored.values()):
            keys = [key for key in self.ignored if self.ignored[key] == reason]
            comments.append(f"Ignored, because {reason}: {', '.join(keys)}.")
        header = [f"# {' '.join(comment.splitlines())}".rstrip() for comment in comments]
        return "\n".join([*header, to_yaml(self.recipe), ""])

    def execute(self, progress: Progress, validate_only: bool = False) -> Results | None:
        """Build the corpus, then train or evaluate. With `validate_only`, only check the job, and return None."""
        from spanloom.api.evaluate import evaluate  # These two import torch, which is slow.
        from spanloom.trainer.pipeline import dry_run

        self._prepare_corpus(progress)
        if not self.trains:
            model, checkpoint = (self.checkpoint, None) if self.checkpoint else (self.out, "last")
            limit = 2 if validate_only else self.recipe["evaluate"].get("limit")
            results = evaluate(model, TASK, checkpoint=checkpoint, limit=limit, recipe=self.recipe, progress=progress)
            return None if validate_only else results
        if validate_only:
            dry_run(self.recipe, progress=progress)
            return None
        return run(self.recipe, out=self.out, allow_change=self.ALLOWED_CHANGES, progress=progress)

    def _run_command(self) -> str:
        """Return the command that trains or evaluates as `execute` does, once the recipe is saved as recipe.yaml."""
        if self.trains:
            allowed = [word for key in self.ALLOWED_CHANGES for word in ("--allow-change", key)]
            return format_command("run", "recipe.yaml", "--out", self.out, *allowed)
        model = [self.checkpoint] if self.checkpoint else [self.out, "--checkpoint", "last"]
        limit = ["--limit", str(self.recipe["evaluate"]["limit"])] if "limit" in self.recipe["evaluate"] else []
        return format_command("eval", *model, TASK, "--recipe", "recipe.yaml", *limit)

    @abstractmethod
    def _prepare_corpus(self, progress: Progress) -> None: ...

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
