"""Builds BERT and RoBERTa, and names their tensors as Hugging Face does."""

from typing import Any, TypeVar

import torch

from spanloom.models.bert.config import BertConfig, BertLikeConfig
from spanloom.models.bert.mean_pooling import MeanPooledBert, with_averaging_layer
from spanloom.models.bert.model import BertEncoder
from spanloom.models.encoder import EncoderModel, Pooler
from spanloom.models.encoder_builder import POOLED_OUTPUT, EncoderBuilder
from spanloom.models.heads.base import HeadSettings
from spanloom.models.layers import ACTIVATIONS
from spanloom.models.tensor_files import LazyTensors

ConfigT = TypeVar("ConfigT", bound=BertLikeConfig)

_ENCODER = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "layers.{}.q": "encoder.layer.{}.attention.self.query",
    "layers.{}.k": "encoder.layer.{}.attention.self.key",
    "layers.{}.v": "encoder.layer.{}.attention.self.value",
    "layers.{}.o": "encoder.layer.{}.attention.output.dense",
    "layers.{}.attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
    "layers.{}.wi": "encoder.layer.{}.intermediate.dense",
    "layers.{}.wo": "encoder.layer.{}.output.dense",
    "layers.{}.output_norm": "encoder.layer.{}.output.LayerNorm",
}
BERT_MASKED_LM_NAMES = {
    "heads.masked_lm": "cls.predictions",
    "heads.masked_lm.dense": "cls.predictions.transform.dense",
    "heads.masked_lm.norm": "cls.predictions.transform.LayerNorm",
    "heads.masked_lm.output": "cls.predictions.decoder",
}
ROBERTA_HEAD_NAMES = {
    "pooler.dense": "classifier.dense",
    POOLED_OUTPUT: "classifier.out_proj",
    "heads.masked_lm": "lm_head",
    "heads.masked_lm.dense": "lm_head.dense",
    "heads.masked_lm.norm": "lm_head.layer_norm",
    "heads.masked_lm.output": "lm_head.decoder",
}


def encoder_names(prefix: str, changes: dict[str, str]) -> dict[str, str]:
    """Return the names of an encoder's modules under a family's `prefix`: BERT's, with these `changes`."""
    return {f"encoder.{module}": f"{prefix}.{name}" for module, name in (_ENCODER | changes).items()}


_BERT_POOLED_NAMES = {"pooler.dense": "bert.pooler.dense", "heads.next_sentence.output": "cls.seq_relationship"}
_BERT = encoder_names("bert", {}) | BERT_MASKED_LM_NAMES | _BERT_POOLED_NAMES
_ROBERTA = encoder_names("roberta", {}) | ROBERTA_HEAD_NAMES
_HF_CLASSES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta", "camembert": "Camembert"}


class BertLikeBuilder(EncoderBuilder[ConfigT]):
    def extra_keys(self) -> dict[str, Any]:
        return super().extra_keys() | ({} if self.config.token_types else {"token_types": False})


class BertBuilder(BertLikeBuilder[BertConfig]):
    ctranslate2_spec = "spanloom.models.bert.ctranslate2:spec"

    def build(self) -> EncoderModel:
        config = self.config
        rate = config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout
        pooler = Pooler(config.hidden_size, torch.tanh, rate if config.is_roberta else 0.0)
        activation = ACTIVATIONS["gelu" if config.is_roberta else config.hidden_act]
        settings = HeadSettings(config.hidden_size, config.layer_norm_eps, activation, rate, rate)
        model_class = MeanPooledBert if config.shape.mean_pooling else EncoderModel
        return model_class(config, BertEncoder(config), pooler, settings)

    def hf_config(self) -> dict[str, Any]:
        return {key: value for key, value in super().hf_config().items() if key != "classifier_pooling"}

    def extra_keys(self) -> dict[str, Any]:
        keys = super().extra_keys() | self.config.model_dump(include={"classifier_pooling"}, exclude_defaults=True)
        return keys | ({"has_averaging_layer": True} if self.config.has_averaging_layer else {})

    def for_export(self, tensors: LazyTensors) -> tuple[BertConfig, LazyTensors]:
        config, tensors = super().for_export(tensors)
        return with_averaging_layer(config, tensors) if config.shape.mean_pooling else (config, tensors)

    @property
    def hf_class(self) -> str:
        return _HF_CLASSES[self.config.model_type]

    @property
    def module_names(self) -> dict[str, str]:
        return _ROBERTA if self.config.is_roberta else _BERT
