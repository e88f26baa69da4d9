"""Adds adapters to a model of any family, and freezes the weights that its config's `tuning` does not train."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from spanloom.models.builder import builder_for
from spanloom.models.config import ModelConfig, Shape
from spanloom.models.layers import Linear, replace_linears
from spanloom.models.lora import LoraLinear, enable_dropout
from spanloom.models.model import Model
from spanloom.models.tuning_settings import ALL_TARGETS

_HEAD_PATHS = ("heads.", "pooler.")  # Every other module is part of the body.


def apply_tuning(model: Model) -> Model:
    """Change a model that is still on the meta device, and return it."""
    tuning = model.config.tuning
    if not tuning.is_partial:
        return model
    builder = builder_for(model.config)
    in_layers = _parameter_ids(distinct_layers(model))
    in_trained_layers = _parameter_ids(trained_layers(model))
    for path, tensor in model.named_parameters():
        name = builder.tensor_name(path)
        if id(tensor) in in_layers:
            trains = id(tensor) in in_trained_layers and not tuning.lora
        elif path.startswith(_HEAD_PATHS):  # An untied output matrix would be larger than all adapters together.
            trains = not (tuning.lora and tuning.freezes_embeddings and name in builder.vocabulary_tensors)
        elif "final_" in name:  # the norm above the last layer
            trains = not (tuning.lora or tuning.freeze.body)
        else:  # the embeddings, with their norms and projections, and position biases that the layers share
            trains = not tuning.freezes_embeddings
        tensor.requires_grad_(trains)
    if lora := tuning.lora:
        names = adaptable_linears(model)
        paths = {path for path, name in names.items() if any(is_target(name, target) for target in lora.targets)}
        replace_linears(model, paths.__contains__, partial(LoraLinear, settings=lora))
        if lora.dropout:
            enable_dropout(model)
    return model


def distinct_layers(model: Model) -> list[nn.Module]:
    """Return the layers from the lowest up, an encoder's before a decoder's. One that is shared appears once."""
    units = dict.fromkeys(model.sharding_units())
    return [unit for unit in units if any(isinstance(module, Linear) for module in unit.modules())]


def trained_layers(model: Model) -> list[nn.Module]:
    """Return the layers that `freeze` leaves to train, in full or through adapters."""
    layers = distinct_layers(model)
    return layers[frozen_depth(model.config) * len(layers) // depth(model.config.shape) :]


def adaptable_linears(model: Model) -> dict[str, str]:
    """Return the Hugging Face name of each `Linear` that may get an adapter, by its path."""
    builder = builder_for(model.config)
    in_trained_layers = _parameter_ids(trained_layers(model))
    return {
        path: builder.tensor_name(f"{path}.weight").removesuffix(".weight")
        for path, module in model.named_modules()
        if isinstance(module, Linear) and id(module.weight) in in_trained_layers
    }


def head_tensor_names(config: ModelConfig) -> list[str]:
    """Return the Hugging Face names of the tensors above the body."""
    builder = builder_for(config)
    return [builder.tensor_name(path) for path, _ in builder.build().named_parameters() if path.startswith(_HEAD_PATHS)]


def is_target(module_name: str, target: str) -> bool:
    """As in peft, a target is a module's whole name, or its end after a dot."""
    return target == ALL_TARGETS or f".{module_name}".endswith(f".{target}")


def depth(shape: Shape) -> int:
    return shape.encoder_layers + shape.decoder_layers


def frozen_depth(config: ModelConfig) -> int:
    layers = config.tuning.freeze.layers
    return depth(config.shape) if layers == "body" else layers or 0


def trained_shape(config: ModelConfig) -> Shape:
    """Return the model's shape without its frozen layers."""
    shape = config.shape
    remaining = max(0, depth(shape) - frozen_depth(config))
    decoder_layers = min(remaining, shape.decoder_layers)
    encoder_layers = remaining - decoder_layers
    local_layers = shape.local_layers * encoder_layers // shape.encoder_layers
    return shape._replace(encoder_layers=encoder_layers, decoder_layers=decoder_layers, local_layers=local_layers)


def backward_shape(config: ModelConfig) -> Shape:
    """Return the model's shape with only the layers that the backward pass goes through."""
    return trained_shape(config) if config.tuning.freezes_embeddings else config.shape


def _parameter_ids(modules: Sequence[nn.Module]) -> set[int]:
    return {id(tensor) for module in modules for tensor in module.parameters()}
