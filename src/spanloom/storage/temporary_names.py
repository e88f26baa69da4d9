"""Names the hidden files and folders of an atomic write, and cleans up after a writer that was killed.

A name is `.NAME.HOST-PID-RANDOM.SUFFIX`. So no two writers share one, and it tells whether its writer is still alive.
"""

import glob
import os
import re
import shutil
import socket
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"  # of a file or folder that is still being written, or is being deleted
BACKUP_SUFFIX = ".replaced"  # of a complete folder that has made way for its replacement
_NAME = re.compile(r"\.(?P<name>.+)\.(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{8}\.(partial|replaced)")


def temporary_path(path: Path, suffix: str = PARTIAL_SUFFIX) -> Path:
    return path.with_name(f".{path.name}.{_host_id()}-{os.getpid()}-{uuid.uuid4().hex[:8]}{suffix}")


def recover_path(path: Path) -> None:
    """Clean up after the writers of `path` that are known to be dead. This needs no lock."""
    entries = path.parent.glob(f".{glob.escape(path.name)}.*")
    with suppress(FileNotFoundError):  # Another process is doing the same.
        _recover(entry for entry in entries if _is_writer_alive(entry) is False)


def recover_folder(folder: Path, pattern: str = "**/.*") -> None:
    """Clean up after the earlier writers within `folder`, on any host. The caller must hold the folder's lock."""
    entries = sorted(folder.glob(pattern), reverse=True)
    # Some writers, such as that of a report, take no lock. A restarted container can have its predecessor's PID.
    _recover(entry for entry in entries if not _is_writer_alive(entry) or f"-{os.getpid()}-" in entry.name)


def discard(path: Path) -> None:
    """Delete a file or folder if it exists. It is renamed first, so that a half-deleted one never has its name."""
    with suppress(FileNotFoundError):
        match = _NAME.fullmatch(path.name)
        delete(path.rename(temporary_path(path.with_name(match["name"]) if match else path)))


def delete(path: Path) -> None:
    """Delete a partial file or folder as far as possible. What remains is deleted by a later recovery."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _recover(entries: Iterable[Path]) -> None:
    """Delete partial files, and put back each folder whose replacement was never committed."""
    for entry in entries:
        if entry.suffix == PARTIAL_SUFFIX:
            delete(entry)
        elif match := _NAME.fullmatch(entry.name):
            original = entry.with_name(match["name"])
            if original.exists():
                discard(entry)
            else:
                entry.rename(original)


def _is_writer_alive(entry: Path) -> bool | None:
    """Return None if that can't be known from this host."""
    match = _NAME.fullmatch(entry.name)
    if not match or match["host"] != _host_id():
        return None
    try:
        os.kill(int(match["pid"]), 0)  # Signal 0 only checks that the process exists.
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _host_id() -> str:
    """Identify the scope of a PID. Containers that share a host's name differ in their PID namespace."""
    namespace = Path("/proc/self/ns/pid")
    return f"{zlib.crc32(f'{socket.gethostname()} {namespace.exists() and namespace.stat().st_ino}'.encode()):08x}"
