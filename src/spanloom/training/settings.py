"""The `train` section of a recipe. recipe/keys.yaml describes each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from spanloom.settings import (
    INTEGER,
    ONE_OR_MANY,
    Count,
    Guarded,
    Key,
    Natural,
    NonEmptyList,
    NonNegative,
    Positive,
    Probability,
    Settings,
    invalid_key,
)

_Epochs = Annotated[float, Field(gt=0, le=10**9)]
_BatchSize = Annotated[int, Field(ge=1, le=2**20), INTEGER]
_BatchTokens = Annotated[int, Field(ge=1, le=2**26), INTEGER]
_ADAM_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
_OPTIMIZER_DEFAULTS = {
    "adam": _ADAM_DEFAULTS,
    "adamw": _ADAM_DEFAULTS | {"weight_decay": 0.01},
    "muon": _ADAM_DEFAULTS | {"weight_decay": 0.01},
    "bert_adam": _ADAM_DEFAULTS | {"eps": 1e-6, "weight_decay": 0.01},
}


def is_default_constant(optimizer: dict[str, Any], key: str) -> bool:
    """Return whether a key of an unvalidated `optimizer` section has the value that its `name` implies."""
    defaults = _OPTIMIZER_DEFAULTS.get(str(optimizer.get("name")), {})
    return key in defaults and str(optimizer[key]) == str(defaults[key])


class OptimizerSettings(Settings):
    name: Guarded[Literal["adafactor", "adam", "adamw", "adamw_scaled", "bert_adam", "muon"]] = "adafactor"
    scale_parameter: Guarded[bool] = False  # whether the learning rate is relative to each tensor's RMS
    beta1: Guarded[Probability | None] = None
    beta2: Guarded[Probability | None] = None
    eps: Guarded[Positive | None] = None
    weight_decay: Guarded[NonNegative | None] = None

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, values: Any) -> Any:
        values = {"name": values} if isinstance(values, str) else values
        if not isinstance(values, dict):
            return values
        name = str(values.get("name", "adafactor")).lower()
        if name == "adamw_scaled":  # as in nanoT5 (Nawrot, 2023)
            name = "adamw"
            values = {"scale_parameter": True, "eps": 1e-6, "weight_decay": 0.0} | values
        for key in _ADAM_DEFAULTS:
            if name == "adafactor" and values.get(key) is not None:
                raise invalid_key(key, "Adafactor has no such setting; it belongs to adam and adamw.")
        return _OPTIMIZER_DEFAULTS.get(name, {}) | values | {"name": name}


class Stage(Settings):
    """One part of the learning-rate schedule: a linear warm-up from `start` to `peak`, then the named curve."""

    schedule: Guarded[Literal["constant", "linear", "inverse_sqrt", "cosine", "wsd", "bert"]] = "constant"
    peak: Guarded[NonNegative | None] = None  # None: the optimizer's default rate
    warmup: Guarded[Natural | Annotated[float, Field(gt=0, lt=1)]] = 0  # steps, or a share until the length is known
    max_warmup: Guarded[Count | None] = None  # steps. It is applied, and then unset, once the length is known.
    start: Guarded[NonNegative] = 0.0
    end: Guarded[NonNegative] = 0.0
    steps: Guarded[Count | None] = None  # including the warm-up. None: the rest of the run

    @model_validator(mode="before")
    @classmethod
    def _expand_number(cls, values: Any) -> Any:
        return values if isinstance(values, dict | Stage) else {"peak": values}

    @property
    def falls_to_its_end(self) -> bool:
        """Whether the rate decays to `end` at the stage's last step."""
        return self.schedule not in ("constant", "inverse_sqrt")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.schedule == "inverse_sqrt" and not self.warmup:
            raise invalid_key("warmup", "inverse_sqrt decays as sqrt(warmup / step), so this must be 1 or more.")
        if self.end and not self.falls_to_its_end:
            raise invalid_key("end", f"a {self.schedule} schedule has no end value; linear, cosine and wsd do.")
        if self.start and not self.warmup:
            raise invalid_key("start", "this is the rate at which the warm-up starts, and there is no warm-up.")
        return self


class TrainSettings(Settings):
    """One phase of training."""

    task: Guarded[str | None] = None
    steps: Annotated[Count | None, Key(replaces=("epochs",))] = None
    epochs: Annotated[_Epochs | None, Key(replaces=("steps",))] = None
    batch_size: Annotated[_BatchSize | None, Key(replaces=("batch_tokens",))] = None
    batch_tokens: Annotated[_BatchTokens | None, Key(replaces=("batch_size",))] = None
    optimizer: Annotated[OptimizerSettings, Key(short_for="name")] = OptimizerSettings()
    learning_rate: Annotated[NonEmptyList[Stage], Key(short_for="peak")] = Field(default_factory=lambda: [Stage()])
    restart: Guarded[Annotated[list[Literal["optimizer", "schedule"]], ONE_OR_MANY] | None] = None
    clip_norm: Guarded[NonNegative | None] = None  # 0: no clipping
    z_loss: Guarded[NonNegative] = 0.0
    label_smoothing: Guarded[Probability] = 0.0

    @field_validator("learning_rate")
    @classmethod
    def _check_stage_lengths(cls, stages: list[Stage]) -> list[Stage]:
        for index, stage in enumerate(stages[:-1]):
            if stage.steps is None:
                raise invalid_key(str(index), "every stage but the last needs `steps`, which is its length.")
        return stages

    @model_validator(mode="after")
    def _check_alternatives(self) -> Self:
        for name, key in self.annotated_keys().items():
            for other in key.replaces:
                if getattr(self, name) is not None and getattr(self, other) is not None:
                    raise invalid_key(other, f"give `{name}` or `{other}`, not both.")
        return self


def inherit_phase_keys(phases: list[Any]) -> list[Any]:
    """Give each unvalidated phase the keys of the one before, except `restart`. `null` resets a key to its default."""
    keys = TrainSettings.annotated_keys()
    merged: list[Any] = []
    for phase in phases:
        if merged and isinstance(phase, dict) and isinstance(merged[-1], dict):
            dropped = {"restart"} | {other for name in phase if name in keys for other in keys[name].replaces}
            phase = {name: value for name, value in merged[-1].items() if name not in dropped} | phase
            phase = {name: value for name, value in phase.items() if value is not None}
        merged.append(phase)
    return merged
