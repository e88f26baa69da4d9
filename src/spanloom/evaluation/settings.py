"""The `evaluate` section of a recipe. recipe/keys.yaml describes each key."""

from typing import Annotated, Literal

from pydantic import Field

from spanloom.errors import InputError
from spanloom.settings import Count, Free, Key, NonEmptyList, Settings

MAX_BEAMS = 64


class EvaluateSettings(Settings):
    task: Annotated[NonEmptyList[str] | None, Key(resume="free", eval_override=True)] = None  # None: the trained ones
    split: Free[NonEmptyList[Literal["train", "validation", "test"]] | None] = None  # only without a `train` section
    every: Free[Count | None] = None  # None: at each checkpoint
    limit: Free[Count | None] = None  # rows of each validation split
    test_limit: Free[Count | None] = None
    select: Free[str | None] = None  # TASK/METRIC, MIXTURE/average, mean or last
    patience: Free[Count | None] = None  # Training ends after this many validations in a row without a better score.
    beams: Annotated[Count, Field(le=MAX_BEAMS), Key(resume="free", eval_override=True)] = 1


def check_beams(beams: int) -> None:
    if not 1 <= beams <= MAX_BEAMS:
        raise InputError(f"--beams must be between 1 and {MAX_BEAMS}.")
