"""Finds files by name, glob or URL, and reads their lines in any encoding, compression and line ending."""

import bz2
import codecs
import copy
import glob
import gzip
import hashlib
import io
import logging
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, Self

import chardet

from spanloom.errors import InputError, suggest
from spanloom.storage.download import WEB_PAGE
from spanloom.storage.files import expand_user
from spanloom.storage.hub_data import hub_files
from spanloom.storage.manifest import file_hash
from spanloom.storage.remote_files import cached_download, list_remote_files

log = logging.getLogger(__name__)
MAX_LINE_LENGTH = 2**24  # in characters
SAMPLE_BYTES = 2**22  # how much of a larger file its encoding is detected from
UNDECODABLE = "\ufffd\u2060"  # marks invalid bytes. The word joiner tells it from a replacement character in the text.
codecs.register_error("spanloom.mark", lambda error: (UNDECODABLE, getattr(error, "end", 0)))
ZIP_MAGIC = b"PK\x03\x04"
PARQUET_MAGIC = b"PAR1\x15"
_BINARY = {ZIP_MAGIC: "a workbook or zip archive", b"\xd0\xcf\x11\xe0": "an old Office file", PARQUET_MAGIC: "Parquet"}
# The magic numbers of tar, zstd, 7z, rar and lz4.
_ARCHIVE = re.compile(rb"(?s).{257}ustar[\0 ]|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18")
_DECOMPRESSORS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ": lzma.open}
_ENCODING_HINT = "name its encoding, with `format: {encoding: NAME}` in a task or `--encoding NAME` on a command."


def find_files(pattern: str) -> list[Path]:
    """Return the file of that name, or else the glob's matches in order. Remote files are copied to the cache."""
    if pattern.startswith("hf://"):
        return hub_files(pattern)
    if "://" in pattern:
        return [cached_download(url, info) for url, info in sorted(list_remote_files(pattern).items())]
    path = expand_user(pattern)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, or a glob such as {path / '*.csv'}.")
    if path.exists():
        return [path]
    # Folders that exist are taken literally, even if their names hold glob characters such as brackets.
    base = next(parent for parent in path.parents if parent.is_dir())
    matches = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    if files := [base / match for match in sorted(matches) if (base / match).is_file()]:
        return files
    siblings = sorted(entry.name for entry in base.iterdir() if not entry.name.startswith("."))
    raise InputError(f"There is no file {path}. {suggest(path.relative_to(base).parts[0], siblings, 8)}".strip())


def find_one_file(pattern: str | os.PathLike[str]) -> Path:
    if len(files := find_files(str(pattern))) > 1:
        raise InputError(f"{pattern} matches {len(files)} files, but predict takes one.")
    return files[0]


def find_decompressor(file: BinaryIO) -> Callable[[BinaryIO], Any] | None:
    """Return the function that opens a compressed file, or None if it is not compressed. The file is rewound."""
    head = file.read(10)
    file.seek(0)
    return next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), None)


def check_encoding(name: str) -> str:
    """Return Python's canonical name for a text encoding, or raise a ValueError."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not an encoding. Examples: utf-8, cp1256, shift_jis.") from None
    return codecs.lookup(name).name


def log_encoding(path: Path, encoding: str) -> None:
    log.warning("%s is read as %s, not UTF-8. If that is wrong, %s", path, encoding, _ENCODING_HINT)


class TextFile:
    """A file, compressed or not, that can be read any number of times.

    `content`, or the file that is `stored_at` another path, replaces the bytes at `path`.
    """

    sample_size = -1  # how many of the first bytes the encoding is detected from; with -1, all are checked
    detected_encoding: str | None = None  # set once an encoding other than UTF-8 has been detected
    lines_at_hand: int | None = None  # For a pipe that is still open, how many lines can be read without waiting.
    _decoding_errors = "strict"

    def __init__(
        self, path: Path, encoding: str | None = None, content: bytes | None = None, stored_at: Path | None = None
    ) -> None:
        self.path = path
        try:
            self.named_encoding = encoding and check_encoding(encoding)
        except ValueError as error:
            raise InputError(str(error)) from None
        stored_at = stored_at or path
        if content is None and stored_at.is_fifo():  # A pipe reads only once.
            content = stored_at.read_bytes()
        self._content = content or b""
        self.stored_at = stored_at if content is None else None

    def lenient(self) -> Self:
        """Return this file, with UNDECODABLE in place of an error for bytes that are not valid in its encoding."""
        file = copy.copy(self)
        file._decoding_errors = "spanloom.mark"
        return file

    @property
    def suffix(self) -> str:
        """The lower-case suffix, ignoring that of the compression: `.csv` for `a.CSV.gz`."""
        return Path(re.sub(r"\.(gz|bz2|xz)$", "", self.path.name.lower())).suffix

    @cached_property
    def head(self) -> bytes:
        return self.read_bytes(4096)

    @cached_property
    def first_character(self) -> str:
        """The first character that is not whitespace."""
        return self.head.decode(self.encoding, "ignore").lstrip("\ufeff").lstrip()[:1]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content, and the suffix. Both decide how the file is read, and its folder does not."""
        with self.open():  # This turns an unreadable file into an InputError.
            digest = file_hash(self.stored_at) if self.stored_at else hashlib.sha256(self._content).hexdigest()
        return digest + self.suffix

    @cached_property
    def encoding(self) -> str:
        """The encoding that the user named, or else the one that chardet detects."""
        self._check_is_text()
        if self.named_encoding:
            return self.named_encoding
        data = self._encoding_sample() if self.sample_size < 0 else self.read_bytes(self.sample_size)
        encoding = chardet.detect(data, max_bytes=len(data) or 1)["encoding"] or "utf-8"  # It rejects a limit of 0.
        if encoding.lower() in ("ascii", "utf-8", "utf-8-sig"):  # An ASCII sample may be the start of a UTF-8 file.
            return "utf-8"
        log_encoding(self.path, encoding)
        self.detected_encoding = encoding
        return encoding

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {problem}")

    def encoding_error(self) -> InputError:
        return InputError(f"{self.path} is not valid {self.encoding}. Save it again as UTF-8, or {_ENCODING_HINT}")

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the decompressed bytes. Errors in reading them are raised as InputError."""
        try:
            with self.stored_at.open("rb") if self.stored_at else io.BytesIO(self._content) as file:
                decompress = find_decompressor(file)
                yield decompress(file) if decompress else file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{self.path} can't be read: {getattr(error, 'strerror', None) or error}.") from None

    def read_bytes(self, size: int = -1) -> bytes:
        with self.open() as file:
            return file.read(size)

    def lines(self, any_length: bool = False, lf_only: bool = False) -> Iterator[str]:
        """Yield each line with its ending. `any_length` lifts the length limit, for a file that may be one line.

        With `lf_only`, a file with line feeds is split only there, as by `wc -l`: web text has stray CRs.
        """
        newline = "\n" if lf_only and (b"\n" in self.head or b"\r" not in self.head) else ""
        with self.open() as binary:
            yield from self._decode_lines(binary, any_length, newline)

    def row_lines(self, any_length: bool = False) -> Iterator[str]:
        """Yield the lines for the one pass that reads the rows. Of a pipe, `lines` has only the first."""
        return self.lines(any_length)

    def _decode_lines(self, binary: BinaryIO, any_length: bool, newline: str) -> Iterator[str]:
        text = io.TextIOWrapper(binary, self.encoding, self._decoding_errors, newline)
        number = 0
        try:
            while line := text.readline(-1 if any_length else MAX_LINE_LENGTH + 1):
                number += 1
                if len(line) > MAX_LINE_LENGTH and not any_length:
                    raise self.error(number, f"it is longer than the limit of {MAX_LINE_LENGTH:,} characters.")
                yield line.lstrip("\ufeff")  # Files joined with `cat` have byte order marks further down too.
        except UnicodeError:
            raise self.encoding_error() from None

    def _encoding_sample(self) -> bytes:
        """Return a small file whole. Of a larger one that starts with ASCII, return the first lines that are not."""
        with self.open() as file:
            start = file.read(SAMPLE_BYTES)
            if not start.isascii() or b"\0" in start or b"\x1b" in start:  # UTF-16 and ISO-2022 look like ASCII.
                return start
            sample = bytearray()
            for block in iter(partial(file.read, SAMPLE_BYTES), b""):
                block += file.readline(SAMPLE_BYTES)
                if not block.isascii():
                    sample += b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
                if len(sample) >= SAMPLE_BYTES:
                    break
        return bytes(sample) or start

    def _check_is_text(self) -> None:
        for magic, kind in _BINARY.items():
            if self.head.startswith(magic):
                raise InputError(f"{self.path} is {kind}, not a text file. Save it as text, or a table as CSV.")
        if _ARCHIVE.match(self.head):
            raise InputError(f"{self.path} is an archive, or its compression is not gzip, bzip2 or xz. Unpack it.")
        if WEB_PAGE.match(self.head) and self.suffix != ".txt":
            raise InputError(f"{self.path} is a web page, not data. A download may have saved an error page instead.")
