"""The interface of a model, which is all that training and evaluation use. `batching.batch` explains the shapes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from spanloom.batching.batch import Batch
from spanloom.models.config import ModelConfig
from spanloom.models.cross_entropy import SlicedCrossEntropy
from spanloom.models.heads.base import Head
from spanloom.models.loss import DEFAULT_LOSS, LossFn
from spanloom.tasks.examples import Ids


class DecodeState(Protocol):
    """The key-value cache of R inputs with B beams each, during one search."""

    device: torch.device  # of the tokens and the logits

    def step(self, tokens: Tensor) -> Tensor:
        """Append `tokens` [R * B], and return the logits [R * B, V] of the next ones."""

    def keep(self, rows: list[int]) -> None:
        """Continue with only these inputs, in this order."""

    def reorder_beams(self, parents: Tensor) -> None:
        """Give each beam the history of the beam `parents` [R, B] of the same input."""


class Decoder(Protocol):
    """Decodes a token at a time. It may hold a copy of the weights, so make a new one whenever they change."""

    start_id: int
    end_id: int

    def start(self, inputs: Sequence[Ids], limit: int, beams: int = 1) -> DecodeState:
        """Encode `inputs`, and allocate a cache for `beams` outputs of up to `limit` tokens each."""

    def caches_cross_attention(self, limit: int, beams: int) -> bool:
        """Whether such a search keeps keys and values for each input token, which limits the size of a batch."""


class PaddedSeq2Seq(Protocol):
    """An encoder-decoder as pure functions of padded tensors, which an exporter can trace.

    A cache is a list of tensors [R, H, L, E]: the keys and then the values of each layer in turn.
    """

    def encode(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return the encoder's output [R, K, D] for `ids` [R, K]. `mask` [R, K] is 0 at padding."""

    def cross_cache(self, memory: Tensor) -> list[Tensor]:
        """Return the keys and values of cross-attention, for the encoder's output."""

    def decode(self, ids: Tensor, mask: Tensor, past: list[Tensor], cross: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Append `ids` [R, Q] to the cache `past`. Return their logits [R, Q, V], and the longer cache."""


class Model(nn.Module, ABC):
    """What training and evaluation need of any family: features for each head, and named loss sums."""

    config: ModelConfig
    heads: nn.ModuleDict  # by the names in `Batch.targets`
    dropout_sites: int  # the number of dropout keys that a forward pass takes
    needs_single_rows = False  # whether each input must be a batch of its own, or the others would change its result

    @abstractmethod
    def features(self, batch: Batch, dropout_keys: Tensor | None = None) -> dict[str, Tensor]:
        """Return the input [N, D] of the output layer of each head that the batch has targets for."""

    def forward(
        self, batch: Batch, dropout_keys: Tensor | None = None, loss_fn: LossFn = DEFAULT_LOSS
    ) -> dict[str, Tensor]:
        """Return named loss sums []. Dropout is on if `dropout_keys` [dropout_sites] are given."""
        losses: dict[str, Tensor] = {}
        for name, features in self.features(batch, dropout_keys).items():
            losses |= loss_fn(features, self.head(name), batch.targets[name])
        return losses

    def head(self, name: str) -> Head:
        return cast(Head, self.heads[name])

    def sharding_units(self) -> list[nn.Module]:
        """Return the modules that are sharded, and recomputed, one at a time: by default the stacked layers."""
        return [layer for module in self.modules() if isinstance(module, nn.ModuleList) for layer in module.children()]

    def compile_regions(self) -> list[nn.Module]:
        """Return the modules worth compiling. Equal layers share one compilation, so depth costs no compile time."""
        return self.sharding_units() + [module for module in self.modules() if isinstance(module, SlicedCrossEntropy)]

    def make_decoder(self, static_shapes: bool = False) -> Decoder:
        """Return the fastest decoder for the weights as they are now. `static_shapes` is for compilers such as XLA."""
        raise TypeError(f"A {self.config.model_type} model has no decoder.")

    def padded_seq2seq(self) -> PaddedSeq2Seq:
        """Return the form of an encoder-decoder that is exported. An encoder needs none: see `models/padded.py`."""
        raise TypeError(f"A {self.config.model_type} model has no decoder.")
