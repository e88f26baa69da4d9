"""The model and the tokenizer that training begins with."""

import logging
from dataclasses import dataclass

from pydantic import ValidationError

from spanloom.errors import InputError, SettingError, quote, suggest
from spanloom.models.architectures import PRESETS, architecture_of
from spanloom.models.config import ModelConfig
from spanloom.models.huggingface import stored_tensors
from spanloom.models.tensor_files import LazyTensors
from spanloom.models.weights import initial_tensors, with_added_tokens
from spanloom.recipe.schema import ModelSettings
from spanloom.settings import first_validation_error
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import ModelSource, check_vocabulary, find_config, find_model
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InitialModel:
    source: ModelSource | None  # None: fresh weights
    config: ModelConfig
    tokenizer: Tokenizer
    before_added_tokens: "InitialModel | None" = None  # the same before `tokenizer.add`, if that adds anything

    def tensors(self, seed: int) -> LazyTensors:
        if self.before_added_tokens and self.source:
            added = range(self.before_added_tokens.tokenizer.size, self.tokenizer.size)
            return with_added_tokens(self.before_added_tokens.tensors(seed), self.config, added, seed)
        return (
            stored_tensors(self.source.folder, self.config, seed) if self.source else initial_tensors(self.config, seed)
        )


def recipe_config(settings: ModelSettings, resumed: ModelSource | None = None) -> ModelConfig:
    """Return the config of the recipe's model, with the recipe's keys applied. No weights are read."""
    try:
        name = resumed.folder if resumed else settings.source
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
    settings: ModelSettings, resumed: ModelSource | None, of_corpus: Tokenizer | None
) -> InitialModel:
    """A preset that names no tokenizer takes `of_corpus`."""
    keys = settings.config_keys
    if resumed:  # It holds all that is needed, so a resume needs neither the hub nor the first model's folder.
        grown = {"vocab_size": max(keys.get("vocab_size", 0), resumed.config.vocab_size)}  # by `tokenizer.add`
        return InitialModel(resumed, resumed.config.changed(**keys | grown), resumed.tokenizer)
    try:
        source = find_model(settings.source) if settings.source else None
        config = source.config if source else PRESETS[settings.preset or ""]
        own = None if settings.tokenizer else source.tokenizer if source else of_corpus
        tokenizer = own or find_tokenizer(settings.tokenizer or architecture_of(config).defaults.tokenizer)
        if of_corpus and (rules := [rule for rule in of_corpus.rules if rule not in tokenizer.rules]):
            log.info("The model's tokenizer takes over the corpus's steps: %s.", ", ".join(rules))
            tokenizer = tokenizer.with_rules(rules)
        config = config.changed(**keys) if source else config.for_tokenizer(tokenizer, keys)
        check_vocabulary(config, tokenizer, settings.source or settings.preset or "")
    except InputError as error:
        raise SettingError("model", str(error)) from None
    return InitialModel(source, config, tokenizer)


def with_added_characters(start: InitialModel, characters: str) -> InitialModel:
    """With a token for each of `characters` that the vocabulary lacks. The embedding's spare rows are used first."""
    if not (lacking := start.tokenizer.missing_characters(characters)):
        log.info("tokenizer.add: the vocabulary lacks none of the characters.")
        return start
    try:
        tokenizer = start.tokenizer.extended(lacking)
    except InputError as error:
        raise SettingError("tokenizer.add", str(error)) from None
    log.info("The vocabulary gains %s characters: %s.", f"{len(lacking):,}", quote("".join(lacking), 200))
    rows = start.config.vocab_size if tokenizer.size <= start.config.vocab_size else tokenizer.padded_size
    return InitialModel(start.source, start.config.changed(vocab_size=rows), tokenizer, start)
