"""The part of a model family that needs torch: building the model, and mapping it to Hugging Face's files."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from spanloom.batching.order import derive_seed
from spanloom.models.architectures import architecture_of
from spanloom.models.config import ModelConfig
from spanloom.models.model import Model
from spanloom.models.tensor_files import LazyTensors

ConfigT = TypeVar("ConfigT", bound=ModelConfig)


@dataclass(frozen=True)
class ModelBuilder(ABC, Generic[ConfigT]):
    # The tensors with a row for each token, which `tokenizer.add` extends, and the seed string of each.
    vocabulary_tensors: ClassVar[Mapping[str, str]] = {}
    # The ends of the paths of the `Linear` modules that lose too much in int8.
    float_linears: ClassVar[tuple[str, ...]] = ()
    # If CTranslate2 can run the family: a function from the model to its spec, as MODULE:FUNCTION.
    ctranslate2_spec: ClassVar[str | None] = None

    config: ConfigT

    @abstractmethod
    def build(self) -> Model:
        """Return the model on the meta device."""

    @abstractmethod
    def tensor_name(self, name: str) -> str:
        """Return a parameter's Hugging Face name. It also seeds the initial weights and keys the optimizer's state."""

    @abstractmethod
    def initialize(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Draw the initial weights of the tensor with this Hugging Face name."""

    @abstractmethod
    def stored_config(self, folder: Path, raw: Mapping[str, Any]) -> ConfigT:
        """Return the config with what only the folder's tensors show, such as its heads. `raw` is its config.json."""

    @abstractmethod
    def stored_tensors(self, folder: Path, seed: int) -> LazyTensors:
        """Return the folder's weights for this config. A head that it lacks is drawn from `seed`."""

    @abstractmethod
    def hf_config(self) -> dict[str, Any]:
        """Return the content of config.json."""

    def graph_config(self) -> dict[str, Any]:
        """Return the config.json for a graph of the model, from which a loader takes only sizes, ids and labels."""
        return self.hf_config()

    def for_export(self, tensors: LazyTensors) -> tuple[ConfigT, LazyTensors]:
        """Return the config and weights with which transformers computes this model's logits."""
        return self.config, tensors

    def named_tensors(self, model: Model) -> dict[str, nn.Parameter]:
        return {self.tensor_name(name): tensor for name, tensor in model.named_parameters()}

    def initial_weights(self, name: str, shape: torch.Size, seed: int) -> Tensor:
        """Return a tensor's initial weights, which depend only on the seed and the tensor's name."""
        return self.initialize(name, shape, torch.Generator().manual_seed(derive_seed(seed, name)))


def builder_for(config: ConfigT) -> ModelBuilder[ConfigT]:
    builder: ModelBuilder[ConfigT] = pkgutil.resolve_name(architecture_of(config).builder)(config)
    return builder
