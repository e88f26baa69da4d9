"""Builds ModernBERT, and names and initializes its tensors as Hugging Face does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spanloom.models.encoder_builder import EncoderBuilder
from spanloom.models.modernbert.config import THETA_KEYS, ModernBertConfig
from spanloom.models.modernbert.model import ModernBertModel
from spanloom.models.tensor_files import open_weights

_MODULE_NAMES = {
    "encoder.words": "model.embeddings.tok_embeddings",
    "encoder.norm": "model.embeddings.norm",
    "encoder.layers.{}.attention_norm": "model.layers.{}.attn_norm",
    "encoder.layers.{}.qkv": "model.layers.{}.attn.Wqkv",
    "encoder.layers.{}.o": "model.layers.{}.attn.Wo",
    "encoder.layers.{}.feed_forward_norm": "model.layers.{}.mlp_norm",
    "encoder.layers.{}.wi": "model.layers.{}.mlp.Wi",
    "encoder.layers.{}.wo": "model.layers.{}.mlp.Wo",
    "encoder.final_norm": "model.final_norm",
    "pooler.dense": "head.dense",
    "pooler.norm": "head.norm",
    "heads.masked_lm": "decoder",
    "heads.masked_lm.output": "decoder",
    "heads.classifier.output": "classifier",
}


class ModernBertBuilder(EncoderBuilder[ModernBertConfig]):
    hf_class = "ModernBert"
    module_names = _MODULE_NAMES

    def build(self) -> ModernBertModel:
        return ModernBertModel(self.config)

    def initialize(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Matrices that write to the residual stream start smaller in a deeper model."""
        if len(shape) == 1:
            return super().initialize(name, shape, generator)
        config = self.config
        deviation = config.initializer_range
        if name == "classifier.weight":
            deviation = config.hidden_size**-0.5
        elif name.endswith(("Wo.weight", "head.dense.weight")):
            deviation /= (2 * config.num_hidden_layers) ** 0.5
        cutoff = config.initializer_cutoff_factor
        return nn.init.trunc_normal_(torch.empty(shape), a=-cutoff, b=cutoff, generator=generator).mul_(deviation)

    def stored_config(self, folder: Path, raw: Mapping[str, Any]) -> ModernBertConfig:
        """The masked-LM head has at most a bias of its own. Without one, only the class name shows it."""
        config = super().stored_config(folder, raw)
        if config.decoder_bias:
            masked_lm = "decoder.bias" in open_weights(folder)
        else:
            masked_lm = "ModernBertForMaskedLM" in (raw.get("architectures") or ())
        return config.changed(heads=config.heads.model_copy(update={"masked_lm": masked_lm}))

    def hf_config(self) -> dict[str, Any]:
        """Write both spellings, for transformers 4 and 5."""
        keys = super().hf_config()
        rope = {kind: {"rope_type": "default", "rope_theta": keys[key]} for kind, key in THETA_KEYS.items()}
        return keys | {"layer_types": list(self.config.attention_types), "rope_parameters": rope}
