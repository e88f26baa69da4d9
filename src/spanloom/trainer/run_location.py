"""Opens a run for writing, whether it is in a local folder or under a URL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from spanloom.runs.folder import RunFolder
from spanloom.runs.mirror import Mirror
from spanloom.storage.files import expand_user
from spanloom.storage.stores import is_url


@contextmanager
def open_run(location: str | os.PathLike[str]) -> Iterator[tuple[RunFolder, Mirror | None]]:
    """Yield the local folder to work in and, for a URL, the mirror that uploads it. Exiting waits for the upload."""
    if is_url(location):
        with Mirror(str(location)) as mirror:
            yield mirror.folder, mirror
    else:
        yield RunFolder(expand_user(location)), None
