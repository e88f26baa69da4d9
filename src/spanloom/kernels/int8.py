"""Matrices that are rounded to int8 with a scale for each row, and their product with fp32 activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.kernels.library import call_kernel
from spanloom.kernels.signatures import INT8_DEPTH_GROUP, int8_weights_shape
from spanloom.kernels.structures import LinearWeights

LEVELS = 127  # on each side of zero
# For exports. Without VNNI, their runtimes add two uint8 * int8 products in 16 bits, where 2 * 255 * 64 still fits.
EXPORT_LEVELS = 64
MIN_RANGE = 1e-30  # keeps a row of zeros from being divided by zero


def quantize_rows(matrix: Tensor, levels: int = LEVELS) -> tuple[Tensor, Tensor]:
    """[N, D] -> int8 [N, D], and the scale [N] by which each row is multiplied to restore it."""
    scales = matrix.abs().amax(1).clamp(min=MIN_RANGE) / levels
    return (matrix / scales[:, None]).round_().to(torch.int8), scales


class Int8Matrix:
    """A linear layer's weight [outputs, inputs], in the layout of the C kernel."""

    def __init__(self, weight: Tensor) -> None:
        self._outputs, self._inputs = weight.shape
        rounded, self._scales = quantize_rows(weight.detach())
        groups, quads, group_size, _ = int8_weights_shape(self._outputs, self._inputs)
        padded = F.pad(rounded, (0, -self._inputs % INT8_DEPTH_GROUP, 0, groups * group_size - self._outputs))
        self._packed = padded.view(groups, group_size, quads, 4).transpose(1, 2).contiguous()
        group_sums = padded.view(groups, group_size, -1, INT8_DEPTH_GROUP).sum(3, dtype=torch.float32)
        self._group_sums = group_sums.mT.contiguous()

    def __call__(self, x: Tensor, add_to: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """[T, inputs] -> [T, outputs]. With `add_to`, the result is added to that in place."""
        sizes = x.shape[0], self._outputs, self._inputs
        output = x.new_empty(sizes[:2]) if add_to is None else add_to
        weights = self._packed, self._group_sums, self._scales
        call_kernel("int8_matmul", *sizes, x.contiguous(), *weights, bias, output, add_to is not None)
        return output

    def structure(self) -> LinearWeights:
        addresses = (tensor.data_ptr() for tensor in (self._packed, self._group_sums, self._scales))
        return LinearWeights(self._inputs, self._outputs, *addresses)

    def unpacked(self) -> Tensor:
        """Return the fp32 matrix that the rounded one stands for. Rounding it again changes nothing."""
        rounded = self._packed.transpose(1, 2).flatten(2).flatten(0, 1)[: self._outputs, : self._inputs]
        return rounded * self._scales[:, None]
