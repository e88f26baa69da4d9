"""The `train` section of a recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from spanloom.settings import Count, Natural, NonNegative, Positive, Probability, Settings, invalid_key

_ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
_OPTIMIZER_DEFAULTS: dict[str, dict[str, float]] = {
    "adafactor": {},
    "adam": _ADAM | {"weight_decay": 0.0},
    "adamw": _ADAM | {"weight_decay": 0.01},
    "bert_adam": _ADAM | {"eps": 1e-6, "weight_decay": 0.01},
}


class OptimizerSettings(Settings):
    name: Literal["adafactor", "adam", "adamw", "adamw_scaled", "bert_adam"] = "adafactor"
    scale_parameter: bool = False  # the rate is relative to each tensor's RMS
    beta1: Probability | None = None
    beta2: Probability | None = None
    eps: Positive | None = None
    weight_decay: NonNegative | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: Any) -> Any:
        given = {"name": given} if isinstance(given, str) else given
        if not isinstance(given, dict):
            return given
        name = str(given.get("name", "adafactor")).lower()
        if name == "adamw_scaled":  # as in nanoT5 (Nawrot, 2023)
            name, given = "adamw", {"scale_parameter": True, "eps": 1e-6, "weight_decay": 0.0} | given
        for key in _OPTIMIZER_DEFAULTS["adam"]:
            if name == "adafactor" and given.get(key) is not None:
                raise invalid_key(key, "Adafactor has no such setting; it belongs to adam and adamw.")
        return _OPTIMIZER_DEFAULTS.get(name, {}) | given | {"name": name}


class Stage(Settings):
    """A stretch of the learning-rate schedule: a straight line from `start` to `peak`, then the named curve."""

    schedule: Literal["constant", "linear", "inverse_sqrt", "cosine", "wsd", "bert"] = "constant"
    peak: NonNegative | None = None  # None: the optimizer's usual rate
    warmup: Natural | Annotated[float, Field(gt=0, lt=1)] = 0  # steps; or their share, until the run's length is known
    start: NonNegative = 0.0
    end: NonNegative = 0.0  # where linear, cosine and wsd arrive
    steps: Count | None = None  # warm-up included; None: the rest of the run

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, given: Any) -> Any:
        return given if isinstance(given, dict | Stage) else {"peak": given}

    @property
    def falls_to_its_end(self) -> bool:
        return self.schedule not in ("constant", "inverse_sqrt")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.schedule == "inverse_sqrt" and not self.warmup:
            raise invalid_key(
                "warmup", "inverse_sqrt falls as sqrt(warmup / step), so it needs a warm-up of 1 or more."
            )
        if self.end and not self.falls_to_its_end:
            raise invalid_key("end", f"a {self.schedule} schedule has no end value; linear, cosine and wsd do.")
        if self.start and not self.warmup:
            raise invalid_key("start", "this is the rate at which the warm-up starts, and there is no warm-up.")
        return self


_listed = BeforeValidator(lambda x: x if isinstance(x, list) else [x])
Stages = Annotated[list[Stage], Field(min_length=1), _listed]


class TrainSettings(Settings):
    """One phase."""

    task: str | None = None
    steps: Count | None = None
    epochs: Positive | None = None
    batch_size: Count | None = None
    batch_tokens: Count | None = None
    optimizer: OptimizerSettings = OptimizerSettings()
    learning_rate: Stages = Field(default_factory=lambda: [Stage()])
    restart: Annotated[list[Literal["optimizer", "schedule"]], _listed] | None = None  # None: whichever has changed
    clip_norm: NonNegative | None = None  # 0: none
    z_loss: NonNegative = 0.0
    label_smoothing: Probability = 0.0

    @field_validator("learning_rate")
    @classmethod
    def _stages_have_lengths(cls, stages: list[Stage]) -> list[Stage]:
        for index, stage in enumerate(stages[:-1]):
            if stage.steps is None:
                raise invalid_key(str(index), "every stage but the last needs `steps`, its own length.")
        return stages

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        for key, other in ALTERNATIVES:
            if getattr(self, key) is not None and getattr(self, other) is not None:
                raise invalid_key(other, f"give `{key}` or `{other}`, not both.")
        return self


ALTERNATIVES = (("steps", "epochs"), ("batch_size", "batch_tokens"))


def inherited(phases: list[Any]) -> list[Any]:
    """Each phase, as it is written, over the keys of the one before. `null` takes a key back to its default."""
    result: list[Any] = []
    for phase in phases:
        if result and isinstance(phase, dict) and isinstance(result[-1], dict):
            displaced = {key for pair in ALTERNATIVES if phase.keys() & pair for key in pair} | {"restart"}
            phase = {key: value for key, value in result[-1].items() if key not in displaced} | phase
            phase = {key: value for key, value in phase.items() if value is not None}
        result.append(phase)
    return result
