"""ALBERT's encoder."""

from collections.abc import Iterator

from torch import nn

from spanloom.models.albert.config import AlbertConfig
from spanloom.models.bert.model import BertEncoder, Layer


class AlbertEncoder(BertEncoder):
    """`layers` has one module for each group. It is sharded once, and recomputed for each of its uses."""

    def __init__(self, config: AlbertConfig) -> None:
        groups = config.num_hidden_groups
        super().__init__(config, [Layer(config, output_dropout=False) for _ in range(groups)])
        layers_per_group = config.num_hidden_layers / groups
        self._group_of_layer = [int(index / layers_per_group) for index in range(config.num_hidden_layers)]

    def layers_in_order(self) -> Iterator[nn.Module]:
        # When a sharded model is evaluated, a module has its weights only while the loop over `layers` is at it.
        for group, layer in enumerate(self.layers):
            yield from [layer] * self._group_of_layer.count(group)
