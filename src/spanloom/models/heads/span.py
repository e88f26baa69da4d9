"""The head for `predicts: span`."""

import torch
from torch import Tensor

from spanloom.batching.batch import HeadBatch
from spanloom.models.cross_entropy import LossOptions
from spanloom.models.heads.base import ClassifierHead
from spanloom.tasks.outputs.span import BEGINS_WINDOW, ENDS_ANSWER, STARTS_ANSWER


class SpanHead(ClassifierHead):
    """Gives each token a logit for starting the answer, and one for ending it."""

    pooled = False
    hf_class = "ForQuestionAnswering"
    hf_module = "qa_outputs"
    # For the model card, since transformers has no pipeline for this.
    example_code = """\
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

folder = "."  # the folder of this file
tokenizer = AutoTokenizer.from_pretrained(folder)
inputs = tokenizer("<question>", "<context>", return_tensors="pt")
output = AutoModelForQuestionAnswering.from_pretrained(folder)(**inputs)
print(tokenizer.decode(inputs.input_ids[0, output.start_logits.argmax() : output.end_logits.argmax() + 1]))"""

    def loss(self, features: Tensor, targets: HeadBatch, options: LossOptions) -> Tensor:
        """For each window, the mean of two cross-entropies over its tokens. No shape depends on the data."""
        with torch.autocast(features.device.type, enabled=False):
            weights = targets.weights[:, None]
            logits = self(features).masked_fill(weights == 0, -1e30)  # [N, 2]
            is_target = torch.stack([targets.labels & bit > 0 for bit in (STARTS_ANSWER, ENDS_ANSWER)], 1)
            windows = (targets.labels & BEGINS_WINDOW).cumsum(0)  # from 1 to at most N
            zeros = logits.new_zeros(len(logits) + 1, 2)
            largest = zeros.scatter_reduce(
                0, windows[:, None].expand(-1, 2), logits.detach(), "amax", include_self=False
            )
            shifted = logits - largest.index_select(0, windows)
            log_z = zeros.index_add(0, windows, shifted.exp()).index_select(0, windows).log()
            return ((log_z - shifted) * is_target * weights).sum() / 2
