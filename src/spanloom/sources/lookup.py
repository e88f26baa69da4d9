"""Resolves a model's name to a local path or a hub repository, and finds tokenizers. Nothing here imports torch."""

import logging
import os
import re
from pathlib import Path

from spanloom.corpus.folder import PLAN_FILE, TOKENIZER_FOLDER
from spanloom.errors import InputError, suggest
from spanloom.models.architectures import ARCHITECTURES, config_file
from spanloom.models.released import hub_name
from spanloom.runs.folder import RunFolder
from spanloom.storage.copies import local_copy
from spanloom.storage.files import expand_user, read_json
from spanloom.storage.hub import HubModel
from spanloom.storage.remote_files import cached_download, list_remote_files
from spanloom.storage.stores import is_url
from spanloom.tokenization.byte_vocabularies import BPE_FILES
from spanloom.tokenization.tokenizer import FILES, Tokenizer, vocabulary_files
from spanloom.tokenization.tokenizer_config import CONFIG_FILE

log = logging.getLogger(__name__)
ModelName = str | os.PathLike[str]
_TOKENIZER_FILES = [file for file in (*FILES, CONFIG_FILE, "added_tokens.json") if file not in BPE_FILES]
_UNNEEDED_FILES = re.compile(r"^(tensorboard|shards|rewound)/|^(lease|writer)\.json$|\.ckpt.*\.data-")
_RUN_TENSOR_FILES = re.compile(r"(^|/)(checkpoints/\d+/(weights|optimizer)|model)/[^/]*\.safetensors$")


def find_tokenizer(name: ModelName) -> Tokenizer:
    """Load the tokenizer of a model, a run or a corpus, or the one in a tokenizer's folder or file."""
    if is_url(name) and str(name).endswith((".json", ".model", ".txt")):
        return Tokenizer.load(cached_download(*next(iter(list_remote_files(str(name)).items()))))
    path = local_model(hub_name(name))
    if (run := RunFolder(path)).exists:
        return load_tokenizer(min(run.checkpoints.glob("[0-9]*"), default=run.model))
    if path.exists():
        return load_tokenizer(path / TOKENIZER_FOLDER if (path / PLAN_FILE).is_file() else path)
    hub = hub_model(hub_name(name))
    fetch_tokenizer(hub)
    if not vocabulary_files(hub.folder):
        hub.require_reached("tokenizer")
    if hub.was_unreachable and not (hub.folder / CONFIG_FILE).is_file():
        log.warning("The cache has no %s for %s, and the hub can't be reached.", CONFIG_FILE, name)
    return load_tokenizer(hub.folder)


def fetch_tokenizer(hub: HubModel) -> None:
    """Download the tokenizer's files. Those of byte-level BPE are needed only if there is no other vocabulary."""
    for file in _TOKENIZER_FILES:
        hub.fetch(file)
    if all(file.name in BPE_FILES or file.name == CONFIG_FILE for file in vocabulary_files(hub.folder)):
        for file in BPE_FILES:
            hub.fetch(file)


def load_tokenizer(path: Path) -> Tokenizer:
    """Load a local tokenizer. If it is in a model's folder, the model's family decides which kind it is."""
    file = config_file(path)
    architecture = ARCHITECTURES.get(str(read_json(file).get("model_type"))) if file else None
    return Tokenizer.load(path, architecture.tokenizers if architecture else ())


def local_model(name: ModelName, *tensor_folders: str) -> Path:
    """Return the local path of a model or run, which may not exist. For a URL, first copy its files there.

    A run's tensor files are copied only if they are in one of the `tensor_folders`.
    """
    if not is_url(name):
        return expand_user(name)
    prefixes = tuple(f"{folder}/" for folder in tensor_folders)

    def is_needed(file: str) -> bool:
        return file.startswith(prefixes) or not (_UNNEEDED_FILES.search(file) or _RUN_TENSOR_FILES.search(file))

    return local_copy(str(name), is_needed)


def hub_model(name: ModelName) -> HubModel:
    """Return the hub repository for a name that is not a local folder. Raise InputError if it looks like a path."""
    path = Path(name)
    if path.is_file():
        raise InputError(f"{path} is a file. Name the folder that holds the model.")
    if not isinstance(name, str) or path.is_absolute() or name.startswith((".", "~")) or len(path.parts) > 2:
        siblings = [entry.name for entry in sorted(path.parent.glob("*")) if entry.is_dir()]
        raise InputError(f"There is no folder {path}. {suggest(path.name, siblings, 8)}".strip())
    return HubModel(name)
