"""The `mixtures` section of a recipe. recipe/keys.yaml describes each key."""

from itertools import chain
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from spanloom.errors import suggest
from spanloom.settings import Count, Free, Guarded, Key, NonNegative, Settings, invalid_key
from spanloom.tasks.settings import Names


class MixtureSettings(Settings):
    """Tasks that are trained together, and the rate at which each is sampled."""

    tasks: Guarded[Names]
    rates: Annotated[Literal["equal", "proportional"] | dict[str, NonNegative], Key(is_mapping=True)] = "proportional"
    cap: Guarded[Count | None] = None
    temperature: Guarded[Annotated[float, Field(ge=0.1)] | None] = None
    average: Free[Annotated[list[Names], Field(min_length=1)] | None] = None  # Tasks in an inner list count as one.

    @model_validator(mode="before")
    @classmethod
    def _infer_tasks_from_rates(cls, values: Any) -> Any:
        has_rates = isinstance(values, dict) and isinstance(values.get("rates"), dict)
        return {"tasks": list(values["rates"])} | values if has_rates else values

    @field_validator("rates", mode="before")
    @classmethod
    def _check_rates(cls, rates: Any) -> Any:
        if not isinstance(rates, dict) and rates not in ("equal", "proportional"):
            raise ValueError("write `equal`, `proportional`, or a rate for each task, as in {first: 3, second: 1}.")
        return rates

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.tasks)) < len(self.tasks):
            raise invalid_key("tasks", "a task is listed twice. Use `rates` to give it more weight.")
        for key in ("cap", "temperature"):
            if getattr(self, key) is not None and self.rates != "proportional":
                raise invalid_key(key, "this applies to `rates: proportional` only.")
        if isinstance(self.rates, dict) and (set(self.rates) != set(self.tasks) or not any(self.rates.values())):
            raise invalid_key("rates", f"give one rate for each of {', '.join(self.tasks)}, and not all zero.")
        for task in chain.from_iterable(self.average or ()):
            if task not in self.tasks:
                raise invalid_key("average", f"{task!r} is not among the mixture's tasks. {suggest(task, self.tasks)}")
        return self
