"""An encoder-only model: a family's encoder and pooler, with the heads that its config lists."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from spanloom.batching.batch import Batch
from spanloom.models.attention import example_means
from spanloom.models.config import ModelConfig
from spanloom.models.dropout import dropout, key_at
from spanloom.models.heads.base import Head, HeadSettings
from spanloom.models.heads.pretraining import MaskedLmHead, NextSentenceHead
from spanloom.models.heads.table import CLASSIFIER_HEADS
from spanloom.models.layers import Embedding, Linear, TensorModule
from spanloom.models.model import Model
from spanloom.tasks.examples import CLASSIFIER

# Indices into the dropout keys.
_POOLER_KEY = -3
_HEAD_KEY = -2
_RESET_DEVIATION = 0.25  # of a reset pooler's outputs. tanh is close to linear there.


class Encoder(TensorModule):
    """A family's stack: `forward(inputs, dropout_keys, positions)` returns the states [N, D] at `positions` [N].

    With None for `positions`, it returns those of all tokens.
    """

    words: Embedding
    dropout_sites: int  # The last three keys are reserved for the pooler and the heads.


class Pooler(TensorModule):
    """Turns the state of a text's first token into a representation of the whole text."""

    def __init__(self, width: int, activation: Callable[[Tensor], Tensor], dropout_rate: float = 0.0) -> None:
        super().__init__()
        self.dense = Linear(width, width)
        self.activation = activation
        self.dropout_rate = dropout_rate

    def forward(self, x: Tensor, key: Tensor | None) -> Tensor:
        """[N, D] -> [N, D]"""
        return self.activation(self.dense(dropout(x, self.dropout_rate, key)))

    @torch.no_grad()
    def reset_for(self, states: Tensor) -> None:
        """Make the dense layer only center and scale inputs like `states` [N, D], which keeps their distances."""
        assert self.dense.bias is not None
        mean = states.mean(0)
        scale = _RESET_DEVIATION / (float((states - mean).square().mean().sqrt()) or 1.0)
        self.dense.weight.copy_(scale * torch.eye(len(mean)))
        self.dense.bias.copy_(-scale * mean)


class EncoderModel(Model):
    def __init__(self, config: ModelConfig, encoder: Encoder, pooler: Pooler, settings: HeadSettings) -> None:
        super().__init__()
        heads: list[Head] = []
        if config.heads.masked_lm:
            heads.append(MaskedLmHead(settings, encoder.words.matrix))
        if config.heads.next_sentence:
            heads.append(NextSentenceHead(settings))
        if classifier := config.heads.classifier:
            settings = settings._replace(target_scale=classifier.unfolded_scale)
            heads.append(CLASSIFIER_HEADS[classifier.kind](settings, len(classifier.labels)))
        self.config = config
        self.encoder = encoder
        self.pooler = pooler if any(head.pooled for head in heads) else None
        self.heads = nn.ModuleDict([(head.name, head) for head in heads])  # type: ignore[arg-type]
        self.dropout_sites = encoder.dropout_sites
        self.pools_mean = config.shape.mean_pooling

    def features(self, batch: Batch, dropout_keys: Tensor | None = None) -> dict[str, Tensor]:
        features = {}
        for name, states in zip(batch.targets, self.states(batch, dropout_keys), strict=True):
            if self.pooler is not None and self.head(name).pooled:
                states = self.pooler(states, key_at(dropout_keys, _POOLER_KEY))
            features[name] = self.head(name).transform(states, key_at(dropout_keys, _HEAD_KEY))
        return features

    def states(self, batch: Batch, dropout_keys: Tensor | None = None) -> list[Tensor]:
        """Return the states [N, D] that each of the batch's heads reads, before any pooler."""
        positions = [targets.positions for targets in batch.targets.values()]
        if not (self.pools_mean and CLASSIFIER in batch.targets):
            if len(positions) == 1:
                return [self.encoder(batch.inputs, dropout_keys, positions[0])]
            read = self.encoder(batch.inputs, dropout_keys, torch.cat(positions))
            return list(read.split([indices.shape[0] for indices in positions]))
        tokens = self.encoder(batch.inputs, dropout_keys, None)
        states = {name: tokens.index_select(0, targets.positions) for name, targets in batch.targets.items()}
        means = example_means(tokens, batch.inputs.layout).index_select(0, batch.targets[CLASSIFIER].positions)
        states[CLASSIFIER] = self.pool_mean(states[CLASSIFIER], means)
        return list(states.values())

    def pool_mean(self, first: Tensor, mean: Tensor) -> Tensor:
        """Return the states [N, D] of whole texts under mean pooling, from their first tokens' and their means."""
        return mean
