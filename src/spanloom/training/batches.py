"""Builds one rank's part of each batch of a training phase."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spanloom.batching.batch import Batch, HeadBatch, head_batches
from spanloom.batching.order import DataOrder
from spanloom.batching.packed import Packed
from spanloom.batching.ragged import Ragged
from spanloom.devices.group import SINGLE_PROCESS, Group
from spanloom.devices.hardware import Hardware
from spanloom.models.cross_entropy import LossOptions
from spanloom.models.loss import HeadLoss, LossFn
from spanloom.tasks.examples import Example
from spanloom.training.settings import TrainSettings

_SHAPE_SAMPLE_EXAMPLES = 20_000  # The shape of packed batches is fitted to a sample that ends at either limit.
_SHAPE_SAMPLE_BATCHES = 32


class RankBatch(NamedTuple):
    """One rank's micro-batches, with the totals of the global batch."""

    micro_batches: Sequence[Batch]
    loss_counts: Mapping[str, float]  # the divisor of each loss sum
    examples: int
    tokens: int


@dataclass(frozen=True)
class Phase:
    """A stretch of training on one task or mixture. In its methods, `drawn` counts the examples already used."""

    settings: TrainSettings
    order: DataOrder
    micro_batches: Callable[[Sequence[Example]], Sequence[Batch]]  # splits examples up, and makes tensors of them
    group: Group = SINGLE_PROCESS
    start_step: int = 0  # the number of steps before the phase
    schedule_start_step: int = 0  # the number of steps before its learning rate schedule
    skips: Mapping[int, int] = field(default_factory=dict)  # for a step, how many batches to skip after it

    @cached_property
    def loss_fn(self) -> LossFn:
        return HeadLoss(LossOptions(self.settings.z_loss, self.settings.label_smoothing))

    def batch_size(self, drawn: int) -> int:
        """Return the number of examples in the next global batch."""
        return self.settings.batch_size or self.order.count_within(drawn, self.settings.batch_tokens or 0)

    def batch_after(self, drawn: int) -> tuple[list[Example], Sequence[Batch]]:
        """Return this rank's examples of the next batch, and their micro-batches."""
        examples = self.order.examples(drawn, self.batch_size(drawn), self.group.rank, self.group.size)
        return examples, self.micro_batches(examples) if examples else []

    def rank_batch(self, drawn: int) -> RankBatch:
        """Return this rank's part of the next batch. All ranks must call this together."""
        examples, batches = self.batch_after(drawn)
        tokens = sum(len(example.input) + len(example.target) for example in examples)
        gathered = self.group.all_gather((self.loss_fn.counts(examples), len(examples), tokens, len(batches)))
        rank_counts, rank_examples, rank_tokens, rank_batches = zip(*gathered, strict=True)
        loss_counts: Counter[str] = Counter()
        for counts in rank_counts:
            loss_counts.update(counts)
        if self.group.size > 1:
            # The gradient exchange would hang unless all ranks run as many micro-batches, through the same heads.
            padding = {head: targets.padding(1) for head, targets in self._sample_targets.items() if loss_counts[head]}
            if missing := max(rank_batches) - len(batches):
                candidates = self.order.one_example_per_task()
                filler = next(example for example in candidates if example.head_targets.keys() <= padding.keys())
                batches = [*batches] + [self.micro_batches([filler])[0].as_padding()] * missing
            batches = [batch._replace(targets=padding | batch.targets) for batch in batches]
        return RankBatch(batches, loss_counts, sum(rank_examples), sum(rank_tokens))

    @cached_property
    def _sample_targets(self) -> dict[str, HeadBatch]:
        examples = self.order.one_example_per_task()
        return head_batches(examples, np.zeros(len(examples), np.int64))


def new_phase(settings: TrainSettings, order: DataOrder, hardware: Hardware, micro_batch_tokens: int) -> Phase:
    """Return a phase whose micro-batches are ragged or, if the hardware compiles, packed to one shape."""
    phase = Phase(settings, order, Ragged(micro_batch_tokens), hardware.group)
    if not hardware.compile:
        return phase
    # Fit the shape to rank 0's part of the first batches, so that it is the same on all ranks and after any resume.
    sample: list[list[Example]] = []
    drawn = 0
    while sum(map(len, sample)) < _SHAPE_SAMPLE_EXAMPLES and len(sample) < _SHAPE_SAMPLE_BATCHES:
        size = phase.batch_size(drawn)
        sample.append(order.examples(drawn, size, 0, hardware.group.size))
        drawn += size
    packed = Packed.best_for(sample, order.longest, micro_batch_tokens, order.one_example_per_task())
    return Phase(settings, order, packed, hardware.group)
