"""Builds T5, initializes it as t5x does, and maps it to Hugging Face's files."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from spanloom.errors import InputError
from spanloom.models.builder import ModelBuilder
from spanloom.models.t5.config import LAYER_NORM_MODEL_TYPE, T5Config
from spanloom.models.t5.model import T5
from spanloom.models.tensor_files import LazyTensors, matching_tensors, open_weights

EMBEDDING = "shared.weight"
LM_HEAD = "lm_head.weight"
_EMBEDDING_ALIASES = (EMBEDDING, "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", LM_HEAD)
# T5 1.0's files hold this table, which no version of the model has ever read.
_UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
_TRUNCATED_STD = 0.87962566103423978  # the standard deviation of a unit normal truncated at ±2


class T5Builder(ModelBuilder[T5Config]):
    vocabulary_tensors: ClassVar[Mapping[str, str]] = {EMBEDDING: "embedding", LM_HEAD: "output"}
    float_linears = ("feed_forward.wo",)  # A few of its inputs are huge. transformers keeps it in fp32 too.
    ctranslate2_spec = "spanloom.models.t5.ctranslate2:spec"

    def build(self) -> T5:
        return T5(self.config)

    def tensor_name(self, name: str) -> str:
        match name.split("."):
            case ["embedding", _]:
                return EMBEDDING
            case ["heads", *_]:
                return LM_HEAD
            case [stack, "norm", role]:
                return f"{stack}.final_layer_norm.{role}"
            case [stack, "bias", _]:
                return f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
            case [stack, "blocks", index, "bias", _]:
                return f"{stack}.block.{index}.layer.0.SelfAttention.relative_attention_bias.weight"
        stack, _, index, sublayer, module, role = name.split(".")
        layer, hf_sublayer = {
            "self_attention": (0, "SelfAttention"),
            "cross_attention": (1, "EncDecAttention"),
            "feed_forward": (2 if stack == "decoder" else 1, "DenseReluDense"),
        }[sublayer]
        if self.config.shape.gated:
            module = {"wi": "wi_0", "wi_linear": "wi_1"}.get(module, module)
        hf_module = "layer_norm" if module == "norm" else f"{hf_sublayer}.{module}"
        return f"{stack}.block.{index}.layer.{layer}.{hf_module}.{role}"

    def initialize(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        values = torch.empty(shape)
        fan_in = shape[-1]
        if "layer_norm" in name:
            values.fill_(name.endswith("weight"))
        elif name == EMBEDDING:
            values.normal_(generator=generator)
        elif "relative_attention_bias" in name:
            bound = math.sqrt(6 / sum(shape))
            values.uniform_(-bound, bound, generator=generator)
        elif re.search(r"Attention\.[qkvo]\.", name):
            # The queries carry the 1/sqrt(d_kv) that T5's attention leaves out.
            values.normal_(0, (fan_in * self.config.d_kv if ".q." in name else fan_in) ** -0.5, generator=generator)
        else:
            nn.init.trunc_normal_(values, generator=generator).mul_(fan_in**-0.5 / _TRUNCATED_STD)
        return values * self.config.initializer_factor

    def stored_config(self, folder: Path, raw: Mapping[str, Any]) -> T5Config:
        """The tensors decide the tie, since transformers 5 writes `tie_word_embeddings: true` for every model."""
        tensors = open_weights(folder)
        embedding = _embedding_name(tensors, folder)
        if LM_HEAD in tensors and embedding != LM_HEAD:
            return self.config.changed(tie_word_embeddings=torch.equal(tensors[LM_HEAD](), tensors[embedding]()))
        if not self.config.tie_word_embeddings:
            path = folder / "config.json"
            raise InputError(f"{path} says that the output layer is a tensor of its own, but the weights lack it.")
        return self.config

    def stored_tensors(self, folder: Path, seed: int) -> LazyTensors:
        expected = self.named_tensors(self.build())
        tensors = open_weights(folder)
        embedding = tensors[EMBEDDING] = tensors[_embedding_name(tensors, folder)]
        for alias in _EMBEDDING_ALIASES[1:]:
            if alias not in expected and alias in tensors and not torch.equal(tensors.pop(alias)(), embedding()):
                raise InputError(f"{folder}: {alias} differs from {EMBEDDING}, so the two can't be one tensor.")
        if LM_HEAD in expected:
            tensors.setdefault(LM_HEAD, embedding)  # If a recipe unties the output layer, it starts as a copy.
        tensors.pop(_UNUSED, None)
        return matching_tensors(expected, tensors, folder)

    def hf_config(self) -> dict[str, Any]:
        config = self.config
        hf_class = f"{config.model_type.upper()}ForConditionalGeneration"
        keys = {"architectures": [hf_class], "is_encoder_decoder": True, "dtype": "float32"}
        keys |= config.model_dump(exclude={"norm"}) | {"num_decoder_layers": config.shape.decoder_layers}
        return keys | {"model_type": LAYER_NORM_MODEL_TYPE, "architectures": []} if config.norm == "layer" else keys

    def graph_config(self) -> dict[str, Any]:
        """The norms are in the graph, so a model with LayerNorm can go by the name of any T5."""
        return T5Builder(self.config.changed(norm="rms")).hf_config()

    def for_export(self, tensors: LazyTensors) -> tuple[T5Config, LazyTensors]:
        """transformers reads one flag for the tie and the scale. Unless both hold, the head absorbs the scale."""
        config = self.config
        if config.tie_word_embeddings and config.scale_decoder_outputs and config.model_type == "t5":
            return config, tensors
        read_head = tensors.get(LM_HEAD) or tensors[EMBEDDING]
        scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1
        untied = config.changed(tie_word_embeddings=False, scale_decoder_outputs=False)
        return untied, tensors | {LM_HEAD: lambda: read_head() * scale}


def _embedding_name(tensors: LazyTensors, folder: Path) -> str:
    for alias in _EMBEDDING_ALIASES:
        if alias in tensors:
            return alias
    raise InputError(f"{folder}: the weights lack tensor {EMBEDDING}.")
