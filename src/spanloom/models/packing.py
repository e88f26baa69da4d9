"""Replaces the layers of a model by faster ones for inference on a CPU, with matrices packed in fp32, bf16 or int8.

Embeddings and heads stay as they are. A packed model can't be trained or saved.
"""

import logging
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from spanloom.kernels.int8 import Int8Matrix
from spanloom.kernels.layer import Affine, EncoderLayer, Pack
from spanloom.kernels.library import cpu_info, kernels_available
from spanloom.kernels.matmul import has_bf16_instructions
from spanloom.kernels.packed import Bf16Matrix, Fp32Matrix
from spanloom.models.attention import AttentionPattern
from spanloom.models.layers import LayerNorm, Linear, replace_linears
from spanloom.models.model import Model

log = logging.getLogger(__name__)
MIN_WIDTH = 128  # of a model that is packed in fp32. A narrower one spends little of its time in products.


@runtime_checkable
class Packable(Protocol):
    def packed(self, pack: Pack) -> EncoderLayer | None:
        """Return the layer as one kernel, or None if it does more than that can. Each `Linear` is then packed."""


class PackedLinear(Linear):
    def __init__(self, base: Linear, pack: Pack) -> None:
        super().__init__(0, 0, bias=False)
        del self.weight
        self.bias = base.bias
        self.matrix = pack(base.merged_weight())

    def forward(self, x: Tensor) -> Tensor:
        """[..., inputs] -> [..., outputs]"""
        output = self.matrix(x.flatten(0, -2), bias=self.bias)
        return output.view(*x.shape[:-1], output.shape[1])

    def merged_weight(self) -> Tensor:
        return self.matrix.unpacked()


class PackedLayer(nn.Module):
    """An encoder's layer as one kernel. It takes the arguments of the layer that it replaces."""

    def __init__(self, kernel: EncoderLayer) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(
        self,
        x: Tensor,
        pattern: AttentionPattern,
        dropout_keys: None,
        positions: Tensor | None,
        rotation: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    ) -> Tensor:
        assert pattern.offsets
        return self.kernel(x, pattern.offsets, positions, pattern.bias, rotation)


def affine(module: Linear | LayerNorm) -> Affine:
    return Affine(module.merged_weight() if isinstance(module, Linear) else module.weight, module.bias)


def pack_in_fp32(model: Model) -> None:
    if kernels_available() and model.config.shape.width >= MIN_WIDTH:
        _pack_layers(model, Fp32Matrix)


def should_pack_in_bf16() -> bool:
    """The packed kernel does not use AMX, so a processor that has it is left to autocast, whose matmul does."""
    return kernels_available() and has_bf16_instructions() and "amx_bf16" not in cpu_info("flags").split()


def pack_in_bf16(model: Model) -> None:
    _pack_layers(model, Bf16Matrix)


@torch.no_grad()
def pack_in_int8(model: Model) -> None:
    """Without the C kernels the weights are rounded, but multiplied in fp32."""
    if kernels_available():
        _pack_layers(model, Int8Matrix)
        # The last bits of torch's matmul and attention depend on the batch, and rounding to 7 bits can magnify them.
        encoder = model.get_submodule("encoder")
        for name, module in list(encoder.named_children()):
            if isinstance(module, Linear):  # such as the projection of narrow embeddings
                encoder.set_submodule(name, PackedLinear(module, Fp32Matrix))
        model.needs_single_rows = any(isinstance(layer, Packable) for layer in model.sharding_units())
        return
    log.warning("int8 is no faster than fp32 here. It needs the C kernels: Linux, gcc, and x86 with AVX2.")
    for layer in model.sharding_units():
        replace_linears(layer, lambda _: True, _rounded_in_fp32)


@torch.no_grad()
def _pack_layers(model: Model, pack: Pack) -> None:
    for layers in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
        for index in range(len(layers)):  # One layer at a time, so that no second copy of the weights is held.
            layer = layers[index]
            if packed := layer.packed(pack) if isinstance(layer, Packable) else None:
                layers[index] = PackedLayer(packed)
            else:
                replace_linears(layer, lambda _: True, lambda linear: PackedLinear(linear, pack))


def _rounded_in_fp32(linear: Linear) -> Linear:
    rounded = Linear(0, 0, bias=False)
    rounded.weight = nn.Parameter(Int8Matrix(linear.merged_weight()).unpacked())
    rounded.bias = linear.bias
    return rounded
