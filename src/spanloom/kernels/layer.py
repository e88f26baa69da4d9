"""A whole layer of an encoder as one kernel, for inference."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from spanloom.kernels.attention import SequenceOffsets
from spanloom.kernels.int8 import Int8Matrix
from spanloom.kernels.library import call_kernel
from spanloom.kernels.packed import Fp32Matrix
from spanloom.kernels.structures import LayerWeights, LinearWeights, NormWeights

Matrix = Fp32Matrix | Int8Matrix
Pack = Callable[[Tensor], Matrix]  # takes a weight [outputs, inputs]
# The enum in pointwise.c, under the names of config.json.
_ACTIVATIONS = {"relu": 1, "gelu_new": 2, "gelu_pytorch_tanh": 2, "silu": 3, "gelu": 4}


class Affine(NamedTuple):
    """The weight and bias of a linear layer or of a layer norm."""

    weight: Tensor
    bias: Tensor | None


class LayerTensors(NamedTuple):
    """The weights of a layer of width D, with a feed-forward part of width F."""

    qkv: Affine  # [3D, D], with the queries' rows already scaled
    o: Affine  # [D, D]
    wi: Affine  # [F, D]
    gate: Affine | None  # [F, D]
    wo: Affine  # [D, F]
    attention_norm: Affine | None  # Only a pre-norm layer may lack it.
    feed_forward_norm: Affine


class EncoderLayer:
    """Self-attention and a feed-forward part, each with a residual connection and a layer norm before or after it."""

    def __init__(
        self, tensors: LayerTensors, pack: Pack, heads: int, activation: str, epsilon: float, is_pre_norm: bool
    ) -> None:
        self._heads = heads
        self._kept: list[Tensor | Matrix] = []  # what the structure points to
        inner, width = tensors.wi.weight.shape
        if width % heads or (tensors.attention_norm is None and not is_pre_norm):
            raise ValueError("The heads must divide the width, and a post-norm layer needs both norms.")
        self._weights = LayerWeights(
            heads,
            _ACTIVATIONS[activation],
            is_pre_norm,
            self._linear(tensors.qkv, 3 * width, width, pack),
            self._linear(tensors.o, width, width, pack),
            self._linear(tensors.wi, inner, width, pack),
            self._linear(tensors.gate, inner, width, pack),
            self._linear(tensors.wo, width, inner, pack),
            self._norm(tensors.attention_norm, width, epsilon),
            self._norm(tensors.feed_forward_norm, width, epsilon),
        )

    def __call__(
        self,
        x: Tensor,
        offsets: SequenceOffsets,
        positions: Tensor | None = None,
        bias: Tensor | None = None,
        rotation: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    ) -> Tensor:
        """[tokens, D] -> [tokens, D], or [N, D] for only the tokens at `positions` [N].

        `bias` is as in `attention`. `rotation` has the cosines and sines [tokens, 1, D / heads] of rotary positions.
        """
        tokens, width = x.shape
        outputs = tokens if positions is None else positions.shape[0]
        output = x.new_empty(outputs, width)
        window = -1 if offsets.window is None else offsets.window
        sizes = offsets.key_starts.shape[0] - 1, tokens, outputs, offsets.max_keys, window
        bias = None if bias is None else bias.expand(self._heads, -1).contiguous()
        call_kernel("encoder_layer", *sizes, self._weights, offsets.key_starts, positions, bias, *rotation, x, output)
        return output

    def _linear(self, linear: Affine | None, outputs: int, inputs: int, pack: Pack) -> LinearWeights:
        if linear is None:
            return LinearWeights()
        matrix = pack(linear.weight.reshape(outputs, inputs))
        self._kept.append(matrix)
        structure = matrix.structure()
        structure.bias = self._address(linear.bias, outputs)
        return structure

    def _norm(self, norm: Affine | None, width: int, epsilon: float) -> NormWeights:
        if norm is None:
            return NormWeights()
        return NormWeights(self._address(norm.weight, width), self._address(norm.bias, width), epsilon)

    def _address(self, vector: Tensor | None, size: int) -> int | None:
        if vector is None:
            return None
        copy = vector.detach().view(size).cpu().float().contiguous()
        self._kept.append(copy)
        return copy.data_ptr()
