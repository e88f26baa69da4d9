"""Reads and writes a model of any family as a Hugging Face folder."""

from pathlib import Path

import torch

from spanloom.models.architectures import config_file, parse_config
from spanloom.models.builder import builder_for
from spanloom.models.config import ModelConfig
from spanloom.models.model import Model
from spanloom.models.tensor_files import SHARD_BYTES, LazyTensors, save_tensors
from spanloom.models.weights import meta_tensors, model_from_tensors
from spanloom.storage.files import read_json, write_json


def read_config(folder: Path) -> ModelConfig:
    """Return the folder's config, including what only its tensors show."""
    path = config_file(folder) or folder / "config.json"
    raw = read_json(path)
    return builder_for(parse_config(raw, path)).stored_config(folder, raw)


def stored_tensors(folder: Path, config: ModelConfig, seed: int = 0) -> LazyTensors:
    """Return the folder's weights in fp32, for a model of this config. A head that it lacks is drawn from `seed`."""
    return builder_for(config).stored_tensors(folder, seed)


def load_model(folder: Path, config: ModelConfig, device: torch.device, seed: int = 0) -> Model:
    return model_from_tensors(config, stored_tensors(folder, config, seed), device)


def save_config(config: ModelConfig, folder: Path) -> None:
    write_json(folder / "config.json", builder_for(config).hf_config())


def save_pretrained(config: ModelConfig, tensors: LazyTensors, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """Write config.json and the weights, one shard at a time."""
    config, tensors = builder_for(config).for_export(tensors)
    save_config(config, folder)
    save_tensors(meta_tensors(config), folder, "model", shard_bytes, tensors)
