"""Creates a model of any family, and gives its parameters their values."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from spanloom.batching.order import derive_seed
from spanloom.models.builder import builder_for
from spanloom.models.config import ModelConfig
from spanloom.models.lora import initial_adapter, is_adapter_tensor
from spanloom.models.model import Model
from spanloom.models.tensor_files import LazyTensors
from spanloom.models.tuning import apply_tuning

_NEW_TOKEN_SPREAD = 0.5  # times the known tokens' deviation: enough to tell new tokens apart from the first step


def build_on_meta(config: ModelConfig) -> Model:
    """Return the model with the adapters and the frozen weights that its config asks for."""
    return apply_tuning(builder_for(config).build())


def named_tensors(model: Model) -> dict[str, nn.Parameter]:
    """Return every parameter by its Hugging Face name. Checkpoints use these names, for optimizer state too."""
    builder = builder_for(model.config)

    def name_of(path: str) -> str:
        module, _, role = path.rpartition(".")
        if is_adapter_tensor(suffix := f".{role}.weight"):
            return builder.tensor_name(f"{module}.weight").removesuffix(".weight") + suffix
        return builder.tensor_name(path)

    return {name_of(path): tensor for path, tensor in model.named_parameters()}


def trained_tensors(model: Model) -> dict[str, nn.Parameter]:
    """Return the parameters that are not frozen, by name."""
    return {name: tensor for name, tensor in named_tensors(model).items() if tensor.requires_grad}


def meta_tensors(config: ModelConfig) -> dict[str, nn.Parameter]:
    """Return the model's parameters by name, with shapes but no memory."""
    return named_tensors(build_on_meta(config))


def parameter_count(config: ModelConfig) -> int:
    """Count the parameters of the model as it is exported, with any adapters merged."""
    return sum(tensor.numel() for tensor in builder_for(config).build().parameters())


def trained_count(config: ModelConfig) -> int:
    return sum(tensor.numel() for tensor in build_on_meta(config).parameters() if tensor.requires_grad)


def allocate_empty(config: ModelConfig, device: torch.device, shared: Mapping[str, Tensor] | None = None) -> Model:
    """Return a model whose parameters have memory but no values yet, except those `shared` with another, by name."""
    model = build_on_meta(config)
    shared = shared or {}
    tensors = {
        path: shared[name].detach() if name in shared else torch.empty(tensor.shape, device=device)
        for (path, tensor), name in zip(model.named_parameters(), named_tensors(model), strict=True)
    }
    model.load_state_dict(tensors, assign=True)
    return model


@torch.no_grad()
def model_from_tensors(config: ModelConfig, tensors: LazyTensors, device: torch.device) -> Model:
    model = allocate_empty(config, device)
    for name, tensor in named_tensors(model).items():
        tensor.copy_(tensors[name]())
    return model


def initial_tensors(config: ModelConfig, seed: int) -> LazyTensors:
    draw = builder_for(config).initial_weights
    return {
        name: partial(initial_adapter if is_adapter_tensor(name) else draw, name, tensor.shape, seed)
        for name, tensor in meta_tensors(config).items()
    }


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
