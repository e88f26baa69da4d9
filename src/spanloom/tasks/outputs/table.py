"""The output type for each value of a task's `predicts`."""

from typing import TYPE_CHECKING, Literal

from spanloom.tasks.outputs import entities, label, labels, number, span, tags
from spanloom.tasks.outputs.base import OutputType

OUTPUT_TYPES: dict[str | None, OutputType] = {
    None: OutputType(),  # free text
    "label": label.Label(),
    "labels": labels.MultiLabel(),
    "number": number.Number(),
    "tags": tags.Tags(),
    "entities": entities.Entities(),
    "span": span.AnswerSpan(),
}
ENCODER_OUTPUTS = frozenset(filter(None, OUTPUT_TYPES))

if TYPE_CHECKING:
    OutputName = str
else:
    OutputName = Literal[*filter(None, OUTPUT_TYPES)]
