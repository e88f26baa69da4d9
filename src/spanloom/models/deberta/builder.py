"""Builds DeBERTa-v2 and v3, and names their tensors as Hugging Face does."""

from pathlib import Path
from typing import Any

from spanloom.models.bert.builder import BERT_MASKED_LM_NAMES, BertLikeBuilder, encoder_names
from spanloom.models.deberta.config import ATTENTION_KEYS, DebertaConfig
from spanloom.models.deberta.model import ACTIVATIONS_AND_TANH, DebertaEncoder
from spanloom.models.encoder import EncoderModel, Pooler
from spanloom.models.heads.base import HeadSettings
from spanloom.models.layers import ACTIVATIONS
from spanloom.models.tensor_files import LazyTensors

_CHANGES = {
    "distances": "encoder.rel_embeddings",
    "distance_norm": "encoder.LayerNorm",
    "convolution": "encoder.conv.conv",
    "convolution.norm": "encoder.conv.LayerNorm",
    "layers.{}.q": "encoder.layer.{}.attention.self.query_proj",
    "layers.{}.k": "encoder.layer.{}.attention.self.key_proj",
    "layers.{}.v": "encoder.layer.{}.attention.self.value_proj",
}


class DebertaBuilder(BertLikeBuilder[DebertaConfig]):
    hf_class = "DebertaV2"
    module_names = encoder_names("deberta", _CHANGES) | BERT_MASKED_LM_NAMES | {"pooler.dense": "pooler.dense"}

    def build(self) -> EncoderModel:
        config = self.config
        pooler = Pooler(config.hidden_size, ACTIVATIONS_AND_TANH[config.pooler_hidden_act], config.pooler_dropout)
        rate = config.hidden_dropout_prob
        pooled_rate = rate if config.cls_dropout is None else config.cls_dropout
        activation = ACTIVATIONS[config.hidden_act]
        settings = HeadSettings(config.hidden_size, config.layer_norm_eps, activation, pooled_rate, rate)
        return EncoderModel(config, DebertaEncoder(config), pooler, settings)

    def hf_config(self) -> dict[str, Any]:
        return super().hf_config() | ATTENTION_KEYS

    def open_tensors(self, folder: Path) -> LazyTensors:
        """Microsoft's files have other names for the masked-LM head, and tables that only their pre-training used."""
        unused = ("._weight",) if self.config.position_biased_input else ("._weight", ".position_embeddings.weight")
        tensors = {name: read for name, read in super().open_tensors(folder).items() if not name.endswith(unused)}
        for name in [name for name in tensors if name.startswith("lm_predictions.lm_head.")]:
            role = name.removeprefix("lm_predictions.lm_head.")
            current = "cls.predictions.bias" if role == "bias" else f"cls.predictions.transform.{role}"
            tensors.setdefault(current, tensors.pop(name))
        return tensors
