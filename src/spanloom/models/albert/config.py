"""The config, preset and training defaults of ALBERT."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from spanloom.models.bert.config import BERT, Activation, BertLikeConfig
from spanloom.models.config import Shape, TrainingDefaults
from spanloom.settings import EmbeddingRows, Layers, Probability, Width, invalid_key
from spanloom.tasks.examples import NEXT_SENTENCE
from spanloom.tokenization.tokenizer import CLS_SEP_UNIGRAM


class AlbertConfig(BertLikeConfig):
    layer_keys = ("num_hidden_layers", "num_hidden_groups")
    only_supported: ClassVar[Mapping[str, Any]] = {**BertLikeConfig.only_supported, "inner_group_num": 1}

    model_type: Literal["albert"] = "albert"
    vocab_size: EmbeddingRows = 30000
    embedding_size: Width = 128
    num_hidden_groups: Layers = 1  # The layers of a group follow each other, and have the same weights.
    hidden_act: Activation = "gelu_new"
    hidden_dropout_prob: Probability = 0.0
    attention_probs_dropout_prob: Probability = 0.0
    classifier_dropout_prob: Probability = 0.1

    @model_validator(mode="after")
    def _check_group_count(self) -> Self:
        if self.num_hidden_groups > self.num_hidden_layers:
            raise invalid_key("num_hidden_groups", f"it can't exceed num_hidden_layers, {self.num_hidden_layers}.")
        return self

    @property
    def projected_from(self) -> int:
        return self.embedding_size

    @property
    def shape(self) -> Shape:
        return super().shape._replace(distinct_layers=self.num_hidden_groups)

    def dropout_fields(self, rate: float) -> dict[str, Any]:
        return super().dropout_fields(rate) | {"classifier_dropout_prob": rate}


ALBERT = BERT._replace(
    name="ALBERT",
    config=AlbertConfig,
    presets={"albert-base": AlbertConfig()},
    builder="spanloom.models.albert.builder:AlbertBuilder",
    tokenizers=(*BERT.tokenizers, CLS_SEP_UNIGRAM),
    outputs=BERT.outputs - {NEXT_SENTENCE},  # Its own second objective is the order of two texts.
    defaults=TrainingDefaults(  # Version 2 was trained without dropout.
        "albert/albert-base-v2",
        BERT.defaults.fine_tuning._replace(dropout=0.0),
        BERT.defaults.pretraining._replace(dropout=0.0),
    ),
)
