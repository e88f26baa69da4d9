"""Evaluates a sharded model a block at a time, although the ranks' batches take different numbers of passes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from spanloom.devices.group import Group
from spanloom.devices.sharding import full_tensor
from spanloom.errors import SpanloomError
from spanloom.models.model import Model
from spanloom.models.weights import build_on_meta


@contextmanager
def gathered_by_block(sharded: Model, group: Group) -> Iterator[Model]:
    """A plain model, each of whose blocks has its weights just while a loop over the blocks is at it.

    A rank that is through stays at the block's end, and lends its slices until the others are through too.
    """
    model = build_on_meta(sharded.config)
    turns = _Turns(sharded.sharding_units(), group)
    inside = {id(tensor) for block in sharded.sharding_units() for tensor in block.parameters()}
    _give(model, {name: full_tensor(own) for name, own in sharded.named_parameters() if id(own) not in inside})
    numbers = {block: number for number, block in enumerate(model.sharding_units())}
    for name, blocks in [pair for pair in model.named_modules() if isinstance(pair[1], nn.ModuleList)]:
        model.set_submodule(name, _InTurn({block: numbers[block] for block in blocks.children()}, turns))
    try:
        yield model
    except SpanloomError:  # as when this rank's outputs are not finite
        turns.take(None)
        raise
    turns.take(None)


class _Turns:
    def __init__(self, blocks: list[nn.Module], group: Group) -> None:
        self._blocks, self._group, self._last = blocks, group, -1

    def take(self, wanted: int | None) -> dict[str, Tensor]:
        """The weights of that block. Of all that are wanted, the next in order comes first, so ranks keep in step."""
        while wishes := [wish for wish in self._group.all_gather(wanted) if wish is not None]:
            self._last = min(wishes, key=lambda wish: (wish - self._last - 1) % len(self._blocks))
            weights = {name: full_tensor(tensor) for name, tensor in self._blocks[self._last].named_parameters()}
            if self._last == wanted:
                return weights
        return {}


class _InTurn(nn.ModuleList):
    def __init__(self, numbers: dict[nn.Module, int], turns: _Turns) -> None:
        super().__init__(list(numbers))
        self._numbers, self._turns = numbers, turns

    def __iter__(self) -> Iterator[nn.Module]:
        for block, number in self._numbers.items():
            _give(block, self._turns.take(number))
            yield block
            _give(block, {name: torch.empty(0) for name, _ in block.named_parameters()})


def _give(module: nn.Module, weights: dict[str, Tensor]) -> None:
    for name, tensor in weights.items():
        owner, _, leaf = name.rpartition(".")
        module.get_submodule(owner).register_parameter(leaf, nn.Parameter(tensor, requires_grad=False))
