"""Finds a name on the hub, and a tokenizer anywhere. This needs no torch."""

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
from spanloom.tokenization.tokenizer import FILES, Tokenizer

ModelName = str | os.PathLike[str]
_NOT_NEEDED = re.compile(r"^(tensorboard|shards|rewound)/|^(lease|writer)\.json$|\.ckpt.*\.data-")
_TENSORS_OF_A_RUN = re.compile(r"(^|/)(checkpoints/\d+/(weights|optimizer)|model)/[^/]*\.safetensors$")
TOKENIZER_FILES = (*FILES, "tokenizer_config.json", "added_tokens.json")


def find_tokenizer(name: ModelName) -> Tokenizer:
    """Of a model, a run or a corpus; or a tokenizer's own folder or file."""
    if is_url(name) and str(name).endswith((".json", ".model", ".txt")):
        return Tokenizer.load(cached_download(*next(iter(list_remote_files(str(name)).items()))))
    path = local_model(hub_name(name) if isinstance(name, str) else name)
    if (run := RunFolder(path)).exists:
        return load_tokenizer(next(iter(sorted(run.checkpoints.glob("[0-9]*"))), run.model))
    if path.exists():
        return load_tokenizer(path / TOKENIZER_FOLDER if (path / PLAN_FILE).is_file() else path)
    hub = hub_model(hub_name(name) if isinstance(name, str) else name)
    for file in TOKENIZER_FILES:
        hub.fetch(file)
    return load_tokenizer(hub.folder)


def load_tokenizer(path: Path) -> Tokenizer:
    """In a model's folder, the tokenizer is of the kind that the model's family states."""
    file = config_file(path)
    architecture = ARCHITECTURES.get(str(read_json(file).get("model_type"))) if file else None
    return Tokenizer.load(path, architecture.tokenizers if architecture else ())


def local_model(name: ModelName, *parts: str) -> Path:
    """Where the files of that name are, if they are anywhere but on the hub.

    Of a run at a URL, only the tensors in the folders `parts` are fetched.
    """
    if not is_url(name):
        return expand_user(name)
    folders = tuple(f"{part}/" for part in parts)
    return local_copy(
        str(name),
        lambda file: file.startswith(folders) or not (_NOT_NEEDED.search(file) or _TENSORS_OF_A_RUN.search(file)),
    )


def hub_model(name: ModelName) -> HubModel:
    """For a name that is no folder here."""
    path, text = Path(name), str(name)
    if path.is_file():
        raise InputError(f"{path} is a file. Name the folder that holds the model.")
    if path.is_absolute() or text.startswith((".", "~")) or len(path.parts) > 2 or not isinstance(name, str):
        nearby = [entry.name for entry in sorted(path.parent.glob("*")) if entry.is_dir()]
        raise InputError(f"There is no folder {path}. {suggest(path.name, nearby, 8)}".strip())
    return HubModel(name)
