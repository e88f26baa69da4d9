"""Rounds a matrix to int8, with a scale for each row. Every format's int8 export does it this way."""

import torch
from torch import Tensor

LEVELS = 127  # on each side of zero
# Without VNNI, an x86 processor adds two uint8 * int8 products in 16 bits, which 2 * 255 * 64 does not overflow.
MATRIX_LEVELS = 64
MIN_RANGE = 1e-30  # keeps a row of zeros from being divided by zero


def quantize_rows(matrix: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """[N, D] -> int8 [N, D], and the scale [N] by which each row is multiplied to restore it."""
    scales = matrix.abs().amax(1).clamp(min=MIN_RANGE) / levels
    return (matrix / scales[:, None]).round().to(torch.int8), scales
