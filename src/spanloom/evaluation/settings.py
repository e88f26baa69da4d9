"""The `evaluate` section of a recipe. recipe/keys.yaml describes each key."""

import re
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, model_validator

from spanloom.errors import InputError
from spanloom.evaluation.generation_options import MAX_BEAMS, OPTION_NAMES, GenerationOptions
from spanloom.settings import INTEGER, Count, Free, Key, NonEmptyList, Settings, invalid_key

T = TypeVar("T")
_Option = Annotated[T | None, Key(resume="free", eval_override=True)]  # `GenerationOptions` checks its range.
_Integer = Annotated[int, INTEGER]


class EvaluateSettings(Settings):
    task: Annotated[NonEmptyList[str] | None, Key(resume="free", eval_override=True)] = None  # None: the trained ones
    split: Free[NonEmptyList[Literal["train", "validation", "test"]] | None] = None  # only without a `train` section
    every: Free[Count | None] = None  # None: at each checkpoint
    limit: Free[Count | None] = None  # rows of each validation split
    test_limit: Free[Count | None] = None
    select: Free[str | None] = None  # TASK/METRIC, MIXTURE/average, mean or last
    patience: Free[Count | None] = None  # Training ends after this many validations in a row without a better score.
    precision: Free[Literal["fp32", "bf16", "int8"] | None] = None  # only without a `train` section
    beams: Annotated[Count, Field(le=MAX_BEAMS), Key(resume="free", eval_override=True)] = 1
    temperature: _Option[float] = None
    top_p: _Option[float] = None
    top_k: _Option[_Integer] = None
    seed: _Option[_Integer] = None
    min_tokens: _Option[_Integer] = None
    no_repeat_ngram: _Option[_Integer] = None
    repetition_penalty: _Option[float] = None
    length_penalty: _Option[float] = None
    n_best: _Option[_Integer] = None

    @model_validator(mode="after")
    def _check_generation(self) -> Self:
        values = {}
        for name in OPTION_NAMES:  # They are added one by one, to blame the first that does not fit.
            values[name] = getattr(self, name)
            try:
                GenerationOptions(**values).check_n_best()
            except InputError as error:
                problem = re.sub(r"--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), str(error))
                raise invalid_key(name, problem) from None
        return self

    @property
    def generation(self) -> GenerationOptions:
        """The options that the recipe sets. Even `beams` is None unless it is written."""
        return GenerationOptions(
            **{name: getattr(self, name) for name in OPTION_NAMES if name in self.model_fields_set}
        )
