"""The base classes of heads."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from spanloom.batching.batch import HeadBatch
from spanloom.models.config import TargetScale
from spanloom.models.cross_entropy import LossOptions, SlicedCrossEntropy
from spanloom.models.dropout import dropout
from spanloom.models.layers import Linear, TensorModule
from spanloom.tasks.examples import CLASSIFIER


class HeadSettings(NamedTuple):
    """What a head needs to know of the encoder below it."""

    width: int
    norm_epsilon: float
    activation: Callable[[Tensor], Tensor]  # of the masked-LM head
    pooled_dropout: float  # before a classifier of whole texts
    token_dropout: float  # before a classifier of tokens
    target_scale: TargetScale | None = None  # for a head that `standardizes_targets`


class Head(TensorModule, ABC):
    """A `transform` of the hidden states, and then a linear output layer. The loss is cross-entropy by default."""

    name: ClassVar[str]  # its key in `Batch.targets`
    pooled: ClassVar[bool] = False  # it describes a whole text, and reads the output of the encoder's pooler

    def __init__(self) -> None:
        super().__init__()
        self.cross_entropy = SlicedCrossEntropy()

    @abstractmethod
    def transform(self, states: Tensor, key: Tensor | None) -> Tensor:
        """Turn hidden states [N, D] into the features [N, D] that the output layer reads. `key` is for dropout."""

    @abstractmethod
    def output_layer(self) -> tuple[Tensor, Tensor | None]:
        """Return the output layer's weight [classes, D] and bias [classes]."""

    def forward(self, features: Tensor) -> Tensor:
        """[N, D] -> logits [N, classes]. Outside autocast they have the weights' precision."""
        weight, bias = self.output_layer()
        return F.linear(features.to(weight.dtype), weight, bias)

    def loss(self, features: Tensor, targets: HeadBatch, options: LossOptions) -> Tensor:
        """Return the weighted sum [] of the losses."""
        return self.cross_entropy(features, *self.output_layer(), targets, options)


class ClassifierHead(Head):
    """Dropout and a linear layer. The class variables say how transformers knows the head."""

    name = CLASSIFIER
    pooled = True
    hf_class: ClassVar[str] = "ForSequenceClassification"  # the end of the model's class name
    hf_module: ClassVar[str] = "classifier"  # the output layer's name, unless the family has another
    problem_type: ClassVar[str | None] = None
    pipeline: ClassVar[str] = "text-classification"
    pipeline_arguments: ClassVar[str] = ""  # for the call in the model card
    standardizes_targets: ClassVar[bool] = False

    def __init__(self, settings: HeadSettings, outputs: int) -> None:
        super().__init__()
        self.output = Linear(settings.width, outputs)
        self.dropout_rate = settings.pooled_dropout if self.pooled else settings.token_dropout

    def transform(self, states: Tensor, key: Tensor | None) -> Tensor:
        return dropout(states, self.dropout_rate, key)

    def output_layer(self) -> tuple[Tensor, Tensor | None]:
        return self.output.merged_weight(), self.output.bias
