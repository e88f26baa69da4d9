"""Code works on local folders alone. These bring a URL's files here, and a folder's files there."""

import logging
import re
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from spanloom.errors import InputError
from spanloom.storage.cache import cache_place, is_cut_off
from spanloom.storage.files import PARTIAL, expand_user, read_json, write_json
from spanloom.storage.manifest import MANIFEST
from spanloom.storage.stores import Bucket, StoreError, is_url

log = logging.getLogger(__name__)
_COMMITS = (MANIFEST, "shard.json", "config.json")  # Each says that its folder is whole, and so goes last.


def local_copy(url: str, wanted: Callable[[str], bool] = lambda name: True, purpose: str = "") -> Path:
    """The folder `url` in the cache, with at least the `wanted` files.

    Only changes are fetched, and the last copy serves if the store is away. A `purpose` has a copy of its own.
    """
    store, place = Bucket(url), cache_place("copies", url.rstrip("/") + purpose)
    folder, index = place / "files", place / "listing.json"

    def missing(names: Iterable[str]) -> list[str]:
        return [name for name in names if wanted(name) and not (folder / name).is_file()]

    with FileLock(place.with_suffix(".lock")):
        known = read_json(index) if index.is_file() else {}
        is_whole = any(map(wanted, known)) and not missing(known)
        if is_cut_off() and is_whole:
            log.info("HF_HUB_OFFLINE is set, so the cache's copy of %s is used.", url)
            return folder
        try:
            listing = store.listing()
            listing = {name: own for name, own in listing.items() if _is_committed(name, listing)}
        except StoreError as error:
            if not is_whole:
                raise InputError(f"{url} can't be read. {error}") from None
            log.warning("The copy in the cache is used. %s", error)
            return folder
        if not any(map(wanted, listing)):
            raise InputError(f"There is nothing at {url}.")
        for name in (name for name in known | listing if listing.get(name) != known.get(name)):
            (folder / name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (folder / parent).rmdir()
        write_json(index, listing)
        for name in missing(listing):
            store.get(name, partial := place / PARTIAL)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            partial.replace(folder / name)
    return folder


def _is_committed(name: str, listing: Container[str]) -> bool:
    """A live run's newest checkpoint may be half uploaded."""
    checkpoint = re.match(r"checkpoints/\d+/", name)
    return not checkpoint or checkpoint[0] + MANIFEST in listing


def upload(folder: Path, store: Bucket, is_there: Callable[[str], bool] = lambda name: False) -> None:
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    for name in sorted(names, key=lambda name: (name.endswith(_COMMITS), -name.count("/"), name)):
        if not (is_there(name) or name.startswith(".") or "/." in name):
            store.put(folder / name, name)


@contextmanager
def written_to(out: object) -> Iterator[Path]:
    """The folder `out`; or, for a URL, a scratch folder whose files go there if the block succeeds."""
    if not is_url(out):
        yield expand_user(str(out))
        return
    if (store := Bucket(str(out))).listing():
        raise InputError(f"{out} already holds other files. Choose a new --out.")
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        upload(Path(scratch), store)
