"""Builds MPNet, and names its tensors as Hugging Face does."""

import torch
import torch.nn.functional as F

from spanloom.models.bert.builder import ROBERTA_HEAD_NAMES, encoder_names
from spanloom.models.encoder import EncoderModel, Pooler
from spanloom.models.encoder_builder import EncoderBuilder
from spanloom.models.heads.base import HeadSettings
from spanloom.models.mpnet.config import MPNetConfig
from spanloom.models.mpnet.model import MPNetEncoder

_CHANGES = {
    "bias": "encoder.relative_attention_bias",
    "layers.{}.q": "encoder.layer.{}.attention.attn.q",
    "layers.{}.k": "encoder.layer.{}.attention.attn.k",
    "layers.{}.v": "encoder.layer.{}.attention.attn.v",
    "layers.{}.o": "encoder.layer.{}.attention.attn.o",
    "layers.{}.attention_norm": "encoder.layer.{}.attention.LayerNorm",
}


class MPNetBuilder(EncoderBuilder[MPNetConfig]):
    hf_class = "MPNet"
    module_names = encoder_names("mpnet", _CHANGES) | ROBERTA_HEAD_NAMES

    def build(self) -> EncoderModel:
        config = self.config
        rate = config.hidden_dropout_prob
        settings = HeadSettings(config.hidden_size, config.layer_norm_eps, F.gelu, rate, rate)
        return EncoderModel(config, MPNetEncoder(config), Pooler(config.hidden_size, torch.tanh, rate), settings)
