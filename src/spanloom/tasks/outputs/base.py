"""The interface of an output type. Its defaults are those of free text, which only a model with a decoder writes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.readers.rows import Row
from spanloom.tasks.examples import Ids
from spanloom.tasks.labels import Labels
from spanloom.tasks.template import Template

Logits = NDArray[np.float64]  # [N, classes], for the N positions of one text


class Prediction(NamedTuple):
    output: str
    probabilities: dict[str, float] | None = None


class OutputType:
    """How a task's targets are read from a row, turned into labels for a head, decoded and compared."""

    default_metrics: tuple[str, ...] = ("accuracy",)
    single_answer = True  # The target is one answer, so it can have references, explanations or a candidate.
    per_word = False  # The input is a list of words, and each gets a prediction.
    target_is_list = False  # The target's cell is a list, which may be empty.
    is_numeric = False  # The target is a number.
    has_probabilities = False  # A prediction has a probability for each label.
    min_labels = 2
    fixed_outputs: tuple[str, ...] = ()  # the names of the head's outputs, if they are not the task's labels

    def read_target(self, row: Row, input_: Template, target: Template, labels: Labels) -> str | None:
        """Return the row's target as text, or None if it has none."""
        return labels.target(next(render_all([target], row), ""), row)

    def labels_in(self, target: str) -> list[str]:
        return [target]

    def encode(self, target: str, label_ids: dict[str, int]) -> list[int]:
        """Return the integers that stand for a target in the cache. New labels are added to `label_ids`.

        Raises ValueError for a target that can't be of this type.
        """
        return [label_ids.setdefault(label, len(label_ids)) for label in self.labels_in(target)]

    def targets(self, encoded: Ids, classes: Ids, label_mask: NDArray[np.float32]) -> NDArray[Any]:
        """Turn what `encode` returned into `HeadTargets.labels`.

        `classes` maps label ids to the head's classes. `label_mask` is 0 for the task's classes and -1 for the others.
        """
        return classes[encoded]

    def decode(self, logits: Logits, labels: Sequence[str]) -> Prediction:
        """Return the prediction for one text. By default it is the most probable label."""
        return self.decode_top(logits, labels, top=None)

    def decode_top(self, logits: Logits, labels: Sequence[str], top: int | None) -> Prediction:
        """Decode a type that `has_probabilities`, and keep those of the `top` likeliest labels, or else all."""
        exponentials = np.exp(logits[0] - logits[0].max())
        probabilities = exponentials / exponentials.sum()
        return Prediction(labels[probabilities.argmax()], by_label(probabilities, labels, top))

    def error(self, references: Sequence[str], prediction: str) -> float:
        """Return how wrong a prediction is. Unless `fixed_outputs` make it a distance, it is 0 or 1."""
        return prediction not in references

    def confusion_pairs(self, target: str, prediction: str) -> list[tuple[str, str]]:
        """Return the (true, predicted) labels that a row adds to a confusion matrix."""
        if self.target_is_list or self.fixed_outputs:
            return []
        return list(zip(self.labels_in(target), self.labels_in(prediction), strict=False))


def by_label(probabilities: NDArray[np.float64], labels: Sequence[str], top: int | None) -> dict[str, float]:
    """Name all probabilities in the labels' order, or only the `top` largest, from the largest down."""
    if top is None or top >= len(labels):
        return dict(zip(labels, probabilities.tolist(), strict=True))
    candidates = np.flatnonzero(probabilities >= np.partition(probabilities, -top)[-top])
    likeliest = candidates[np.argsort(-probabilities[candidates], kind="stable")[:top]]  # Of equals, the first wins.
    return {labels[index]: float(probabilities[index]) for index in likeliest.tolist()}


def most_probable(probabilities: Mapping[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__)


def render_all(templates: Iterable[Template], row: Row) -> Iterator[str]:
    """Yield a text for each template whose cells are filled, and for each item of a cell that is a list."""
    for template in templates:
        for values in product(*(row.lists.get(name) or [row.fields.get(name, "")] for name in template.fields)):
            text = template.render(dict(zip(template.fields, values, strict=True))).string.strip()
            if all(values) and text:
                yield text
