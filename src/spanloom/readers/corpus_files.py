"""Finds the files of a corpus, local or remote, and splits them into parts that can be read independently."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import Any, BinaryIO

from spanloom.errors import InputError
from spanloom.readers.files import MAX_LINE_LENGTH, TextFile, find_files
from spanloom.storage.files import expand_user
from spanloom.storage.remote_files import download_file, list_remote_files

_HASHED_BYTES = 2**16  # at each of the start, middle and end of a part
_IGNORED_FILES = ("meta.dat", "README.md", "LICENSE")


class CorpusFile(TextFile):
    sample_size = 2**20  # A corpus file may not fit in memory, so its encoding is detected from the start alone.


@dataclass(frozen=True)
class FilePart:
    """The bytes of a file from `start` to `end`."""

    address: str  # a path or a URL
    size: int  # of the whole file
    start: int
    end: int

    @property
    def is_remote(self) -> bool:
        return "://" in self.address

    @property
    def real_address(self) -> str:
        """The address with links resolved, which is the same for every name of one file."""
        path = self.address.removeprefix("file://")
        return self.address if "://" in path else os.path.realpath(path)

    @property
    def identity(self) -> list[Any]:
        """The file name, byte range and a hash of samples: independent of the folder, and cheap for terabytes."""
        digest = hashlib.sha256()
        if not self.is_remote:
            with Path(self.address).open("rb") as file:
                for offset in (self.start, (self.start + self.end) // 2, max(self.start, self.end - _HASHED_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(min(_HASHED_BYTES, self.end - offset)))
        return [self.address.rpartition("/")[2], self.start, self.end, digest.hexdigest()[:16]]

    @contextmanager
    def open(self, encoding: str | None) -> Iterator[CorpusFile]:
        """Open the part as text. A remote file is kept on disk only while it is open."""
        if self.is_remote:
            with tempfile.TemporaryDirectory() as scratch:
                copy = download_file(self.address, Path(scratch))
                try:
                    yield CorpusFile(copy, encoding)
                except InputError as error:
                    raise InputError(str(error).replace(str(copy), self.address)) from None
        elif self.end - self.start == self.size:
            yield CorpusFile(Path(self.address), encoding)
        else:
            with Path(self.address).open("rb") as file:
                file.seek(self.start)
                yield CorpusFile(Path(self.address), encoding, file.read(self.end - self.start))

    def count_lines_before(self) -> int:
        count = 0
        if self.start:
            with Path(self.address).open("rb") as file:
                while block := file.read(min(2**20, self.start - file.tell())):
                    count += block.count(b"\n")
        return count

    def split(self, max_size: int, boundary: re.Pattern[bytes]) -> list["FilePart"]:
        """Split the file into similar parts of at most about `max_size`, each ending in a line matching `boundary`."""
        count = ceil(self.size / max_size)
        step = max_size // 32  # Lengths are rounded up to this, so that a small edit moves no cut before it.
        length = ceil(self.size / (count * step)) * step
        cuts = [0]
        with Path(self.address).open("rb") as file:
            for number in range(1, count):
                file.seek(max(cuts[-1], min(self.size, number * length)))
                cuts.append(_seek_past_boundary(file, boundary))
        return [replace(self, start=start, end=end) for start, end in pairwise(sorted({*cuts, self.size}))]


def find_corpus_files(patterns: Sequence[str]) -> list[FilePart]:
    """Return one whole-file part for each non-empty file that the patterns match. Folders are searched recursively."""
    sizes: dict[str, int] = {}
    for pattern in patterns:
        if "://" in pattern:
            sizes |= {url: info["size"] or 1 for url, info in list_remote_files(pattern).items()}
        else:
            path = expand_user(pattern)
            files = _list_folder(path) or find_files(str(path))
            sizes |= {str(file.parent.resolve() / file.name): file.stat().st_size for file in files}
    sizes = {address: size for address, size in sizes.items() if size and not address.endswith("/meta.dat")}
    if not sizes:
        raise InputError(f"There is no text in {', '.join(patterns)}.")
    return [FilePart(address, size, 0, size) for address, size in sorted(sizes.items())]


def _list_folder(folder: Path) -> list[Path]:
    listing = folder / "meta.dat"  # Cerebras lists its files here, each with its number of documents.
    if listing.is_file():
        names = [line.strip().rpartition(" ")[0] for line in TextFile(listing).lines() if line.strip()]
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise InputError(f"{listing} lists {missing[0]!r}, which is not there. A line is a file name and a count.")
        return [folder / name for name in names]
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name not in _IGNORED_FILES)
    return [path for path in files if not any(name.startswith(".") for name in path.relative_to(folder).parts)]


def _seek_past_boundary(file: BinaryIO, boundary: re.Pattern[bytes]) -> int:
    """Move past the next complete line that matches `boundary`, and return the new offset."""
    while (line := file.readline(MAX_LINE_LENGTH)) and not line.endswith(b"\n"):
        pass  # Skip the rest of the current line.
    while (line := file.readline(MAX_LINE_LENGTH)) and not (line.endswith(b"\n") and boundary.match(line)):
        pass
    return file.tell()
