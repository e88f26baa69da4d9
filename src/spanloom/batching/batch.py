"""What a model is given: flat tokens, and layouts that tell attention where each example lies.

Shapes are written with these letters throughout the package:
I input tokens, T target tokens (or any tokens), S slots, R rows, L row length (Q of queries, K of keys), B beams,
D model width, H heads, E width of a head, V vocabulary, N tokens that a head predicts from.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from spanloom.tasks.examples import TEXT, Example, Ids

_Tensors = TypeVar("_Tensors")


class Layout(NamedTuple):
    """Flat tokens arranged in slots: one or more padded rectangles of rows, each attended to in one batched matmul."""

    shapes: tuple[tuple[int, int], ...]  # (R, L) of each rectangle
    segments: Tensor  # [S] the example in each slot, counted from 1; 0 in an empty slot
    token_of_slot: Tensor | None = None  # [S]; None when the flat tokens are the slots already
    slot_of_token: Tensor | None = None  # [T]

    @property
    def longest(self) -> int:
        return max(length for _, length in self.shapes)

    def split(self, slots: Tensor) -> list[Tensor]:
        """[S, ...] -> an [R, L, ...] for each rectangle."""
        parts = slots.split([rows * length for rows, length in self.shapes]) if len(self.shapes) > 1 else [slots]
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def to(self, device: torch.device) -> "Layout":
        return to_device(self, device)


class Tokens(NamedTuple):
    """The input of an encoder or of a decoder."""

    ids: Tensor  # [T]
    position_ids: Tensor  # [T] each token's position in its example
    types: Tensor  # [T] 1 in the second text of a pair
    layout: Layout


class HeadBatch(NamedTuple):
    """One head's targets in a micro-batch."""

    positions: Tensor  # [N] the tokens whose hidden states the head reads
    labels: Tensor  # [N] token ids or classes; or [N, classes] numbers
    weights: Tensor  # [N] in the loss: 1 unless classes are weighted, and 0 for padding

    def padding(self, size: int) -> "HeadBatch":
        """Return `size` targets of this form, with weight zero."""
        return HeadBatch(*(tensor.new_zeros(size, *tensor.shape[1:]) for tensor in self))


class Batch(NamedTuple):
    """One micro-batch. An example has the same rectangle and row in the layouts of `inputs` and `decoder`."""

    inputs: Tokens
    decoder: Tokens | None  # the target tokens, for a model with a decoder
    targets: dict[str, HeadBatch]  # by head

    def to(self, device: torch.device) -> "Batch":
        return self if device.type == "cpu" and self.inputs.ids.is_cpu else to_device(self, device)

    def as_padding(self) -> "Batch":
        """Return the same batch with every weight zero."""
        return self._replace(targets={name: head.padding(len(head.weights)) for name, head in self.targets.items()})


def token_columns(sequences: Sequence[Ids], second_lengths: Sequence[int] | int = 0) -> Ids:
    """Return [3, T]: the ids, position ids and types of the sequences' tokens, end to end."""
    lengths = np.array([len(ids) for ids in sequences])
    position_ids = token_slots(np.zeros_like(lengths), lengths)
    types = position_ids >= np.repeat(lengths - np.array(second_lengths), lengths)
    return np.array([np.concatenate(sequences), position_ids, types], np.int64)


def decoder_batch(inputs: Tokens, decoder: Tokens, weights: Tensor) -> Batch:
    """Return the batch of an encoder-decoder, whose targets are all of the decoder's tokens."""
    return Batch(inputs, decoder, {TEXT: HeadBatch(torch.arange(len(weights)), decoder.ids, weights)})


def head_batches(examples: Sequence[Example], first_tokens: Ids) -> dict[str, HeadBatch]:
    """Collect the targets of each of an encoder's heads. `first_tokens` says where each example begins."""
    batches = {}
    for head in sorted({head for example in examples for head in example.head_targets}):
        members = [i for i, example in enumerate(examples) if head in example.head_targets]
        positions = concatenate([first_tokens[i] + examples[i].head_targets[head].positions for i in members])
        labels = torch.from_numpy(np.concatenate([examples[i].head_targets[head].labels for i in members]))
        batches[head] = HeadBatch(positions, labels, target_weights([examples[i] for i in members], head))
    return batches


def target_weights(examples: Sequence[Example], head: str) -> Tensor:
    """Return the weights [N] of one head's targets, end to end."""
    return torch.from_numpy(np.concatenate([example.target_weights(head) for example in examples]))


def to_device(tensors: _Tensors, device: torch.device) -> _Tensors:
    """Move every tensor in a nested structure."""

    def move(tensor: Tensor) -> Tensor:
        pin = tensor.is_cpu and device.type == "cuda"  # A copy is asynchronous only from pinned memory.
        return (tensor.pin_memory() if pin else tensor).to(device, non_blocking=pin)

    result: _Tensors = tree_map_only(Tensor, move, tensors)
    return result


def concatenate(sequences: Sequence[Ids]) -> Tensor:
    return torch.from_numpy(np.concatenate(sequences, dtype=np.int64))


def token_slots(first_slots: Ids, lengths: Ids) -> Ids:
    """Return the slot of every token [T], given the first slot and the length of each sequence."""
    shifts: Ids = first_slots - (np.cumsum(lengths) - lengths)
    return np.repeat(shifts, lengths) + np.arange(int(lengths.sum()))
