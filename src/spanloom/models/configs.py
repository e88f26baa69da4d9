"""Both families' configs and presets. This needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from spanloom.errors import InputError
from spanloom.models import bert_config, t5_config
from spanloom.models.bert_config import BertConfig
from spanloom.models.t5_config import T5Config

Config = T5Config | BertConfig
PRESETS: dict[str, Config] = {**t5_config.PRESETS, **bert_config.PRESETS}
T5_KEYS = tuple(T5Config.model_fields)
BERT_KEYS = (*(key for key in BertConfig.model_fields if key != "heads"), "dropout_rate")
DROPOUT_KEYS = tuple(key for key in BERT_KEYS if "dropout" in key)
CONFIG_FILES = ("config.json", "bert_config.json")
# A family that transformers does not know. As `t5` it would load the weights and compute something else.
WITH_LAYER_NORM = "spanloom-t5-layer-norm"
_NOT_COMPUTED = {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False}


def block_count(config: Config) -> int:
    return config.num_hidden_layers if isinstance(config, BertConfig) else config.num_layers + config.decoder_layers


def config_file(folder: Path) -> Path | None:
    return next((folder / name for name in CONFIG_FILES if (folder / name).is_file()), None)


def encoder_config(raw: Mapping[str, Any], where: object) -> BertConfig | None:
    """With no heads. None for a T5, and any other family is refused."""
    family = raw.get("model_type", "bert" if "type_vocab_size" in raw else None)  # Google's files name none.
    if family in ("t5", "mt5", WITH_LAYER_NORM):
        return None
    if family not in ("bert", "roberta", "xlm-roberta"):
        raise InputError(
            f"{where}: the model family {family!r} is not supported. Spanloom trains T5, Flan-T5, mT5, BERT, RoBERTa "
            "and XLM-R, such as google-t5/t5-small and google-bert/bert-base-uncased."
        )
    for key in (key for key, usual in _NOT_COMPUTED.items() if (raw.get(key) or usual) != usual):
        raise InputError(f"{where}: a model with {key} = {raw[key]!r} is not supported.")
    keys = {key: raw[key] for key in BERT_KEYS[:-1] if raw.get(key) is not None}
    if "model_type" not in raw and "architectures" not in raw and keys.get("hidden_act", "gelu") == "gelu":
        keys["hidden_act"] = "gelu_new"  # what Google's code means by the word
    try:
        return BertConfig.model_validate({"model_type": family, "pad_token_id": int(family != "bert")} | keys)
    except ValidationError as error:
        raise InputError(f"{where}: {first_validation_error(error)}") from None


def first_validation_error(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{first['loc'][0] if first['loc'] else first['ctx']['key']}: {first['msg'].rstrip('.')}."
