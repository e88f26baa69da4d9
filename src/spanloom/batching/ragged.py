"""The ragged layout: no filler at all among the tokens, and attention over groups of examples of like length."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from spanloom.batching.batch import AnyBatch, Batch, EncoderBatch, Layout, flatten, picked, places_and_types, slots_from
from spanloom.tasks.examples import Example, Ids

# Attention's cost is counted in query-key pairs. Moving a slot in and out costs about as much as 64 of those,
# and the calls for one more rectangle about as much as 12,000. Speed is flat for a factor of several around both.
_SLOT_COST = 64
_RECTANGLE_COST = 12_000


@dataclass(frozen=True)
class Ragged:
    """Cuts a batch into micro-batches of at most `tokens` input and target tokens, or of one example."""

    tokens: int

    def __call__(self, examples: Sequence[Example]) -> Sequence[AnyBatch]:
        ordered = sorted(examples, key=lambda example: (len(example.input), len(example.target)))
        before, cuts = np.cumsum([0, *(len(example.input) + len(example.target) for example in ordered)]), [0]
        while left := before[-1] - before[cuts[-1]]:
            # Equal parts, since a small remainder would multiply its few rows at a poor rate.
            even = np.searchsorted(before, before[cuts[-1]] + left / -(-left // self.tokens))
            most = np.searchsorted(before, before[cuts[-1]] + self.tokens, side="right") - 1
            cuts.append(max(cuts[-1] + 1, int(min(even, most))))
        laid_out = ragged_encoder_batch if ordered[0].head_targets else ragged_batch
        return [laid_out(ordered[a:b]) for a, b in pairwise(cuts)]


def ragged_batch(examples: Sequence[Example]) -> Batch:
    """The tokens of `examples` in their given order."""
    input_lengths = np.array([len(example.input) for example in examples])
    target_lengths = np.array([len(example.target) for example in examples])
    groups = group_by_length(input_lengths, target_lengths)
    inputs, _ = flatten([example.input for example in examples])
    targets, starts = flatten([example.target for example in examples])
    layouts = ragged_layout(input_lengths, groups), ragged_layout(target_lengths, groups)
    return Batch(inputs, targets, starts, torch.ones(len(targets)), *layouts)


def ragged_encoder_batch(examples: Sequence[Example]) -> EncoderBatch:
    """The tokens of `examples` in their given order."""
    lengths = np.array([len(example.input) for example in examples])
    inputs, _ = flatten([example.input for example in examples])
    places, types = map(torch.from_numpy, places_and_types(examples))
    layout = ragged_layout(lengths, group_by_length(lengths, np.zeros_like(lengths)))
    return EncoderBatch(inputs, places, types, layout, picked(examples, np.cumsum(lengths) - lengths))


def ragged_layout(lengths: Ids, groups: Sequence[Ids]) -> Layout:
    """A rectangle for each group of examples, with an example to a row."""
    shapes = tuple((len(group), int(lengths[group].max())) for group in groups)
    first_slots, size = np.empty(len(lengths), np.int64), 0
    for group, (rows, length) in zip(groups, shapes, strict=True):
        first_slots[group] = size + length * np.arange(rows)
        size += rows * length
    slot_of_token = slots_from(first_slots, lengths)
    segments, token_of_slot = np.zeros(size, np.int32), np.zeros(size, np.int64)
    segments[slot_of_token] = np.repeat(np.arange(1, len(lengths) + 1), lengths)
    token_of_slot[slot_of_token] = np.arange(len(slot_of_token))
    return Layout(shapes, *map(torch.from_numpy, (segments, token_of_slot, slot_of_token)))


def group_by_length(input_lengths: Ids, target_lengths: Ids) -> list[Ids]:
    """Halve the examples, by input or by target length, for as long as that makes attention cheaper."""

    def running_cost(members: Ids) -> Ids:
        """The cost of one rectangle over the first 1, 2, … of `members`."""
        inputs, targets = np.maximum.accumulate(input_lengths[members]), np.maximum.accumulate(target_lengths[members])
        per_row: Ids = inputs * inputs + targets * (inputs + targets) + _SLOT_COST * (inputs + targets)
        return per_row * np.arange(1, len(members) + 1) + _RECTANGLE_COST

    groups, pending = [], [np.arange(len(input_lengths))]
    while pending:
        members = pending.pop()
        cheapest, halves = running_cost(members)[-1], []
        for lengths in (input_lengths, target_lengths) if len(members) > 1 else ():
            ordered = members[np.argsort(lengths[members], kind="stable")]
            costs = running_cost(ordered)[:-1] + running_cost(ordered[::-1])[-2::-1]
            if costs.min() < cheapest:
                cheapest, halves = costs.min(), np.split(ordered, [costs.argmin() + 1])
        if halves:
            pending += halves
        else:
            groups.append(members)
    return groups
