"""Runs any encoder on padded tensors [R, L], as other runtimes give them. `batching.batch` explains the shapes.

An exporter traces this code with symbolic sizes. A model must therefore write `x.shape[0]` for `len(x)`, and must not
branch on a length.
"""

import torch
from torch import Tensor

from spanloom.batching.batch import Batch, HeadBatch, Layout, Tokens
from spanloom.models.config import ModelConfig
from spanloom.models.encoder import EncoderModel
from spanloom.tasks.examples import CLASSIFIER, MASKED_LM


def padded_layout(mask: Tensor) -> Layout:
    """Return the layout of one example in each row. `mask` [R, L] is 1 at its tokens, and 0 at padding."""
    return Layout(((mask.shape[0], mask.shape[1]),), mask.flatten())


def main_head(config: ModelConfig) -> str | None:
    """Return the name of the head that an encoder predicts with, or None if it has none."""
    if config.heads.classifier:
        return CLASSIFIER
    return MASKED_LM if config.heads.masked_lm else None


def padded_outputs(model: EncoderModel, head: str | None, ids: Tensor, mask: Tensor, types: Tensor) -> Tensor:
    """Return the logits of `head`: [R, classes] for whole texts, or else [R, L, classes].

    Without a head, return the last hidden states [R, L, D]. Each row gives what its tokens would give alone, on
    whichever side it is padded.
    """
    rows, length = ids.shape
    position_ids = (mask.cumsum(1) - 1) * mask
    tokens = Tokens(ids.flatten(), position_ids.flatten(), types.flatten(), padded_layout(mask))
    is_pooled = head is not None and model.head(head).pooled
    positions = torch.arange(rows) * length + mask.int().argmax(1) if is_pooled else torch.arange(rows * length)
    if head is None:
        outputs = model.encoder(tokens, None, positions)
    else:
        batch = Batch(tokens, None, {head: HeadBatch(positions, labels=positions, weights=positions)})
        outputs = model.head(head)(model.features(batch)[head])
    return outputs if is_pooled else outputs.unflatten(0, (rows, length))
