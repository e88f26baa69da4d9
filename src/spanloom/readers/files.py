"""Lines of a text file, whatever encoding, compression and line endings it was saved with."""

import bz2
import codecs
import glob
import gzip
import hashlib
import io
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from spanloom.errors import InputError, suggest
from spanloom.storage.download import WEB_PAGE
from spanloom.storage.files import expand_user
from spanloom.storage.hub_data import hub_files
from spanloom.storage.manifest import file_hash
from spanloom.storage.remote_files import remote_file, remote_files

log = logging.getLogger(__name__)
LONGEST_ROW = 2**24  # characters
_BLOCK = 2**20
_MARKS = [  # UTF-32's marks come first, as one of them begins with UTF-16's.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_COMPRESSED: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
ZIP, PARQUET = b"PK\x03\x04", b"PAR1\x15"
_BINARY = {ZIP: "a spreadsheet or zip archive", b"\xd0\xcf\x11\xe0": "an old Office file", PARQUET: "Parquet"}
_ARCHIVE = re.compile(
    rb"(?s).{257}ustar[\0 ]|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18"
)  # tar, zstd, …, lz4
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
# Western text has accented letters among plain ones. Whole words of high bytes are another script's code page.
_NOT_WINDOWS_1252 = re.compile(rb"[\xc0-\xff]{4}|[\xa1-\xff]{6}|[\x81\x8d\x8f\x90\x9d]")


def find_files(pattern: str) -> list[Path]:
    """The file of that name, or else the files that it matches as a glob, in order."""
    if pattern.startswith("hf://"):
        return hub_files(pattern)
    if "://" in pattern:
        return _copied(pattern)
    path = expand_user(pattern)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, or a glob such as {path / '*.csv'}.")
    if path.exists():
        return [path]
    # The folders that exist are names, even if they hold brackets.
    base = next(parent for parent in path.parents if parent.is_dir())
    matches = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    if files := [base / match for match in sorted(matches) if (base / match).is_file()]:
        return files
    neighbours = sorted(entry.name for entry in base.iterdir() if not entry.name.startswith("."))
    raise InputError(f"There is no file {path}. {suggest(path.relative_to(base).parts[0], neighbours, 8)}".strip())


def _copied(url: str) -> list[Path]:
    """A store's files, through the cache."""
    return [remote_file(name, info) for name, info in sorted(remote_files(url).items())]


def unpacker(head: bytes) -> Callable[[BinaryIO], Any] | None:
    """What decompresses a file that begins so, if it needs that."""
    return next((unpack for magic, unpack in _COMPRESSED.items() if re.match(magic, head)), None)


def known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not an encoding. Examples: utf-8, cp1256, shift_jis.") from None
    return codecs.lookup(name).name


class TextFile:
    """A text that can be read any number of times. `content` stands in for the file, as for standard input."""

    was_guessed = False  # its encoding, that is

    def __init__(self, path: Path, encoding: str | None = None, content: bytes | None = None) -> None:
        try:
            self.path, self._encoding = path, encoding and known_encoding(encoding)
        except ValueError as error:
            raise InputError(str(error)) from None
        # A pipe can be read only once.
        self._content = path.read_bytes() if content is None and path.is_fifo() else content

    @property
    def suffix(self) -> str:
        return Path(re.sub(r"\.(gz|bz2|xz)$", "", self.path.name.lower())).suffix

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {problem}")

    @cached_property
    def head(self) -> bytes:
        with self.opened() as file:
            return file.read(4096)

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides how it is read, which its folder does not."""
        with self.opened():
            content = file_hash(self.path) if self._content is None else hashlib.sha256(self._content).hexdigest()
        return content + self.suffix

    def as_bytes(self) -> io.BytesIO:
        with self.opened() as file:
            return io.BytesIO(file.read())

    def lines(self, whole: bool = False, only_at_line_feeds: bool = False) -> Iterator[str]:
        """Each line with its ending. `whole` lifts the limit, for a file that may be all on one line.

        `only_at_line_feeds` counts as `wc -l` does, if the file has any: crawled text has stray carriage returns.
        """
        newline = "\n" if only_at_line_feeds and (b"\n" in self.head or b"\r" not in self.head) else ""
        with self.opened() as binary:
            text, number = io.TextIOWrapper(binary, self.encoding, newline=newline), 0
            try:
                while line := text.readline(-1 if whole else LONGEST_ROW + 1):
                    number += 1
                    if len(line) > LONGEST_ROW and not whole:
                        raise self.error(number, f"it is longer than the limit of {LONGEST_ROW:,} characters.")
                    yield line.lstrip("\ufeff")  # Files joined with `cat` have marks further down too.
            except UnicodeError:
                raise InputError(f"{self.path} is not valid {self.encoding}. Save it again as UTF-8.") from None

    @cached_property
    def first_character(self) -> str:
        """The first that is not a space."""
        return self.head.decode(self.encoding, "ignore").lstrip("\ufeff").lstrip()[:1]

    @cached_property
    def encoding(self) -> str:
        head = self.head
        for magic, kind in _BINARY.items():
            if head.startswith(magic):
                raise InputError(f"{self.path} is {kind}, not a text file. Save it as text, or a table as CSV.")
        if _ARCHIVE.match(head):
            raise InputError(
                f"{self.path} is an archive, or is compressed with other than gzip, bzip2 or xz. Unpack it."
            )
        if WEB_PAGE.match(head) and self.suffix != ".txt":
            raise InputError(f"{self.path} is a web page, not data. A download may have saved an error page instead.")
        if marked := next((name for mark, name in _MARKS if head.startswith(mark)), None):
            return marked
        if self._encoding:
            return self._encoding
        # Without its mark, UTF-16 shows in the zero half of every space, comma and line end.
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 50:
            return "utf-16-be" if even > odd else "utf-16-le"
        return self._byte_encoding()

    @cached_property
    def likely_encoding(self) -> str:
        """Told from the beginning alone, for files too large to read twice. A stray byte leaves it UTF-8."""
        with self.opened() as file:
            sample = file.read(_BLOCK) + file.readline(_BLOCK)
        shows_utf8 = b"\0" not in self.head and any(not x.isascii() and _is_utf8(x) for x in sample.splitlines())
        is_cut = len(sample) == 2 * _BLOCK
        return TextFile(self.path, self._encoding or ("utf-8" if shows_utf8 or is_cut else None), sample).encoding

    def _byte_encoding(self) -> str:
        """UTF-8 if all of the file is, and Windows-1252 if it plainly is. Anything else would be a guess."""
        if (bad_line := self._first_line_not_utf8()) is None:
            return "utf-8"
        with self.opened() as file:
            while block := file.read(_BLOCK) + file.readline(_BLOCK):
                if any(_UTF8_CHARACTER.search(line) and _is_utf8(line) for line in block.splitlines()):
                    raise self.error(bad_line, "it is not UTF-8, though other lines are. Mend or remove that line.")
                if _NOT_WINDOWS_1252.search(block):
                    raise self.error(
                        bad_line,
                        "it is neither UTF-8 nor Windows-1252. Save the file as UTF-8, or name its encoding, as in "
                        "`format: {encoding: cp1256}` in a task or `--encoding cp1256` on a command.",
                    )
        log.warning("%s is not UTF-8 (see line %d), and is read as Windows-1252.", self.path, bad_line)
        self.was_guessed = True
        return "cp1252"

    def _first_line_not_utf8(self) -> int | None:
        decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
        with self.opened() as file:
            try:
                while block := file.read(_BLOCK):
                    decoder.decode(block)
                    line += block.count(b"\n")
                decoder.decode(b"", final=True)
            except UnicodeDecodeError as error:
                return line + error.object.count(b"\n", 0, error.start)
        return None

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") if self._content is None else io.BytesIO(self._content) as file:
                unpack = unpacker(file.read(10))
                file.seek(0)
                yield unpack(file) if unpack else file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{self.path} can't be read: {getattr(error, 'strerror', None) or error}.") from None


def _is_utf8(line: bytes) -> bool:
    return line.decode("utf-8", "ignore").encode() == line
