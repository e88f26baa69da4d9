"""The keys of a task whose examples are drawn from a corpus."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from spanloom.corpus.folder import Corpus
from spanloom.settings import Count, Natural, Positive, Settings, invalid_key
from spanloom.storage.copies import local_copy
from spanloom.storage.stores import is_url
from spanloom.tasks.settings import Length
from spanloom.tasks.spans import SpanCorruption

Density = Annotated[float, Field(ge=0.001, le=0.9)]


class _CorpusSettings(Settings):
    corpus: str
    fraction: str = "1"  # of the training documents, in lowest terms
    split_seed: Natural = 0

    @model_validator(mode="before")
    @classmethod
    def _names_its_corpus(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("corpus") is None:
            raise invalid_key("corpus", "name the folder that `spanloom corpus` made, here or as this key's override.")
        if isinstance(given, dict) and given.get("objective") not in (None, "span_corruption", "masked_lm"):
            raise invalid_key("objective", "write span_corruption, for T5, or masked_lm, for BERT.")
        return given

    @field_validator("fraction")
    @classmethod
    def _in_lowest_terms(cls, text: str) -> str:
        try:
            above, _, below = text.removesuffix("%").partition("/")
            share = Fraction(str(float(above))) / Fraction(str(float(below or 1))) / (100 if text.endswith("%") else 1)
        except (ValueError, ZeroDivisionError):
            share = Fraction(0)
        if not 0 < share <= 1:
            raise ValueError(f"write a share above 0 and up to 1, as in 1/8, 0.125 or 12.5%; this is {text!r}.")
        return str(share)

    def open(self) -> Corpus:
        return Corpus(
            local_copy(self.corpus) if is_url(self.corpus) else Path(self.corpus),
            Fraction(self.fraction),
            self.split_seed,
        )

    @property
    def available_splits(self) -> list[str]:
        return ["train", "validation"]


class SpanCorruptionSettings(_CorpusSettings):
    objective: Literal["span_corruption"] = "span_corruption"
    input_length: Annotated[Length, Field(ge=4)] = 512
    target_length: Length | None = None  # None: what the other lengths need
    documents: Literal["joined", "apart"] = "joined"
    noise_density: Density = 0.15
    mean_span_length: Annotated[Positive, Field(ge=1)] = 3.0

    @property
    def spans(self) -> SpanCorruption:
        return SpanCorruption(self.noise_density, self.mean_span_length)

    @property
    def named_metrics(self) -> dict[str, str]:
        return {name: name for name in ("loss", "perplexity", "token_accuracy")}


class MaskedLmSettings(_CorpusSettings):
    objective: Literal["masked_lm"] = "masked_lm"
    input_length: Annotated[Length, Field(ge=8)] = 128
    documents: Literal["joined", "apart"] = "apart"
    next_sentence: bool | None = None  # None: if the model and `documents` allow it
    whole_word: bool = True
    masked_lm_prob: Density = 0.15
    max_predictions: Count | None = None
    short_seq_prob: Annotated[float, Field(ge=0, le=1)] = 0.1

    @model_validator(mode="after")
    def _pairs_need_documents(self) -> Self:
        if self.next_sentence and self.documents == "joined":
            raise invalid_key("documents", "next-sentence prediction needs them `apart`.")
        return self

    @property
    def named_metrics(self) -> dict[str, str]:
        heads = ["masked_lm", *["next_sentence"] * bool(self.next_sentence)]
        return {f"{head}_{name}": f"{head}_{name}" for head in heads for name in ("loss", "accuracy")}


CorpusSettings = SpanCorruptionSettings | MaskedLmSettings
