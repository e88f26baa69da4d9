"""Copies folders between a URL and the local disk, so that the rest of the code handles only local folders."""

import logging
import re
import tempfile
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from spanloom.errors import InputError
from spanloom.storage.cache import cache_path
from spanloom.storage.files import expand_user, read_json, write_json
from spanloom.storage.manifest import MANIFEST
from spanloom.storage.offline import prefers_cache, require_fetchable
from spanloom.storage.outages import OutageError
from spanloom.storage.stores import Bucket, StoreError, is_url
from spanloom.storage.temporary_names import PARTIAL_SUFFIX

log = logging.getLogger(__name__)
_UPLOADED_LAST = (MANIFEST, "shard.json", "config.json")  # Each of these marks its folder as complete.


def local_copy(
    url: str, is_wanted: Callable[[str], bool] = lambda name: True, purpose: str = "", is_input: bool = True
) -> Path:
    """Return a cached copy of the folder at `url`, holding at least the files that `is_wanted` accepts.

    Only changes are downloaded. If the store is unreachable, the last copy is used. Each `purpose` has a separate copy.
    Offline mode applies only if `is_input`.
    """
    store = Bucket(url)
    entry = cache_path("copies", url.rstrip("/") + purpose)
    folder = entry / "files"
    with FileLock(entry.with_suffix(".lock")):
        old_listing = read_json(entry / "listing.json") if (entry / "listing.json").is_file() else {}
        old_files = [folder / name for name in old_listing if is_wanted(name)]
        is_complete = bool(old_files) and all(path.is_file() for path in old_files)
        if is_input and is_complete and prefers_cache(url):
            log.info("Offline mode is on, so the cached copy of %s is used.", url)
            return folder
        if is_input:
            require_fetchable(url)
        try:
            listing = store.listing()
        except StoreError as error:
            if not is_complete:
                error_type = OutageError if error.is_outage else InputError
                raise error_type(f"{url} can't be read. {error}") from None
            log.warning("Using the cached copy. %s", error)
            return folder
        listing = {name: version for name, version in listing.items() if _is_committed(name, listing)}
        if not any(map(is_wanted, listing)):
            raise InputError(f"There is nothing at {url}.")
        if any(is_wanted(name) and not listing[name] and (folder / name).is_file() for name in listing):
            log.warning("%s does not say when its files change. If they have, delete the copy in %s.", url, entry)
        changed = [name for name in old_listing | listing if listing.get(name) != old_listing.get(name)]
        for name in changed:
            (folder / name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (folder / parent).rmdir()
        write_json(entry / "listing.json", listing)
        for name in listing:
            if is_wanted(name) and not (folder / name).is_file():
                store.get(name, entry / PARTIAL_SUFFIX)
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (entry / PARTIAL_SUFFIX).replace(folder / name)
    return folder


def _is_committed(name: str, listing: Container[str]) -> bool:
    """Return False for a file of a checkpoint that has no manifest yet, which a live run may still be uploading."""
    checkpoint = re.match(r"checkpoints/\d+/", name)
    return not checkpoint or checkpoint[0] + MANIFEST in listing


def upload(folder: Path, store: Bucket, is_uploaded: Callable[[str], bool] = lambda name: False) -> None:
    """Upload the files in `folder`, except hidden ones and those for which `is_uploaded` is true."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    for name in sorted(names, key=lambda name: (name.endswith(_UPLOADED_LAST), -name.count("/"), name)):
        if not (is_uploaded(name) or name.startswith(".") or "/." in name):
            store.put(folder / name, name)


@contextmanager
def output_folder(out: object) -> Iterator[Path]:
    """Yield the folder `out`. For a URL, yield a temporary folder, and upload it if the block succeeds."""
    if not is_url(out):
        yield expand_user(str(out))
        return
    store = Bucket(str(out))
    if store.listing():
        raise InputError(f"{out} already holds other files. Choose a new --out.")
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        upload(Path(scratch), store)
