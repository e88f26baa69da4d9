"""Builds ALBERT, and names its tensors as Hugging Face does."""

from pathlib import Path

import torch

from spanloom.models.albert.config import AlbertConfig
from spanloom.models.albert.model import AlbertEncoder
from spanloom.models.bert.builder import BertLikeBuilder, encoder_names
from spanloom.models.encoder import EncoderModel, Pooler
from spanloom.models.heads.base import HeadSettings
from spanloom.models.layers import ACTIVATIONS
from spanloom.models.tensor_files import LazyTensors

_GROUP = "encoder.albert_layer_groups.{}.albert_layers.0"
_CHANGES = {
    "projection": "encoder.embedding_hidden_mapping_in",
    "layers.{}.q": f"{_GROUP}.attention.query",
    "layers.{}.k": f"{_GROUP}.attention.key",
    "layers.{}.v": f"{_GROUP}.attention.value",
    "layers.{}.o": f"{_GROUP}.attention.dense",
    "layers.{}.attention_norm": f"{_GROUP}.attention.LayerNorm",
    "layers.{}.wi": f"{_GROUP}.ffn",
    "layers.{}.wo": f"{_GROUP}.ffn_output",
    "layers.{}.output_norm": f"{_GROUP}.full_layer_layer_norm",
}
_MODULE_NAMES = encoder_names("albert", _CHANGES) | {
    "pooler.dense": "albert.pooler",
    "heads.masked_lm": "predictions",
    "heads.masked_lm.dense": "predictions.dense",
    "heads.masked_lm.norm": "predictions.LayerNorm",
    "heads.masked_lm.output": "predictions.decoder",
}


class AlbertBuilder(BertLikeBuilder[AlbertConfig]):
    hf_class = "Albert"
    module_names = _MODULE_NAMES

    def build(self) -> EncoderModel:
        config = self.config
        rate = config.classifier_dropout_prob
        settings = HeadSettings(config.hidden_size, config.layer_norm_eps, ACTIVATIONS[config.hidden_act], rate, rate)
        return EncoderModel(config, AlbertEncoder(config), Pooler(config.hidden_size, torch.tanh), settings)

    def open_tensors(self, folder: Path) -> LazyTensors:
        """In the released files, the second name of the masked-LM head's trained bias holds zeros."""
        tensors = super().open_tensors(folder)
        alias = "predictions.decoder.bias"
        if {"predictions.bias", alias} <= tensors.keys() and not tensors[alias]().any():
            del tensors[alias]
        return tensors
