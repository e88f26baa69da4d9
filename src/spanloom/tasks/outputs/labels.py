"""`predicts: labels`: any number of classes for each text."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spanloom.metrics.label_sets import NO_LABELS, join_labels, split_labels
from spanloom.readers.rows import Row
from spanloom.tasks.encodings import Encoding
from spanloom.tasks.examples import HeadTargets, Ids
from spanloom.tasks.label_spelling import split_cell
from spanloom.tasks.labels import Labels
from spanloom.tasks.outputs.base import Decoding, Logits, OutputType, Prediction, by_label, render_all
from spanloom.tasks.template import Template

DEFAULT_THRESHOLD = 0.5


def sigmoid(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def threshold_array(setting: object, labels: Sequence[str]) -> NDArray[np.float64] | None:
    """Return the threshold of each label, from a task's `label_thresholds`. Those still to be tuned give None."""
    if isinstance(setting, dict):
        return np.array([setting.get(label, DEFAULT_THRESHOLD) for label in labels])
    return np.full(len(labels), setting) if isinstance(setting, float) else None


class MultiLabel(OutputType):
    default_metrics = ("f1_micro", "f1_macro")
    single_answer = False
    target_is_list = True
    empty_target = NO_LABELS
    has_probabilities = True
    min_labels = 1

    def read_target(self, row: Row, input_: Template, target: Template, labels: Labels) -> str | None:
        if not all(name in row.fields for name in target.fields):
            return None
        if any(name in row.lists for name in target.fields):
            items = list(render_all([target], row))
        elif len(target.fields) == 1 or target.has_words:
            items = [item for cell in render_all([target], row) for item in split_cell(cell)]
        else:  # The columns are only listed. An empty cell keeps its place, since it may be the flag of one label.
            items = [item for name in target.fields for item in split_cell(row.fields[name]) or [""]]
        return labels.multi_label_target(items, row)

    def labels_in(self, target: str) -> list[str]:
        return split_labels(target)

    def head_targets(self, positions: Ids, cached: Ids, classes: Ids, label_mask: NDArray[np.float32]) -> HeadTargets:
        flags = label_mask + np.bincount(classes[cached], minlength=len(label_mask))
        return HeadTargets(positions, flags.astype(np.float32)[None])

    def decode(self, logits: Logits, encoding: Encoding, decoding: Decoding) -> Prediction:
        sigmoids = sigmoid(decoding.whole_text(logits))
        is_given = sigmoids > (DEFAULT_THRESHOLD if decoding.thresholds is None else decoding.thresholds)
        predicted = join_labels(decoding.labels[index] for index in np.flatnonzero(is_given).tolist())
        return Prediction(predicted, by_label(sigmoids, decoding.labels, decoding.top))

    def error(self, references: Sequence[str], prediction: str) -> float:
        return set(split_labels(references[0])) != set(split_labels(prediction))
