"""The settings of pre-training tasks, whose examples are drawn from a corpus. recipe/keys.yaml describes each key."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from spanloom.corpus.folder import Corpus
from spanloom.settings import Count, Guarded, Natural, Positive, Settings, invalid_key
from spanloom.storage.copies import local_copy
from spanloom.storage.stores import is_url
from spanloom.tasks.fold_settings import DataFraction
from spanloom.tasks.prompt import AFTER_READING, Length
from spanloom.tasks.settings import DATA_PATH
from spanloom.tasks.spans import SpanCorruption

Density = Annotated[float, Field(ge=0.001, le=0.9)]


class _CorpusSettings(Settings):
    corpus: Annotated[str, DATA_PATH]
    fraction: Annotated[DataFraction, AFTER_READING] = "1"  # the share of the training documents to use
    split_seed: Guarded[Natural] = 0

    @model_validator(mode="before")
    @classmethod
    def _check_corpus_and_objective(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("corpus") is None:
            raise invalid_key("corpus", "name the folder that `spanloom corpus` made, here or in an override.")
        if isinstance(values, dict) and values.get("objective") not in (None, "span_corruption", "masked_lm"):
            raise invalid_key("objective", "write span_corruption for an encoder-decoder, or masked_lm for an encoder.")
        return values

    def open(self) -> Corpus:
        folder = local_copy(self.corpus) if is_url(self.corpus) else Path(self.corpus)
        return Corpus(folder, Fraction(self.fraction), self.split_seed)

    @property
    def available_splits(self) -> list[str]:
        return ["train", "validation"]


class SpanCorruptionSettings(_CorpusSettings):
    """The pre-training task of an encoder-decoder, which generates the spans that were removed from its input."""

    objective: Guarded[Literal["span_corruption"]] = "span_corruption"
    input_length: Annotated[Length, Field(ge=4), AFTER_READING] = 512
    target_length: Annotated[Length | None, AFTER_READING] = None  # None: derived from the input length and the noise
    documents: Guarded[Literal["joined", "apart"]] = "joined"
    noise_density: Guarded[Density] = 0.15
    mean_span_length: Guarded[Annotated[Positive, Field(ge=1)]] = 3.0

    @property
    def spans(self) -> SpanCorruption:
        return SpanCorruption(self.noise_density, self.mean_span_length)

    @property
    def named_metrics(self) -> dict[str, str]:
        return {name: name for name in ("loss", "perplexity", "token_accuracy")}


class MaskedLmSettings(_CorpusSettings):
    """The pre-training task of an encoder, which predicts masked tokens, and optionally the next sentence."""

    objective: Guarded[Literal["masked_lm"]] = "masked_lm"
    input_length: Annotated[Length, Field(ge=8), AFTER_READING] = 128
    documents: Guarded[Literal["joined", "apart"]] = "apart"
    next_sentence: Guarded[bool | None] = None  # None: on if the model and `documents` allow it
    whole_word: Guarded[bool] = True
    masked_lm_prob: Guarded[Density] = 0.15
    max_predictions: Guarded[Count | None] = None
    short_seq_prob: Guarded[Annotated[float, Field(ge=0, le=1)]] = 0.1

    @model_validator(mode="after")
    def _check_next_sentence(self) -> Self:
        if self.next_sentence and self.documents == "joined":
            raise invalid_key("documents", "next-sentence prediction needs them `apart`.")
        return self

    @property
    def named_metrics(self) -> dict[str, str]:
        heads = ["masked_lm", "next_sentence"] if self.next_sentence else ["masked_lm"]
        return {f"{head}_{name}": f"{head}_{name}" for head in heads for name in ("loss", "accuracy")}


CorpusSettings = SpanCorruptionSettings | MaskedLmSettings
