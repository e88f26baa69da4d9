"""The config and preset of DistilBERT. Its training defaults are BERT's."""

from typing import Any, Literal, Self

from pydantic import model_validator

from spanloom.models.bert.config import BERT, Activation, BertConfig
from spanloom.models.config import ModelConfig, Shape
from spanloom.settings import (
    AttentionHeads,
    EmbeddingRows,
    Layers,
    Natural,
    Positive,
    Probability,
    Width,
    invalid_key,
)
from spanloom.tasks.examples import NEXT_SENTENCE
from spanloom.tokenization.tokenizer import WORDPIECE


class DistilBertConfig(ModelConfig):
    layer_keys = ("n_layers",)

    model_type: Literal["distilbert"] = "distilbert"
    vocab_size: EmbeddingRows = 30522
    dim: Width = 768
    n_layers: Layers = 6
    n_heads: AttentionHeads = 12
    hidden_dim: Width = 3072  # the feed-forward width
    activation: Activation = "gelu"
    dropout: Probability = 0.1
    attention_dropout: Probability = 0.1
    seq_classif_dropout: Probability = 0.2
    max_position_embeddings: EmbeddingRows = 512
    initializer_range: Positive = 0.02
    pad_token_id: Natural = 0

    @model_validator(mode="after")
    def _check_head_count(self) -> Self:
        if self.dim % self.n_heads:
            raise invalid_key("n_heads", f"{self.n_heads} does not divide dim, {self.dim}.")
        return self

    def as_bert(self) -> BertConfig:
        """Return the config of a BERT with the same layers, and no embeddings of token types."""
        return BertConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.dim,
            num_hidden_layers=self.n_layers,
            num_attention_heads=self.n_heads,
            intermediate_size=self.hidden_dim,
            hidden_act=self.activation,
            hidden_dropout_prob=self.dropout,
            attention_probs_dropout_prob=self.attention_dropout,
            max_position_embeddings=self.max_position_embeddings,
        ).model_copy(update={"type_vocab_size": 0})

    @property
    def shape(self) -> Shape:
        return self.as_bert().shape

    def dropout_fields(self, rate: float) -> dict[str, Any]:
        return {"dropout": rate, "attention_dropout": rate, "seq_classif_dropout": rate}


DISTILBERT = BERT._replace(
    name="DistilBERT",
    config=DistilBertConfig,
    presets={"distilbert-base": DistilBertConfig()},
    builder="spanloom.models.distilbert.builder:DistilBertBuilder",
    tokenizers=(WORDPIECE,),
    outputs=BERT.outputs - {NEXT_SENTENCE},
)
