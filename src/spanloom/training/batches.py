"""A phase's batches, as one rank sees them."""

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

_EXAMPLES_TO_FIT_ROWS = 20_000
_BATCHES_TO_FIT_ROWS = 32


class RankBatch(NamedTuple):
    """One rank's micro-batches, with the figures of the whole batch."""

    micro_batches: Sequence[Batch]
    counts: Mapping[str, float]  # that each loss sum is divided by
    examples: int
    tokens: int


@dataclass(frozen=True)
class Phase:
    """A stretch of training with one task and one kind of batch."""

    settings: TrainSettings
    order: DataOrder
    micro_batches: Callable[[Sequence[Example]], Sequence[Batch]]
    group: Group = SINGLE_PROCESS
    first: int = 0  # the steps before it
    schedule_first: int = 0  # the steps before its schedule began
    skips: Mapping[int, int] = field(default_factory=dict)  # the batches that are passed over after a step

    @cached_property
    def loss_fn(self) -> LossFn:
        return HeadLoss(LossOptions(self.settings.z_loss, self.settings.label_smoothing))

    def past_skips(self, step: int, drawn: int) -> int:
        for _ in range(self.skips.get(step, 0)):
            drawn += batch_size(self.order, self.settings, drawn)
        return drawn

    def batch_after(self, drawn: int) -> tuple[list[Example], Sequence[Batch]]:
        examples = self.order.examples(
            drawn, batch_size(self.order, self.settings, drawn), self.group.rank, self.group.size
        )
        return examples, self.micro_batches(examples) if examples else []

    def rank_batch(self, drawn: int) -> RankBatch:
        """Every rank gets as many micro-batches, with the same heads, or an exchange of gradients would never end."""
        examples, batches = self.batch_after(drawn)
        tokens = sum(len(example.input) + len(example.target) for example in examples)
        every = self.group.all_gather((self.loss_fn.counts(examples), len(examples), tokens, len(batches)))
        counts = Counter[str]()
        for own, *_ in every:
            counts.update(own)
        if self.group.size > 1:
            heads = {head: picks for head, picks in self._heads.items() if counts[head]}
            if missing := max(own[3] for own in every) - len(batches):
                batches = [*batches, *[self._filler(heads)] * missing]
            padding = {head: form.padding(1) for head, form in heads.items()}
            batches = [batch._replace(targets=padding | batch.targets) for batch in batches]
        return RankBatch(batches, counts, sum(own[1] for own in every), sum(own[2] for own in every))

    @cached_property
    def _heads(self) -> dict[str, HeadBatch]:
        return head_batches(examples := self.order.one_of_each(), np.zeros(len(examples), np.int64))

    def _filler(self, heads: Mapping[str, HeadBatch]) -> Batch:
        example = next(own for own in self.order.one_of_each() if own.head_targets.keys() <= heads.keys())
        return self.micro_batches([example])[0].as_padding()


def batch_size(order: DataOrder, settings: TrainSettings, drawn: int) -> int:
    """Of the batch that follows the first `drawn` examples."""
    return settings.batch_size or order.count_within(drawn, settings.batch_tokens or 0)


def new_phase(settings: TrainSettings, order: DataOrder, hardware: Hardware, tokens: int) -> Phase:
    """The phase, with the layout that suits the hardware, in micro-batches of `tokens`."""
    group = hardware.group
    if not hardware.compile:
        return Phase(settings, order, Ragged(tokens), group)
    # The shape comes from the first rank's part of the run's first batches, wherever it resumes.
    batches, drawn = list[list[Example]](), 0
    while sum(map(len, batches)) < _EXAMPLES_TO_FIT_ROWS and len(batches) < _BATCHES_TO_FIT_ROWS:
        batches.append(order.examples(drawn, size := batch_size(order, settings, drawn), 0, group.size))
        drawn += size
    return Phase(settings, order, Packed.best_for(batches, order.longest, tokens, order.one_of_each()), group)
