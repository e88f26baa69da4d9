"""The recipe: the settings of every room, side by side."""

import re
from typing import Annotated, Any, Self

from pydantic import (
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from spanloom.devices.settings import HardwareSettings
from spanloom.errors import suggest
from spanloom.evaluation.settings import EvaluateSettings
from spanloom.models.architectures import CONFIG_CLASSES, CONFIG_KEYS, PRESETS
from spanloom.runs.scores import file_stem
from spanloom.runs.settings import CheckpointSettings, DivergenceSettings, LogSettings
from spanloom.settings import Count, Natural, Settings, invalid_key
from spanloom.tasks import builtin
from spanloom.tasks.corpus_settings import CorpusSettings, MaskedLmSettings, SpanCorruptionSettings
from spanloom.tasks.settings import MixtureSettings, Names, TaskSettings
from spanloom.training.settings import TrainSettings, inherited

_NAME = re.compile(r"\w[\w-]{0,99}")
_OF_AN_EVALUATION = ("model", "seed", "tasks", "mixtures", "evaluate", "hardware")
_SOURCE_KEYS = ("from", "preset", "tokenizer")


def _typed(key: str, value: Any) -> Any:
    """Parse a key of config.json as any family would. Whether it suits the model's family is checked later."""
    errors = []
    for field in (config.model_fields[key] for config in CONFIG_CLASSES if key in config.model_fields):
        try:
            type_: Any = Annotated[field.annotation, field]
            return TypeAdapter(type_, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
        except ValidationError as error:
            errors.append(error.errors()[0]["msg"].removeprefix("Input should be "))
    raise invalid_key(key, f"it should be {', or '.join(dict.fromkeys(errors))}; this is {value!r}.")


class ModelSettings(Settings):
    """Where the weights come from. Every other key is a key of config.json."""

    model_config = ConfigDict(extra="allow")

    source: str | None = Field(None, alias="from")
    preset: str | None = None
    tokenizer: str | None = None  # None: the model's own, or the family's usual one for a preset

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {"from": given} if isinstance(given, str) else given
        config = {key: value for key, value in given.items() if key not in _SOURCE_KEYS and value is not None}
        known = dict.fromkeys([*_SOURCE_KEYS, "config", *CONFIG_KEYS])
        for key in (key for key in config if key not in known):
            raise invalid_key(key, f"unknown key. {suggest(key, known)}")
        return {key: given.get(key) for key in _SOURCE_KEYS} | {key: _typed(key, own) for key, own in config.items()}

    @field_validator("preset")
    @classmethod
    def _known_preset(cls, name: str | None) -> str | None:
        name = name and name.lower().replace("t5-1.0-", "t5-")
        if name is not None and name not in PRESETS:
            raise ValueError(f"unknown preset {name!r}. Choose from: {', '.join(PRESETS)}.")
        return name

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.source) == bool(self.preset):
            raise ValueError("give either `from`, a model to start from, or `preset`, a size with fresh weights.")
        return self

    @property
    def config_keys(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def _kind_of_task(task: Any) -> str:
    if not isinstance(task, dict):
        return (
            "(spans)"
            if isinstance(task, SpanCorruptionSettings)
            else "(masked)"
            if isinstance(task, MaskedLmSettings)
            else "(table)"
        )
    if not {"corpus", "objective"} & task.keys():
        return "(table)"
    objective = task.get("objective") or ("span_corruption" if task.keys().isdisjoint(_MASKED_ONLY) else "masked_lm")
    return "(spans)" if objective == "span_corruption" else "(masked)"


_MASKED_ONLY = MaskedLmSettings.model_fields.keys() - SpanCorruptionSettings.model_fields.keys()
AnyTask = Annotated[
    Annotated[TaskSettings, Tag("(table)")]
    | Annotated[SpanCorruptionSettings, Tag("(spans)")]
    | Annotated[MaskedLmSettings, Tag("(masked)")],
    Discriminator(_kind_of_task),
]


class TokenizerSettings(Settings):
    add: Names | None = (
        None  # characters to extend the vocabulary with; or `missing`, for all that the training data needs
    )

    @field_validator("add")
    @classmethod
    def _characters_or_missing(cls, add: list[str] | None) -> list[str] | None:
        if add in (["auto"], ["true"], ["True"]):
            return ["missing"]
        for word in (word for word in add or () if word.isascii() and word.isalpha() and len(word) > 1):
            if add != ["missing"]:
                raise ValueError(f'write `missing`, or list characters, as in ["{{", "}}"]. {word!r} is a word.')
        return add


class Recipe(Settings):
    model: ModelSettings | None = None  # `eval --recipe` needs none
    tokenizer: TokenizerSettings = TokenizerSettings()
    seed: Natural = 0
    tasks: dict[str, AnyTask] = Field(default_factory=dict)
    mixtures: dict[str, MixtureSettings] = Field(default_factory=dict)
    train: list[TrainSettings] = Field(default_factory=lambda: [TrainSettings()], min_length=1)  # the phases
    skips: dict[Natural, Count] = Field(default_factory=dict)  # the batches that are passed over after a step
    divergence: DivergenceSettings = DivergenceSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()
    hardware: HardwareSettings = HardwareSettings()

    @field_validator("tasks", "mixtures", mode="before")
    @classmethod
    def _names_fit_in_file_names(cls, section: Any) -> Any:
        for name in section if isinstance(section, dict) else ():
            if not (_NAME.fullmatch(name) or builtin.find_task(name)):
                raise invalid_key(
                    name, "a name is up to 100 letters, digits, `_` and `-`, since files are named after it."
                )
        return section

    @field_validator("train", mode="before")
    @classmethod
    def _as_phases(cls, train: Any) -> Any:
        return inherited(train if isinstance(train, list) else [train])

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        for name in self.tasks.keys() & self.mixtures.keys():
            raise invalid_key(f"mixtures.{name}", "a task has this name too.")
        for name, mixture in self.mixtures.items():
            if any(
                isinstance(self.tasks.get(task), CorpusSettings) for group in mixture.average or () for task in group
            ):
                raise invalid_key(f"mixtures.{name}.average", "a corpus's loss can't be averaged with scores.")
        stems: dict[str, str] = {}
        for name in self.tasks:
            if (other := stems.setdefault(file_stem(name).casefold(), name)) != name:
                raise invalid_key(
                    f"tasks.{name}", f"its files would have the same names as those of {other}. Rename one."
                )
        return self

    @property
    def trains(self) -> bool:
        """One with no `train` section only evaluates."""
        return "train" in self.model_fields_set

    def as_written(self) -> dict[str, Any]:
        """The recipe as a user would write it: nothing that is unset, and no list around a single phase or stage."""
        values = self.model_dump(by_alias=True, exclude_none=True)
        values["skips"] = {str(step): count for step, count in sorted(self.skips.items())}
        values["hardware"] = {key: value for key, value in self.hardware.model_dump().items() if value is not None}
        for before, phase in zip([dict[str, Any](), *values["train"]], values["train"], strict=False):
            phase["learning_rate"] = _unwrapped(phase["learning_rate"])
            phase |= {"clip_norm": 0.0} if before.get("clip_norm") and "clip_norm" not in phase else {}
        values["train"] = _unwrapped(values["train"])
        if not self.trains:
            values = {key: own for key, own in values.items() if key in _OF_AN_EVALUATION}
        return {key: value for key, value in values.items() if value != {}}


def _unwrapped(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items
