"""manifest.json lists a folder's files with sizes and hashes. It is written last, to prove the folder complete."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from spanloom.errors import InputError
from spanloom.storage.files import read_json, write_json

MANIFEST = "manifest.json"


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def combined_hash(hashes: Iterable[str]) -> str:
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def drop_from_manifest(folder: Path, prefix: str) -> None:
    files = read_json(folder / MANIFEST)["files"]
    write_json(folder / MANIFEST, {"files": {name: files[name] for name in files if not name.startswith(prefix)}})


def write_manifest(folder: Path) -> None:
    paths = _list_files(folder)
    files = {name: {"bytes": path.stat().st_size, "sha256": file_hash(path)} for name, path in paths.items()}
    write_json(folder / MANIFEST, {"files": files})


def find_damage(folder: Path) -> str | None:
    """Describe the first way in which the folder differs from its manifest, or return None if it matches."""
    try:
        listed = read_json(folder / MANIFEST).get("files")
    except InputError:
        listed = None
    if not listed or not isinstance(listed, dict) or not all(isinstance(entry, dict) for entry in listed.values()):
        return f"{MANIFEST} is missing or unreadable"
    present = _list_files(folder)  # Names are looked up here, so that a manifest can't point outside its folder.
    for name, entry in listed.items():
        if name not in present:
            return f"{name} is missing"
        if (size := present[name].stat().st_size) != entry.get("bytes"):
            return f"{name} has {size} bytes instead of {entry.get('bytes')}"
        if file_hash(present[name]) != entry.get("sha256"):
            return f"{name} does not match its hash"
    return None


def _list_files(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
