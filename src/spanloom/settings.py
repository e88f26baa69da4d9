"""The base class of every recipe section, the annotation of its keys, and common value types.

Each section's class is in the package that it configures.
"""

import re
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from spanloom.errors import suggest

_DURATION_PART = r"(\d+(?:\.\d+)?)([smhd])"
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
PathKind = Literal["model", "data", "metric", "store"]


@dataclass(frozen=True)
class Key:
    """How a recipe key is treated, apart from its type. Every field of a recipe section is annotated with one."""

    # Whether the value may change when a run resumes: "free" always, "guarded" with --allow-change, "fixed" never.
    # A "separate" key affects the weights too, but is checked by the code that uses it.
    resume: Literal["free", "guarded", "fixed", "separate"] = "guarded"
    path: PathKind | None = None  # what the value locates, if it can be a path
    affects_records: bool = True  # whether a task's key is part of the cache key of the records read from its files
    syntax: Literal["yaml", "template", "characters"] = "yaml"  # In the last two, a leading `{` starts no mapping.
    is_mapping: bool = False  # whether it maps names of the user's choice, and so is one value and not a section
    keeps_null: bool = False  # whether `null` among its items is the text "null"
    short_for: str | None = None  # the key of this section that a single value in its place stands for
    replaces: tuple[str, ...] = ()  # the keys of the same section that can't be set together with this one
    in_evaluation: bool = False  # whether a recipe that only evaluates keeps this top-level key
    eval_override: bool = False  # whether `spanloom eval` accepts overrides of this key and of those under it


T = TypeVar("T")
Guarded = Annotated[T, Key()]
Free = Annotated[T, Key(resume="free")]


class Settings(BaseModel):
    """An immutable section of a recipe or of another settings file. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in values:
                if key not in known:
                    raise invalid_key(str(key), f"unknown key. {suggest(str(key), known, None)}")
        return values

    @classmethod
    def annotated_keys(cls) -> dict[str, Key]:
        """Return the `Key` of each field, by the field's name in a recipe."""
        fields = cls.model_fields.items()
        return {field.alias or name: key for name, field in fields for key in field.metadata if isinstance(key, Key)}


def invalid_key(key: str, problem: str) -> PydanticCustomError:
    """Return the error that a section's validator raises to blame one of its keys."""
    return PydanticCustomError("invalid_key", "{problem}", {"key": key, "problem": problem})


def first_validation_error(error: ValidationError) -> str:
    """Return the first problem that pydantic found, as "key: problem."."""
    first = error.errors()[0]
    return f"{first['loc'][0] if first['loc'] else first['ctx']['key']}: {first['msg'].rstrip('.')}."


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as 90s, 30m, 23h, 2d or 1h30m. Raise ValueError for any other text."""
    text = text.replace(" ", "").lower()
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(_DURATION_PART, text))
    if not seconds or not re.fullmatch(f"(?:{_DURATION_PART})+", text[:40]):
        raise ValueError(f"a time is written as 90s, 30m, 23h or 2d; this is {text!r}.")
    return seconds


def _parse_integer(value: Any) -> Any:
    """Accept an integer in scientific notation, such as `1e5`. Leave every other value to pydantic."""
    if isinstance(value, str):
        try:
            number = Decimal(value)
        except InvalidOperation:
            return value
        if number.is_finite() and number.adjusted() < 400 and number == number.to_integral_value():
            return int(number)
    return value


ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
NonEmptyList = Annotated[list[T], Field(min_length=1), ONE_OR_MANY]
INTEGER = BeforeValidator(_parse_integer)
MAX_TOKENS = 16384  # in an input or a target
MAX_COUNT = 2**48
Count = Annotated[int, Field(ge=1, le=MAX_COUNT), INTEGER]  # for a number that costs no memory
Natural = Annotated[int, Field(ge=0, le=MAX_COUNT), INTEGER]
# A model within these limits can be built quickly on the meta device, where its need for memory is worked out.
Layers = Annotated[int, Field(ge=1, le=2**10), INTEGER]
AttentionHeads = Annotated[int, Field(ge=1, le=2**12), INTEGER]
Width = Annotated[int, Field(ge=1, le=2**20), INTEGER]
EmbeddingRows = Annotated[int, Field(ge=1, le=2**25), INTEGER]
Probability = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
