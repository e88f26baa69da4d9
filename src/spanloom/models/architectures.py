"""The table of model families, and the lookups derived from it. Nothing here imports torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from spanloom.errors import InputError
from spanloom.models.albert.config import ALBERT
from spanloom.models.bert.config import BERT, ROBERTA
from spanloom.models.config import Architecture, ModelConfig
from spanloom.models.deberta.config import DEBERTA
from spanloom.models.distilbert.config import DISTILBERT
from spanloom.models.electra.config import ELECTRA
from spanloom.models.modernbert.config import MODERNBERT
from spanloom.models.mpnet.config import MPNET
from spanloom.models.t5.config import LAYER_NORM_MODEL_TYPE, T5
from spanloom.settings import first_validation_error

ARCHITECTURES: dict[str, Architecture] = {  # by the model_type of config.json
    "t5": T5,
    "mt5": T5._replace(name="mT5"),
    "umt5": T5._replace(name="UMT5"),
    LAYER_NORM_MODEL_TYPE: T5,
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA._replace(name="XLM-R"),
    "camembert": ROBERTA._replace(name="CamemBERT"),
    "distilbert": DISTILBERT,
    "electra": ELECTRA,
    "mpnet": MPNET,
    "albert": ALBERT,
    "deberta-v2": DEBERTA,
    "modernbert": MODERNBERT,
}
PRESETS = {name: preset for family in ARCHITECTURES.values() for name, preset in family.presets.items()}
CONFIG_CLASSES = list(dict.fromkeys(family.config for family in ARCHITECTURES.values()))
CONFIG_KEYS = list(dict.fromkeys(key for config in CONFIG_CLASSES for key in config.recipe_keys()))
DROPOUT_KEYS = [key for key in CONFIG_KEYS if "dropout" in key]


def architecture_of(config: ModelConfig) -> Architecture:
    return ARCHITECTURES[config.model_type]


def preset_name(name: str) -> str:
    """Return the key in `PRESETS` of a name that a user typed. Raise ValueError if there is none."""
    name = name.lower().replace("t5-1.0-", "t5-")
    if name not in PRESETS:
        raise ValueError(f"unknown preset {name!r}. Choose from: {', '.join(PRESETS)}.")
    return name


def config_file(folder: Path) -> Path | None:
    """Return the folder's config.json, or the bert_config.json of Google's original releases."""
    return next((folder / name for name in ("config.json", "bert_config.json") if (folder / name).is_file()), None)


def parse_config(raw: Mapping[str, Any], source: object) -> ModelConfig:
    """Build a config from the content of a config.json, without reading weights. Errors name `source`."""
    if raw.get("architectures") == ["UMT5ForConditionalGeneration"]:  # The class tells even if no type is named.
        raw = {**raw, "model_type": "umt5"}
    model_type = raw.get("model_type", "bert" if "type_vocab_size" in raw else None)  # Google's files name none.
    if str(model_type) not in ARCHITECTURES:
        names = ", ".join(dict.fromkeys(family.name for family in ARCHITECTURES.values()))
        raise InputError(
            f"{source}: the model family {model_type!r} is not supported. Spanloom trains {names}, "
            "ByT5 and CodeT5, such as google-t5/t5-small and google-bert/bert-base-uncased."
        )
    try:
        return ARCHITECTURES[model_type].config.from_json(raw)
    except ValidationError as error:
        raise InputError(f"{source}: {first_validation_error(error)}") from None
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
