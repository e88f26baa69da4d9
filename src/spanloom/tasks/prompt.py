"""The keys of a task that say how a trained model is given a row, and what it answers."""

import re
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
from spanloom.settings import MAX_TOKENS, Count, Guarded, Key, Settings, invalid_key
from spanloom.tasks.long_inputs import Limits, LongInputs, Windows
from spanloom.tasks.outputs.base import OutputType, SpanOutputType
from spanloom.tasks.outputs.table import OUTPUT_TYPES, OutputName
from spanloom.tasks.template import Template

_FRACTION = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*(%?)")
# Version 0.1.0 stored these fields with every score, set or not. Never add to this list.
_ORIGINAL_PROMPT_FIELDS = {"input", "input_length", "target_length", "truncate", "scoring", "explains", "predicts"}

Threshold = Annotated[float, Field(ge=0, le=1)]
LabelThresholds = Literal["tuned"] | Threshold | dict[str, Threshold]
Length = Annotated[Count, Field(ge=2, le=MAX_TOKENS)]

TEMPLATE = Key(syntax="template")
AFTER_READING = Key(affects_records=False)  # It is applied to records that have already been read.
FREE_AFTER_READING = Key(resume="free", affects_records=False)
THRESHOLDS_KEY = Key(resume="free", affects_records=False, is_mapping=True)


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
