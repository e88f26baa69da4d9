"""fp32 and bf16 weights that are packed once, for the many products of inference."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.kernels.library import call_kernel, panel_columns
from spanloom.kernels.matmul import with_unit_stride
from spanloom.kernels.signatures import panels_shape
from spanloom.kernels.structures import LinearWeights


class PackedMatrices:
    """A copy of matrices [count, depth, columns], in the layout of the C kernel."""

    def __init__(self, matrices: Tensor) -> None:
        self._count, self._depth, self._columns = matrices.shape
        self._panels = matrices.new_zeros(panels_shape(*matrices.shape))
        matrices = with_unit_stride(matrices)
        call_kernel("pack_matrices", *matrices.shape, matrices, *matrices.stride(), self._panels)

    def __call__(self, x: Tensor, add_to: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """[rows, count * depth] -> [rows, count * columns]. With `add_to`, the result is added to that in place."""
        rows = x.shape[0]
        output = x.new_empty(rows, self._count * self._columns) if add_to is None else add_to
        sizes = rows, self._count, self._columns, self._depth
        call_kernel("packed_matmul", *sizes, x.contiguous(), self._panels, bias, output, add_to is not None)
        return output


class Fp32Matrix(PackedMatrices):
    """A linear layer's weight [outputs, inputs]. It is the counterpart of `Int8Matrix`."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight.detach().T[None])

    def structure(self) -> LinearWeights:
        return LinearWeights(self._depth, self._columns, self._panels.data_ptr())

    def unpacked(self) -> Tensor:
        """Return the weight."""
        panels = self._panels.view(-1, self._depth, panel_columns())
        return panels.mT.flatten(0, 1)[: self._columns]


class Bf16Matrix(Fp32Matrix):
    """A weight that is rounded to bf16, and packed with two neighbouring inputs in the place of each float."""

    def __init__(self, weight: Tensor) -> None:
        self._inputs = weight.shape[1]
        rounded = F.pad(weight.detach(), (0, self._inputs % 2)).bfloat16()
        super().__init__(rounded.flatten().view(torch.float32).view(len(weight), -1))

    def __call__(self, x: Tensor, add_to: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """[rows, inputs] -> [rows, outputs], both in fp32. The kernel rounds `x`, and adds the products in fp32."""
        sizes = x.shape[0], self._columns, self._inputs
        output = x.new_empty(sizes[:2]) if add_to is None else add_to
        call_kernel("packed_bf16_matmul", *sizes, x.contiguous(), self._panels, bias, output, add_to is not None)
        return output

    def structure(self) -> LinearWeights:
        return LinearWeights(self._inputs, self._columns, self._panels.data_ptr(), is_bf16=True)

    def unpacked(self) -> Tensor:
        """Return the rounded weight, in fp32."""
        pairs = super().unpacked().clone(memory_format=torch.contiguous_format)
        return pairs.view(torch.bfloat16)[:, : self._inputs].float()
