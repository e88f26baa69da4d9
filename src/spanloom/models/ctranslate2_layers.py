"""Copies the shared layers into CTranslate2's specs, which are lists of the weights that its own code expects."""

from typing import Any

import torch
from ctranslate2.specs import Activation
from torch import nn

from spanloom.models.layers import LayerNorm, Linear

ACTIVATIONS = {  # under the names of config.json
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELUTanh,
    "gelu_pytorch_tanh": Activation.GELUTanh,
    "relu": Activation.RELU,
    "silu": Activation.SWISH,
}


def set_linear(spec: Any, *linears: Linear) -> None:
    """Fill a linear layer's spec with one matrix that computes all of `linears` side by side."""
    spec.weight = torch.cat([linear.merged_weight() for linear in linears])
    if biases := [linear.bias.detach() for linear in linears if linear.bias is not None]:
        spec.bias = torch.cat(biases)


def set_norm(spec: Any, norm: nn.Module) -> None:
    spec.gamma = norm.weight
    if isinstance(norm, LayerNorm):
        spec.beta = norm.bias
