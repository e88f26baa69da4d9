"""Counts the FLOPs of training when some weights are frozen."""

from collections.abc import Callable
from functools import partial

from spanloom.models.config import ModelConfig, Shape
from spanloom.models.layers import Linear
from spanloom.models.tuning import backward_shape, trained_layers, trained_shape
from spanloom.models.weights import build_on_meta
from spanloom.planning.flops import forward_flops, training_flops
from spanloom.tasks.examples import Example


def training_flops_of(config: ModelConfig) -> Callable[[Example], float]:
    """Return a function that counts the FLOPs of an example's forward and backward passes.

    The backward pass repeats a matmul once for its input's gradient, and once more only if its weight trains.
    """
    tuning = config.tuning
    if not tuning.is_partial:
        return partial(training_flops, config.shape)
    shape = config.shape
    passed = backward_shape(config)
    trained = trained_shape(config)
    # A frozen matrix costs no gradient of its own, but its adapter costs all three matmuls.
    weight_cost = 3 * _adapter_share(config) if tuning.lora else 1
    trains_output = _trains_output(config)

    def count(example: Example) -> float:
        output = _output_flops(shape, example)
        backward = _layer_flops(passed, example) + _attention_flops(passed, example) + (1 + trains_output) * output
        matrices = _layer_flops(trained, example) - _attention_flops(trained, example)
        return forward_flops(shape, example) + backward + weight_cost * matrices

    return count


def output_training_flops_of(config: ModelConfig) -> Callable[[Example], float]:
    """Return a function that counts the part of those FLOPs that is in the logits over the vocabulary."""
    passes = 2 + _trains_output(config)
    return lambda example: passes * _output_flops(config.shape, example)


def _trains_output(config: ModelConfig) -> bool:
    tuning = config.tuning
    return not tuning.freezes_embeddings or (has_own_output_matrix(config) and not tuning.lora)


def _output_flops(shape: Shape, example: Example) -> float:
    """Of the logits over the vocabulary."""
    return forward_flops(shape._replace(attention_width=0, feed_forward=0), example)


def _layer_flops(shape: Shape, example: Example) -> float:
    if not shape.encoder_layers and not shape.decoder_layers:
        return 0
    return forward_flops(shape, example) - _output_flops(shape, example)


def _attention_flops(shape: Shape, example: Example) -> float:
    """Of the products that involve no weights. Both of their factors need a gradient."""
    return _layer_flops(shape._replace(width=0), example)


def _adapter_share(config: ModelConfig) -> float:
    """Return the size of the adapters, relative to the matrices of the layers that have any."""
    layers = trained_layers(build_on_meta(config))
    adapters = sum(tensor.numel() for layer in layers for tensor in layer.parameters() if tensor.requires_grad)
    linears = [module for layer in layers for module in layer.modules() if isinstance(module, Linear)]
    return adapters / sum(linear.weight.numel() for linear in linears)


def has_own_output_matrix(config: ModelConfig) -> bool:
    tensors = build_on_meta(config).heads.parameters()
    return any(tensor.ndim == 2 and len(tensor) == config.vocab_size for tensor in tensors)
