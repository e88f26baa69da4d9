"""Opens a run for work, whether it lies in a folder or under a URL."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from spanloom.runs.folder import RunFolder
from spanloom.runs.mirror import Mirror
from spanloom.storage.files import expand_user
from spanloom.storage.stores import is_url


@contextmanager
def opened(out: str | os.PathLike[str]) -> Iterator[tuple[RunFolder, Callable[[], None]]]:
    """The folder to work in, and what has it uploaded as it stands. The block's end waits for a last upload."""
    if is_url(out):
        with Mirror(str(out)) as mirror:
            yield mirror.folder, mirror.sync
    else:
        yield RunFolder(expand_user(out)), lambda: None
