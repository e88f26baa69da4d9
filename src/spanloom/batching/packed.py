"""The packed layout: several examples in a row, and the same shape for every micro-batch, as compilers need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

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

_ALIGNMENT = 8  # Half-precision matmul kernels read 16 bytes at a time.
_EXAMPLES_PER_ROW = 4  # Fewer leave gaps at the ends of rows; more spend attention on masked pairs.


@dataclass(frozen=True)
class Packed:
    """Splits a batch into micro-batches of `rows` rows. The slots left over hold padding of weight zero."""

    rows: int
    input_length: int
    target_length: int  # for an encoder, the targets of one head in a row
    head_examples: tuple[Example, ...] = ()  # for an encoder: together they have every head, as each micro-batch must

    @classmethod
    def best_for(
        cls, batches: Sequence[Sequence[Example]], longest: tuple[int, int], tokens: int, heads: Sequence[Example] = ()
    ) -> "Packed":
        """Return the shape of at most `tokens` slots that wastes least on batches like these.

        `longest` holds the lengths of the longest input and the longest target in all of the data.
        """
        mean_input = np.mean([len(example.input) for batch in batches for example in batch])
        mean_target = np.mean([example.output_length for batch in batches for example in batch])
        # Rows are as long as the longest example on either side needs, and in the ratio of the data.
        per_row = max(_EXAMPLES_PER_ROW, longest[0] / mean_input, longest[1] / mean_target)
        per_row = min(per_row, max(1, 512 / mean_input), max(map(len, batches)))
        input_length = _align(max(longest[0], per_row * mean_input))
        shortest_target = _align(max(longest[1], input_length * mean_target / mean_input))
        total_slots = {}
        for target_length in (shortest_target, shortest_target + _ALIGNMENT):
            used = [int(_assign_rows(batch, input_length, target_length)[0].max()) + 1 for batch in batches]
            # A batch a little larger than any seen must not spill into a micro-batch of its own.
            rows = max(max(used), math.ceil(np.mean(used) + 2.5 * np.std(used)))
            parts = math.ceil(rows / max(1, tokens // (input_length + target_length)))
            rows = math.ceil(rows / parts)
            total_slots[rows, target_length] = parts * rows * (input_length + target_length)
        rows, target_length = min(total_slots, key=total_slots.__getitem__)
        return cls(rows, input_length, target_length, tuple(heads))

    def __call__(self, examples: Sequence[Example]) -> list[Batch]:
        placement = _assign_rows(examples, self.input_length, self.target_length)
        part_of_example = placement[0] // self.rows
        parts = [np.flatnonzero(part_of_example == part) for part in np.unique(part_of_example)]
        return [self.pack([examples[i] for i in members.tolist()], *placement[:, members]) for members in parts]

    def pack(self, examples: Sequence[Example], rows: Ids, input_columns: Ids, target_columns: Ids) -> Batch:
        """Return one micro-batch, with each example at its given row and columns."""
        input_slots = rows % self.rows * self.input_length + input_columns
        columns = token_columns([e.input for e in examples], [e.second_length for e in examples])
        inputs = _scatter(columns, input_slots, self.rows, self.input_length)
        if len(examples[0].target):
            target_slots = rows % self.rows * self.target_length + target_columns
            decoder = _scatter(token_columns([e.target for e in examples]), target_slots, self.rows, self.target_length)
            weights = torch.zeros(len(decoder.ids))
            lengths = np.array([len(example.target) for example in examples])
            weights[token_slots(target_slots, lengths)] = target_weights(examples, TEXT)
            return decoder_batch(inputs, decoder, weights)
        forms = head_batches(self.head_examples, np.zeros(len(self.head_examples), np.int64))
        targets = {name: form.padding(self.rows * self.target_length) for name, form in forms.items()}
        for name, real in head_batches(examples, input_slots).items():
            for padded, values in zip(targets[name], real, strict=True):
                padded[: len(values)] = values
        return Batch(inputs, None, targets)


def fixed_batch(examples: Sequence[Example]) -> Batch:
    """Return a batch with one example in each row, in order, and every size a power of two, so that shapes recur."""
    sizes = len(examples), max(len(e.input) for e in examples), max(e.output_length for e in examples)
    rows, input_length, target_length = (max(_ALIGNMENT, 1 << (size - 1).bit_length()) for size in sizes)
    columns = np.zeros(len(examples), np.int64)
    layout = Packed(rows, input_length, target_length, tuple(examples[:1]))
    return layout.pack(examples, np.arange(len(examples)), columns, columns)


def _scatter(columns: Ids, first_slots: Ids, rows: int, length: int) -> Tokens:
    """Spread the `token_columns` of some examples over a rectangle, each example from its first slot on."""
    token_positions = columns[1]
    segments = np.cumsum(token_positions == 0)
    slots = np.zeros((4, rows * length), np.int64)
    slots[:, first_slots[segments - 1] + token_positions] = *columns, segments
    ids, position_ids, types, slot_segments = map(torch.from_numpy, slots)
    return Tokens(ids, position_ids, types, Layout(((rows, length),), slot_segments.int()))


def _align(length: float) -> int:
    return math.ceil(length / _ALIGNMENT) * _ALIGNMENT


def _assign_rows(examples: Sequence[Example], input_length: int, target_length: int) -> Ids:
    """Return [3, examples]: each example's row, and its first column on the input and on the target side.

    The largest examples go first, each to the row that it leaves emptiest on its fuller side. That spreads long
    targets and long inputs evenly over the rows, where first fit would fill one side of a row and waste the other.
    """
    inputs = np.array([len(example.input) for example in examples])
    targets = np.array([example.output_length for example in examples])
    if inputs.max() > input_length or targets.max() > target_length:
        raise ValueError("an example is longer than a packed row")
    fractions = np.stack([inputs / input_length, targets / target_length])
    open_rows = math.ceil(fractions.sum(axis=1).max() - 1e-9)
    used_input, used_target = np.zeros((2, len(inputs)), np.int64)
    placement = np.empty((3, len(inputs)), np.int64)
    for example in np.argsort(-fractions.max(axis=0), kind="stable").tolist():
        fullness = np.maximum(
            (used_input[:open_rows] + inputs[example]) * target_length,
            (used_target[:open_rows] + targets[example]) * input_length,
        )
        row = int(fullness.argmin())
        if fullness[row] > input_length * target_length:
            row = open_rows
            open_rows += 1
        placement[:, example] = row, used_input[row], used_target[row]
        used_input[row] += inputs[example]
        used_target[row] += targets[example]
    return placement
