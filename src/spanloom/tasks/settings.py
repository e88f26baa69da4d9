"""The `tasks` and `mixtures` sections of a recipe. recipe/keys.yaml describes each key."""

import re
from itertools import chain
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from spanloom.errors import suggest
from spanloom.metrics.catalogue import (
    ANSWER_METRICS,
    ENTITY_METRICS,
    LABEL_METRICS,
    METRICS,
    find_metric,
    reported_name,
)
from spanloom.readers import conll
from spanloom.readers.rows import TableFormat, clean_cell
from spanloom.settings import (
    MAX_TOKENS,
    Count,
    Free,
    Guarded,
    Key,
    Natural,
    NonEmptyList,
    NonNegative,
    Settings,
    invalid_key,
)
from spanloom.tasks.benchmarks.catalogue import DATASETS
from spanloom.tasks.fold_settings import DataFraction, Fold
from spanloom.tasks.long_inputs import Limits, LongInputs, Windows
from spanloom.tasks.outputs.base import OutputType, SpanOutputType
from spanloom.tasks.outputs.table import OUTPUT_TYPES, OutputName
from spanloom.tasks.split_names import SPLITS, TEST_SET_NAME, split_of_test_set
from spanloom.tasks.template import Template

SPAN_INPUT_LENGTH = 384  # Published models for SQuAD were trained and scored at this length.
_CONLL_FILE = re.compile(rf"({'|'.join(map(re.escape, conll.SUFFIXES))})(\.gz|\.bz2|\.xz)?['\"]", re.IGNORECASE)
_FRACTION = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*(%?)")
# Version 0.1.0 stored these fields with every score, set or not. Never add to this list.
_ORIGINAL_PROMPT_FIELDS = {"input", "input_length", "target_length", "truncate", "scoring", "explains", "predicts"}

Names = NonEmptyList[str]
NamesByKey = Annotated[dict[str, str], Field(min_length=1)]
Labels = Annotated[list[str] | dict[str, str], Field(min_length=1)]
ClassWeight = Annotated[float, Field(ge=1e-6, le=1e6)]
Threshold = Annotated[float, Field(ge=0, le=1)]
LabelThresholds = Literal["tuned"] | Threshold | dict[str, Threshold]
Length = Annotated[Count, Field(ge=2, le=MAX_TOKENS)]
# A file or a glob, a list of them, or the file of each column for aligned text files.
Files = str | Annotated[list[str] | dict[str, str], Field(min_length=1)]
Templates = str | Annotated[list[str], Field(min_length=1)]

TEMPLATE = Key(syntax="template")
AFTER_READING = Key(affects_records=False)  # It is applied to records that have already been read.
FREE_AFTER_READING = Key(resume="free", affects_records=False)
DATA_PATH = Key(resume="free", path="data", affects_records=False)  # The content is fingerprinted, not the path.
SHARE_OR_PATH = Key(path="data", affects_records=False)  # Only a share is guarded.
VALUES_BY_NAME = Key(is_mapping=True, keeps_null=True)
SPLITS_KEY = Key(resume="free", affects_records=False, is_mapping=True)
WEIGHTS_KEY = Key(affects_records=False, is_mapping=True)
THRESHOLDS_KEY = Key(resume="free", affects_records=False, is_mapping=True)
LABEL_WORDS_KEY = Key(resume="free", affects_records=False, is_mapping=True, keeps_null=True)
TEST_SETS_KEY = Key(resume="free", path="data", affects_records=False, is_mapping=True)
METRICS_KEY = Key(resume="free", path="metric", affects_records=False, is_mapping=True)


def parse_fraction(value: Any) -> float | None:
    """Return the number in a split's value such as `0.1` or `10%`, or None if the value is a file name."""
    if match := _FRACTION.fullmatch(str(value)):
        return float(match[1]) / (100 if match[2] else 1)
    return None


class Prompt(Settings):
    """The task settings that are needed to run a trained model. They are saved with checkpoints and exports."""

    input: Annotated[str | list[str], TEMPLATE]
    input_length: Annotated[Length, AFTER_READING] = 512
    target_length: Annotated[Length | None, AFTER_READING] = None  # None: long enough for the data
    truncate: Annotated[str | None, AFTER_READING] = None  # None: the longest fields
    scoring: Annotated[Literal["generate", "likelihood"], FREE_AFTER_READING] = "generate"
    explains: Annotated[bool, FREE_AFTER_READING] = False  # whether " explanation: …" may follow an output's label
    predicts: Guarded[OutputName | None] = None  # None: any text, which only a model with a decoder can write
    long_inputs: Annotated[LongInputs | None, Key(affects_records=False, short_for="method")] = None
    no_answer_threshold: Annotated[float | None, FREE_AFTER_READING] = None  # None: tuned on the validation split
    label_thresholds: Annotated[LabelThresholds | None, THRESHOLDS_KEY] = None  # None: 0.5 for every label

    @model_serializer(mode="wrap")
    def _without_unset_new_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A model that uses none of the newer keys is stored as version 0.1.0 stored it."""
        new_fields = Prompt.model_fields.keys() - _ORIGINAL_PROMPT_FIELDS
        return {key: value for key, value in serialize(self).items() if value is not None or key not in new_fields}

    @field_validator("*", mode="before")
    @classmethod
    def _check_template(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[info.field_name or ""]
        is_template = any(isinstance(key, Key) and key.syntax == "template" for key in field.metadata)
        if not is_template or (value is None and not field.is_required()):
            return value
        parts = value if isinstance(value, list) else [value]
        if not all(isinstance(part, str) for part in parts):
            raise ValueError('a template is text. Put it in quotes if it begins with a brace: "{column}".')
        if any(part.startswith(("“", "‘", "„")) and part.endswith(("”", "’", "“")) for part in parts):
            raise ValueError("it is in curly quotes, such as word processors insert. Use straight quotes.")
        if not Template(value).fields:
            text = " ".join(parts)
            raise ValueError(f'it names no column, so every row would be the same. Did you mean "{{{text}}}"?')
        return value

    @field_validator("label_thresholds", mode="before")
    @classmethod
    def _check_label_thresholds(cls, value: Any) -> Any:
        if isinstance(value, dict) or value in (None, "tuned"):
            return value
        if (probability := parse_fraction(value)) is None:
            raise ValueError("write `tuned`, a probability, or one for some labels, as in {spam: 0.3}.")
        if not 0 <= probability <= 1:
            raise ValueError("it should be less than or equal to 1, and not negative.")
        return probability

    @model_validator(mode="after")
    def _check_input_fields(self) -> Self:
        fields = Template(self.input).fields
        if self.truncate is not None and self.truncate not in fields:
            hint = suggest(self.truncate, fields)
            raise invalid_key("truncate", f"{self.truncate!r} is not a field of the input. {hint}")
        if self.output.single_field and len(fields) > 1:
            raise invalid_key("input", f'{self.predicts} belong to the words of one column, as in "{{words}}".')
        return self

    @model_validator(mode="after")
    def _check_output_keys(self) -> Self:
        methods = self.output.long_input_methods
        if self.long_inputs and self.long_inputs.method not in methods:
            raise invalid_key("long_inputs", f"a task that predicts {self.predicts} takes {' or '.join(methods)}.")
        if (self.windows.overlap or 0) >= self.input_length:
            raise invalid_key("long_inputs", f"the overlap must be less than `input_length`, {self.input_length}.")
        if self.windows.combine and (self.has_spans or self.output.per_word):
            raise invalid_key("long_inputs", f"`combine` is for classes and numbers, not for {self.predicts}.")
        if self.no_answer_threshold is not None and self.predicts and not self.output.may_abstain:
            raise invalid_key("no_answer_threshold", "this is for `predicts: span`.")
        if self.label_thresholds is not None and not (self.output.has_probabilities and self.output.target_is_list):
            raise invalid_key("label_thresholds", "this is for `predicts: labels`.")
        return self

    @property
    def tuned_key(self) -> str | None:
        """The key whose value is still to be tuned on the validation split, if there is one."""
        if self.output.may_abstain and self.no_answer_threshold is None:
            return "no_answer_threshold"
        return "label_thresholds" if self.label_thresholds == "tuned" else None

    @property
    def output(self) -> OutputType:
        return OUTPUT_TYPES[self.predicts]

    @property
    def head(self) -> str | None:
        """The kind of classifier that an encoder needs."""
        return self.output.head or self.predicts

    @property
    def has_spans(self) -> bool:
        return isinstance(self.output, SpanOutputType)

    @property
    def windows(self) -> Windows:
        return (self.long_inputs and self.long_inputs.windows) or Windows()

    @property
    def limits(self) -> Limits:
        method = self.long_inputs.method if self.long_inputs else self.output.default_long_input_method
        return Limits(self.input_length, self.truncate, method, self.windows.overlap)

    def score_settings(self) -> dict[str, Any]:
        """Return the values to store with a score. Newer fields at their defaults are omitted, so old scores match."""
        return self.model_dump(include=_ORIGINAL_PROMPT_FIELDS) | self.model_dump(exclude_defaults=True)


class TaskSettings(Prompt):
    """A task whose examples are the rows of the user's files or of a built-in data set."""

    encoder_input: Annotated[Templates | None, TEMPLATE] = None  # replaces `input` for an encoder
    template: Annotated[Literal["prefix", "instruction"] | None, FREE_AFTER_READING] = None  # None: as suits the model
    label_words: Annotated[NamesByKey | None, LABEL_WORDS_KEY] = None  # what an untuned model writes for each label
    dataset: Guarded[str | None] = None  # supplies the splits that have no files, and parses those that do
    splits: Annotated[list[str] | dict[str, str] | None, SPLITS_KEY] = None
    train: Annotated[Files | None, DATA_PATH] = None
    validation: Annotated[float | Files | None, SHARE_OR_PATH] = None
    test: Annotated[float | Files | None, SHARE_OR_PATH] = None
    test_sets: Annotated[dict[str, Files] | None, TEST_SETS_KEY] = None  # Each is scored on its own.
    format: Free[TableFormat] = TableFormat()
    split_seed: Guarded[Natural] = 0
    group_by: Guarded[str | None] = None
    where: Annotated[dict[str, Names] | None, VALUES_BY_NAME] = None
    skip: Annotated[Natural | None, AFTER_READING] = None  # applies to the training rows, like `take`
    take: Annotated[Count | None, AFTER_READING] = None
    fraction: Annotated[DataFraction | None, AFTER_READING] = None  # of the rows that those leave, less the fold
    fold: Annotated[Fold | None, AFTER_READING] = None  # It is held out of the training rows, and replaces `test`.
    target: Annotated[str, TEMPLATE]
    default_target: Guarded[Annotated[str, Field(min_length=1)] | None] = None  # for a row whose target is empty
    skip_unlabelled: Guarded[bool | None] = None  # None: only if there are `labels`
    labels: Annotated[Labels | None, VALUES_BY_NAME] = None
    references: Annotated[Templates | None, Key(resume="free", syntax="template")] = None  # other correct answers
    train_on_references: Guarded[bool] = False
    explanation: Annotated[Templates | None, TEMPLATE] = None
    candidate: Annotated[str | None, TEMPLATE] = None  # An output that names this text counts as the second label.
    metrics: Annotated[Names | NamesByKey, METRICS_KEY] = Field(default_factory=lambda: ["accuracy"])
    class_weights: Annotated[Literal["balanced"] | dict[str, ClassWeight] | None, WEIGHTS_KEY] = None
    allow_unknown: Annotated[bool, FREE_AFTER_READING] = False

    @model_validator(mode="before")
    @classmethod
    def _infer_defaults(cls, values: Any) -> Any:
        """Infer `predicts: tags` from CoNLL files or entity metrics, `explains`, and the default metrics."""
        if not isinstance(values, dict):
            return values
        has_conll_file = _CONLL_FILE.search(str([values.get(split) for split in (*SPLITS, "test_sets")]))
        has_entity_metric = any(name in str(values.get("metrics")) for name in ENTITY_METRICS)
        if not values.get("predicts") and (has_conll_file or has_entity_metric):
            values = values | {"predicts": "tags"}
        if values.get("explanation"):
            values = values | {"explains": True}
        output = OUTPUT_TYPES.get(str(values.get("predicts")), OUTPUT_TYPES[None])
        return {"metrics": list(output.default_metrics)} | values

    @field_validator("validation", "test", mode="before")
    @classmethod
    def _parse_share(cls, value: Any) -> Any:
        share = parse_fraction(value)
        if share is not None and not 0 < share < 1:
            raise ValueError(f"a share of the training rows must be between 0 and 1, such as 0.1; this is {value}.")
        return value if share is None else share

    @field_validator("test_sets", mode="before")
    @classmethod
    def _check_test_sets(cls, test_sets: Any) -> Any:
        if test_sets is None:
            return None
        if not isinstance(test_sets, dict):
            raise ValueError("give each a name, as in {news: news.csv, tweets: tweets.csv}.")
        test_sets = {name: files for name, files in test_sets.items() if files is not None}
        for name, files in test_sets.items():
            if not TEST_SET_NAME.fullmatch(str(name)):
                raise invalid_key(name, "a name is up to 60 letters, digits, `_` and `-`, since it names a folder.")
            if parse_fraction(files) is not None:
                raise invalid_key(name, "name a file. A share of the training rows goes under `test`.")
        if len({str(name).casefold() for name in test_sets}) < len(test_sets):
            raise ValueError("two names differ only in case, and would share a folder on some systems.")
        return test_sets or None

    @field_validator("class_weights", mode="before")
    @classmethod
    def _check_class_weights(cls, weights: Any) -> Any:
        if not isinstance(weights, dict) and weights not in (None, "balanced"):
            raise ValueError("write `balanced`, or a weight for some labels, as in {spam: 5}.")
        return weights

    @model_validator(mode="after")
    def _check_metrics(self) -> Self:
        if not self.named_metrics:
            raise invalid_key("metrics", "with `scoring: likelihood` there are no explanations to score. Add accuracy.")
        if isinstance(self.metrics, list) and len(set(map(reported_name, self.metrics))) < len(self.metrics):
            raise invalid_key("metrics", "two have the same name. Name each, as in {mine: metrics.py:score}.")
        for name, metric in self.named_metrics.items():
            try:
                required_key = find_metric(metric, self.label_names, self.predicts).needs
            except ValueError as error:
                raise invalid_key("metrics", str(error)) from None
            if name == "step":
                raise invalid_key("metrics", "the name `step` is reserved. Give the metric another name.")
            if not getattr(self, required_key, True):
                raise invalid_key("metrics", f"{metric} needs the task's `{required_key}`.")
        return self

    @model_validator(mode="after")
    def _check_outputs(self) -> Self:
        if self.scoring == "likelihood" and (len(self.label_names) < 2 or self.candidate):
            raise invalid_key("scoring", "likelihood compares the labels that the model writes. List them as `labels`.")
        if self.candidate and (len(self.label_names) != 2 or self.explains or self.references):
            raise invalid_key("candidate", "this needs two `labels` (no, yes), and no explanations or references.")
        if not self.output.single_answer:
            for key in ("references", "explanation", "candidate"):
                if getattr(self, key) and not (key == "references" and self.output.may_abstain):
                    raise invalid_key(key, f"a task that predicts {self.predicts} can't have this.")
            if self.scoring == "likelihood" or (self.labels and self.output.fixed_outputs):
                raise invalid_key(
                    "predicts", "`scoring: likelihood` is for one label, and a number or a span has no `labels`."
                )
        if self.has_spans:
            return self._check_spans()
        for label in self.label_names:
            if self.output.labels_in(label) != [label]:
                raise invalid_key("labels", f"{label!r} contains a character that separates {self.predicts}.")
        if self.train_on_references and not self.references:
            raise invalid_key("train_on_references", "the task has no `references`.")
        return self

    @model_validator(mode="after")
    def _check_label_words(self) -> Self:
        for label in self.label_words or ():
            if label not in self.label_names:
                hint = suggest(label, self.label_names)
                raise invalid_key("label_words", f"{label!r} is not among the task's `labels`. {hint}")
        if len(set(self.words_of_labels)) < len(self.label_names):
            raise invalid_key("label_words", "two labels have the same word.")
        if self.label_words and (self.candidate or not self.output.single_answer):
            raise invalid_key("label_words", "this is for a task whose output is one label.")
        return self

    def _check_spans(self) -> Self:
        target = Template(self.target)
        if len(target.fields) > 1 or target.has_words:
            raise invalid_key(
                "target", f'to predict {self.predicts}, name one column and nothing else, as in "{{label}}".'
            )
        for key in ("default_target", "train_on_references"):
            if getattr(self, key):
                raise invalid_key(key, f"a task that predicts {self.predicts} can't have this.")
        return self

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        if self.dataset is not None and self.dataset not in DATASETS:
            raise invalid_key("dataset", f"unknown data set. {suggest(self.dataset, DATASETS, len(DATASETS))}")
        if self.splits is not None and not self.dataset:
            raise invalid_key("splits", "this chooses among the splits of a `dataset`, which this task lacks.")
        for split, dataset_split in self.dataset_splits.items():
            for name, known in ((split, SPLITS), (dataset_split, DATASETS[self.dataset or ""].splits)):
                if name not in known:
                    raise invalid_key("splits", f"there is no split {name!r}. {suggest(name, known)}")
        if not self.available_splits:
            raise invalid_key("train", "a task needs a file, as `train`, `validation` or `test`.")
        if self.label_thresholds == "tuned" and "validation" not in self.available_splits:
            raise invalid_key("label_thresholds", "they are tuned on `validation`, which this task lacks.")
        if self.shares and "train" not in self.available_splits:
            raise invalid_key(next(iter(self.shares)), "a share is taken from `train`, which this task lacks.")
        for key in ("fraction", "fold"):
            if getattr(self, key) and "train" not in self.available_splits:
                raise invalid_key(key, "this is taken from `train`, which this task lacks.")
        if sum(self.shares.values()) >= 1:
            raise invalid_key("test", "the shares for validation and test leave nothing to train on.")
        return self

    @property
    def dataset_splits(self) -> dict[str, str]:
        """The data set's name for each of the task's splits that it supplies."""
        offered = [split for split in SPLITS if self.dataset and split in DATASETS[self.dataset].splits]
        chosen = offered if self.splits is None else self.splits
        names = chosen if isinstance(chosen, dict) else {name: name for name in chosen}
        return {split: name for split, name in names.items() if split not in SPLITS or getattr(self, split) is None}

    @property
    def available_splits(self) -> list[str]:
        supplied = {*self.dataset_splits, *(["test"] if self.fold else [])}
        splits = [split for split in SPLITS if getattr(self, split) is not None or split in supplied]
        return [*splits, *map(split_of_test_set, self.test_sets or ())]

    def files_of(self, split: str) -> tuple[str, Files]:
        """Return the key that names a split's files, and its value."""
        for name, files in (self.test_sets or {}).items():
            if split == split_of_test_set(name):
                return f"test_sets.{name}", files
        return split, getattr(self, split)

    @property
    def named_metrics(self) -> dict[str, str]:
        """The metrics, by the names under which they are reported."""
        metrics = self.metrics
        named = metrics if isinstance(metrics, dict) else {reported_name(metric): metric for metric in metrics}
        if self.scoring == "generate":
            return named
        # Scoring by likelihood generates no explanations.
        return {name: metric for name, metric in named.items() if not (metric in METRICS and "explanation" in metric)}

    @property
    def shares(self) -> dict[str, float]:
        """The shares that are held out of the training rows. Test is first, so that it never depends on validation."""
        values = {"test": self.test, "validation": self.validation}
        return {split: value for split, value in values.items() if isinstance(value, float)}

    @property
    def label_names(self) -> list[str]:
        names = self.labels.values() if isinstance(self.labels, dict) else self.labels or ()
        return list(dict.fromkeys(map(clean_cell, names)))

    @property
    def words_of_labels(self) -> list[str]:
        """What the model writes for each of `label_names`."""
        return [(self.label_words or {}).get(label, label) for label in self.label_names]

    @property
    def needs_numbers(self) -> bool:
        """Whether the targets must be numbers, for the head or for a metric."""
        metrics = [METRICS[metric] for metric in self.named_metrics.values() if metric in METRICS]
        return self.output.is_numeric or any(metric.needs == "numbers" for metric in metrics)

    @property
    def has_implicit_spelling(self) -> bool:
        """Whether the targets may be labels or numbers whose spelling only the user's files show."""
        scores_text = any(metric in METRICS and metric not in LABEL_METRICS for metric in self.named_metrics.values())
        is_given = self.labels or self.dataset or self.has_spans
        return not is_given and bool(self.predicts or self.needs_numbers or not scores_text)

    def with_span_defaults(self) -> Self:
        """For an encoder, a pair of texts that is scored as a question's answer predicts a span, in shorter windows."""
        template = self.encoder_input or self.input
        is_pair = isinstance(template, list) and len(template) > 1
        is_question = is_pair and not self.labels and {*self.named_metrics.values()} <= ANSWER_METRICS.keys()
        if (self.predicts or (is_question and "span")) != "span":
            return self
        length = self.input_length if "input_length" in self.model_fields_set else SPAN_INPUT_LENGTH
        return self.model_copy(update={"predicts": "span", "input_length": length})

    @property
    def prompt(self) -> Prompt:
        return Prompt(**{key: getattr(self, key) for key in Prompt.model_fields})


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
