"""The config and preset of ELECTRA. Its training defaults are BERT's."""

from typing import Any, Literal

from spanloom.models.bert.config import BERT, BertLikeConfig
from spanloom.settings import AttentionHeads, Probability, Width
from spanloom.tasks.examples import NEXT_SENTENCE


class ElectraConfig(BertLikeConfig):
    model_type: Literal["electra"] = "electra"
    embedding_size: Width = 128
    hidden_size: Width = 256
    num_attention_heads: AttentionHeads = 4
    intermediate_size: Width = 1024
    classifier_dropout: Probability | None = None  # None: hidden_dropout_prob

    @property
    def projected_from(self) -> int | None:
        return None if self.embedding_size == self.hidden_size else self.embedding_size

    def dropout_fields(self, rate: float) -> dict[str, Any]:
        return super().dropout_fields(rate) | {"classifier_dropout": None}


ELECTRA = BERT._replace(
    name="ELECTRA",
    config=ElectraConfig,
    presets={"electra-small": ElectraConfig()},
    builder="spanloom.models.electra.builder:ElectraBuilder",
    outputs=BERT.outputs - {NEXT_SENTENCE},
)
