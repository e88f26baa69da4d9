"""A BERT whose classifier reads the mean of a text's tokens, as sentence encoders are trained to be read.

transformers' BERT always reads the first token. An export therefore gets one more layer, whose uniform attention moves
the mean there. `MeanPooledBert` computes what that layer does without its matmuls.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.models.bert.config import BertConfig
from spanloom.models.builder import builder_for
from spanloom.models.config import Heads
from spanloom.models.encoder import EncoderModel
from spanloom.models.tensor_files import LazyTensors

# The layer's residual connection adds the first token's state, which this factor makes negligible. fp16 holds the sum.
_MEAN_WEIGHT = 256.0


class MeanPooledBert(EncoderModel):
    config: BertConfig

    def pool_mean(self, first: Tensor, mean: Tensor) -> Tensor:
        return F.layer_norm(first + _MEAN_WEIGHT * mean, first.shape[1:], eps=self.config.layer_norm_eps)


def with_averaging_layer(config: BertConfig, tensors: LazyTensors) -> tuple[BertConfig, LazyTensors]:
    """Return the plain BERT that has the same classifier's logits. Other heads can't read its last layer."""
    plain = config.changed(
        classifier_pooling="cls",
        has_averaging_layer=True,
        num_hidden_layers=config.num_hidden_layers + 1,
        heads=Heads(classifier=config.heads.classifier),
    )
    builder = builder_for(plain)
    prefix = f"encoder.layers.{config.num_hidden_layers}."
    added = {
        builder.tensor_name(path): partial(_averaging_weights, path.removeprefix(prefix), tensor.shape)
        for path, tensor in builder.build().named_parameters()
        if path.startswith(prefix)
    }
    return plain, tensors | added


def _averaging_weights(name: str, shape: torch.Size) -> Tensor:
    """Zero queries and keys weight all tokens alike. Values pass through, and the feed-forward layer adds nothing."""
    if name == "v.weight":
        return torch.eye(shape[0])
    if name == "o.weight":
        return _MEAN_WEIGHT * torch.eye(shape[0])
    return torch.ones(shape) if name.endswith("norm.weight") else torch.zeros(shape)
