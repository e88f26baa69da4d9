"""The `tasks` and `mixtures` sections of a recipe."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from spanloom.errors import suggest
from spanloom.metrics.catalogue import ENTITY_METRICS, METRICS, find_metric, reported_name
from spanloom.readers import conll
from spanloom.readers.rows import TableFormat, clean_cell
from spanloom.settings import Count, Natural, NonNegative, Settings, invalid_key
from spanloom.tasks.benchmarks.catalogue import DATASETS
from spanloom.tasks.outputs.base import OutputType
from spanloom.tasks.outputs.table import OUTPUT_TYPES, Kind
from spanloom.tasks.template import Template

SPLITS = ("train", "validation", "test")
TEMPLATES = ("input", "encoder_input", "target", "references", "explanation", "candidate")
MAX_TOKENS = 16384  # tokens of an input or a target
_CONLL = re.compile(rf"({'|'.join(map(re.escape, conll.SUFFIXES))})(\.gz|\.bz2|\.xz)?['\"]", re.IGNORECASE)
_NUMBER = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*(%?)")

Names = Annotated[list[str], Field(min_length=1), BeforeValidator(lambda x: x if isinstance(x, list) else [x])]
Length = Annotated[Count, Field(ge=2, le=MAX_TOKENS)]
# A file or a glob; several; or, for aligned text files, the file of each column.
Files = str | Annotated[list[str] | dict[str, str], Field(min_length=1)]
Templates = str | Annotated[list[str], Field(min_length=1)]


def parse_fraction(value: Any) -> float | None:
    """The number that a split's value spells, as `0.1` or `10%`; None if it is a file's name."""
    if number := _NUMBER.fullmatch(str(value)):
        return float(number[1]) / (100 if number[2] else 1)
    return None


class Prompt(Settings):
    """All that a model needs of a task in order to be used on it. It travels with checkpoints and exports."""

    input: str | list[str]
    input_length: Length = 512
    target_length: Length | None = None  # None: long enough for the data
    truncate: str | None = None  # None: the longest fields
    scoring: Literal["generate", "likelihood"] = "generate"
    explains: bool = False  # an output may go on with " explanation: …" after its label
    predicts: Kind | None = None  # None: any text, which only a model with a decoder can write

    @field_validator(*TEMPLATES, mode="before", check_fields=False)
    @classmethod
    def _is_template(cls, source: Any, info: ValidationInfo) -> Any:
        if source is None and info.field_name not in ("input", "target"):
            return None
        parts = source if isinstance(source, list) else [source]
        if not all(isinstance(part, str) for part in parts):
            raise ValueError('a template is text. Put it in quotes if it begins with a brace: "{column}".')
        if any(part.startswith(("“", "‘", "„")) and part.endswith(("”", "’", "“")) for part in parts):
            raise ValueError("it stands in curly quotes, as word processors make them. Type plain ones.")
        if not Template(source).fields:
            raise ValueError(
                f'it names no column, so every row would be the same. Did you mean "{{{" ".join(parts)}}}"?'
            )
        return source

    @model_validator(mode="after")
    def _cuts_a_field(self) -> Self:
        fields = Template(self.input).fields
        if self.truncate is not None and self.truncate not in fields:
            raise invalid_key(
                "truncate", f"{self.truncate!r} is not a field of the input. {suggest(self.truncate, fields)}"
            )
        if self.output.per_word and len(fields) > 1:
            raise invalid_key("input", 'tags belong to the words of one column, as in "{words}".')
        return self

    @property
    def output(self) -> OutputType:
        return OUTPUT_TYPES[self.predicts]


class TaskSettings(Prompt):
    encoder_input: Templates | None = None  # what an encoder takes in place of `input`
    dataset: str | None = None  # a benchmark. It brings the splits that aren't given, and reads those that are.
    splits: list[str] | dict[str, str] | None = None  # which of the benchmark's are used, and as what. None: all
    train: Files | None = None
    validation: float | Files | None = None
    test: float | Files | None = None
    format: TableFormat = TableFormat()
    split_seed: Natural = 0
    group_by: str | None = None
    where: dict[str, Names] | None = None
    skip: Natural | None = None  # of the training rows
    take: Count | None = None
    target: str
    labels: Annotated[list[str] | dict[str, str], Field(min_length=1)] | None = None
    references: Templates | None = None  # further right answers
    train_on_references: bool = False
    explanation: Templates | None = None
    candidate: str | None = None  # what the model writes; the second label says that it names this
    metrics: Names | Annotated[dict[str, str], Field(min_length=1)] = Field(default_factory=lambda: ["accuracy"])
    allow_unknown: bool = False

    @model_validator(mode="before")
    @classmethod
    def _explanations_are_parsed(cls, given: Any) -> Any:
        return given | {"explains": True} if isinstance(given, dict) and given.get("explanation") else given

    @model_validator(mode="before")
    @classmethod
    def _tags_are_noticed(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        files, metrics = (str([given.get(key) for key in keys]) for keys in (SPLITS, ["metrics"]))
        if not given.get("predicts") and (_CONLL.search(files) or any(name in metrics for name in ENTITY_METRICS)):
            given = given | {"predicts": "tags"}
        output = OUTPUT_TYPES.get(str(given.get("predicts")), OUTPUT_TYPES[None])
        return {"metrics": list(output.default_metrics)} | given

    @field_validator("validation", "test", mode="before")
    @classmethod
    def _share_or_file(cls, value: Any) -> Any:
        share = parse_fraction(value)
        if share is not None and not 0 < share < 1:
            raise ValueError(f"a share of the training rows lies between 0 and 1, such as 0.1; this is {value}.")
        return value if share is None else share

    @model_validator(mode="after")
    def _known_metrics(self) -> Self:
        if not self.named_metrics:
            raise invalid_key("metrics", "with `scoring: likelihood` there are no explanations to score. Add accuracy.")
        if isinstance(self.metrics, list) and len(set(map(reported_name, self.metrics))) < len(self.metrics):
            raise invalid_key("metrics", "two have the same name. Name each, as in {mine: metrics.py:score}.")
        for name, metric in self.named_metrics.items():
            try:
                needs = find_metric(metric, self.label_names, self.predicts).needs
            except ValueError as error:
                raise invalid_key("metrics", str(error)) from None
            if name == "step":
                raise invalid_key("metrics", "`step` is taken. Give the metric another name.")
            if not getattr(self, needs, True):
                raise invalid_key("metrics", f"{metric} needs the task's `{needs}`.")
        return self

    @model_validator(mode="after")
    def _outputs_can_be_read(self) -> Self:
        if self.scoring == "likelihood" and (len(self.label_names) < 2 or self.candidate):
            raise invalid_key("scoring", "likelihood compares the labels that the model writes. List them as `labels`.")
        if self.candidate and (len(self.label_names) != 2 or self.explains or self.references):
            raise invalid_key(
                "candidate", "this needs two `labels`, for no and yes, and no explanations or references."
            )
        if not self.output.single_answer:
            for key in (key for key in ("references", "explanation", "candidate") if getattr(self, key)):
                raise invalid_key(key, f"a task that predicts {self.predicts} can't have this.")
            if self.scoring == "likelihood" or (self.labels and self.output.fixed_outputs):
                raise invalid_key("predicts", "`scoring: likelihood` is for one label, and a number has no `labels`.")
        for label in self.label_names:
            if self.output.labels_in(label) != [label]:
                raise invalid_key("labels", f"{label!r} holds a character that stands between {self.predicts}.")
        if self.train_on_references and not self.references:
            raise invalid_key("train_on_references", "the task has no `references`.")
        return self

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if self.dataset is not None and self.dataset not in DATASETS:
            raise invalid_key("dataset", f"unknown data set. {suggest(self.dataset, DATASETS, len(DATASETS))}")
        if self.splits is not None and not self.dataset:
            raise invalid_key("splits", "this chooses among the splits of a `dataset`, which this task lacks.")
        for ours, theirs in self.dataset_splits.items():
            for name, known in ((ours, SPLITS), (theirs, DATASETS[self.dataset or ""].splits)):
                if name not in known:
                    raise invalid_key("splits", f"there is no split {name!r}. {suggest(name, known)}")
        if not self.available_splits:
            raise invalid_key("train", "a task needs a file, as `train`, `validation` or `test`.")
        if self.shares and "train" not in self.available_splits:
            raise invalid_key(next(iter(self.shares)), "a share is taken from `train`, which this task lacks.")
        if sum(self.shares.values()) >= 1:
            raise invalid_key("test", "the shares for validation and test leave nothing to train on.")
        return self

    @property
    def dataset_splits(self) -> dict[str, str]:
        """The benchmark's name for each split that comes from it."""
        every = [split for split in SPLITS if self.dataset and split in DATASETS[self.dataset].splits]
        names = every if self.splits is None else self.splits
        pairs = names if isinstance(names, dict) else {name: name for name in names}
        return {ours: theirs for ours, theirs in pairs.items() if ours not in SPLITS or getattr(self, ours) is None}

    @property
    def available_splits(self) -> list[str]:
        return [split for split in SPLITS if getattr(self, split) is not None or split in self.dataset_splits]

    @property
    def named_metrics(self) -> dict[str, str]:
        """Each metric, by the name under which it is reported. Scoring by likelihood writes no explanation."""
        named = self.metrics if isinstance(self.metrics, dict) else {reported_name(one): one for one in self.metrics}
        is_silent = self.scoring == "likelihood"
        return {name: one for name, one in named.items() if not (is_silent and one in METRICS and "explanation" in one)}

    @property
    def shares(self) -> dict[str, float]:
        """The splits that are held out of the training file. Test is first, so that it never depends on the other."""
        return {split: share for split in ("test", "validation") if isinstance(share := getattr(self, split), float)}

    @property
    def label_names(self) -> list[str]:
        names = self.labels.values() if isinstance(self.labels, dict) else self.labels or ()
        return list(dict.fromkeys(map(clean_cell, names)))

    @property
    def prompt(self) -> Prompt:
        return Prompt(**{key: getattr(self, key) for key in Prompt.model_fields})


class MixtureSettings(Settings):
    tasks: Names
    rates: Literal["equal", "proportional"] | dict[str, NonNegative] = "proportional"
    cap: Count | None = None
    temperature: Annotated[float, Field(ge=0.1)] | None = None
    average: Annotated[list[Names], Field(min_length=1)] | None = None  # tasks; those in an inner list count as one

    @model_validator(mode="before")
    @classmethod
    def _rates_name_the_tasks(cls, given: Any) -> Any:
        has_rates = isinstance(given, dict) and isinstance(given.get("rates"), dict)
        return {"tasks": list(given["rates"])} | given if has_rates else given

    @field_validator("rates", mode="before")
    @classmethod
    def _named_or_explicit(cls, rates: Any) -> Any:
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
        for task in (task for group in self.average or () for task in group if task not in self.tasks):
            raise invalid_key("average", f"{task!r} is not among the mixture's tasks. {suggest(task, self.tasks)}")
        return self
