"""The arguments of each C kernel. C sees a tensor as a bare address, so each function here checks the tensors first.

A function has the name and the parameters of its kernel, apart from `threads`. Its annotations give the C types.
The values within tensors of indices are checked in C, where that takes no time.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from spanloom.kernels.structures import LayerWeights

_MAX_PANEL = 64  # the largest value of PANEL in tiles.h
_INT8_COLUMN_GROUP = 16  # must equal COLUMN_GROUP in int8.c
INT8_DEPTH_GROUP = 128  # must equal DEPTH_GROUP in int8.c
_PARTIAL_ROWS = 64  # must equal PARTIAL_ROWS in pointwise.c
SIGNATURES: dict[str, Callable[..., None]] = {}
_FP32_OR_BF16 = torch.float32, torch.bfloat16


def _kernel(function: Callable[..., None]) -> Callable[..., None]:
    SIGNATURES[function.__name__] = function
    return function


def _describe(x: Tensor) -> str:
    return f"{x.dtype} {list(x.shape)} on {x.device}, with strides {x.stride()}"


def _contiguous(shape: Sequence[int], dtype: torch.dtype = torch.float32, /, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None and not (x.dtype is dtype and x.shape == shape and x.is_cpu and x.is_contiguous()):
            raise ValueError(f"`{name}` must be a contiguous {dtype} {list(shape)} on the CPU, not {_describe(x)}")


def _strided(name: str, x: Tensor, shape: Sequence[int], strides: Sequence[int]) -> None:
    """Check a matrix, or a stack of them, in which either the rows or the columns are contiguous."""
    if not (x.dtype is torch.float32 and x.shape == shape and x.is_cpu and x.stride() == strides and 1 in strides[-2:]):
        expected = f"{torch.float32} {list(shape)} on the CPU, with strides {strides} of which one is 1"
        raise ValueError(f"`{name}` must be a {expected}, not {_describe(x)}")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def partial_sums_shape(rows: int, width: int) -> tuple[int, int]:
    """Return the shape into which a kernel sums the columns of a matrix: one row for each block of its rows."""
    return -(-rows // _PARTIAL_ROWS), width


def panels_shape(count: int, depth: int, columns: int) -> tuple[int, int, int]:
    """Return the shape that holds `count` packed matrices of [depth, columns]."""
    return count, depth, -(-columns // _MAX_PANEL) * _MAX_PANEL


def int8_weights_shape(columns: int, depth: int) -> tuple[int, int, int, int]:
    """Return the shape of a packed int8 matrix: groups of columns, quads of rows, a group's columns, a quad."""
    padded_columns = -(-columns // _MAX_PANEL) * _MAX_PANEL
    padded_depth = -(-depth // INT8_DEPTH_GROUP) * INT8_DEPTH_GROUP
    return padded_columns // _INT8_COLUMN_GROUP, padded_depth // 4, _INT8_COLUMN_GROUP, 4


# fmt: off
@_kernel
def matmul(
    rows: int, columns: int, depth: int, a: Tensor, a_row_stride: int, a_column_stride: int,
    b: Tensor, b_row_stride: int, b_column_stride: int, bias: Tensor | None, c: Tensor, accumulate: int,
    is_bf16: int,
) -> None:
    _require(rows > 0 and columns > 0 and depth > 0, "the matrices must not be empty")
    _strided("a", a, (rows, depth), (a_row_stride, a_column_stride))
    _strided("b", b, (depth, columns), (b_row_stride, b_column_stride))
    _contiguous((columns,), bias=bias)
    _contiguous((rows, columns), c=c)


@_kernel
def pack_matrices(
    count: int, depth: int, columns: int, b: Tensor, matrix_stride: int, row_stride: int, column_stride: int,
    panels: Tensor,
) -> None:
    _strided("b", b, (count, depth, columns), (matrix_stride, row_stride, column_stride))
    _contiguous(panels_shape(count, depth, columns), panels=panels)


@_kernel
def packed_matmul(
    rows: int, count: int, columns: int, depth: int, a: Tensor, panels: Tensor, bias: Tensor | None, c: Tensor,
    accumulate: int,
) -> None:
    _require(columns > 0 and depth > 0, "the weights must not be empty")
    _contiguous((count * columns,), bias=bias)
    _contiguous((rows, count * depth), a=a)
    _contiguous(panels_shape(count, depth, columns), panels=panels)
    _contiguous((rows, count * columns), c=c)


@_kernel
def packed_bf16_matmul(
    rows: int, columns: int, depth: int, a: Tensor, panels: Tensor, bias: Tensor | None, c: Tensor, accumulate: int,
) -> None:
    _require(columns > 0 and depth > 0, "the weights must not be empty")
    _contiguous((columns,), bias=bias)
    _contiguous((rows, depth), a=a)
    _contiguous(panels_shape(1, -(-depth // 2), columns), panels=panels)
    _contiguous((rows, columns), c=c)


@_kernel
def int8_matmul(
    rows: int, columns: int, depth: int, a: Tensor, weights: Tensor, group_sums: Tensor, scales: Tensor,
    bias: Tensor | None, c: Tensor, accumulate: int,
) -> None:
    _require(columns > 0 and depth > 0, "the weights must not be empty")
    _contiguous((rows, depth), a=a)
    shape = int8_weights_shape(columns, depth)
    _contiguous(shape, torch.int8, weights=weights)
    _contiguous((shape[0], -(-depth // INT8_DEPTH_GROUP), shape[2]), group_sums=group_sums)
    _contiguous((columns,), scales=scales, bias=bias)
    _contiguous((rows, columns), c=c)


@_kernel
def attention_forward(
    examples: int, q_tokens: int, k_tokens: int, heads: int, dim: int, max_keys: int, causal: int, window: int,
    seed: int, threshold: int, q_starts: Tensor, k_starts: Tensor,
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, stats: Tensor, out: Tensor,
) -> None:
    _require(examples > 0, "there must be an example")
    _contiguous((examples + 1,), torch.int64, q_starts=q_starts, k_starts=k_starts)
    _contiguous((q_tokens, heads, dim), q=q, out=out)
    _contiguous((k_tokens, heads, dim), k=k, v=v)
    _contiguous((heads, 2 * max_keys - 1), bias=bias)
    _contiguous((q_tokens, heads, 2), stats=stats)


@_kernel
def attention_backward(
    examples: int, q_tokens: int, k_tokens: int, heads: int, dim: int, max_keys: int, causal: int, window: int,
    seed: int, threshold: int, q_starts: Tensor, k_starts: Tensor,
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, stats: Tensor,
    grad_output: Tensor, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, grad_bias: Tensor | None,
) -> None:
    _require(examples > 0, "there must be an example")
    _require((bias is None) == (grad_bias is None), "`bias` and `grad_bias` must be given together")
    _contiguous((examples + 1,), torch.int64, q_starts=q_starts, k_starts=k_starts)
    _contiguous((q_tokens, heads, dim), q=q, grad_output=grad_output, grad_q=grad_q)
    _contiguous((k_tokens, heads, dim), k=k, v=v, grad_k=grad_k, grad_v=grad_v)
    _contiguous((heads, 2 * max_keys - 1), bias=bias)
    _contiguous((examples, heads, 2 * max_keys - 1), grad_bias=grad_bias)
    _contiguous((q_tokens, heads, 2), stats=stats)


@_kernel
def decode_cross_attention(
    inputs: int, queries: int, tokens: int, heads: int, dim: int,
    spans: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor,
) -> None:
    _require(dim % 16 == 0, "`dim` must be a multiple of 16")
    _contiguous((inputs, 2), torch.int64, spans=spans)
    _contiguous((inputs * queries, heads * dim), q=q, out=out)
    _contiguous((tokens, heads * dim), k=k, v=v)


@_kernel
def decode_self_attention(
    rows: int, heads: int, dim: int, length: int, max_length: int, slots: int,
    cache_slots: Tensor, qkv: Tensor, kv_cache: Tensor, bias: Tensor, out: Tensor,
) -> None:
    _require(dim % 16 == 0, "`dim` must be a multiple of 16")
    _require(0 < length <= max_length, "`length` must be between 1 and `max_length`")
    _contiguous((rows, max_length), torch.int64, cache_slots=cache_slots)
    _contiguous((rows, 3 * heads * dim), qkv=qkv)
    _contiguous((slots, 2, heads, dim), kv_cache=kv_cache)
    _contiguous((heads, max_length), bias=bias)
    _contiguous((rows, heads * dim), out=out)


@_kernel
def encoder_layer(
    examples: int, tokens: int, outputs: int, max_keys: int, window: int, layer: LayerWeights, starts: Tensor,
    positions: Tensor | None, bias: Tensor | None, cosines: Tensor | None, sines: Tensor | None, x: Tensor, out: Tensor,
) -> None:
    _require(isinstance(layer, LayerWeights), "`layer` must be LayerWeights")
    _require(examples > 0, "there must be an example")
    _require(positions is not None or outputs == tokens, "without `positions`, every token is an output")
    _require((cosines is None) == (sines is None), "`cosines` and `sines` must be given together")
    heads, width = layer.heads, layer.o.outputs
    _contiguous((examples + 1,), torch.int64, starts=starts)
    _contiguous((outputs,), torch.int64, positions=positions)
    _contiguous((heads, 2 * max_keys - 1), bias=bias)
    _contiguous((tokens, 1, width // heads), cosines=cosines, sines=sines)
    _contiguous((tokens, width), x=x)
    _contiguous((outputs, width), out=out)


@_kernel
def activation_forward(
    size: int, activation: int, seed: int, threshold: int, is_bf16: int, is_out_bf16: int,
    x: Tensor, gate: Tensor | None, residual: Tensor | None, out: Tensor,
) -> None:
    _require(out.numel() == size, "`out` must have `size` elements")
    _contiguous(out.shape, _FP32_OR_BF16[is_bf16], x=x, gate=gate)
    _contiguous(out.shape, _FP32_OR_BF16[is_out_bf16], residual=residual, out=out)


@_kernel
def activation_backward(
    size: int, activation: int, seed: int, threshold: int, is_bf16: int, is_out_bf16: int,
    x: Tensor | None, gate: Tensor | None, grad_output: Tensor, grad_x: Tensor, grad_gate: Tensor | None,
) -> None:
    _require(grad_x.numel() == size, "`grad_x` must have `size` elements")
    _require(x is not None or (not activation and gate is None), "only an identity without a gate needs no `x`")
    _require((gate is None) == (grad_gate is None), "`gate` and `grad_gate` must be given together")
    _contiguous(grad_x.shape, _FP32_OR_BF16[is_bf16], x=x, gate=gate, grad_x=grad_x, grad_gate=grad_gate)
    _contiguous(grad_x.shape, _FP32_OR_BF16[is_out_bf16], grad_output=grad_output)


@_kernel
def rms_norm_forward(
    rows: int, width: int, epsilon: float, x: Tensor, weight: Tensor, scales: Tensor, out: Tensor,
) -> None:
    _contiguous((rows, width), x=x, out=out)
    _contiguous((width,), weight=weight)
    _contiguous((rows,), scales=scales)


@_kernel
def rms_norm_backward(
    rows: int, width: int, x: Tensor, weight: Tensor, scales: Tensor,
    grad_output: Tensor, grad_x: Tensor, grad_weight: Tensor,
) -> None:
    _contiguous((rows, width), x=x, grad_output=grad_output, grad_x=grad_x)
    _contiguous((width,), weight=weight)
    _contiguous((rows,), scales=scales)
    _contiguous(partial_sums_shape(rows, width), grad_weight=grad_weight)


@_kernel
def weighted_softmax(rows: int, width: int, z_loss: float, weights: Tensor, logits: Tensor, log_z: Tensor) -> None:
    _contiguous((rows, width), logits=logits)
    _contiguous((rows, 1), weights=weights, log_z=log_z)


@_kernel
def sum_squares(
    rows: int, width: int, x: Tensor, weights: Tensor | None, row_sums: Tensor, column_sums: Tensor | None,
) -> None:
    _contiguous((rows, width), x=x)
    _contiguous((width,), weights=weights)
    _contiguous((rows,), row_sums=row_sums)
    _contiguous(partial_sums_shape(rows, width), column_sums=column_sums)


@_kernel
def subtract_scaled(rows: int, width: int, out: Tensor, x: Tensor, row_scales: Tensor, column_scales: Tensor) -> None:
    _contiguous((rows, width), out=out, x=x)
    _contiguous((rows,), row_scales=row_scales)
    _contiguous((width,), column_scales=column_scales)
# fmt: on
