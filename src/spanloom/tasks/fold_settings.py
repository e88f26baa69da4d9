"""The recipe's `folds` section, and a task's `fold` and `fraction`. recipe/keys.yaml describes each key."""

from fractions import Fraction
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from spanloom.settings import INTEGER, Free, Guarded, Settings, invalid_key

FOLDS = "folds"  # the split of a cross-validated score
DEFAULT_FOLDS = 5
_MAX_FOLD_RUNS = 1000
_FoldCount = Annotated[int, Field(ge=2, le=_MAX_FOLD_RUNS), INTEGER]
_Number = Annotated[int, Field(ge=1, le=_MAX_FOLD_RUNS), INTEGER]


def _normalize_fraction(text: str) -> str:
    numerator, _, denominator = text.removesuffix("%").partition("/")
    try:
        share = Fraction(str(float(numerator))) / Fraction(str(float(denominator or 1)))
    except (ValueError, ZeroDivisionError):
        share = Fraction(0)
    share /= 100 if text.endswith("%") else 1
    if not 0 < share <= 1:
        raise ValueError(f"write a share above 0 and up to 1, as in 1/8, 0.125 or 12.5%; this is {text!r}.")
    return str(share)


DataFraction = Annotated[str, AfterValidator(_normalize_fraction)]  # in lowest terms, as in 1/8


class Fold(Settings):
    """One fold of the training rows, which a task holds out as its test split."""

    number: Guarded[_Number]
    k: Guarded[_FoldCount]
    repeat: Guarded[_Number]  # Each repeat divides the rows in another way.

    @model_validator(mode="before")
    @classmethod
    def _fill_repeat(cls, values: Any) -> Any:
        return {"repeat": 1} | values if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _check_number(self) -> Self:
        if self.number > self.k:
            raise invalid_key("number", f"there are only {self.k} folds.")
        return self

    def __str__(self) -> str:
        return f"fold {self.number} of {self.k}" + (f", repeat {self.repeat}" if self.repeat > 1 else "")


class FoldSettings(Settings):
    """Repeated k-fold cross-validation."""

    k: Free[_FoldCount] = DEFAULT_FOLDS
    repeats: Free[_Number] = 1

    @model_validator(mode="before")
    @classmethod
    def _expand_number(cls, values: Any) -> Any:
        return values if isinstance(values, dict | cls) else {"k": values}

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.k * self.repeats > _MAX_FOLD_RUNS:
            raise invalid_key(
                "repeats", f"that is {self.k * self.repeats:,} runs, and the limit is {_MAX_FOLD_RUNS:,}."
            )
        return self

    def all(self) -> list[Fold]:
        """List the folds, repeat by repeat."""
        numbers = range(1, self.k + 1)
        return [Fold(number=n, k=self.k, repeat=repeat) for repeat in range(1, self.repeats + 1) for n in numbers]
