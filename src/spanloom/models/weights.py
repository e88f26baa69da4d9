"""Models of either family: their tensors under Hugging Face's names, and their first values."""

from functools import partial

import torch
from torch import Tensor, nn

from spanloom.batching.order import derive_seed
from spanloom.models import bert_weights, t5_weights
from spanloom.models.bert import Bert
from spanloom.models.bert_config import BertConfig
from spanloom.models.configs import Config
from spanloom.models.t5 import T5
from spanloom.models.tensor_files import LazyTensors

Model = T5 | Bert


def named_tensors(model: Model) -> dict[str, nn.Parameter]:
    """Every parameter by its Hugging Face name. Checkpoints use these names, for optimizer state too."""
    if isinstance(model, Bert):
        return {bert_weights.public_name(name, model.config): own for name, own in model.named_parameters()}
    return {t5_weights.public_name(name, model.config): own for name, own in model.named_parameters()}


def meta_tensors(config: Config) -> dict[str, nn.Parameter]:
    """Its tensors, with no memory behind them."""
    return named_tensors(build_on_meta(config))


def parameter_count(config: Config) -> int:
    return sum(tensor.numel() for tensor in build_on_meta(config).parameters())


def allocate_empty(config: Config, device: torch.device) -> Model:
    """A model whose tensors have memory, but no values yet."""
    model = build_on_meta(config)
    empty = {name: torch.empty(tensor.shape, device=device) for name, tensor in model.named_parameters()}
    model.load_state_dict(empty, assign=True)
    return model


def model_from_tensors(config: Config, values: LazyTensors, device: torch.device) -> Model:
    model = allocate_empty(config, device)
    with torch.no_grad():
        for name, tensor in named_tensors(model).items():
            tensor.copy_(values[name]())
    return model


def fresh_model(config: Config, seed: int, device: torch.device) -> Model:
    return model_from_tensors(config, initial_tensors(config, seed), device)


def initial_tensors(config: Config, seed: int) -> LazyTensors:
    return {name: partial(initial_weights, name, own.shape, config, seed) for name, own in meta_tensors(config).items()}


def initial_weights(name: str, shape: torch.Size, config: Config, seed: int) -> Tensor:
    """They depend on the seed and the tensor's name alone."""
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    if isinstance(config, BertConfig):
        return bert_weights.draw(name, shape, config, generator)
    return t5_weights.draw(name, shape, config, generator)


def build_on_meta(config: Config) -> Model:
    """On the meta device."""
    return Bert(config) if isinstance(config, BertConfig) else T5(config)
