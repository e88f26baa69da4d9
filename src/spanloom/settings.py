"""The base of every section of a recipe. The sections themselves live beside the code that they steer."""

import re
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from spanloom.errors import suggest


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in given:
                if key not in known:
                    raise invalid_key(str(key), f"unknown key. {suggest(str(key), known)}")
        return given


def invalid_key(key: str, problem: str) -> PydanticCustomError:
    """For a section's validator to raise when the fault lies with one of its keys."""
    return PydanticCustomError("invalid_key", "{problem}", {"key": key, "problem": problem})


def first_validation_error(error: ValidationError) -> str:
    """Return the first problem that pydantic found, as "key: problem."."""
    first = error.errors()[0]
    return f"{first['loc'][0] if first['loc'] else first['ctx']['key']}: {first['msg'].rstrip('.')}."


def _whole(value: Any) -> Any:
    """Let a count be written as `1e5`."""
    if isinstance(value, str):
        try:
            number = Decimal(value)
        except InvalidOperation:
            return value
        if number.is_finite() and number.adjusted() < 19 and number == number.to_integral_value():
            return int(number)
    return value


def parse_duration(text: str) -> float:
    """From a time such as 90s, 30m, 23h, 2d or 1h30m. Raises ValueError."""
    parts = re.findall(_TIME, text := text.replace(" ", "").lower())
    if not re.fullmatch(f"(?:{_TIME})+", text[:40]) or not (
        total := sum(float(n) * _SECONDS[unit] for n, unit in parts)
    ):
        raise ValueError(f"a time is written as 90s, 30m, 23h or 2d; this is {text!r}.")
    return total


_TIME = r"(\d+(?:\.\d+)?)([smhd])"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
Count = Annotated[int, Field(ge=1, le=2**48), BeforeValidator(_whole)]
Natural = Annotated[int, Field(ge=0, le=2**48), BeforeValidator(_whole)]
Probability = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
