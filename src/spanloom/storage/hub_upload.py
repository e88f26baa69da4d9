"""Uploads a model's folder to the Hugging Face hub."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from spanloom.errors import InputError, quote
from spanloom.storage.outages import OutageError, http_status, is_transient_status

if TYPE_CHECKING:
    from huggingface_hub import HfApi, RepoUrl

log = logging.getLogger(__name__)
_SCHEME = "hf://"
_CTRANSLATE2_WEIGHTS = "model.bin"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".onnx", ".onnx_data")
_MAY_EXIST = (401, 403, 409)  # A token may be allowed to write to a repository, and not to create one.


class Upload(NamedTuple):
    address: str  # hf://OWNER/NAME
    url: str  # of its page


def check_destination(address: str) -> None:
    """Raise InputError for what would stop an upload to `address` and can be seen without a connection."""
    from huggingface_hub import constants, get_token
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    problem = f"--to takes a model's name on the hub, as in hf://OWNER/NAME, and not {quote(address)}."
    if not address.startswith(_SCHEME):
        raise InputError(f"{problem} For a folder or a bucket, use --out.")
    try:
        validate_repo_id(address.removeprefix(_SCHEME))
    except ValueError:
        raise InputError(problem) from None
    if constants.HF_HUB_OFFLINE:
        raise InputError("Nothing can be uploaded to the hub while HF_HUB_OFFLINE is set.")
    if not get_token():
        raise InputError("An upload needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")


def upload_model(folder: Path, address: str, public: bool) -> Upload:
    """Commit the folder's files to the repository at `address`, which is created if there is none."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        repository = _open_repository(api, address.removeprefix(_SCHEME), public, folder)
        api.upload_folder(repo_id=repository.repo_id, folder_path=folder, commit_message="Export with Spanloom")
    except InputError:
        raise
    except Exception as error:  # The error for a broken connection depends on the library's version.
        status = http_status(error)
        if not status or is_transient_status(status):
            cause = f"the hub answers {status}" if status else error
            raise OutageError(f"Uploading to {address} failed ({cause})") from None
        reason = getattr(error, "server_message", None)
        advice = "Check the owner's name, and that your token may write there." if status in (401, 403, 404) else ""
        answer = f"{status}: {quote(reason, 200)}" if reason else status
        raise InputError(f"The hub refuses the upload to {address} (it answers {answer}). {advice}".strip()) from None
    return Upload(_SCHEME + repository.repo_id, str(repository))


def _open_repository(api: "HfApi", name: str, public: bool, folder: Path) -> "RepoUrl":
    """Create the repository, or find it. One that exists keeps its visibility, so it must not be public by surprise."""
    from huggingface_hub.errors import HfHubHTTPError

    try:
        return api.create_repo(name, private=not public)
    except HfHubHTTPError as error:
        if http_status(error) not in _MAY_EXIST:
            raise
    repository = api.create_repo(name, private=not public, exist_ok=True)
    info = api.model_info(repository.repo_id)
    if not info.private and not public:
        raise InputError(f"{repository.repo_id} exists and is public. Add --public to upload to it, or choose another.")
    if info.private and public:
        log.warning("%s exists and is private, and stays so. Change that in its settings on the hub.", info.id)
    old_files = (file.rfilename for file in info.siblings or ())
    if kept := [name for name in old_files if name.endswith(_WEIGHT_SUFFIXES) and not (folder / name).exists()]:
        if (_CTRANSLATE2_WEIGHTS in kept) or (folder / _CTRANSLATE2_WEIGHTS).exists():
            problem = f"{info.id} holds {kept[0]}, and CTranslate2 can't share a config.json with other formats."
            raise InputError(f"{problem} Choose another repository.")
        log.warning("%s keeps weights of an earlier upload, which may be another model's: %s.", info.id, kept[0])
    return repository
