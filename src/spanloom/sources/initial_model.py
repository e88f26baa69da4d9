"""Finds the weights, config and tokenizer that training starts from."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pydantic import ValidationError
from torch import Tensor

from spanloom.errors import InputError, SettingError, quote, suggest
from spanloom.models.architectures import PRESETS, architecture_of
from spanloom.models.config import ModelConfig
from spanloom.models.tensor_files import LazyTensors
from spanloom.models.tuning_settings import Tuning
from spanloom.models.weights import initial_tensors, with_added_tokens
from spanloom.recipe.schema import ModelSettings
from spanloom.settings import first_validation_error
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import ModelSource, check_vocabulary, find_config, find_model
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InitialModel:
    """A model that is ready to load: where its weights are, with the config and tokenizer to use."""

    source: ModelSource | None  # None: fresh weights
    config: ModelConfig
    tokenizer: Tokenizer
    before_added_tokens: "InitialModel | None" = None  # this model before `tokenizer.add`, if that added any
    continues_adapters: bool = False  # The source is this run's checkpoint, whose adapters are not to be merged.
    fitted: Mapping[str, Tensor] = field(default_factory=dict)  # weights that replace those of the source, by name

    def tensors(self, seed: int) -> LazyTensors:
        """Return the weights. Those that the source lacks, such as new adapters, are initialized from `seed`."""
        return self._source_tensors(seed) | {name: tensor.clone for name, tensor in self.fitted.items()}

    def _source_tensors(self, seed: int) -> LazyTensors:
        if not self.source:
            return initial_tensors(self.config, seed)
        if original := self.before_added_tokens:
            added_ids = range(original.tokenizer.size, self.tokenizer.size)
            stored = with_added_tokens(original.tensors(seed), self.config, added_ids, seed)
        else:
            stored = self.source.tensors(self.config, seed, merged=not self.continues_adapters)
        return initial_tensors(self.config, seed) | stored if self.config.tuning.lora else stored

    def merged(self) -> "InitialModel":
        """Return the plain model that the source amounts to, with its adapters added to the weights."""
        return replace(self, config=self.config.changed(tuning=Tuning()), continues_adapters=False)


def recipe_config(settings: ModelSettings, resumed: ModelSource | None = None) -> ModelConfig:
    """Return the config of the recipe's model, with the recipe's keys applied. No weights are read."""
    name = resumed.folder if resumed else settings.source
    try:
        config = find_config(name) if name else PRESETS[settings.preset or ""]
    except InputError as error:
        raise SettingError("model", str(error)) from None
    known = config.recipe_keys()
    for key in settings.config_keys:
        if key not in known:
            raise SettingError(f"model.{key}", f"{architecture_of(config).name} has no such key. {suggest(key, known)}")
    try:
        return config.changed(**settings.config_keys)
    except ValidationError as error:
        raise SettingError("model", first_validation_error(error)) from None


def find_initial_model(
    settings: ModelSettings, resumed: ModelSource | None, corpus_tokenizer: Tokenizer | None
) -> InitialModel:
    """Return the `resumed` checkpoint, or else the recipe's model. A preset defaults to the corpus's tokenizer."""
    keys = settings.config_keys
    if resumed:  # Resuming needs the original model only for frozen weights, which the checkpoint finds itself.
        vocab_size = max(keys.get("vocab_size", 0), resumed.config.vocab_size)  # `tokenizer.add` may have raised it.
        return InitialModel(resumed, resumed.config.changed(**keys | {"vocab_size": vocab_size}), resumed.tokenizer)
    preset = settings.preset or ""
    try:
        source = find_model(settings.source) if settings.source else None
        if settings.tokenizer:
            tokenizer = find_tokenizer(settings.tokenizer)
        elif source:
            tokenizer = source.tokenizer
        else:
            tokenizer = corpus_tokenizer or find_tokenizer(architecture_of(PRESETS[preset]).defaults.tokenizer)
        if corpus_tokenizer and (rules := [rule for rule in corpus_tokenizer.rules if rule not in tokenizer.rules]):
            log.info("The model's tokenizer adopts the corpus's normalization steps: %s.", ", ".join(rules))
            tokenizer = tokenizer.with_rules(rules)
        if source:
            config = source.config_with(tokenizer).changed(**keys)
        else:
            config = PRESETS[preset].for_tokenizer(tokenizer, keys).with_token_types_of(tokenizer)
        check_vocabulary(config, tokenizer, settings.source or preset)
    except InputError as error:
        raise SettingError("model", str(error)) from None
    return InitialModel(source, config, tokenizer)


def with_added_characters(model: InitialModel, characters: str) -> InitialModel:
    """Add a token for each of `characters` that the vocabulary lacks. The embedding's spare rows are used first."""
    if not (missing := model.tokenizer.missing_characters(characters)):
        log.info("tokenizer.add: the vocabulary lacks none of the characters.")
        return model
    try:
        tokenizer = model.tokenizer.extended(missing)
    except InputError as error:
        raise SettingError("tokenizer.add", str(error)) from None
    log.info("The vocabulary gains %s characters: %s.", f"{len(missing):,}", quote("".join(missing), 200))
    vocab_size = model.config.vocab_size if tokenizer.size <= model.config.vocab_size else tokenizer.padded_size
    return InitialModel(model.source, model.config.changed(vocab_size=vocab_size), tokenizer, model)
