"""The head for `predicts: labels`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.batching.batch import HeadBatch
from spanloom.models.cross_entropy import LossOptions
from spanloom.models.heads.base import ClassifierHead


class MultiLabelHead(ClassifierHead):
    """Says yes or no to each class.

    A target is 0 for no. For yes it is that answer's weight in the loss, which is 1 unless classes are weighted.
    A target of -1 marks a class of another task, which has no loss.
    """

    problem_type = "multi_label_classification"
    pipeline_arguments = ", top_k=None"

    def loss(self, features: Tensor, targets: HeadBatch, options: LossOptions) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            logits = self(features)
            labels = targets.labels.to(logits.dtype)
            known = labels >= 0
            is_yes = labels > 0
            losses = F.binary_cross_entropy_with_logits(logits, is_yes.to(logits.dtype), reduction="none")
            losses = losses * torch.where(is_yes, labels, known)
            return (losses.sum(1) / known.sum(1) * targets.weights).sum()
