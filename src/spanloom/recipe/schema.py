"""The `Recipe` class, which combines the settings of all packages, and its `model` and `tokenizer` sections."""

import re
from itertools import chain, pairwise
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import ConfigDict, Field, Tag, field_validator, model_validator

from spanloom.devices.settings import HardwareSettings
from spanloom.errors import suggest
from spanloom.evaluation.settings import EvaluateSettings
from spanloom.models.architectures import CONFIG_CLASSES, CONFIG_KEYS, preset_name
from spanloom.models.tuning_settings import FreezeSettings, LoraSettings, Tuning
from spanloom.runs.scores import file_stem
from spanloom.runs.settings import CheckpointSettings, DivergenceSettings, LogSettings
from spanloom.settings import INTEGER, Free, Guarded, Key, Natural, Settings, invalid_key
from spanloom.tasks import builtin
from spanloom.tasks.corpus_settings import CorpusSettings, MaskedLmSettings, SpanCorruptionSettings
from spanloom.tasks.fold_settings import FoldSettings
from spanloom.tasks.mixture_settings import MixtureSettings
from spanloom.tasks.settings import Names, TaskSettings
from spanloom.training.settings import TrainSettings, inherit_phase_keys

LOGISTIC_REGRESSION = "logistic_regression"  # a value of `model.classifier_init`
_TASK_NAME = re.compile(r"\w[\w-]{0,99}")
_MASKED_LM_ONLY = MaskedLmSettings.model_fields.keys() - SpanCorruptionSettings.model_fields.keys()
MAX_SKIPPED_BATCHES = 10**6  # after one step. Batches that are sized in tokens are skipped one by one.
_SkippedBatches = Annotated[int, Field(ge=1, le=MAX_SKIPPED_BATCHES), INTEGER]
_MODEL_KEY = Key(resume="fixed", path="model", short_for="from", in_evaluation=True)
_FROM_KEY = Key(resume="fixed", path="model", replaces=("preset", "config"))
_HARDWARE_KEY = Key(resume="free", in_evaluation=True, eval_override=True)
_ALSO_FOR_EVALUATION = Key(in_evaluation=True, eval_override=True)


def _parse_config_value(key: str, value: Any) -> Any:
    """Parse a key of config.json as any family would. Whether it suits the model's family is checked later."""
    expected = []
    fields = (config.model_fields[key] for config in CONFIG_CLASSES if key in config.model_fields)
    for field in (field for field in fields if not field.exclude):
        try:
            annotation: Any = Annotated[field.annotation, field]
            return pydantic.TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
        except pydantic.ValidationError as error:
            expected.append(error.errors()[0]["msg"].removeprefix("Input should be "))
    raise invalid_key(key, f"it should be {', or '.join(dict.fromkeys(expected))}; this is {value!r}.")


class ModelSettings(Settings):
    """Where the weights and the tokenizer come from. Any other key overrides a key of the model's config.json."""

    model_config = ConfigDict(extra="allow")

    source: Annotated[str | None, _FROM_KEY] = Field(None, alias="from")
    preset: Annotated[str | None, Key(resume="fixed", replaces=("from", "config"))] = None
    tokenizer: Annotated[str | None, Key(resume="fixed", path="model")] = None  # None: the model's or its family's
    # Loading replaces this file with a preset and the file's keys, so it is always None after validation.
    config: Annotated[str | None, Key(resume="fixed", path="data", replaces=("from", "preset"))] = None
    lora: Annotated[LoraSettings | None, Key(resume="fixed", short_for="rank")] = None
    freeze: Annotated[FreezeSettings | None, Key(resume="fixed", short_for="layers")] = None
    classifier_init: Annotated[Literal["random", "logistic_regression"] | None, Key(resume="fixed")] = None

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        """Replace the base class's check with one that accepts and parses the keys of config.json."""
        if not isinstance(values, dict):
            return {"from": values} if isinstance(values, str) else values
        fields = {name: values.get(name) for name in cls.annotated_keys()}
        extras = {name: value for name, value in values.items() if name not in fields and value is not None}
        for name in extras:
            if name not in CONFIG_KEYS:
                raise invalid_key(name, f"unknown key. {suggest(name, [*fields, *CONFIG_KEYS], None)}")
        return fields | {name: _parse_config_value(name, value) for name, value in extras.items()}

    @field_validator("preset")
    @classmethod
    def _normalize_preset(cls, name: str | None) -> str | None:
        return None if name is None else preset_name(name)

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if bool(self.source) == bool(self.preset):
            raise ValueError("give either `from`, a model to start from, or `preset`, a size with fresh weights.")
        return self

    @property
    def tuning(self) -> Tuning:
        return Tuning(lora=self.lora, freeze=self.freeze or FreezeSettings())

    @property
    def config_keys(self) -> dict[str, Any]:
        """The keys of config.json that the recipe sets."""
        return dict(self.model_extra or {})


class TokenizerSettings(Settings):
    # The characters to add to the vocabulary, or ["missing"] for all that the training data needs.
    add: Annotated[Names | None, Key(resume="fixed", syntax="characters")] = None

    @field_validator("add")
    @classmethod
    def _check_characters(cls, add: list[str] | None) -> list[str] | None:
        if add in (["missing"], ["auto"], ["true"], ["True"]):
            return ["missing"]
        for text in add or ():
            if text.isascii() and text.isalpha() and len(text) > 1:
                raise ValueError(f'write `missing`, or list characters, as in ["{{", "}}"]. {text!r} is a word.')
        return add


def _task_tag(task: Any) -> str:
    """Choose a task's settings class. The parentheses keep a tag in an error's location from matching a key."""
    if not isinstance(task, dict):
        return f"({task.objective})" if isinstance(task, CorpusSettings) else "(table)"
    if "corpus" not in task and "objective" not in task:
        return "(table)"
    objective = task.get("objective") or ("masked_lm" if task.keys() & _MASKED_LM_ONLY else "span_corruption")
    return "(span_corruption)" if objective == "span_corruption" else "(masked_lm)"


AnyTask = Annotated[
    Annotated[TaskSettings, Tag("(table)")]
    | Annotated[SpanCorruptionSettings, Tag("(span_corruption)")]
    | Annotated[MaskedLmSettings, Tag("(masked_lm)")],
    pydantic.Discriminator(_task_tag),
]


class Recipe(Settings):
    """A validated recipe. The order of the fields is the order in a run's recipe.yaml, whose text is hashed."""

    model: Annotated[ModelSettings | None, _MODEL_KEY] = None
    tokenizer: Annotated[TokenizerSettings, Key(resume="fixed")] = TokenizerSettings()
    seed: Annotated[Natural, _ALSO_FOR_EVALUATION] = 0
    tasks: Annotated[dict[str, AnyTask], _ALSO_FOR_EVALUATION] = Field(default_factory=dict)
    mixtures: Annotated[dict[str, MixtureSettings], _ALSO_FOR_EVALUATION] = Field(default_factory=dict)
    train: Guarded[list[TrainSettings]] = Field(default_factory=lambda: [TrainSettings()], min_length=1)  # the phases
    # For each step, the number of batches to skip after it.
    skips: Annotated[dict[Natural, _SkippedBatches], Key(resume="separate")] = Field(default_factory=dict)
    folds: Annotated[FoldSettings | None, Key(resume="free", short_for="k")] = None
    divergence: Free[DivergenceSettings] = DivergenceSettings()
    evaluate: Annotated[EvaluateSettings, Key(resume="free", in_evaluation=True)] = EvaluateSettings()
    checkpoints: Free[CheckpointSettings] = CheckpointSettings()
    log: Free[LogSettings] = LogSettings()
    hardware: Annotated[HardwareSettings, _HARDWARE_KEY] = HardwareSettings()
    derived: Annotated[dict[str, str], Key(resume="free", is_mapping=True)] = Field(default_factory=dict)

    @field_validator("tasks", "mixtures", mode="before")
    @classmethod
    def _check_names(cls, section: Any) -> Any:
        for name in section if isinstance(section, dict) else ():
            if not (_TASK_NAME.fullmatch(name) or builtin.find_task(name)):
                raise invalid_key(name, "a name is up to 100 letters, digits, `_` and `-`, since it names files.")
        return section

    @field_validator("train", mode="before")
    @classmethod
    def _expand_phases(cls, train: Any) -> Any:
        return inherit_phase_keys(train if isinstance(train, list) else [train])

    @model_validator(mode="after")
    def _check_tasks_and_mixtures(self) -> Self:
        for name, mixture in self.mixtures.items():
            if name in self.tasks:
                raise invalid_key(f"mixtures.{name}", "a task has this name too.")
            if any(isinstance(self.tasks.get(task), CorpusSettings) for task in chain(*mixture.average or ())):
                raise invalid_key(f"mixtures.{name}.average", "a corpus's loss can't be averaged with scores.")
        if self.folds and not self.trains:
            raise invalid_key("folds", "cross-validation trains a model for each fold. Add a `train` section.")
        names_by_stem: dict[str, str] = {}
        for name in self.tasks:
            if self.folds and getattr(self.tasks[name], "fold", None):
                raise invalid_key(f"tasks.{name}.fold", "`folds` holds out every fold in turn. Remove one of the two.")
            other = names_by_stem.setdefault(file_stem(name).casefold(), name)
            if other != name:
                raise invalid_key(f"tasks.{name}", f"its files would have the same names as {other}'s. Rename one.")
        return self

    @property
    def trains(self) -> bool:
        """Whether the recipe has a `train` section. Without one it only evaluates."""
        return "train" in self.model_fields_set

    def as_written(self) -> dict[str, Any]:
        """Return the recipe as a user would write it: no unset keys, and no list around a single phase or stage."""
        values = self.model_dump(by_alias=True, exclude_none=True, exclude={"derived"})
        values["skips"] = {str(step): count for step, count in sorted(self.skips.items())}
        values["hardware"] = {key: value for key, value in self.hardware.model_dump().items() if value is not None}
        for phase in values["train"]:
            phase["learning_rate"] = _unwrap_single(phase["learning_rate"])
        for previous, phase in pairwise(values["train"]):
            if previous.get("clip_norm"):
                phase.setdefault("clip_norm", 0.0)  # Otherwise the phase would inherit it when it is read back.
        values["train"] = _unwrap_single(values["train"])
        keys = self.annotated_keys()
        values = {name: value for name, value in values.items() if self.trains or keys[name].in_evaluation}
        return {name: value for name, value in values.items() if value != {}}

    def as_stored(self) -> dict[str, Any]:
        """Return the content of a run's recipe.yaml, which also says which of its values were derived."""
        return self.as_written() | ({"derived": self.derived} if self.derived else {})


def _unwrap_single(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items
