"""The config, presets and training defaults of BERT and RoBERTa, and the keys that related families share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from spanloom.models.config import EXTRA_KEYS, Architecture, ModelConfig, PhaseDefaults, Shape, TrainingDefaults
from spanloom.settings import (
    AttentionHeads,
    EmbeddingRows,
    Layers,
    Natural,
    Positive,
    Probability,
    Width,
    invalid_key,
)
from spanloom.tasks.examples import MASKED_LM, NEXT_SENTENCE
from spanloom.tasks.outputs.table import ENCODER_OUTPUTS
from spanloom.tokenization.tokenizer import BOS_EOS, WORDPIECE, Tokenizer

Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"]


class BertLikeConfig(ModelConfig):
    """The keys of every family that has BERT's post-norm layers."""

    layer_keys: ClassVar[tuple[str, ...]] = ("num_hidden_layers",)
    # Keys of config.json for which only one value is implemented.
    only_supported: ClassVar[Mapping[str, Any]] = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
    }

    vocab_size: EmbeddingRows = 30522
    hidden_size: Width = 768
    num_hidden_layers: Layers = 12
    num_attention_heads: AttentionHeads = 12
    intermediate_size: Width = 3072
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: Probability = 0.1
    attention_probs_dropout_prob: Probability = 0.1
    max_position_embeddings: EmbeddingRows = 512
    type_vocab_size: EmbeddingRows = 2
    initializer_range: Positive = 0.02
    layer_norm_eps: Positive = 1e-12
    pad_token_id: Natural = 0
    # Whether a pair's second text has type 1. Release 0.1.0 stored no such key, and trained so with every tokenizer.
    token_types: bool = Field(True, exclude=True)

    @model_validator(mode="after")
    def _check_head_count(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            problem = f"{self.num_attention_heads} does not divide hidden_size, {self.hidden_size}."
            raise invalid_key("num_attention_heads", problem)
        return self

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Self:
        for key, supported in cls.only_supported.items():
            if (raw.get(key) or supported) != supported:
                raise ValueError(f"a model with {key} = {raw[key]!r} is not supported.")
        return super().from_json(raw).changed(token_types=raw.get(EXTRA_KEYS, {}).get("token_types", True))

    def with_token_types_of(self, tokenizer: Tokenizer) -> Self:
        return self.changed(token_types=tokenizer.spec.token_types and self.type_vocab_size > 1)

    def takes_token_types(self, tokenizer: Tokenizer) -> bool:
        return self.token_types and (self.second_type > 0 or tokenizer.spec.token_types)

    @property
    def second_type(self) -> int:
        """The token type of a pair's second text. A model with one type, as RoBERTa is, uses it for both texts."""
        return int(self.token_types and self.type_vocab_size > 1)

    @property
    def first_position(self) -> int:
        """The row of the position embeddings that a text's first token gets."""
        return 0

    @property
    def has_position_embeddings(self) -> bool:
        return True

    @property
    def projected_from(self) -> int | None:
        """The width of the embeddings, if a linear layer maps them to `hidden_size`."""
        return None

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
            longest_input=self.max_position_embeddings - self.first_position if self.has_position_embeddings else None,
            embedding_width=self.projected_from,
        )

    def dropout_fields(self, rate: float) -> dict[str, Any]:
        return {"hidden_dropout_prob": rate, "attention_probs_dropout_prob": rate}


class BertConfig(BertLikeConfig):
    model_type: Literal["bert", "roberta", "xlm-roberta", "camembert"] = "bert"
    classifier_dropout: Probability | None = None  # None: hidden_dropout_prob
    classifier_pooling: Literal["cls", "mean"] = "cls"  # transformers' BERT has no such key: see mean_pooling.py.
    has_averaging_layer: bool = Field(False, exclude=True)  # as the export of a model with mean pooling has

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Self:
        extra_keys = raw.get(EXTRA_KEYS, {})
        keys = dict(raw) | {"classifier_pooling": extra_keys.get("classifier_pooling")}
        if keys.get("pad_token_id") is None:
            keys["pad_token_id"] = 0 if raw.get("model_type", "bert") == "bert" else 1
        if "model_type" not in raw and "architectures" not in raw and raw.get("hidden_act") in (None, "gelu"):
            keys["hidden_act"] = "gelu_new"  # In Google's original code, "gelu" is the tanh approximation.
        return super().from_json(keys).changed(has_averaging_layer=extra_keys.get("has_averaging_layer", False))

    @property
    def heads_warning(self) -> str:
        if not self.has_averaging_layer or (self.heads.classifies_texts and not self.heads.masked_lm):
            return ""
        return "This export's last layer averages a text's tokens, which suits no head for tokens. Start from its run."

    @property
    def is_roberta(self) -> bool:
        return self.model_type != "bert"

    @property
    def first_position(self) -> int:
        """RoBERTa's positions start after its padding id."""
        return self.pad_token_id + 1 if self.is_roberta else 0

    @property
    def shape(self) -> Shape:
        return super().shape._replace(mean_pooling=self.classifier_pooling == "mean" and self.heads.classifies_texts)

    def dropout_fields(self, rate: float) -> dict[str, Any]:
        return super().dropout_fields(rate) | {"classifier_dropout": None}


def _preset(layers: int, width: int) -> BertConfig:
    return BertConfig(
        num_hidden_layers=layers, hidden_size=width, num_attention_heads=width // 64, intermediate_size=4 * width
    )


# Google's settings. Small encoders take far higher rates than bert-base does, hence the tolerance.
_FINE_TUNING = PhaseDefaults("adamw", "linear", 3e-5, 3e-5, warmup=0.1, clip_norm=1.0, rate_tolerance=20)
_PRETRAINING = _FINE_TUNING._replace(
    optimizer="bert_adam", schedule="bert", adam_rate=1e-4, adafactor_rate=1e-4, max_warmup=10_000
)

BERT = Architecture(
    name="BERT",
    config=BertConfig,
    presets={  # The four small ones are those of Turc et al. (2019).
        "bert-tiny": _preset(2, 128),
        "bert-mini": _preset(4, 256),
        "bert-small": _preset(4, 512),
        "bert-medium": _preset(8, 512),
        "bert-base": _preset(12, 768),
        "bert-large": _preset(24, 1024),
    },
    builder="spanloom.models.bert.builder:BertBuilder",
    tokenizers=(WORDPIECE, BOS_EOS),
    outputs=ENCODER_OUTPUTS | {MASKED_LM, NEXT_SENTENCE},
    defaults=TrainingDefaults("google-bert/bert-base-uncased", _FINE_TUNING, _PRETRAINING),
)
ROBERTA = BERT._replace(name="RoBERTa", presets={}, outputs=BERT.outputs - {NEXT_SENTENCE})
