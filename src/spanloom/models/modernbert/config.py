"""The config, presets and training defaults of ModernBERT."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from spanloom.models.bert.config import Activation
from spanloom.models.config import Architecture, ModelConfig, PhaseDefaults, Shape, TrainingDefaults
from spanloom.settings import (
    INTEGER,
    AttentionHeads,
    EmbeddingRows,
    Layers,
    Positive,
    Probability,
    Width,
    invalid_key,
)
from spanloom.tasks.examples import MASKED_LM
from spanloom.tasks.outputs.table import ENCODER_OUTPUTS
from spanloom.tokenization.tokenizer import BOS_EOS, GEMMA, WORDPIECE, Tokenizer

LayerType = Literal["full_attention", "sliding_attention"]
GLOBAL: LayerType = "full_attention"
LOCAL: LayerType = "sliding_attention"
THETA_KEYS = {GLOBAL: "global_rope_theta", LOCAL: "local_rope_theta"}
_Theta = Annotated[Positive, Field(le=10**11)]
_TokenId = Annotated[int, Field(ge=0, le=2**25), INTEGER]


class ModernBertConfig(ModelConfig):
    """The fields have the spelling of transformers 4. `from_json` also reads that of version 5."""

    layer_keys = ("num_hidden_layers",)

    model_type: Literal["modernbert"] = "modernbert"
    vocab_size: EmbeddingRows = 50368
    hidden_size: Width = 768
    num_hidden_layers: Layers = 22
    num_attention_heads: AttentionHeads = 12
    intermediate_size: Width = 1152
    hidden_activation: Activation = "gelu"
    max_position_embeddings: EmbeddingRows = 8192
    global_attn_every_n_layers: Layers = 3
    layer_types: tuple[LayerType, ...] | None = None  # only for an order that the key above can't express
    local_attention: EmbeddingRows = 128  # A local layer sees half of this many tokens to either side.
    global_rope_theta: _Theta = 160_000.0
    local_rope_theta: _Theta = 10_000.0
    norm_eps: Annotated[Positive, Field(le=1)] = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    classifier_bias: bool = False  # of the dense layer that all heads share
    decoder_bias: bool = True
    classifier_activation: Activation = "gelu"
    classifier_pooling: Literal["cls", "mean"] = "mean"
    embedding_dropout: Probability = 0.0
    attention_dropout: Probability = 0.0
    mlp_dropout: Probability = 0.0
    classifier_dropout: Probability = 0.0
    initializer_range: Positive = 0.02
    initializer_cutoff_factor: Annotated[Positive, Field(le=100)] = 2.0
    # No weight depends on these ids, but other tools read them from an export.
    pad_token_id: _TokenId = 50283
    bos_token_id: _TokenId = 50281
    eos_token_id: _TokenId = 50282
    cls_token_id: _TokenId = 50281
    sep_token_id: _TokenId = 50282

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.hidden_size % (2 * self.num_attention_heads):
            problem = f"{self.num_attention_heads} does not divide hidden_size, {self.hidden_size},"
            raise invalid_key("num_attention_heads", f"{problem} into the even widths that rotary positions need.")
        if self.layer_types is not None and len(self.layer_types) < self.num_hidden_layers:
            problem = f"this lists {len(self.layer_types)} layers, and num_hidden_layers is {self.num_hidden_layers}."
            raise invalid_key("layer_types", problem)
        return self

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Self:
        if raw.get("is_causal") or raw.get("causal_mask"):
            raise ValueError("a model with causal attention is not supported.")
        keys = {"classifier_pooling": "cls"} | dict(raw)  # That is the default of transformers.
        if "local_rope_theta" in raw and raw["local_rope_theta"] is None:
            keys["local_rope_theta"] = raw.get("global_rope_theta") or cls.model_fields["global_rope_theta"].default
        for layer_type, key in THETA_KEYS.items():
            rope = _section(_section(raw, "rope_parameters"), layer_type) | _section(raw, "rope_scaling")
            if (rope_type := rope.get("rope_type", rope.get("type", "default"))) != "default":
                raise ValueError(f"a model with rope_type = {rope_type!r} is not supported.")
            keys[key] = rope.get("rope_theta", keys.get(key))
        config = super().from_json(keys)
        # Layers that repeat are kept as their period, so that a recipe can change their number.
        for period in (config.global_attn_every_n_layers, *range(1, config.num_hidden_layers + 1)):
            periodic = config.changed(global_attn_every_n_layers=period, layer_types=None)
            if periodic.attention_types == config.attention_types:
                return periodic
        return config

    def for_tokenizer(self, tokenizer: Tokenizer, keys: dict[str, Any]) -> Self:
        starts = dict.fromkeys(("bos_token_id", "cls_token_id"), tokenizer.start_id)
        ends = dict.fromkeys(("eos_token_id", "sep_token_id"), tokenizer.end_id)
        # A tokenizer that can't start a text is refused later, with advice.
        return super().for_tokenizer(tokenizer, keys | starts | ends if tokenizer.start_id >= 0 else keys)

    @property
    def attention_types(self) -> tuple[LayerType, ...]:
        """The type of each layer."""
        if self.layer_types is not None:
            return self.layer_types[: self.num_hidden_layers]
        return tuple(LOCAL if i % self.global_attn_every_n_layers else GLOBAL for i in range(self.num_hidden_layers))

    @property
    def window(self) -> int:
        return self.local_attention // 2

    @property
    def shape(self) -> Shape:
        return Shape(
            width=self.hidden_size,
            heads=self.num_attention_heads,
            attention_width=self.hidden_size,
            feed_forward=self.intermediate_size,
            encoder_layers=self.num_hidden_layers,
            decoder_layers=0,
            vocabulary=self.vocab_size,
            longest_input=self.max_position_embeddings,
            gated=True,
            local_layers=self.attention_types.count(LOCAL),
            window=self.window,
            fused_attention=not self.attention_dropout,
            mean_pooling=self.heads.classifies_texts and self.classifier_pooling == "mean",
        )

    def dropout_fields(self, rate: float) -> dict[str, Any]:
        return dict.fromkeys(("embedding_dropout", "attention_dropout", "mlp_dropout", "classifier_dropout"), rate)


def _section(raw: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = raw.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key} must be a mapping, and is {section!r}.")
    return section


def _preset(layers: int, width: int, feed_forward: int) -> ModernBertConfig:
    return ModernBertConfig(
        num_hidden_layers=layers, hidden_size=width, num_attention_heads=width // 64, intermediate_size=feed_forward
    )


_FINE_TUNING = PhaseDefaults(
    optimizer="adamw",
    schedule="linear",
    adam_rate=5e-5,
    adafactor_rate=5e-5,
    warmup=0.1,
    clip_norm=1.0,
    dropout=0.0,
    rate_tolerance=20,
    task_keys={"input_length": 8192},
)
_PRETRAINING = _FINE_TUNING._replace(
    schedule="wsd",
    adam_rate=5e-4,
    adafactor_rate=5e-4,
    max_warmup=10_000,
    task_keys={"input_length": 1024, "masked_lm_prob": 0.3},
)
# A model of this size leaves the masked-LM plateau far sooner if its local layers see only the nearest tokens, its
# weights start larger, and it trains with Muon. See docs/small-models.md.
_TINY = _preset(4, 128, 192).changed(num_attention_heads=4, local_attention=4, initializer_range=0.08)
_TINY_PRETRAINING = _PRETRAINING._replace(optimizer="muon", adam_rate=3e-3)

MODERNBERT = Architecture(
    name="ModernBERT",
    config=ModernBertConfig,
    presets={  # In each, the first and the last layer are global.
        "modernbert-tiny": _TINY,
        "modernbert-mini": _preset(7, 256, 384),
        "modernbert-small": _preset(10, 384, 576),
        "modernbert-medium": _preset(19, 512, 768),
        "modernbert-base": _preset(22, 768, 1152),
        "modernbert-large": _preset(28, 1024, 2624),
    },
    builder="spanloom.models.modernbert.builder:ModernBertBuilder",
    tokenizers=(WORDPIECE, GEMMA, BOS_EOS),  # Its own byte-level tokenizer has WordPiece's special tokens.
    outputs=ENCODER_OUTPUTS | {MASKED_LM},
    defaults=TrainingDefaults("answerdotai/ModernBERT-base", _FINE_TUNING, _PRETRAINING),
    pretraining_by_preset={"modernbert-tiny": _TINY_PRETRAINING},
)
