"""Rounds the matrices of a model's layers to int8, for inference on a CPU. Embeddings and heads stay in fp32."""

import logging

import torch
from torch import Tensor

from spanloom.kernels.int8 import Int8Matrix
from spanloom.kernels.library import kernels_available
from spanloom.models.layers import Linear, replace_linears
from spanloom.models.model import Model

log = logging.getLogger(__name__)


class Int8Linear(Linear):
    def __init__(self, base: Linear) -> None:
        super().__init__(0, 0, bias=False)
        del self.weight
        self.bias = base.bias
        self.matrix = Int8Matrix(base.merged_weight())

    def forward(self, x: Tensor) -> Tensor:
        """[..., inputs] -> [..., outputs]"""
        output = self.matrix(x.flatten(0, -2), bias=self.bias)
        return output.view(*x.shape[:-1], output.shape[1])

    def merged_weight(self) -> Tensor:
        return self.matrix.dequantized()


@torch.no_grad()
def quantize(model: Model) -> None:
    """Replace the layers' matrices in place. Without the C kernels they are rounded, but multiplied in fp32."""
    if not kernels_available():
        log.warning("int8 is no faster than fp32 here. It needs the C kernels: Linux, gcc, and x86 with AVX2.")
    for layer in model.sharding_units():
        replace_linears(layer, lambda _: True, Int8Linear if kernels_available() else _rounded_in_fp32)


def _rounded_in_fp32(linear: Linear) -> Linear:
    rounded = Linear(0, 0, bias=False)
    rounded.weight = torch.nn.Parameter(Int8Matrix(linear.merged_weight()).dequantized())
    rounded.bias = linear.bias
    return rounded
