"""Reading and writing models of either family as Hugging Face folders."""

from pathlib import Path

import torch

from spanloom.models import bert_files, t5_files
from spanloom.models.bert_config import BertConfig
from spanloom.models.configs import Config, config_file, encoder_config
from spanloom.models.tensor_files import SHARD_BYTES, LazyTensors, as_lazy, save_tensors
from spanloom.models.weights import Model, meta_tensors, model_from_tensors, named_tensors
from spanloom.storage.files import read_json, write_json


def read_config(folder: Path) -> Config:
    """The folder's config, with all that its tensors decide."""
    path = config_file(folder) or folder / "config.json"
    encoder = encoder_config(raw := read_json(path), path)
    return bert_files.with_stored_heads(encoder, raw, folder) if encoder else t5_files.read_config(path, raw)


def stored_tensors(folder: Path, config: Config, seed: int = 0) -> LazyTensors:
    """The folder's weights in fp32. A head that it lacks is drawn from `seed`."""
    if isinstance(config, BertConfig):
        stored = read_config(folder)
        assert isinstance(stored, BertConfig)
        return bert_files.stored_tensors(folder, stored, config, seed)
    return t5_files.stored_tensors(folder, config)


def load_model(folder: Path, config: Config, device: torch.device, seed: int = 0) -> Model:
    return model_from_tensors(config, stored_tensors(folder, config, seed), device)


def save_config(config: Config, folder: Path) -> None:
    keys = bert_files.written_config(config) if isinstance(config, BertConfig) else t5_files.written_config(config)
    write_json(folder / "config.json", keys)


def save_model(model: Model, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
    save_values(model.config, as_lazy(named_tensors(model)), folder, shard_bytes)


def save_values(config: Config, values: LazyTensors, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
    config, values = (config, values) if isinstance(config, BertConfig) else t5_files.exported(config, values)
    save_config(config, folder)
    save_tensors(meta_tensors(config), folder, "model", shard_bytes, values)
