"""Weights the loss of each training example by its class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from spanloom.errors import suggest
from spanloom.metrics.tagging import is_entity_tag
from spanloom.readers.rows import clean_cell
from spanloom.tasks.encoder_examples import EncoderExamples
from spanloom.tasks.examples import CLASSIFIER, Example, ExampleSource, Ids
from spanloom.tasks.record_store import Split
from spanloom.tasks.split_statistics import MAX_LABELS

ClassWeights = Literal["balanced"] | Mapping[str, float]


@dataclass(frozen=True)
class _Weighted:
    examples: ExampleSource

    @property
    def longest(self) -> tuple[int, int]:
        return self.examples.longest

    def __len__(self) -> int:
        return len(self.examples)

    def input_lengths(self, rows: Ids, noise_seeds: Ids) -> NDArray[Any]:
        return self.examples.input_lengths(rows, noise_seeds)


@dataclass(frozen=True)
class WeightedByClass(_Weighted):
    """An encoder's examples, in which each target has the weight of its class."""

    weights: NDArray[np.float32]  # [classes of the head]

    def example(self, row: int, noise_seed: int) -> Example:
        example = self.examples.example(row, noise_seed)
        targets = example.head_targets[CLASSIFIER]
        if targets.labels.ndim == 1:
            return example._replace(weights=self.weights[targets.labels])
        flags = np.where(targets.labels > 0, self.weights, targets.labels)  # as the multi-label head reads them
        return example._replace(head_targets={CLASSIFIER: targets._replace(labels=flags)})


@dataclass(frozen=True)
class WeightedByRow(_Weighted):
    """An encoder-decoder's examples, in which all tokens of a target have the weight of its label."""

    weights: NDArray[np.float32]  # [rows]

    def example(self, row: int, noise_seed: int) -> Example:
        example = self.examples.example(row, noise_seed)
        return example._replace(weights=np.full(len(example.target), self.weights[row]))


def weigh_classes(examples: EncoderExamples, class_weights: ClassWeights) -> WeightedByClass:
    """Apply the weights to examples that are numbered for a head. Raise ValueError for an unknown label."""
    assert examples.classes is not None and examples.label_mask is not None
    counts = np.bincount(examples.labels.ids, minlength=len(examples.names))
    if class_weights == "balanced" and examples.output.has_probabilities and examples.output.target_is_list:
        by_name = np.maximum(len(examples) - counts, 1) / counts  # Each label's yes weighs as much as its no.
    else:
        by_name = _weights_of(examples.names, counts, class_weights)
    weights = np.ones(len(examples.label_mask), np.float32)
    weights[examples.classes] = by_name
    return WeightedByClass(examples, weights)


def weigh_rows(examples: ExampleSource, split: Split, class_weights: ClassWeights) -> WeightedByRow:
    """Apply the weights to the examples of a split's rows. Raise ValueError if their targets are not labels."""
    _, first_rows, classes, counts = np.unique(split.store.keys.labels[split.rows], True, True, True)
    if len(counts) > MAX_LABELS:
        raise ValueError(f"the training rows have {len(counts):,} different targets, which is too many for classes.")
    names = [split[row].references[0] for row in first_rows.tolist()]
    return WeightedByRow(examples, _weights_of(names, counts, class_weights).astype(np.float32)[classes])


def _weights_of(names: Sequence[str], counts: Ids, class_weights: ClassWeights) -> NDArray[np.float64]:
    """Return the weight of each of `names`, which occur `counts` times. An entity type stands for all its tags."""
    if class_weights == "balanced":
        return np.asarray(counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1))
    given = {clean_cell(label): weight for label, weight in class_weights.items()}
    types = [name[2:] if is_entity_tag(name) and name[2:] else name for name in names]
    if unknown := sorted(given.keys() - {*names, *types}):
        raise ValueError(f"no training row has the label {unknown[0]!r}. {suggest(unknown[0], [*types, *names])}")
    return np.array([given.get(name, given.get(type_, 1.0)) for name, type_ in zip(names, types, strict=True)])
