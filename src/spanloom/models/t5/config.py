"""The config, presets and training defaults of T5. ByT5 and CodeT5 differ from it only in their tokenizers."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import model_validator

from spanloom.models.config import Architecture, ModelConfig, PhaseDefaults, Shape, TrainingDefaults
from spanloom.settings import (
    AttentionHeads,
    Count,
    EmbeddingRows,
    Layers,
    Natural,
    Positive,
    Probability,
    Width,
    invalid_key,
)
from spanloom.tasks.examples import TEXT
from spanloom.tokenization.tokenizer import BYTES, UNIGRAM, WRAPPED_BPE, Tokenizer

# The model_type of a T5 with LayerNorm. As `t5`, transformers would load the weights and compute something else.
LAYER_NORM_MODEL_TYPE = "spanloom-t5-layer-norm"


class T5Config(ModelConfig):
    layer_keys = ("num_layers", "num_decoder_layers")

    model_type: Literal["t5", "mt5", "umt5"] = "t5"
    vocab_size: EmbeddingRows = 32128
    d_model: Width = 512
    d_kv: Width = 64
    d_ff: Width = 2048
    num_heads: AttentionHeads = 8
    num_layers: Layers = 6
    num_decoder_layers: Layers | None = None  # None: num_layers
    relative_attention_num_buckets: EmbeddingRows = 32
    relative_attention_max_distance: Count = 128
    feed_forward_proj: Literal["relu", "gelu", "silu", "gated-relu", "gated-gelu", "gated-silu"] = "relu"
    norm: Literal["rms", "layer"] = "rms"  # Not a key of transformers, whose T5 always has RMS norms.
    layer_norm_epsilon: Positive = 1e-6
    dropout_rate: Probability = 0.1
    initializer_factor: Positive = 1.0
    # These two are independent, although T5 1.0 has both and its successors have neither.
    tie_word_embeddings: bool = True  # the output layer is the embedding
    scale_decoder_outputs: bool = True  # the decoder's output is divided by sqrt(d_model)
    pad_token_id: Natural = 0
    eos_token_id: Natural = 1
    decoder_start_token_id: Natural = 0

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Self:
        keys = dict(raw)
        if raw["model_type"] == LAYER_NORM_MODEL_TYPE:
            keys |= {"model_type": "t5", "norm": "layer"}
        if raw.get("scale_decoder_outputs") is None:  # Only transformers 5 writes this key. No mT5 is scaled.
            is_tied = raw.get("tie_word_embeddings") is not False
            keys["scale_decoder_outputs"] = is_tied and raw["model_type"] in ("t5", "umt5")
        return super().from_json(keys)

    @model_validator(mode="after")
    def _check_norm(self) -> Self:
        if self.norm == "layer" and self.has_bias_per_layer:
            raise invalid_key("norm", "UMT5 takes only `rms`.")
        return self

    @property
    def has_bias_per_layer(self) -> bool:
        """Whether each self-attention layer has its own relative bias. Otherwise a stack's layers share one."""
        return self.model_type == "umt5"

    @property
    def shape(self) -> Shape:
        return Shape(
            width=self.d_model,
            heads=self.num_heads,
            attention_width=self.num_heads * self.d_kv,
            feed_forward=self.d_ff,
            encoder_layers=self.num_layers,
            decoder_layers=self.num_decoder_layers or self.num_layers,
            vocabulary=self.vocab_size,
            gated=self.feed_forward_proj.startswith("gated-"),
            feed_forward_dropout=True,
        )

    def dropout_fields(self, rate: float) -> dict[str, Any]:
        return {"dropout_rate": rate}

    def for_tokenizer(self, tokenizer: Tokenizer, keys: dict[str, Any]) -> Self:
        defaults = {"vocab_size": tokenizer.padded_size, "eos_token_id": tokenizer.end_id}
        defaults |= {"pad_token_id": tokenizer.pad_id, "decoder_start_token_id": tokenizer.pad_id}
        if "tie_word_embeddings" in keys:  # A fresh tied model needs the scale, and an untied one must not have it.
            defaults["scale_decoder_outputs"] = keys["tie_word_embeddings"]
        return self.changed(**defaults | keys)

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        super().check_tokenizer(tokenizer)
        if tokenizer.end_id != self.eos_token_id:
            raise ValueError(
                f"the tokenizer ends a text with id {tokenizer.end_id}, but the model with {self.eos_token_id}. "
                "Use the tokenizer that the model was trained with."
            )
        for key in ("decoder_start_token_id", "pad_token_id"):
            if getattr(self, key) >= self.vocab_size:
                raise ValueError(f"{key} is past the end of the vocabulary.")

    @property
    def export_warning(self) -> str:
        if self.norm == "rms":
            return ""
        return (
            "This model has LayerNorm, which the T5 of transformers can't represent. Only Spanloom loads its export: "
            "T5ForConditionalGeneration would drop the norms' biases, and compute something else."
        )


def _preset(d_model: int, d_ff: int, d_kv: int, heads: int, layers: int, **keys: Any) -> T5Config:
    return T5Config(d_model=d_model, d_ff=d_ff, d_kv=d_kv, num_heads=heads, num_layers=layers, **keys)


_V1_1 = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "scale_decoder_outputs": False}
_FINE_TUNING = PhaseDefaults("adafactor", "constant", adam_rate=3e-4, adafactor_rate=1e-3)
_PRETRAINING = _FINE_TUNING._replace(
    schedule="inverse_sqrt", warmup=10_000, dropout=0.0, scale_parameter=True, unstable_rate=2e-3
)

T5 = Architecture(
    name="T5",
    config=T5Config,
    presets={
        "t5-small": _preset(512, 2048, 64, 8, 6),
        "t5-base": _preset(768, 3072, 64, 12, 12),
        "t5-large": _preset(1024, 4096, 64, 16, 24),
        "t5-3b": _preset(1024, 16384, 128, 32, 24),
        "t5-11b": _preset(1024, 65536, 128, 128, 24),
        "t5-1.1-small": _preset(512, 1024, 64, 6, 8, **_V1_1),
        "t5-1.1-base": _preset(768, 2048, 64, 12, 12, **_V1_1),
        "t5-1.1-large": _preset(1024, 2816, 64, 16, 24, **_V1_1),
        "t5-1.1-xl": _preset(2048, 5120, 64, 32, 24, **_V1_1),
        "t5-1.1-xxl": _preset(4096, 10240, 64, 64, 24, **_V1_1),
    },
    builder="spanloom.models.t5.builder:T5Builder",
    tokenizers=(UNIGRAM, BYTES, WRAPPED_BPE),
    outputs=frozenset({TEXT}),
    defaults=TrainingDefaults("google-t5/t5-small", _FINE_TUNING, _PRETRAINING),
)
