"""The model and the tokenizer that training begins with."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from spanloom.errors import InputError, SettingError, quote, suggest
from spanloom.models.bert_config import BertConfig
from spanloom.models.configs import BERT_KEYS, PRESETS, T5_KEYS, Config, first_validation_error
from spanloom.models.huggingface import stored_tensors
from spanloom.models.t5_config import T5Config
from spanloom.models.t5_weights import with_more_tokens
from spanloom.models.tensor_files import LazyTensors
from spanloom.models.weights import initial_tensors
from spanloom.recipe.defaults import PRESET_TOKENIZER
from spanloom.recipe.schema import ModelSettings
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import ModelSource, check_vocabulary, find_encoder, find_model
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)
_VOCABULARY_MULTIPLE = 128


@dataclass(frozen=True)
class InitialModel:
    source: ModelSource | None  # None: fresh weights
    config: Config
    tokenizer: Tokenizer
    before_added_tokens: "InitialModel | None" = None  # the same before `tokenizer.add`, if that adds anything

    def tensors(self, seed: int) -> LazyTensors:
        if self.before_added_tokens and self.source:
            sizes = self.before_added_tokens.tokenizer.size, self.tokenizer.size, self.config.vocab_size
            return with_more_tokens(self.before_added_tokens.tensors(seed), *sizes, seed)
        return (
            stored_tensors(self.source.folder, self.config, seed) if self.source else initial_tensors(self.config, seed)
        )


def encoder_of(settings: ModelSettings, resumed: ModelSource | None = None) -> BertConfig | None:
    """The config of the recipe's model, if that is an encoder. The family decides what tasks and defaults mean."""
    try:
        name = resumed.folder if resumed else settings.source
        config = find_encoder(name) if name else PRESETS[settings.preset or ""]
    except InputError as error:
        raise SettingError("model", str(error)) from None
    family, known = ("BERT", BERT_KEYS) if isinstance(config, BertConfig) else ("T5", T5_KEYS)
    for key in (key for key in settings.config_keys if key not in known):
        raise SettingError(f"model.{key}", f"{family} has no such key. {suggest(key, known)}")
    try:
        changed = (config or T5Config()).changed(**settings.config_keys)
    except ValidationError as error:
        raise SettingError("model", first_validation_error(error)) from None
    return changed if isinstance(changed, BertConfig) else None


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
        own = None if settings.tokenizer else source.tokenizer if source else of_corpus
        tokenizer = own or find_tokenizer(settings.tokenizer or PRESET_TOKENIZER)
        if of_corpus and (rules := [rule for rule in of_corpus.rules if rule not in tokenizer.rules]):
            log.info("The model's tokenizer takes over the corpus's steps: %s.", ", ".join(rules))
            tokenizer = tokenizer.with_rules(rules)
        config = source.config.changed(**keys) if source else _fresh(PRESETS[settings.preset or ""], keys, tokenizer)
        check_vocabulary(config, tokenizer, settings.source or settings.preset or "")
    except InputError as error:
        raise SettingError("model", str(error)) from None
    return InitialModel(source, config, tokenizer)


def _fresh(preset: Config, keys: dict[str, Any], tokenizer: Tokenizer) -> Config:
    if isinstance(preset, BertConfig):
        return preset.changed(**{"vocab_size": tokenizer.size, "pad_token_id": tokenizer.pad_id} | keys)
    ids = {
        "eos_token_id": tokenizer.end_id,
        "pad_token_id": tokenizer.pad_id,
        "decoder_start_token_id": tokenizer.pad_id,
    }
    # A fresh tied model needs the scale, and an untied one must not have it.
    scale = {"scale_decoder_outputs": keys["tie_word_embeddings"]} if "tie_word_embeddings" in keys else {}
    return preset.changed(**({"vocab_size": _rows_for(tokenizer)} | ids | scale | keys))


def extended(start: InitialModel, characters: str) -> InitialModel:
    """With a token for each of `characters` that the vocabulary lacks. The embedding's spare rows are used first."""
    if not (lacking := start.tokenizer.missing_characters(characters)):
        log.info("tokenizer.add: the vocabulary lacks none of the characters.")
        return start
    try:
        tokenizer = start.tokenizer.extended(lacking)
    except InputError as error:
        raise SettingError("tokenizer.add", str(error)) from None
    log.info("The vocabulary gains %s characters: %s.", f"{len(lacking):,}", quote("".join(lacking), 200))
    rows = start.config.vocab_size if tokenizer.size <= start.config.vocab_size else _rows_for(tokenizer)
    return InitialModel(start.source, start.config.changed(vocab_size=rows), tokenizer, start)


def _rows_for(tokenizer: Tokenizer) -> int:
    return math.ceil(tokenizer.size / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
