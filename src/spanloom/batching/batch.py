"""What a model is given: flat tokens, and layouts that tell attention where the examples lie.

Shapes are written with these letters throughout the package:
I input tokens, T target tokens (or any tokens), S slots, R rows, L row length (Q of queries, K of keys),
D model width, H heads, E width of a head, V vocabulary, N tokens that a head looks at.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from spanloom.tasks.examples import Example, Ids

_Tensors = TypeVar("_Tensors")


class Layout(NamedTuple):
    """Flat tokens arranged in slots: one or more rectangles of rows, each attended to in one product."""

    shapes: tuple[tuple[int, int], ...]  # (R, L) of each rectangle
    segments: Tensor  # [S] the example in each slot, counted from 1; 0 where there is none
    token_of_slot: Tensor | None = None  # [S]; None when the flat tokens are the slots already
    slot_of_token: Tensor | None = None  # [T]

    def split(self, slots: Tensor) -> list[Tensor]:
        """[S, ...] -> an [R, L, ...] for each rectangle."""
        parts = slots.split([rows * length for rows, length in self.shapes]) if len(self.shapes) > 1 else [slots]
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def to(self, device: torch.device) -> "Layout":
        return to_device(self, device)


class Batch(NamedTuple):
    """One micro-batch. An example has the same rectangle and row in both layouts."""

    inputs: Tensor  # [I] ids
    targets: Tensor  # [T] ids
    starts: Tensor  # [T] true on the first token of each target
    weights: Tensor  # [T] 1 for a real target token, 0 for filler
    input_layout: Layout
    target_layout: Layout

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return self.input_layout, self.target_layout

    def to(self, device: torch.device) -> "Batch":
        return to_device(self, device)

    def as_padding(self) -> "Batch":
        return self._replace(weights=torch.zeros_like(self.weights))


class HeadBatch(NamedTuple):
    """What one head of an encoder looks at in a micro-batch."""

    tokens: Tensor  # [N] among the inputs
    answers: Tensor  # [N] ids or classes; or [N, classes] numbers
    weights: Tensor  # [N] 1 for a real pick, 0 for filler


class EncoderBatch(NamedTuple):
    inputs: Tensor  # [I] ids
    position_ids: Tensor  # [I] each token's position in its example
    types: Tensor  # [I] 1 in the second text of a pair
    layout: Layout
    picks: dict[str, HeadBatch]  # by head

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return (self.layout,)

    def to(self, device: torch.device) -> "EncoderBatch":
        return to_device(self, device)

    def as_padding(self) -> "EncoderBatch":
        picks = {head: own._replace(weights=torch.zeros_like(own.weights)) for head, own in self.picks.items()}
        return self._replace(picks=picks)

    def with_heads(self, like: dict[str, HeadBatch]) -> "EncoderBatch":
        """With a pick of weight zero for each of these heads that it lacks."""
        fillers = {
            head: HeadBatch(*(own.new_zeros(1, *own.shape[1:]) for own in picks)) for head, picks in like.items()
        }
        return self._replace(picks=fillers | self.picks)


AnyBatch = Batch | EncoderBatch


def places_and_types(examples: Sequence[Example]) -> tuple[Ids, Ids]:
    """Of their tokens end to end [I]."""
    lengths = np.array([len(example.input) for example in examples])
    places = slots_from(np.zeros_like(lengths), lengths)
    return places, (places >= np.repeat(lengths - [example.second_length for example in examples], lengths)).astype(
        np.int64
    )


def picked(examples: Sequence[Example], first_tokens: Ids) -> dict[str, HeadBatch]:
    """`first_tokens` says where each example begins."""
    result = {}
    for head in sorted({head for example in examples for head in example.head_targets}):
        own = [
            (first, e.head_targets[head])
            for first, e in zip(first_tokens, examples, strict=True)
            if head in e.head_targets
        ]
        tokens = torch.from_numpy(np.concatenate([first + picks.positions for first, picks in own]))
        answers = torch.from_numpy(np.concatenate([picks.labels for _, picks in own]))
        result[head] = HeadBatch(tokens, answers, torch.ones(len(tokens)))
    return result


def to_device(tensors: _Tensors, device: torch.device) -> _Tensors:
    def move(tensor: Tensor) -> Tensor:
        is_pinned = tensor.is_cpu and device.type == "cuda"  # Only from pinned memory does a copy not wait.
        return (tensor.pin_memory() if is_pinned else tensor).to(device, non_blocking=is_pinned)

    result: _Tensors = tree_map_only(Tensor, move, tensors)
    return result


def flatten(sequences: Sequence[Ids]) -> tuple[Tensor, Tensor]:
    """The ids of all `sequences` end to end [T], and whether each is the first of its sequence [T]."""
    lengths = np.array([len(ids) for ids in sequences])
    starts = np.zeros(lengths.sum(), bool)
    starts[np.cumsum(lengths) - lengths] = True
    return torch.from_numpy(np.concatenate(sequences, dtype=np.int64)), torch.from_numpy(starts)


def slots_from(first_slots: Ids, lengths: Ids) -> Ids:
    """The slot of every token [T], given the first slot and the length of each sequence."""
    shifts: Ids = first_slots - (np.cumsum(lengths) - lengths)
    return np.repeat(shifts, lengths) + np.arange(int(lengths.sum()))
