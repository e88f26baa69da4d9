"""A T5 as a Hugging Face folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from spanloom.errors import InputError
from spanloom.models.configs import WITH_LAYER_NORM, first_validation_error
from spanloom.models.t5_config import T5Config
from spanloom.models.t5_weights import EMBEDDING, HEAD
from spanloom.models.tensor_files import LazyTensors, matching_tensors, open_weights
from spanloom.models.weights import meta_tensors

_ARCHITECTURES = {"t5": "T5ForConditionalGeneration", "mt5": "MT5ForConditionalGeneration"}
_EMBEDDING_ALIASES = (EMBEDDING, "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", HEAD)
# T5 1.0's files hold this table, which no version of the model has ever read.
_UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def read_config(path: Path, raw: Mapping[str, Any]) -> T5Config:
    """The folder's config, with the tie between embedding and output layer settled by its tensors."""
    folder = path.parent
    keys = {key: raw[key] for key in T5Config.model_fields if raw.get(key) is not None}
    if raw["model_type"] == WITH_LAYER_NORM:
        keys |= {"model_type": "t5", "norm": "layer"}
    # transformers 5 writes `tie_word_embeddings: true` whatever the model is, and no mT5 is scaled.
    keys.setdefault("scale_decoder_outputs", raw["model_type"] == "t5" and keys.get("tie_word_embeddings", True))
    readers = open_weights(folder)
    embedding = _embedding_name(readers, folder)
    if HEAD in readers and embedding != HEAD:
        keys["tie_word_embeddings"] = torch.equal(readers[HEAD](), readers[embedding]())
    elif keys.get("tie_word_embeddings") is False:
        raise InputError(f"{path} says that the output layer is a tensor of its own, but the weights lack it.")
    else:
        keys["tie_word_embeddings"] = True
    try:
        return T5Config.model_validate(keys)
    except ValidationError as error:
        raise InputError(f"{path}: {first_validation_error(error)}") from None


def stored_tensors(folder: Path, config: T5Config) -> LazyTensors:
    tensors, readers = meta_tensors(config), open_weights(folder)
    readers[EMBEDDING] = readers[_embedding_name(readers, folder)]
    for alias in _EMBEDDING_ALIASES[1:]:
        if alias not in tensors and alias in readers and not torch.equal(readers.pop(alias)(), readers[EMBEDDING]()):
            raise InputError(f"{folder}: {alias} differs from {EMBEDDING}, so the two can't be one tensor.")
    if HEAD in tensors:
        readers.setdefault(HEAD, readers[EMBEDDING])  # A recipe has untied it: it starts as a copy.
    readers.pop(_UNUSED, None)
    return matching_tensors(tensors, readers, folder)


def written_config(config: T5Config) -> dict[str, Any]:
    keys = config.model_dump(exclude={"norm"}) | {"num_decoder_layers": config.decoder_layers}
    fixed = {"architectures": [_ARCHITECTURES[config.model_type]], "is_encoder_decoder": True, "dtype": "float32"}
    own = {"model_type": WITH_LAYER_NORM, "architectures": []} if config.norm == "layer" else {}
    return fixed | keys | own


def exported(config: T5Config, values: LazyTensors) -> tuple[T5Config, LazyTensors]:
    """Config and weights such that transformers 4 and 5 both compute this model's logits."""
    if not (config.tie_word_embeddings and config.scale_decoder_outputs and config.model_type == "t5"):
        # They read one flag for both facts. Any other model is written as neither, with the scale in its head.
        head, scale = values.get(HEAD) or values[EMBEDDING], config.d_model**-0.5 if config.scale_decoder_outputs else 1
        values = values | {HEAD: lambda: head() * scale}
        config = config.changed(tie_word_embeddings=False, scale_decoder_outputs=False)
    return config, values


def _embedding_name(readers: LazyTensors, folder: Path) -> str:
    for alias in _EMBEDDING_ALIASES:
        if alias in readers:
            return alias
    raise InputError(f"{folder}: the weights lack tensor {EMBEDDING}.")
