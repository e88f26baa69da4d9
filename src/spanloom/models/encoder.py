"""An encoder-only model: a family's encoder and pooler, with the heads that its config lists."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from spanloom.batching.batch import Batch
from spanloom.models.config import ModelConfig
from spanloom.models.dropout import dropout, key_at
from spanloom.models.heads.base import Head, HeadSettings
from spanloom.models.heads.pretraining import MaskedLmHead, NextSentenceHead
from spanloom.models.heads.table import CLASSIFIER_HEADS
from spanloom.models.layers import Embedding, Linear, TensorModule
from spanloom.models.model import Model

# Indices into the dropout keys.
_POOLER_KEY = -3
_HEAD_KEY = -2


class Encoder(TensorModule):
    """A family's stack: `forward(inputs, dropout_keys, positions)` returns the states [N, D] at `positions` [N]."""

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

    def features(self, batch: Batch, dropout_keys: Tensor | None = None) -> dict[str, Tensor]:
        positions = [targets.positions for targets in batch.targets.values()]
        all_states = self.encoder(batch.inputs, dropout_keys, torch.cat(positions))
        features = {}
        for name, states in zip(batch.targets, all_states.split([x.shape[0] for x in positions]), strict=True):
            if self.pooler is not None and self.head(name).pooled:
                states = self.pooler(states, key_at(dropout_keys, _POOLER_KEY))
            features[name] = self.head(name).transform(states, key_at(dropout_keys, _HEAD_KEY))
        return features
