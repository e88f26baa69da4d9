"""The packed layout: several examples to a row and one shape for every micro-batch, as compilers need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from spanloom.batching.batch import (
    AnyBatch,
    Batch,
    EncoderBatch,
    HeadBatch,
    Layout,
    picked,
    places_and_types,
    slots_from,
)
from spanloom.tasks.examples import Example, Ids

_ALIGNMENT = 8  # Half-precision matrix kernels read 16 bytes at a time.
_EXAMPLES_TO_A_ROW = 4  # Fewer leave gaps at the ends of rows; more spend attention on masked pairs.


@dataclass(frozen=True)
class Packed:
    """Cuts a batch into micro-batches of `rows` rows. Slots left over hold filler of weight zero."""

    rows: int
    input_length: int
    target_length: int  # for an encoder, the picks of one head in a row
    heads: tuple[Example, ...] = ()  # for an encoder: examples that show every head, since each micro-batch has all

    @classmethod
    def fitting(
        cls, batches: Sequence[Sequence[Example]], longest: tuple[int, int], tokens: int, heads: Sequence[Example] = ()
    ) -> "Packed":
        """The shape of at most `tokens` slots that wastes least on batches like these.

        `longest` is the length of the longest input and of the longest target that will ever come.
        """
        inputs = np.mean([len(example.input) for batch in batches for example in batch])
        targets = np.mean([example.output_length for batch in batches for example in batch])
        # Rows are as long as the longest example on either side needs, and in the ratio of the data.
        to_a_row = max(_EXAMPLES_TO_A_ROW, longest[0] / inputs, longest[1] / targets)
        to_a_row = min(to_a_row, max(1, 512 / inputs), max(map(len, batches)))
        shapes = []
        for extra in (0, _ALIGNMENT):
            input_length = _aligned(max(longest[0], to_a_row * inputs))
            target_length = _aligned(max(longest[1], input_length * targets / inputs)) + extra
            needs = [int(_place(*_lengths(batch), input_length, target_length)[0].max()) + 1 for batch in batches]
            # A batch a little larger than any seen must not spill into a micro-batch of its own.
            need = max(max(needs), math.ceil(np.mean(needs) + 2.5 * np.std(needs)))
            parts = math.ceil(need / max(1, tokens // (input_length + target_length)))
            shape = cls(math.ceil(need / parts), input_length, target_length, tuple(heads))
            shapes.append((parts * shape.rows * (input_length + target_length), shape))
        return min(shapes, key=lambda pair: pair[0])[1]

    def __call__(self, examples: Sequence[Example]) -> Sequence[AnyBatch]:
        return self.laid_out(examples, *_place(*_lengths(examples), self.input_length, self.target_length))

    def laid_out(
        self, examples: Sequence[Example], rows: Ids, input_columns: Ids, target_columns: Ids
    ) -> Sequence[AnyBatch]:
        input_lengths, target_lengths = _lengths(examples)
        parts = int(rows.max()) // self.rows + 1
        if examples[0].head_targets:
            firsts = rows % self.rows * self.input_length + input_columns
            members = (np.flatnonzero(rows // self.rows == part) for part in range(parts))
            return [
                self._encoder_batch([examples[at] for at in own.tolist()], firsts[own]) for own in members if len(own)
            ]

        def lay_out(sequences: list[Ids], lengths: Ids, columns: Ids, length: int) -> list[torch.Tensor]:
            size, first_slots = parts * self.rows * length, rows * length + columns
            slots = slots_from(first_slots, lengths)
            ids, segments, starts = np.zeros(size, np.int64), np.zeros(size, np.int32), np.zeros(size, bool)
            ids[slots] = np.concatenate(sequences)
            segments[slots] = np.repeat(np.arange(1, len(lengths) + 1), lengths)
            starts[first_slots] = True
            return [torch.from_numpy(array).view(parts, -1) for array in (ids, segments, starts)]

        inputs, input_segments, _ = lay_out(
            [example.input for example in examples], input_lengths, input_columns, self.input_length
        )
        targets, target_segments, starts = lay_out(
            [example.target for example in examples], target_lengths, target_columns, self.target_length
        )
        weights = torch.from_numpy((target_segments.numpy() > 0).astype(np.float32))
        return [
            Batch(
                inputs[part],
                targets[part],
                starts[part],
                weights[part],
                Layout(((self.rows, self.input_length),), input_segments[part]),
                Layout(((self.rows, self.target_length),), target_segments[part]),
            )
            for part in range(parts)
        ]

    def _encoder_batch(self, examples: Sequence[Example], first_slots: Ids) -> EncoderBatch:
        lengths, ids = _lengths(examples)[0], np.concatenate([example.input for example in examples])
        columns = np.zeros((4, self.rows * self.input_length), np.int64)
        numbers = np.repeat(np.arange(1, len(examples) + 1), lengths)
        columns[:, slots_from(first_slots, lengths)] = ids, *places_and_types(examples), numbers
        inputs, places, types, segments = map(torch.from_numpy, columns)
        real, picks = picked(examples, first_slots), {}
        for head, like in picked(self.heads, np.zeros(len(self.heads), np.int64)).items():
            picks[head] = HeadBatch(*(own.new_zeros(self.rows * self.target_length, *own.shape[1:]) for own in like))
            for whole, part in zip(picks[head], real.get(head, ()), strict=False):
                whole[: len(part)] = part
        return EncoderBatch(inputs, places, types, Layout(((self.rows, self.input_length),), segments.int()), picks)


def fixed_batch(examples: Sequence[Example]) -> AnyBatch:
    """An example to a row, in their order, with every size a power of two. Few shapes arise, and fewer recur."""
    sizes = len(examples), *(int(own.max()) for own in _lengths(examples))
    rows, inputs, outputs = (max(_ALIGNMENT, 1 << (size - 1).bit_length()) for size in sizes)
    starts = np.zeros(len(examples), np.int64)
    return Packed(rows, inputs, outputs, tuple(examples[:1])).laid_out(
        examples, np.arange(len(examples)), starts, starts
    )[0]


def _aligned(length: float) -> int:
    return math.ceil(length / _ALIGNMENT) * _ALIGNMENT


def _lengths(examples: Sequence[Example]) -> tuple[Ids, Ids]:
    return np.array([len(e.input) for e in examples]), np.array([e.output_length for e in examples])


def _place(inputs: Ids, targets: Ids, input_length: int, target_length: int) -> tuple[Ids, Ids, Ids]:
    """Each example's row, and its first column on the input and on the target side.

    The largest examples go first, each to the row that it leaves emptiest on its fuller side. That deals long
    targets and long inputs evenly among the rows, where first fit would fill one side of a row and waste the other.
    """
    if inputs.max() > input_length or targets.max() > target_length:
        raise ValueError("an example is longer than a packed row")
    shares = np.stack([inputs / input_length, targets / target_length])
    opened = math.ceil(shares.sum(axis=1).max() - 1e-9)
    used_input, used_target = np.zeros(len(inputs), np.int64), np.zeros(len(inputs), np.int64)
    placed = np.empty((3, len(inputs)), np.int64)
    capacity = input_length * target_length
    for example in np.argsort(-shares.max(axis=0), kind="stable").tolist():
        fullness = np.maximum(
            (used_input[:opened] + inputs[example]) * target_length,
            (used_target[:opened] + targets[example]) * input_length,
        )
        row = int(fullness.argmin())
        if fullness[row] > capacity:
            row, opened = opened, opened + 1
        placed[:, example] = row, used_input[row], used_target[row]
        used_input[row] += inputs[example]
        used_target[row] += targets[example]
    return placed[0], placed[1], placed[2]
