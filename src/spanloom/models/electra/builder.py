"""Builds ELECTRA, and names its tensors as Hugging Face does."""

from pathlib import Path

import torch.nn.functional as F

from spanloom.models.bert.builder import BertLikeBuilder, encoder_names
from spanloom.models.bert.model import BertEncoder
from spanloom.models.electra.config import ElectraConfig
from spanloom.models.encoder import EncoderModel, Pooler
from spanloom.models.encoder_builder import POOLED_OUTPUT
from spanloom.models.heads.base import HeadSettings
from spanloom.models.tensor_files import LazyTensors

_MODULE_NAMES = encoder_names("electra", {"projection": "embeddings_project"}) | {
    "pooler.dense": "classifier.dense",
    POOLED_OUTPUT: "classifier.out_proj",
    "heads.masked_lm": "generator_lm_head",
    "heads.masked_lm.dense": "generator_predictions.dense",
    "heads.masked_lm.norm": "generator_predictions.LayerNorm",
    "heads.masked_lm.output": "generator_lm_head",
}


class ElectraBuilder(BertLikeBuilder[ElectraConfig]):
    hf_class = "Electra"
    module_names = _MODULE_NAMES

    def build(self) -> EncoderModel:
        config = self.config
        rate = config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout
        settings = HeadSettings(config.hidden_size, config.layer_norm_eps, F.gelu, rate, rate)
        return EncoderModel(config, BertEncoder(config), Pooler(config.hidden_size, F.gelu, rate), settings)

    def open_tensors(self, folder: Path) -> LazyTensors:
        """Some files hold a projection of the embeddings although the widths are equal. transformers ignores it."""
        tensors = super().open_tensors(folder)
        if self.config.projected_from:
            return tensors
        return {name: read for name, read in tensors.items() if ".embeddings_project." not in name}
