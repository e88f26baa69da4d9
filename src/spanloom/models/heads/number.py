"""The head for `predicts: number`."""

import torch
from torch import Tensor

from spanloom.batching.batch import HeadBatch
from spanloom.models.cross_entropy import LossOptions
from spanloom.models.heads.base import ClassifierHead


class RegressionHead(ClassifierHead):
    """Predicts one number for a whole text, with squared error as the loss."""

    problem_type = "regression"
    pipeline_arguments = ', function_to_apply="none"'

    def loss(self, features: Tensor, targets: HeadBatch, options: LossOptions) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):  # bf16 would round a number to two digits
            return ((self(features) - targets.labels)[:, 0] ** 2 * targets.weights).sum()
