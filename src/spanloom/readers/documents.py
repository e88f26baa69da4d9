"""The documents in a file of raw text."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from spanloom.errors import InputError, suggest
from spanloom.readers.files import LONGEST_ROW, PARQUET, ZIP, TextFile, unpacker
from spanloom.readers.inputs import Part
from spanloom.readers.objects import ABSENT, find
from spanloom.readers.rows import TableFormat, Wanted
from spanloom.readers.tables import is_table, read_table

PLAIN = ("line", "paragraph", "file")
_SAMPLED = 2**20
_LOOKED_AT = 20  # lines
_BOUNDARIES = {"line": b"", "jsonl": b"", "pieces": b"", "paragraph": rb"\s*$", "wiki": b"</doc>"}
KINDS = {
    "line": "plain text, a document to a line",
    "paragraph": "plain text, with blank lines between documents",
    "file": "plain text, a document to a file",
    "jsonl": "JSON Lines",
    "table": "tables",
    "wiki": "WikiExtractor's articles",
    "pieces": "SentencePiece's pieces",
}

Numbered = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class Reading:
    field: str = "text"
    documents: str = "line"  # in plain text: a line, what stands between blank lines, or the file
    encoding: str | None = None
    skip_broken: bool = False
    normalizer: str = ""  # its steps, with commas between them

    def __post_init__(self) -> None:
        if self.documents not in PLAIN:
            raise InputError(f"--documents can't be {self.documents!r}. {suggest(self.documents, PLAIN)}")

    def kind(self, file: TextFile) -> str:
        """Told from what most of its first lines are, since any one of them may be broken."""
        if file.head.startswith((ZIP, PARQUET)) or file.suffix in (".csv", ".tsv", ".tab", ".parquet"):
            return "table"
        lines = list(islice(filter(None, map(str.strip, _sample(file).lstrip("\ufeff").split("\n"))), _LOOKED_AT))
        first, words = "".join(lines[:1]), " ".join(lines).split()
        if first.startswith("<doc "):
            return "wiki"
        objects = [own for own in map(_object, lines) if own is not None]
        # A text may well hold JSON, but then not with the very field that is asked for.
        objects = [own for own in objects if file.suffix != ".txt" or find(own, self.field) is not ABSENT]
        if objects and 2 * len(objects) >= len(lines) and not first.startswith("["):
            return "jsonl"
        if is_table(file):
            return "jsonl" if file.suffix in (".jsonl", ".ndjson") and not first.startswith("[") else "table"
        return "pieces" if 20 * sum(word.startswith("▁") for word in words) > len(words) else self.documents

    def parts(self, whole: Part, size: int) -> list[Part]:
        """A large file is cut between documents, if it lies here and is not compressed."""
        if whole.is_remote or whole.size <= size:
            return [whole]
        with Path(whole.address).open("rb") as raw, whole.opened(self.encoding) as file:
            if unpacker(raw.read(10)) or (boundary := _BOUNDARIES.get(self.kind(file))) is None:
                return [whole]
            return whole.cut(size, re.compile(boundary)) if "\n".encode(file.likely_encoding) == b"\n" else [whole]


class Documents:
    """Goes through a part, and yields each document's text. Those that are empty are passed over."""

    def __init__(self, part: Part, reading: Reading, normalize: Callable[[str], str]) -> None:
        self._part, self._reading, self._normalize = part, reading, normalize
        self.kind = ""  # known once the first is yielded
        self.skipped = 0
        self.dropped = 0  # by the normalizer
        self.first_skipped = ""

    @property
    def are_pieces(self) -> bool:
        """SentencePiece's, with spaces between them."""
        return self.kind == "pieces"

    def __iter__(self) -> Iterator[str]:
        part, reading = self._part, self._reading
        with part.opened(reading.encoding) as file:
            self.kind = kind = reading.kind(TextFile(Path(part.address), reading.encoding) if part.start else file)
            for line, text in self._numbered(file, kind):
                if not text or text.isspace():
                    continue
                try:
                    text.isascii() or text.encode()
                except UnicodeError:
                    self._broken(line, "it is not valid Unicode. If the file is not UTF-8, name its --encoding.")
                else:
                    if kept := text.strip() if self.are_pieces else self._normalize(text.strip()):
                        yield kept
                    self.dropped += not kept

    def _numbered(self, file: TextFile, kind: str) -> Numbered:
        if kind == "table":
            rows = read_table(file, Wanted([self._reading.field]), TableFormat()).rows
            return ((row.line, row.fields[self._reading.field]) for row in rows)
        lines = self._lines(file)
        if kind == "jsonl":
            return self._fields(lines)
        if kind == "wiki":
            return self._articles(lines)
        if kind in ("line", "pieces"):
            return lines
        groups = groupby(lines, lambda pair: kind == "paragraph" and pair[1].isspace())
        return ((own[0][0], "".join(text for _, text in own)) for own in (list(group) for _, group in groups))

    def _lines(self, file: TextFile) -> Numbered:
        encoding, number = file.likely_encoding, 0
        with file.opened() as binary:
            text = io.TextIOWrapper(binary, encoding, "surrogateescape" if "\n".encode(encoding) == b"\n" else "strict")
            try:
                while line := text.readline(LONGEST_ROW + 1):
                    number += 1
                    if len(line) <= LONGEST_ROW:
                        yield number, line.lstrip("\ufeff\x1a")
                        continue
                    self._broken(number, f"it is longer than the limit of {LONGEST_ROW:,} characters.")
                    while line and not line.endswith("\n"):
                        line = text.readline(LONGEST_ROW)
            except UnicodeError:
                raise InputError(f"{file.path} is not valid {encoding}. Save it again as UTF-8.") from None

    def _fields(self, lines: Numbered) -> Numbered:
        name, first = self._reading.field, list(islice(lines, _LOOKED_AT))
        has_found = any(find(_object(line), name) is not ABSENT for _, line in first)
        for number, line in chain(first, lines):
            try:
                record: Any = json.loads(line) if line.strip() else {name: ""}
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "nested too deep").removesuffix(" at").removesuffix(" starting")
                self._broken(number, f"it is not valid JSON ({reason}).")
                continue
            value = find(record, name) if isinstance(record, dict) else ABSENT
            if isinstance(value, str) or value is None:
                has_found = True
                yield number, value or ""
            elif value is ABSENT and isinstance(record, dict) and not has_found and not self._part.start:
                # Skipping must not turn a wrong name into an empty corpus.
                advice = suggest(name, record)
                raise InputError(f"{self._part.address}, line {number}: there is no field {name!r} (--field). {advice}")
            else:
                self._broken(number, f"it has no text under {name!r}.")

    def _articles(self, lines: Numbered) -> Numbered:
        start, body = 0, list[str]()
        for number, line in lines:
            if line.startswith("<doc "):
                if start:
                    self._broken(start, "this article has no </doc>.")
                start, body = number, []
            elif start and line.startswith("</doc>"):
                yield start, "".join(body)
                start = 0
            elif start:
                body.append(line)
            elif not line.isspace():
                self._broken(number, "this line is outside any <doc>.")
        if start:
            self._broken(start, "this article has no </doc>. Is the file cut short?")

    def _broken(self, line: int, problem: str) -> None:
        if not self.skipped:
            self.first_skipped = f"{self._part.address}, line {self._part.lines_before() + line}: {problem}"
        if not self._reading.skip_broken:
            raise InputError(f"{self.first_skipped} Mend it, or leave such records out with --skip-broken.")
        self.skipped += 1


def _object(line: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        return value if isinstance(value := json.loads(line), dict) else None
    return None


def _sample(file: TextFile) -> str:
    with file.opened() as binary:
        return binary.read(_SAMPLED).decode(file.likely_encoding, "ignore")
