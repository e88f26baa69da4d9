"""Files of raw text, here or behind a URL, cut into parts that can be read apart from each other."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

from spanloom.errors import InputError
from spanloom.readers.files import LONGEST_ROW, TextFile, find_files
from spanloom.storage.files import expand_user
from spanloom.storage.remote_files import fetch, remote_files

_SAMPLED = 2**16
_NOT_TEXT = ("meta.dat", "README.md", "LICENSE")


@dataclass(frozen=True)
class Part:
    """The bytes of a file from `start` to `end`."""

    address: str  # a path or a URL
    size: int  # of the whole file
    start: int
    end: int

    @property
    def is_remote(self) -> bool:
        return "://" in self.address

    @property
    def place(self) -> str:
        """The same for every name of one file."""
        return (
            self.address
            if self.is_remote and not self.address.startswith("file://")
            else os.path.realpath(self.address.removeprefix("file://"))
        )

    @property
    def identity(self) -> list[Any]:
        """The same on any machine that has the file, wherever it lies; and cheap enough for terabytes."""
        digest = hashlib.sha256()
        if not self.is_remote:
            with Path(self.address).open("rb") as file:
                for place in (self.start, (self.start + self.end) // 2, max(self.start, self.end - _SAMPLED)):
                    file.seek(place)
                    digest.update(file.read(min(_SAMPLED, self.end - place)))
        return [self.address.rpartition("/")[2], self.start, self.end, digest.hexdigest()[:16]]

    @contextmanager
    def opened(self, encoding: str | None) -> Iterator[TextFile]:
        """A remote file is on disk only for as long as it is read."""
        if self.is_remote:
            with tempfile.TemporaryDirectory() as scratch:
                copy = fetch(self.address, Path(scratch))
                try:
                    yield TextFile(copy, encoding)
                except InputError as error:
                    raise InputError(str(error).replace(str(copy), self.address)) from None
        elif self.end - self.start == self.size:
            yield TextFile(Path(self.address), encoding)
        else:
            with Path(self.address).open("rb") as file:
                file.seek(self.start)
                yield TextFile(Path(self.address), encoding, file.read(self.end - self.start))

    def lines_before(self) -> int:
        count = 0
        if self.start:
            with Path(self.address).open("rb") as file:
                while block := file.read(min(2**20, self.start - file.tell())):
                    count += block.count(b"\n")
        return count

    def cut(self, size: int, boundary: re.Pattern[bytes]) -> list["Part"]:
        """Parts of about equal length and at most about `size`, each ending with a line that matches `boundary`."""
        count, cuts, grain = -(-self.size // size), [0], size // 32
        length = -(-self.size // (count * grain)) * grain  # rounded, so that an edit moves no cut before it
        with Path(self.address).open("rb") as file:
            for number in range(1, count):
                file.seek(max(cuts[-1], min(self.size, number * length)))
                cuts.append(_after_boundary(file, boundary))
        ends = sorted({*cuts, self.size})
        return [replace(self, start=start, end=end) for start, end in pairwise(ends)]


def find_inputs(patterns: Sequence[str]) -> list[Part]:
    """Whole files, each once. A folder stands for the files in and below it."""
    sizes: dict[str, int] = {}
    for pattern in patterns:
        if "://" in pattern:
            sizes |= {url: info["size"] or 1 for url, info in remote_files(pattern).items()}
        else:
            path = expand_user(pattern)
            found = _in_folder(path) or find_files(str(path))
            sizes |= {str(own.parent.resolve() / own.name): own.stat().st_size for own in found}
    sizes = {address: size for address, size in sizes.items() if not address.endswith("/meta.dat")}
    if not any(sizes.values()):
        raise InputError(f"There is no text in {', '.join(patterns)}.")
    return [Part(address, size, 0, size) for address, size in sorted(sizes.items()) if size]


def _in_folder(folder: Path) -> list[Path]:
    if (listing := folder / "meta.dat").is_file():  # Cerebras lists its files, each with its number of documents.
        names = [line.strip().rpartition(" ")[0] for line in TextFile(listing).lines() if line.strip()]
        for name in (name for name in names if not (folder / name).is_file()):
            raise InputError(f"{listing} lists {name!r}, which is not there. A line is a file's name and its count.")
        return [folder / name for name in names]
    found = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name not in _NOT_TEXT)
    return [path for path in found if not any(name[0] == "." for name in path.relative_to(folder).parts)]


def _after_boundary(file: BinaryIO, boundary: re.Pattern[bytes]) -> int:
    while (line := file.readline(LONGEST_ROW)) and not line.endswith(b"\n"):
        pass  # That was the rest of a line.
    while (line := file.readline(LONGEST_ROW)) and not (line.endswith(b"\n") and boundary.match(line)):
        pass
    return file.tell()
