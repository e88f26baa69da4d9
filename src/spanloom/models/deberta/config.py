"""The config and presets of DeBERTa-v2 and v3, which have one architecture. Their training defaults are BERT's."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from spanloom.models.bert.config import BERT, Activation, BertLikeConfig
from spanloom.models.config import Shape
from spanloom.settings import INTEGER, EmbeddingRows, Positive, Probability, invalid_key
from spanloom.tasks.examples import NEXT_SENTENCE

# The one form of attention that is implemented. transformers turns all three off unless config.json sets them.
ATTENTION_KEYS = {"relative_attention": True, "share_att_key": True, "pos_att_type": ["c2p", "p2c"]}
_DEFAULTS_OF_TRANSFORMERS = {"position_biased_input": True, "position_buckets": 0, "norm_rel_ebd": "none"}
_Distance = Annotated[int, Field(ge=0, le=2**20), INTEGER]


class DebertaConfig(BertLikeConfig):
    model_type: Literal["deberta-v2"] = "deberta-v2"
    vocab_size: EmbeddingRows = 128100
    type_vocab_size: Annotated[int, Field(ge=0, le=2**25), INTEGER] = 0
    layer_norm_eps: Positive = 1e-7
    position_biased_input: bool = False  # whether absolute positions are embedded too
    position_buckets: _Distance = 256  # to each side; with 0, each distance has its own vector
    max_relative_positions: _Distance = 0  # 0: max_position_embeddings
    norm_rel_ebd: Literal["layer_norm", "none"] = "layer_norm"
    conv_kernel_size: Annotated[int, Field(ge=0, le=63), INTEGER] = 0  # Only v2 has a convolution.
    conv_act: Activation | Literal["tanh"] = "tanh"
    pooler_hidden_act: Activation | Literal["tanh"] = "gelu"
    pooler_dropout: Probability = 0.0
    cls_dropout: Probability | None = None  # None: hidden_dropout_prob

    @model_validator(mode="after")
    def _check_kernel_and_buckets(self) -> Self:
        if self.conv_kernel_size and self.conv_kernel_size % 2 == 0:
            raise invalid_key("conv_kernel_size", f"it should be odd, or 0; this is {self.conv_kernel_size}.")
        if self.position_buckets and not 1 <= self.position_buckets // 2 < self.max_distance - 1:
            problem = f"for distances up to {self.max_distance} it is 0, or from 2 to {2 * self.max_distance - 3}."
            raise invalid_key("position_buckets", problem)
        return self

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Self:
        unset = {key: 0 for key in ("position_buckets", "max_relative_positions") if raw.get(key) == -1}
        config = super().from_json({**_DEFAULTS_OF_TRANSFORMERS, **raw, **unset})
        terms = sorted(re.findall(r"\w+", str(raw.get("pos_att_type")).lower()))  # a list, or as in "p2c|c2p"
        implied = {
            "embedding_size": config.hidden_size,
            "pooler_hidden_size": config.hidden_size,
            "attention_head_size": config.hidden_size // config.num_attention_heads,
            "conv_groups": 1,
        }
        found = {**implied, **raw, "pos_att_type": terms}
        for key, supported in (ATTENTION_KEYS | implied).items():
            if found.get(key) != supported:
                raise ValueError(f"a model with {key} = {raw.get(key)!r} is not supported, only {supported!r}.")
        return config

    @property
    def max_distance(self) -> int:
        """The distance that the last bucket reaches."""
        return self.max_relative_positions or self.max_position_embeddings

    @property
    def has_position_embeddings(self) -> bool:
        return self.position_biased_input

    @property
    def shape(self) -> Shape:
        return super().shape._replace(relative_scores=True, convolution_size=self.conv_kernel_size)

    def dropout_fields(self, rate: float) -> dict[str, Any]:
        return super().dropout_fields(rate) | {"pooler_dropout": 0.0, "cls_dropout": None}


DEBERTA = BERT._replace(
    name="DeBERTa-v2/v3",
    config=DebertaConfig,
    presets={"deberta-v3-base": DebertaConfig()},
    builder="spanloom.models.deberta.builder:DebertaBuilder",
    outputs=BERT.outputs - {NEXT_SENTENCE},
    defaults=BERT.defaults._replace(tokenizer="microsoft/deberta-v3-base"),
)
