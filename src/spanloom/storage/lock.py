"""A lock that keeps other processes out of a local folder. The operating system releases it if its holder dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from spanloom.errors import InputError

LOCK_FILE = ".lock"


@contextmanager
def lock_folder(folder: Path, name: str | None = None) -> Iterator[None]:
    """Hold the folder's lock, or raise if another process has it. The error calls the folder `name`, if given."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(timeout=0.5)  # This outlasts the moment for which `is_locked` holds the lock.
    except Timeout:
        raise InputError(f"Another process is using {name or folder}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    """Return whether a live process holds the folder's lock."""
    try:
        with FileLock(folder / LOCK_FILE, timeout=0):
            return False
    except OSError:  # This includes Timeout. A read-only folder can't be tested, so it counts as locked.
        return True
