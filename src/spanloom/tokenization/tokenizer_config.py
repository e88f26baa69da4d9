"""Reads tokenizer_config.json, by which `transformers` chooses a tokenizer's class and overrides its other files."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from spanloom.errors import InputError
from spanloom.storage.files import read_json
from spanloom.tokenization.backends import NormalizerStep
from spanloom.tokenization.pipelines import Pipeline, wordpiece_normalizer
from spanloom.tokenization.unigram_pipelines import use_cased_pipeline, use_uncased_pipeline

log = logging.getLogger(__name__)
CONFIG_FILE = "tokenizer_config.json"

# Classes of `transformers`, without the ending Tokenizer or TokenizerFast.
_USES_FILE_AS_IS = {"PreTrained", "TokenizersBackend"}
_PLAIN_VOCABULARY = {"Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert", "ConvBert", "LayoutLM", "T5", "MT5"}
_SPLITS_IN_PYTHON = {"Phobert", "Bertweet", "Bartpho", "RoFormer", "Flaubert"}  # even if there is a tokenizer.json
_JAPANESE = "BertJapanese"
_BOS_EOS_WORDPIECE = "MPNet"
_UNIGRAM_PIPELINES = {"Albert": use_uncased_pipeline, "DebertaV2": use_cased_pipeline}
# Where no class is named, these follow from the model_type in config.json.
_DEFAULT_CLASSES = {"albert": "Albert", "deberta-v2": "DebertaV2", "mpnet": _BOS_EOS_WORDPIECE}
_ONLY_SUPPORTED = {
    "word_tokenizer_type": "basic",
    "subword_tokenizer_type": "wordpiece",
    "do_word_tokenize": True,
    "do_subword_tokenize": True,
}

_SAMPLE = "Aé中"  # Each of the three WordPiece settings changes one of these characters.


def read_json_beside(path: Path, name: str) -> Any:
    return read_json(path.with_name(name)) if path.with_name(name).is_file() else {}


def read_settings(path: Path) -> dict[str, Any]:
    """Return the settings of the vocabulary file `path`. Raise ValueError if they need code that Spanloom lacks."""
    settings: dict[str, Any] = read_json_beside(path, CONFIG_FILE)
    with suppress(InputError):  # A config.json beside a vocabulary need not be a model's.
        config = {} if settings.get("tokenizer_class") else read_json_beside(path, "config.json")
        if name := config.get("tokenizer_class") or _DEFAULT_CLASSES.get(str(config.get("model_type"))):
            settings["tokenizer_class"] = name
    is_whole_pipeline = path.suffix.lower() == ".json"
    if _class_name(settings) in _USES_FILE_AS_IS and is_whole_pipeline:  # Spanloom saves every tokenizer so.
        return {key: settings[key] for key in ("model_input_names",) if key in settings}
    if unsupported := _unsupported_setting(settings, is_whole_pipeline):
        raise ValueError(
            f"it is made for {unsupported}, which Spanloom can't reproduce, so the model would get other tokens than "
            "it was trained on. Choose another model"
        )
    if _class_name(settings) == _JAPANESE:  # Its basic splitter keeps kanji together, and by default keeps case.
        return {"do_lower_case": False} | settings | {"tokenize_chinese_chars": False, "strip_accents": None}
    return settings


def frames_with_bos_and_eos(settings: dict[str, Any]) -> bool:
    """Return whether a WordPiece vocabulary is meant for `<s> … </s>`, although it has [CLS] and [SEP] too."""
    return _class_name(settings) == _BOS_EOS_WORDPIECE


def _class_name(settings: dict[str, Any]) -> str:
    return str(settings.get("tokenizer_class") or "").removesuffix("Fast").removesuffix("Tokenizer")


def _unsupported_setting(settings: dict[str, Any], is_whole_pipeline: bool) -> str | None:
    for key, value in _ONLY_SUPPORTED.items():
        if settings.get(key) not in (None, value):
            return f"{key} = {settings[key]!r}"
    if settings.get("auto_map"):
        return "a tokenizer with code of its own (auto_map)"
    name = _class_name(settings)
    is_known = name in {"", _JAPANESE, _BOS_EOS_WORDPIECE, *_UNIGRAM_PIPELINES, *_USES_FILE_AS_IS, *_PLAIN_VOCABULARY}
    if name in _SPLITS_IN_PYTHON or not (is_known or is_whole_pipeline):
        return f"the class {settings['tokenizer_class']}"
    return None


def apply_settings(pipeline: Pipeline, settings: dict[str, Any], path: Path) -> None:
    """Where the settings conflict with the tokenizer from `path`, let them win, as `transformers` does."""
    kind = pipeline["model"]["type"]
    if kind == "Unigram" and (use_pipeline := _UNIGRAM_PIPELINES.get(_class_name(settings))):
        use_pipeline(pipeline, settings)
    if kind == "WordPiece" and settings.keys() - {"model_input_names"}:
        _apply_wordpiece_settings(pipeline, settings, path)
    add_space = settings.get("add_prefix_space")
    splitter = pipeline["pre_tokenizer"] or {}
    if splitter.get("type") == "ByteLevel" and add_space not in (None, splitter["add_prefix_space"]):
        splitter["add_prefix_space"] = bool(add_space)
        log.info("%s is overridden by %s: add_prefix_space = %s.", path, CONFIG_FILE, add_space)


def _apply_wordpiece_settings(pipeline: Pipeline, settings: dict[str, Any], path: Path) -> None:
    stored = NormalizerStep(pipeline["normalizer"])(_SAMPLE)
    lowercase = settings.get("do_lower_case", "A" not in stored)
    if not lowercase and "do_lower_case" not in settings:
        log.warning(
            "%s keeps capitals, and so does Spanloom. transformers drops them, since %s does not set do_lower_case. "
            "Set it there to say which is right.",
            path,
            CONFIG_FILE,
        )
    split_cjk = settings.get("tokenize_chinese_chars", True)
    wanted = wordpiece_normalizer(bool(lowercase), settings.get("strip_accents"), bool(split_cjk))
    if NormalizerStep(wanted)(_SAMPLE) != stored:
        pipeline["normalizer"] = wanted
        log.warning(
            "%s and %s disagree on case, accents or Chinese characters. As in transformers, the latter decides: "
            "do_lower_case = %s, strip_accents = %s, tokenize_chinese_chars = %s.",
            path,
            CONFIG_FILE,
            lowercase,
            settings.get("strip_accents"),
            split_cjk,
        )
