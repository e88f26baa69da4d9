"""The config and preset of MPNet. Its training defaults are BERT's."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from spanloom.models.bert.config import BERT, BertLikeConfig
from spanloom.settings import EmbeddingRows, Natural, Positive
from spanloom.tasks.examples import NEXT_SENTENCE
from spanloom.tokenization.tokenizer import BOS_EOS, BOS_EOS_WORDPIECE, Tokenizer

# transformers uses these two values whatever the config says.
BUCKETS = 32
_PAD_ID = 1


class MPNetConfig(BertLikeConfig):
    only_supported: ClassVar[Mapping[str, Any]] = {"relative_attention_num_buckets": BUCKETS}

    model_type: Literal["mpnet"] = "mpnet"
    vocab_size: EmbeddingRows = 30527
    max_position_embeddings: EmbeddingRows = 514
    layer_norm_eps: Positive = 1e-5
    pad_token_id: Natural = _PAD_ID
    type_vocab_size: Literal[0] = Field(0, exclude=True)

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Self:
        return super().from_json({"max_position_embeddings": 512, "layer_norm_eps": 1e-12, **raw})

    @property
    def first_position(self) -> int:
        return _PAD_ID + 1

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        super().check_tokenizer(tokenizer)
        if tokenizer.pad_id != _PAD_ID:
            raise ValueError(f"MPNet pads with id {_PAD_ID}, and this tokenizer with id {tokenizer.pad_id}.")


MPNET = BERT._replace(
    name="MPNet",
    config=MPNetConfig,
    presets={"mpnet-base": MPNetConfig()},
    builder="spanloom.models.mpnet.builder:MPNetBuilder",
    tokenizers=(BOS_EOS_WORDPIECE, BOS_EOS),
    outputs=BERT.outputs - {NEXT_SENTENCE},
    defaults=BERT.defaults._replace(tokenizer="sentence-transformers/all-mpnet-base-v2"),
)
