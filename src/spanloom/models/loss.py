"""The training objective. A teacher model would come in as another `LossFn`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from spanloom.batching.batch import HeadBatch
from spanloom.models.cross_entropy import LossOptions
from spanloom.models.heads.base import Head
from spanloom.tasks.examples import Example


class LossFn(Protocol):
    def counts(self, examples: Sequence[Example]) -> Mapping[str, float]:
        """Return what each named loss sum is divided by. The loop adds these up over micro-batches and ranks."""

    def __call__(self, features: Tensor, head: Head, targets: HeadBatch) -> dict[str, Tensor]:
        """Return named loss sums []. It gets the head and not logits, so that a vocabulary's logits can be sliced."""


@dataclass(frozen=True)
class HeadLoss:
    """Each head's own loss, averaged over that head's targets. With class weights, the average is weighted."""

    options: LossOptions

    def counts(self, examples: Sequence[Example]) -> Mapping[str, float]:
        counts = defaultdict[str, float](float)
        for example in examples:
            for head, count in example.target_counts.items():
                counts[head] += count if example.weights is None else float(example.weights.sum())
        return dict(counts)

    def __call__(self, features: Tensor, head: Head, targets: HeadBatch) -> dict[str, Tensor]:
        return {head.name: head.loss(features, targets, self.options)}


DEFAULT_LOSS = HeadLoss(LossOptions())
