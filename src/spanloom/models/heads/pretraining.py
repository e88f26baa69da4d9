"""The heads that pre-train an encoder (Devlin et al., 2019)."""

from collections.abc import Callable

from torch import Tensor

from spanloom.models.heads.base import ClassifierHead, Head, HeadSettings
from spanloom.models.layers import LayerNorm, Linear, parameter
from spanloom.tasks.examples import MASKED_LM, NEXT_SENTENCE


class MaskedLmHead(Head):
    """Predicts masked tokens. Its output matrix is tied to the word embeddings, which `embeddings` returns."""

    name = MASKED_LM

    def __init__(self, settings: HeadSettings, embeddings: Callable[[], Tensor]) -> None:
        super().__init__()
        vocabulary, embedding_width = embeddings().shape
        self.dense = Linear(settings.width, embedding_width)
        self.norm = LayerNorm(embedding_width, settings.norm_epsilon)
        self.bias = parameter(vocabulary)
        self.activation = settings.activation
        self.embeddings = embeddings

    def transform(self, states: Tensor, key: Tensor | None) -> Tensor:
        return self.norm(self.activation(self.dense(states)))

    def output_layer(self) -> tuple[Tensor, Tensor]:
        return self.embeddings(), self.bias


class NextSentenceHead(ClassifierHead):
    """Predicts whether the second text of a pair is from another document. It has no dropout."""

    name = NEXT_SENTENCE

    def __init__(self, settings: HeadSettings) -> None:
        super().__init__(settings._replace(pooled_dropout=0.0), outputs=2)
