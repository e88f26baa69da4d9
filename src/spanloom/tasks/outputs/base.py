"""The interface of an output type. Its defaults are those of free text, which only a model with a decoder writes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.readers.offsets import CellOffsets
from spanloom.readers.rows import OffsetUnit, Row
from spanloom.tasks.answer import Answer
from spanloom.tasks.encodings import EncoderInputs, Encoding
from spanloom.tasks.examples import HeadTargets, Ids
from spanloom.tasks.labels import Labels
from spanloom.tasks.long_inputs import Combine, Limits, Method
from spanloom.tasks.pair_inputs import first_token_inputs
from spanloom.tasks.template import Template, Text
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache

Logits = NDArray[np.float64]  # [N, classes], for the N positions in all windows of one text


class ScoredSpan(NamedTuple):
    start: int  # in `Encoding.text`
    end: int
    score: float  # a probability
    type: str = ""


class Prediction(NamedTuple):
    output: str
    probabilities: dict[str, float] | None = None
    spans: list[ScoredSpan] | None = None
    no_answer_margin: float | None = None  # by how much "no answer" outscores the best span


class Targets(NamedTuple):
    """The integers that stand for a record's target in the cache."""

    labels: list[int]  # one for each position of the `Encoding`, or any number for a whole text
    notes: Sequence[str] = ()  # one for each span that is not learned as it is; it completes "3 entities …"


class Decoding(NamedTuple):
    """The settings for turning logits into a prediction."""

    labels: Sequence[str]  # the name of each column of the logits
    top: int | None = None  # Keep the probabilities of only this many labels.
    combine: Combine = "mean"
    thresholds: NDArray[np.float64] | None = None  # [labels], the probability above which each of several is given

    def whole_text(self, logits: Logits) -> NDArray[np.float64]:
        """Return a text's logits [classes], from those of its windows."""
        if len(logits) == 1:
            return logits.ravel()
        return np.asarray(logits.max(0) if self.combine == "max" else logits.mean(0))


class OutputType:
    """How a task's texts are fed to an encoder, and how its targets are read, cached, decoded and compared."""

    default_metrics: tuple[str, ...] = ("accuracy",)
    raw_input: str | tuple[str, ...] = "{input}"  # the template for a model that was trained elsewhere
    head: str | None = None  # the head's name, if it is that of another output type
    long_input_methods: tuple[Method, ...] = ("cut", "windows", "head_and_tail")
    default_long_input_method: Method | None = "cut"
    single_answer = True  # The target is one answer, so it can have references, explanations or a candidate.
    single_field = False  # The input is one cell.
    per_word = False  # The cells of the input and the target are lists, with an item for each word.
    per_token = False  # The head scores every token, and not the text as a whole.
    target_is_list = False  # The target's cell is a list, which may be empty.
    empty_target: str | None = None  # what a row with nothing to find has; a file of only such rows is unlabelled
    is_numeric = False  # The target is a number.
    has_probabilities = False  # A prediction has a probability for each label.
    may_abstain = False  # A prediction has a `no_answer_margin`.
    needs_encoder = False  # A decoder can't write the target as text.
    min_labels = 2
    fixed_outputs: tuple[str, ...] = ()  # the names of the head's outputs, if they are not the task's labels

    def read_target(self, row: Row, input_: Template, target: Template, labels: Labels) -> str | None:
        """Return the row's target as text, or None if it has none."""
        return labels.target(next(render_all([target], row), ""), row)

    def labels_in(self, target: str) -> list[str]:
        return [target]

    def classes(self, labels: Sequence[str]) -> list[str]:
        """Return the head's classes for a task with these `labels`."""
        return list(labels)

    def inputs(self, texts: Sequence[Text], limits: Limits, tokenizer: Tokenizer, words: WordCache) -> EncoderInputs:
        """Tokenize the texts, and choose the positions that the head reads."""
        return first_token_inputs(texts, limits, tokenizer, words)

    def targets(self, answer: Answer, encoding: Encoding, label_ids: dict[str, int]) -> Targets:
        """Encode a record's target for the cache. New labels are added to `label_ids`.

        Raises ValueError for a target that can't be of this type.
        """
        return Targets([label_ids.setdefault(label, len(label_ids)) for label in self.labels_in(answer.references[0])])

    def head_targets(self, positions: Ids, cached: Ids, classes: Ids, label_mask: NDArray[np.float32]) -> HeadTargets:
        """Turn one input's share of what `targets` returned into what the head's loss takes.

        `classes` maps label ids to the head's classes. `label_mask` is 0 for the task's classes and -1 for the others.
        """
        return HeadTargets(positions, classes[cached])

    def decode(self, logits: Logits, encoding: Encoding, decoding: Decoding) -> Prediction:
        """Return the prediction for one text. By default it is the most probable label."""
        probabilities = softmax(decoding.whole_text(logits))
        labels = decoding.labels
        return Prediction(labels[int(probabilities.argmax())], by_label(probabilities, labels, decoding.top))

    def error(self, references: Sequence[str], prediction: str) -> float:
        """Return how wrong a prediction is. For a number it is a distance, and otherwise 0 or 1."""
        return prediction not in references

    def confusion_pairs(self, target: str, prediction: str) -> list[tuple[str, str]]:
        """Return the (true, predicted) labels that a row adds to a confusion matrix."""
        if self.target_is_list or self.fixed_outputs:
            return []
        return list(zip(self.labels_in(target), self.labels_in(prediction), strict=False))

    def mistaken_labels(self, target: str, prediction: str) -> list[tuple[str, str]]:
        """Return each (true, predicted) pair of labels that a row confuses. "-" stands for no label."""
        if not self.target_is_list:
            return [pair for pair in self.confusion_pairs(target, prediction) if pair[0] != pair[1]]
        missed = sorted({*self.labels_in(target)} - {*self.labels_in(prediction)})
        added = sorted({*self.labels_in(prediction)} - {*self.labels_in(target)})
        return list(product(missed or ["-"], added or ["-"])) if missed or added else []


class SpanColumns(NamedTuple):
    text: str  # the column that the offsets point into
    targets: Sequence[str]  # the target's column, and those of any references
    unit: OffsetUnit | None


class SpanOutputType(OutputType, ABC):
    """An output type whose targets and predictions are stretches of the input's last cell."""

    long_input_methods = ("windows", "cut")
    default_long_input_method = "windows"
    single_answer = False
    span_noun: str  # what messages call the spans

    @abstractmethod
    def read_answer(self, row: Row, columns: SpanColumns, labels: Labels) -> Answer:
        """Read a row's spans, in place of `read_target`. Raise ValueError if they are malformed."""

    @abstractmethod
    def as_json(self, prediction: Prediction, cell: CellOffsets) -> object:
        """Return what `predict` gives, with offsets into the text as the user wrote it."""


def softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(-1, keepdims=True))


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
