"""Builds DistilBERT, and names its tensors as Hugging Face does."""

import torch.nn.functional as F

from spanloom.models.bert.model import BertEncoder, Layer
from spanloom.models.distilbert.config import DistilBertConfig
from spanloom.models.encoder import EncoderModel, Pooler
from spanloom.models.encoder_builder import EncoderBuilder
from spanloom.models.heads.base import HeadSettings
from spanloom.models.layers import ACTIVATIONS

_MODULE_NAMES = {
    "encoder.words": "distilbert.embeddings.word_embeddings",
    "encoder.positions": "distilbert.embeddings.position_embeddings",
    "encoder.norm": "distilbert.embeddings.LayerNorm",
    "encoder.layers.{}.q": "distilbert.transformer.layer.{}.attention.q_lin",
    "encoder.layers.{}.k": "distilbert.transformer.layer.{}.attention.k_lin",
    "encoder.layers.{}.v": "distilbert.transformer.layer.{}.attention.v_lin",
    "encoder.layers.{}.o": "distilbert.transformer.layer.{}.attention.out_lin",
    "encoder.layers.{}.attention_norm": "distilbert.transformer.layer.{}.sa_layer_norm",
    "encoder.layers.{}.wi": "distilbert.transformer.layer.{}.ffn.lin1",
    "encoder.layers.{}.wo": "distilbert.transformer.layer.{}.ffn.lin2",
    "encoder.layers.{}.output_norm": "distilbert.transformer.layer.{}.output_layer_norm",
    "pooler.dense": "pre_classifier",
    "heads.masked_lm": "vocab_projector",
    "heads.masked_lm.dense": "vocab_transform",
    "heads.masked_lm.norm": "vocab_layer_norm",
    "heads.masked_lm.output": "vocab_projector",
}


class DistilBertBuilder(EncoderBuilder[DistilBertConfig]):
    hf_class = "DistilBert"
    module_names = _MODULE_NAMES
    ctranslate2_spec = "spanloom.models.bert.ctranslate2:spec"

    def build(self) -> EncoderModel:
        config = self.config
        bert = config.as_bert()
        encoder = BertEncoder(bert, [Layer(bert, attention_output_dropout=False) for _ in range(config.n_layers)])
        activation = ACTIVATIONS[config.activation]
        settings = HeadSettings(config.dim, bert.layer_norm_eps, activation, config.seq_classif_dropout, config.dropout)
        return EncoderModel(config, encoder, Pooler(config.dim, F.relu), settings)
