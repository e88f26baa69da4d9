"""The ragged layout: no padding among the tokens, and attention over groups of examples of similar length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from spanloom.batching.batch import (
    Batch,
    Layout,
    Tokens,
    decoder_batch,
    head_batches,
    target_weights,
    token_columns,
    token_slots,
)
from spanloom.tasks.examples import TEXT, Example, Ids

# Attention's cost is counted in query-key pairs. Moving a slot in and out costs about as much as 64 of those,
# and the calls for one more rectangle about as much as 12,000. Speed is flat for a factor of several around both.
_SLOT_COST = 64
_RECTANGLE_COST = 12_000


@dataclass(frozen=True)
class Ragged:
    """Splits a batch into micro-batches of at most `tokens` input and target tokens, or of one example."""

    tokens: int

    def __call__(self, examples: Sequence[Example]) -> list[Batch]:
        ordered = sorted(examples, key=lambda example: (len(example.input), len(example.target)))
        offsets = np.cumsum([0, *(len(example.input) + len(example.target) for example in ordered)])
        bounds = [0]
        while remaining := offsets[-1] - offsets[bounds[-1]]:
            # The parts are equal, since a small remainder would make for inefficient matmuls.
            equal_end = np.searchsorted(offsets, offsets[bounds[-1]] + remaining / math.ceil(remaining / self.tokens))
            largest_end = np.searchsorted(offsets, offsets[bounds[-1]] + self.tokens, side="right") - 1
            bounds.append(max(bounds[-1] + 1, int(min(equal_end, largest_end))))
        return [ragged_batch(ordered[start:end]) for start, end in pairwise(bounds)]


def ragged_batch(examples: Sequence[Example]) -> Batch:
    """Return one micro-batch with the tokens of `examples` in their given order."""
    input_lengths = np.array([len(example.input) for example in examples])
    target_lengths = np.array([len(example.target) for example in examples])
    groups = group_by_length(input_lengths, target_lengths)
    columns = token_columns([example.input for example in examples], [example.second_length for example in examples])
    inputs = _tokens(columns, ragged_layout(input_lengths, groups))
    if not target_lengths.any():
        return Batch(inputs, None, head_batches(examples, np.cumsum(input_lengths) - input_lengths))
    decoder = _tokens(token_columns([example.target for example in examples]), ragged_layout(target_lengths, groups))
    return decoder_batch(inputs, decoder, target_weights(examples, TEXT))


def _tokens(columns: Ids, layout: Layout) -> Tokens:
    ids, position_ids, types = map(torch.from_numpy, columns)
    return Tokens(ids, position_ids, types, layout)


def ragged_layout(lengths: Ids, groups: Sequence[Ids]) -> Layout:
    """Return a layout with a rectangle for each group of examples, and one example in each row."""
    shapes = tuple((len(group), int(lengths[group].max())) for group in groups)
    first_slots = np.empty(len(lengths), np.int64)
    size = 0
    for group, (rows, length) in zip(groups, shapes, strict=True):
        first_slots[group] = size + length * np.arange(rows)
        size += rows * length
    slot_of_token = token_slots(first_slots, lengths)
    segments = np.zeros(size, np.int32)
    segments[slot_of_token] = np.repeat(np.arange(1, len(lengths) + 1), lengths)
    token_of_slot = np.zeros(size, np.int64)
    token_of_slot[slot_of_token] = np.arange(len(slot_of_token))
    return Layout(shapes, *map(torch.from_numpy, (segments, token_of_slot, slot_of_token)))


def group_by_length(input_lengths: Ids, target_lengths: Ids) -> list[Ids]:
    """Split the examples in two, by input or by target length, for as long as that makes attention cheaper."""

    def prefix_costs(members: Ids) -> Ids:
        """Return the cost of one rectangle over the first 1, 2, … of `members`."""
        inputs = np.maximum.accumulate(input_lengths[members])
        targets = np.maximum.accumulate(target_lengths[members])
        per_row: Ids = inputs * inputs + targets * (inputs + targets) + _SLOT_COST * (inputs + targets)
        return per_row * np.arange(1, len(members) + 1) + _RECTANGLE_COST

    if len(input_lengths) == 1:
        return [np.arange(1)]
    groups = []
    pending = [np.arange(len(input_lengths))]
    while pending:
        members = pending.pop()
        lowest_cost = prefix_costs(members)[-1]
        parts = []
        for lengths in (input_lengths, target_lengths) if len(members) > 1 else ():
            ordered = members[np.argsort(lengths[members], kind="stable")]
            costs = prefix_costs(ordered)[:-1] + prefix_costs(ordered[::-1])[-2::-1]
            if costs.min() < lowest_cost:
                lowest_cost = costs.min()
                parts = np.split(ordered, [costs.argmin() + 1])
        if parts:
            pending += parts
        else:
            groups.append(members)
    return groups
