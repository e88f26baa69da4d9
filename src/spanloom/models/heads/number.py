"""The head for `predicts: number`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.batching.batch import HeadBatch
from spanloom.models.config import TargetScale
from spanloom.models.cross_entropy import LossOptions
from spanloom.models.heads.base import ClassifierHead, HeadSettings


class RegressionHead(ClassifierHead):
    """Predicts one number for a whole text, with the squared error of the standardized target as the loss."""

    problem_type = "regression"
    pipeline_arguments = ', function_to_apply="none"'
    standardizes_targets = True

    def __init__(self, settings: HeadSettings, outputs: int) -> None:
        super().__init__(settings, outputs)
        self.scale = settings.target_scale or TargetScale()

    def output_layer(self) -> tuple[Tensor, Tensor]:
        """Return the layer that gives the targets' own units. It is the one that an export holds."""
        weight, bias = super().output_layer()
        assert bias is not None
        return fold_scale(weight, self.scale), fold_scale(bias, self.scale)

    def loss(self, features: Tensor, targets: HeadBatch, options: LossOptions) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):  # bf16 would round a number to two digits
            weight, bias = super().output_layer()
            predicted = F.linear(features.to(weight.dtype), weight, bias)
            standardized = (targets.labels - self.scale.mean) / self.scale.std
            return ((predicted - standardized)[:, 0] ** 2 * targets.weights).sum()


def fold_scale(tensor: Tensor, scale: TargetScale) -> Tensor:
    """Turn the weight [1, D] or bias [1] that predicts standardized targets into one that predicts the targets."""
    return tensor * scale.std + scale.mean if tensor.ndim == 1 else tensor * scale.std


def unfold_scale(tensor: Tensor, scale: TargetScale) -> Tensor:
    """The inverse of `fold_scale`."""
    return (tensor - scale.mean) / scale.std if tensor.ndim == 1 else tensor / scale.std
