"""Creates a model of any family, and gives its parameters their values."""

from functools import partial

import torch
from torch import Tensor, nn

from spanloom.batching.order import derive_seed
from spanloom.models.builder import builder_for
from spanloom.models.config import ModelConfig
from spanloom.models.model import Model
from spanloom.models.tensor_files import LazyTensors

_NEW_TOKEN_SPREAD = 0.5  # times the known tokens' deviation: enough to tell new tokens apart from the first step


def build_on_meta(config: ModelConfig) -> Model:
    return builder_for(config).build()


def named_tensors(model: Model) -> dict[str, nn.Parameter]:
    """Return every parameter by its Hugging Face name. Checkpoints use these names, for optimizer state too."""
    return builder_for(model.config).named_tensors(model)


def meta_tensors(config: ModelConfig) -> dict[str, nn.Parameter]:
    """Return the model's parameters by name, with shapes but no memory."""
    return named_tensors(build_on_meta(config))


def parameter_count(config: ModelConfig) -> int:
    return sum(tensor.numel() for tensor in build_on_meta(config).parameters())


def allocate_empty(config: ModelConfig, device: torch.device) -> Model:
    """Return a model whose parameters have memory but no values yet."""
    model = build_on_meta(config)
    empty = {name: torch.empty(tensor.shape, device=device) for name, tensor in model.named_parameters()}
    model.load_state_dict(empty, assign=True)
    return model


@torch.no_grad()
def model_from_tensors(config: ModelConfig, tensors: LazyTensors, device: torch.device) -> Model:
    model = allocate_empty(config, device)
    for name, tensor in named_tensors(model).items():
        tensor.copy_(tensors[name]())
    return model


def initial_tensors(config: ModelConfig, seed: int) -> LazyTensors:
    draw = builder_for(config).initial_weights
    return {name: partial(draw, name, tensor.shape, seed) for name, tensor in meta_tensors(config).items()}


def fresh_model(config: ModelConfig, seed: int, device: torch.device) -> Model:
    return model_from_tensors(config, initial_tensors(config, seed), device)


def with_added_tokens(tensors: LazyTensors, config: ModelConfig, added: range, seed: int) -> LazyTensors:
    """Grow the embeddings to the config's size, and initialize the rows of the `added` token ids.

    They start near the mean of the known rows, so that no new token is likely before it is trained (Hewitt, 2021).
    """

    def extend(name: str, seed_string: str) -> Tensor:
        old = tensors[name]()
        known = old[: added.start]
        generator = torch.Generator().manual_seed(derive_seed(seed, seed_string))
        noise = torch.randn(len(added), old.shape[1], generator=generator)
        new = torch.cat([old, known.mean(0).expand(config.vocab_size - len(old), -1)])
        new[added.start : added.stop] = known.mean(0) + _NEW_TOKEN_SPREAD * known.std(0) * noise
        return new

    names = builder_for(config).vocabulary_tensors
    return tensors | {name: partial(extend, name, names[name]) for name in names if name in tensors}
