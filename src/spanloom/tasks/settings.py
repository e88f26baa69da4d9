"""The `tasks` section of a recipe. recipe/keys.yaml describes each key."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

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
from spanloom.settings import Count, Free, Guarded, Key, Natural, NonEmptyList, invalid_key
from spanloom.tasks.benchmarks.catalogue import DATASETS
from spanloom.tasks.fold_settings import DataFraction, Fold
from spanloom.tasks.outputs.table import OUTPUT_TYPES
from spanloom.tasks.prompt import AFTER_READING, FREE_AFTER_READING, TEMPLATE, Prompt, parse_fraction
from spanloom.tasks.split_names import SPLITS, TEST_SET_NAME, split_of_test_set
from spanloom.tasks.template import Template

SPAN_INPUT_LENGTH = 384  # Published models for SQuAD were trained and scored at this length.
_CONLL_FILE = re.compile(rf"({'|'.join(map(re.escape, conll.SUFFIXES))})(\.gz|\.bz2|\.xz)?['\"]", re.IGNORECASE)

Names = NonEmptyList[str]
NamesByKey = Annotated[dict[str, str], Field(min_length=1)]
Labels = Annotated[list[str] | dict[str, str], Field(min_length=1)]
ClassWeight = Annotated[float, Field(ge=1e-6, le=1e6)]
# A file or a glob, a list of them, or the file of each column for aligned text files.
Files = str | Annotated[list[str] | dict[str, str], Field(min_length=1)]
Templates = str | Annotated[list[str], Field(min_length=1)]

DATA_PATH = Key(resume="free", path="data", affects_records=False)  # The content is fingerprinted, not the path.
SHARE_OR_PATH = Key(path="data", affects_records=False)  # Only a share is guarded.
VALUES_BY_NAME = Key(is_mapping=True, keeps_null=True)
SPLITS_KEY = Key(resume="free", affects_records=False, is_mapping=True)
WEIGHTS_KEY = Key(affects_records=False, is_mapping=True)
LABEL_WORDS_KEY = Key(resume="free", affects_records=False, is_mapping=True, keeps_null=True)
TEST_SETS_KEY = Key(resume="free", path="data", affects_records=False, is_mapping=True)
METRICS_KEY = Key(resume="free", path="metric", affects_records=False, is_mapping=True)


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
