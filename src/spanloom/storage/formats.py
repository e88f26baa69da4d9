"""The format version that Spanloom writes into its JSON files, and checks when it reads them."""

from pathlib import Path
from typing import Any

from spanloom.errors import InputError
from spanloom.storage.files import read_json

FORMAT = 1
FORMAT_HEADER = {"format": FORMAT, "needs": "0.1"}  # "needs" is the first Spanloom release that reads this format.


def read_versioned(path: Path, advice: str = "") -> dict[str, Any]:
    """Read a file of Spanloom's. If it is missing or damaged, the error ends with `advice`."""
    try:
        document = read_json(path)
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. {advice}".strip()) from None
    return check_format(document, path)


def check_format(document: dict[str, Any], path: object) -> dict[str, Any]:
    if not isinstance(document.get("format"), int):
        raise InputError(f"{path} was not written by Spanloom: it has no format version.")
    if document["format"] > FORMAT:
        raise InputError(
            f"{path} has format {document['format']}, and this version reads {FORMAT}. "
            f"Upgrade Spanloom to {document.get('needs', 'its newest version')} or later."
        )
    return document
