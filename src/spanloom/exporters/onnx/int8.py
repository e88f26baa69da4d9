"""Replaces a model's matrices with int8 ones, as modules that can only be traced into ONNX.

ONNX Runtime's `quantize_dynamic` gives all of a batch's activations one range. A row's answer then depends on its
batch, and the few huge activations of BERT (Bondarenko et al., 2021) cost every token its precision. Here each token
has a scale of its own, as in CTranslate2.
"""

import torch
from torch import Tensor, nn

from spanloom.kernels.int8 import EXPORT_LEVELS, LEVELS, MIN_RANGE, quantize_rows
from spanloom.models.builder import builder_for
from spanloom.models.heads.base import ClassifierHead, Head
from spanloom.models.layers import Embedding, Linear, TensorModule
from spanloom.models.model import Model

_ZERO_POINT = 128  # of the activations, since the fast kernels take them as uint8


def quantize(model: Model) -> None:
    """Convert the linear layers, the word embeddings, and an output layer over the vocabulary, in place."""
    kept = builder_for(model.config).float_linears
    for name, head in list(model.heads.items()):
        if isinstance(head, Head) and not isinstance(head, ClassifierHead):
            model.heads[name] = _Int8Head(head)
    for path, module in list(model.named_modules()):
        # The other layers of heads and poolers are small, and nothing after them evens out their errors.
        if isinstance(module, Linear) and not path.startswith(("heads.", "pooler.")) and not path.endswith(kept):
            model.set_submodule(path, _Int8Linear(module.merged_weight(), module.bias))
        elif isinstance(module, Embedding) and path.endswith(("words", "embedding")):
            model.set_submodule(path, _Int8Embedding(module.weight))


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.contiguous(), requires_grad=False)


class _Int8Linear(TensorModule):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        integers, scales = quantize_rows(weight, EXPORT_LEVELS)
        self.weight = _frozen(integers.T)
        self.scales = _frozen(scales)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        """[T, inputs] -> [T, outputs]"""
        scales = x.abs().amax(1, keepdim=True).clamp(min=MIN_RANGE) / LEVELS
        zero_point = torch.tensor(_ZERO_POINT, dtype=torch.uint8)
        # ONNX Runtime is slow with a scale for each row, so the division is an operation of its own.
        integers = torch.onnx.ops.symbolic(
            "QuantizeLinear", (x / scales, torch.tensor(1.0), zero_point), dtype=torch.uint8, shape=x.shape
        )
        shape = x.shape[0], self.weight.shape[1]
        sums = torch.onnx.ops.symbolic(
            "MatMulInteger", (integers, self.weight, zero_point), dtype=torch.int32, shape=shape
        )
        output = sums.float() * self.scales * scales
        return output if self.bias is None else output + self.bias


class _Int8Embedding(TensorModule):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.scales = map(_frozen, quantize_rows(weight, LEVELS))

    def forward(self, ids: Tensor) -> Tensor:
        """[T] -> [T, D]"""
        return self.weight.index_select(0, ids).float() * self.scales.index_select(0, ids)[:, None]


class _Int8Head(TensorModule):
    """A head over the vocabulary, with its output layer in int8."""

    pooled = False

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head
        self.output = _Int8Linear(*head.output_layer())

    def transform(self, states: Tensor, key: Tensor | None) -> Tensor:
        return self.head.transform(states, key)

    def forward(self, features: Tensor) -> Tensor:
        return self.output(features)
