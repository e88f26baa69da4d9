"""`predicts: labels`: any number of classes for each text."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spanloom.metrics.label_sets import join_labels, split_labels
from spanloom.readers.rows import Row
from spanloom.tasks.examples import Ids
from spanloom.tasks.label_spelling import split_cell
from spanloom.tasks.labels import Labels
from spanloom.tasks.outputs.base import Logits, OutputType, Prediction, by_label, render_all
from spanloom.tasks.template import Template


class MultiLabel(OutputType):
    default_metrics = ("f1_micro", "f1_macro")
    single_answer = False
    target_is_list = True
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

    def targets(self, encoded: Ids, classes: Ids, label_mask: NDArray[np.float32]) -> NDArray[np.float32]:
        return (label_mask + np.bincount(classes[encoded], minlength=len(label_mask))).astype(np.float32)[None]

    def decode_top(self, logits: Logits, labels: Sequence[str], top: int | None) -> Prediction:
        sigmoids = np.exp(-np.logaddexp(0, -logits[0]))
        predicted = join_labels(labels[index] for index in np.flatnonzero(sigmoids > 0.5).tolist())
        return Prediction(predicted, by_label(sigmoids, labels, top))

    def error(self, references: Sequence[str], prediction: str) -> float:
        return set(split_labels(references[0])) != set(split_labels(prediction))
