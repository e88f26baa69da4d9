"""What a model family declares about itself. Nothing here imports torch."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import Field

from spanloom.errors import InputError
from spanloom.models.tuning_settings import Tuning
from spanloom.settings import Count, Positive, Settings
from spanloom.tasks.examples import TEXT
from spanloom.tasks.outputs.table import OUTPUT_TYPES, OutputName
from spanloom.tokenization.tokenizer import UNIGRAM, WORDPIECE, Tokenizer, TokenizerSpec

EXTRA_KEYS = "spanloom"  # the key in config.json of what transformers has no key for


class Shape(NamedTuple):
    """A model's sizes under common names. Estimates of time and memory read nothing else."""

    width: int
    heads: int
    attention_width: int  # heads times the width of one head
    feed_forward: int
    encoder_layers: int
    decoder_layers: int
    vocabulary: int
    longest_input: int | None = None  # None: positions are relative, so any length works
    gated: bool = False  # the feed-forward layer has a third matrix
    feed_forward_dropout: bool = False  # there is dropout inside the feed-forward layer
    embedding_width: int | None = None  # set if a linear layer maps the embeddings to `width`
    distinct_layers: int | None = None  # set if layers share their weights: how many sets of weights there are
    relative_scores: bool = False  # each query and each key is also multiplied with a vector for every distance
    convolution_size: int = 0  # the tokens that a convolution of the embeddings spans
    local_layers: int = 0  # the encoder layers that attend only within the window
    window: int = 0  # how far a token sees to either side in those
    fused_attention: bool = False  # attention stores no weights on a CPU or a CUDA device
    mean_pooling: bool = False  # the classifier reads every token, so the last layer skips none


class TargetScale(Settings):
    """A regression head learns (target - mean) / std."""

    mean: float = 0.0
    std: Positive = 1.0


class Classifier(Settings):
    """An encoder's head for labelled tasks."""

    kind: OutputName
    labels: tuple[str, ...]  # the name of each output
    target_scale: TargetScale | None = None  # None: targets are learnt as they are
    is_scale_folded: bool = False  # The output layer gives the targets' own units, as it does in an export.

    @property
    def unfolded_scale(self) -> TargetScale | None:
        """The scale that has yet to be applied to what the output layer gives."""
        return None if self.is_scale_folded else self.target_scale

    def unfolded(self) -> Self:
        """Return the classifier in the form that is trained."""
        return self.model_copy(update={"is_scale_folded": False})

    @property
    def is_unnamed(self) -> bool:
        """Whether the labels are the placeholders that transformers gives a model whose author named none."""
        return all(label == f"LABEL_{index}" for index, label in enumerate(self.labels))


class Heads(Settings):
    """The heads that an encoder has."""

    masked_lm: bool = False
    next_sentence: bool = False
    classifier: Classifier | None = None

    @property
    def classifies_texts(self) -> bool:
        """Whether there is a classifier of whole texts, as opposed to tokens."""
        return self.classifier is not None and not OUTPUT_TYPES[self.classifier.kind].per_token


class ModelConfig(Settings):
    """The base of each family's config. Fields have the names of Hugging Face's config.json."""

    layer_keys: ClassVar[tuple[str, ...]]  # the fields that count layers

    model_type: str
    vocab_size: Count
    heads: Heads = Field(Heads(), exclude=True)  # Not in config.json: the stored tensors decide, then a run's tasks.
    tuning: Tuning = Field(Tuning(), exclude=True)  # Not in config.json: the recipe's adapters and frozen weights.

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def dropout_fields(self, rate: float) -> dict[str, Any]:
        """Return the fields that a recipe's `dropout_rate` stands for."""

    @classmethod
    def recipe_keys(cls) -> list[str]:
        """Return the keys that a recipe may set under `model`."""
        return [*(key for key in cls._json_keys() if key != "dropout_rate"), "dropout_rate"]

    @classmethod
    def _json_keys(cls) -> list[str]:
        return [key for key, field in cls.model_fields.items() if not field.exclude]

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Self:
        """Build the config from the content of a config.json. Raise ValueError for a model that is unsupported."""
        return cls(**{key: raw[key] for key in cls._json_keys() if raw.get(key) is not None})

    def changed(self, **keys: Any) -> Self:
        """Return a validated copy with these keys. `dropout_rate` sets each dropout rate that is not given."""
        rates = self.dropout_fields(keys.pop("dropout_rate")) if "dropout_rate" in keys else {}
        return self.model_validate(dict(self) | rates | keys)

    def for_tokenizer(self, tokenizer: Tokenizer, keys: dict[str, Any]) -> Self:
        """Return the config of fresh weights for this tokenizer, with the recipe's `keys` applied."""
        return self.changed(**{"vocab_size": tokenizer.size, "pad_token_id": tokenizer.pad_id} | keys)

    def with_token_types_of(self, tokenizer: Tokenizer) -> Self:
        """Return the config that reads only the token types that this tokenizer gives in transformers."""
        return self

    def takes_token_types(self, tokenizer: Tokenizer) -> bool:
        """Return whether an export's tokenizer must give token types, for transformers to compute the same outputs."""
        return False

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Raise ValueError unless the model can read the tokenizer's ids. Spare embedding rows are allowed."""
        if tokenizer.size > self.vocab_size:
            raise ValueError(
                f"the tokenizer has {tokenizer.size:,} ids, but the model's embedding has only "
                f"{self.vocab_size:,} rows. Use the tokenizer that the model was trained with."
            )

    @property
    def heads_warning(self) -> str:
        """Why this model is a poor base for its heads, or "" if it is not."""
        return ""

    @property
    def export_warning(self) -> str:
        """Why transformers can't load this model's export, or "" if it can."""
        return ""


class PhaseDefaults(NamedTuple):
    """A family's defaults for fine-tuning, or for pre-training."""

    optimizer: str
    schedule: str
    adam_rate: float  # the usual peak learning rate, without parameter scaling
    adafactor_rate: float
    warmup: float = 0  # steps, or a fraction of the run
    max_warmup: float = math.inf  # steps, which cap a warm-up that is a fraction
    clip_norm: float | None = None
    dropout: float = 0.1
    scale_parameter: bool = False  # for Adafactor
    rate_tolerance: float = 10  # a rate more than this many times the usual one gets a warning
    unstable_rate: float = math.inf  # above this, training tends to diverge without parameter scaling
    task_keys: Mapping[str, Any] = {}  # where they differ from the defaults of the task's settings


class TrainingDefaults(NamedTuple):
    tokenizer: str  # the hub model whose tokenizer a preset takes
    fine_tuning: PhaseDefaults
    pretraining: PhaseDefaults

    def for_phase(self, pretraining: bool) -> PhaseDefaults:
        return self.pretraining if pretraining else self.fine_tuning


class Architecture(NamedTuple):
    """All that code outside `models` knows about a model family."""

    name: str  # as messages spell it
    config: type[ModelConfig]
    presets: Mapping[str, ModelConfig]
    builder: str  # the `ModelBuilder` class, as MODULE:CLASS; imported on first use, since it needs torch
    tokenizers: tuple[TokenizerSpec, ...]  # the special tokens and framing that it accepts, in order of preference
    outputs: frozenset[str]  # its output types and pre-training heads
    defaults: TrainingDefaults
    pretraining_by_preset: Mapping[str, PhaseDefaults] = {}  # where a preset's defaults differ from the family's

    @property
    def generates(self) -> bool:
        """Whether it has a decoder, and so answers every task by writing text."""
        return TEXT in self.outputs

    def tokenizer_spec(self, tokenizer: Tokenizer, model: str) -> TokenizerSpec:
        """Return this family's form of the tokenizer's spec. Raise InputError if it has none."""
        for spec in self.tokenizers:
            if spec.name == tokenizer.spec.name:
                return spec
        kinds = [spec.name for spec in self.tokenizers if spec.name in (UNIGRAM.name, WORDPIECE.name)]
        needed = f"made with --kind {kinds[0]}" if kinds else f"like that of {self.defaults.tokenizer}"
        raise InputError(
            f"{model}: the tokenizer is of the {tokenizer.spec.name} kind. {self.name} needs one {needed}."
        )
