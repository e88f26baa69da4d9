"""Evaluates a sharded model a layer at a time. FSDP2 can't, since each rank's batch may take more or fewer passes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from spanloom.devices.group import Group
from spanloom.devices.sharding import full_tensor
from spanloom.errors import SpanloomError
from spanloom.models.model import Model
from spanloom.models.weights import build_on_meta


@contextmanager
def gathered_by_layer(sharded: Model, group: Group) -> Iterator[Model]:
    """Yield an unsharded model, in which a layer has its weights only while a loop over the layers is at that layer.

    A rank that leaves the `with` block waits there, and contributes its shards until the other ranks have finished.
    """
    model = build_on_meta(sharded.config)
    in_layers = {id(tensor) for layer in sharded.sharding_units() for tensor in layer.parameters()}
    others = {name: full_tensor(tensor) for name, tensor in sharded.named_parameters() if id(tensor) not in in_layers}
    _set_weights(model, others)
    gatherer = _LayerGatherer(sharded.sharding_units(), group)
    layers = model.sharding_units()
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.ModuleList):
            model.set_submodule(name, _OnDemandLayers(module, lambda layer: gatherer.gather(layers.index(layer))))
    try:
        yield model
    except SpanloomError:  # For example, this rank's outputs are not finite. The others still need its shards.
        gatherer.gather(None)
        raise
    gatherer.gather(None)


@dataclass
class _LayerGatherer:
    """Makes all ranks gather the same layer at the same time, although they may be waiting for different ones."""

    layers: list[nn.Module]
    group: Group
    current: int = -1  # the index of the layer that was gathered last

    def gather(self, index: int | None) -> dict[str, Tensor]:
        """Return the weights of a layer. With None, only help the other ranks, until none of them needs a layer."""
        while requests := [request for request in self.group.all_gather(index) if request is not None]:
            # Serve the next requested layer in cyclic order, so that the ranks stay in step.
            self.current = min(requests, key=lambda request: (request - self.current - 1) % len(self.layers))
            weights = {name: full_tensor(tensor) for name, tensor in self.layers[self.current].named_parameters()}
            if self.current == index:
                return weights
        return {}


class _OnDemandLayers(nn.ModuleList):
    """Fetches each layer's weights when an iteration reaches it, and frees them when the iteration moves on."""

    def __init__(self, layers: nn.ModuleList, fetch_weights: Callable[[nn.Module], dict[str, Tensor]]) -> None:
        super().__init__(layers)
        self._fetch_weights = fetch_weights

    def __iter__(self) -> Iterator[nn.Module]:
        for layer in self.children():
            _set_weights(layer, self._fetch_weights(layer))
            yield layer
            _set_weights(layer, {name: torch.empty(0) for name, _ in layer.named_parameters()})


def _set_weights(module: nn.Module, weights: dict[str, Tensor]) -> None:
    for name, tensor in weights.items():
        parent, _, attribute = name.rpartition(".")
        module.get_submodule(parent).register_parameter(attribute, nn.Parameter(tensor, requires_grad=False))
