"""Keeps the addresses of private files out of an export, which is made to be shared."""

import re
from urllib.parse import urlsplit

from spanloom.models.released import hub_name
from spanloom.storage.stores import is_url

_HUB_MODEL = re.compile(r"(?P<id>\w[\w.-]*/[\w.-]+)(@.+)?", re.ASCII)


def without_folder(address: str) -> str:
    """Return the last name in a path or URL. A name on the hub is public, and is returned whole."""
    if is_url(address) and not address.startswith("hf://"):
        return urlsplit(address).path.rstrip("/").rpartition("/")[2] or "a remote folder"
    return address.rstrip("/").rpartition("/")[2] if address.startswith(("/", "./", "../", "~")) else address


def public_model_name(source: str) -> str:
    """Return a model's name on the hub, or else the name of its folder."""
    return without_folder(hub_name(source))


def hub_id(source: str) -> str | None:
    """Return the OWNER/NAME of a hub model, or None for a path or a URL."""
    match = _HUB_MODEL.fullmatch(hub_name(source))
    return match["id"] if match else None
