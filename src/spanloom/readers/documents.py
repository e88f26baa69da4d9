"""Reads the documents in a corpus file, which may be of any kind that KINDS lists."""

import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from spanloom.errors import InputError, suggest
from spanloom.readers.corpus_files import CorpusFile, FilePart
from spanloom.readers.files import MAX_LINE_LENGTH, TextFile, find_decompressor
from spanloom.readers.objects import MISSING, lookup
from spanloom.readers.rows import ColumnSpec, TableFormat
from spanloom.readers.tables import detect_format, read_table

KINDS = {
    "line": "plain text, a document to a line",
    "paragraph": "plain text, with blank lines between documents",
    "file": "plain text, a document to a file",
    "jsonl": "JSON Lines",
    "table": "tables",
    "wiki": "WikiExtractor's articles",
    "pieces": "SentencePiece's pieces",
}
_PLAIN_KINDS = ("line", "paragraph", "file")
# For the kinds of file that can be split: a pattern that matches the last line of a document.
_BOUNDARIES = {"line": b"", "jsonl": b"", "pieces": b"", "paragraph": rb"\s*$", "wiki": b"</doc>"}
_SAMPLE_LINES = 20

_NumberedTexts = Iterator[tuple[int, str]]  # each text with the number of its first line


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading corpus files."""

    field: str = "text"  # the column or JSON field that holds the text
    documents: str = "line"  # what one document is in plain text: a line, a paragraph or the file
    encoding: str | None = None
    skip_broken: bool = False
    normalizer: str = ""  # the names of its steps, separated by commas

    def __post_init__(self) -> None:
        if self.documents not in _PLAIN_KINDS:
            raise InputError(f"--documents can't be {self.documents!r}. {suggest(self.documents, _PLAIN_KINDS)}")

    def detect_kind(self, file: TextFile) -> str:
        """Return a key of KINDS. It follows the majority of the first lines, since any one of them may be broken."""
        table_format = detect_format(file)
        if table_format not in (None, "json", "conll"):  # The suffixes of those two are also used for other kinds.
            return "table"
        sample = file.read_bytes(file.sample_size).decode(file.encoding, "ignore").lstrip("\ufeff")
        lines = list(islice(filter(None, map(str.strip, sample.split("\n"))), _SAMPLE_LINES))
        first_line = lines[0] if lines else ""
        if first_line.startswith("<doc "):
            return "wiki"
        objects = [value for value in map(_parse_object, lines) if value is not None]
        if file.suffix == ".txt":  # Plain text may well hold JSON, but hardly with the very field that is asked for.
            objects = [value for value in objects if lookup(value, self.field) is not MISSING]
        is_mostly_objects = bool(objects) and 2 * len(objects) >= len(lines)
        if (is_mostly_objects or file.suffix in (".jsonl", ".ndjson")) and not first_line.startswith("["):
            return "jsonl"
        if table_format:
            return "table"
        words = " ".join(lines).split()
        return "pieces" if 20 * sum(word.startswith("▁") for word in words) > len(words) else self.documents

    def split_file(self, part: FilePart, size: int) -> list[FilePart]:
        """Split a whole file between documents into parts of about `size` bytes, if it is local and uncompressed."""
        if part.is_remote or part.size <= size:
            return [part]
        with Path(part.address).open("rb") as raw, part.open(self.encoding) as file:
            boundary = None if find_decompressor(raw) else _BOUNDARIES.get(self.detect_kind(file))
            if boundary is None or not _has_ascii_newline(file.encoding):
                return [part]
        return part.split(size, re.compile(boundary))


class Documents:
    """Iterates over the normalized text of each non-empty document in a part of a file."""

    def __init__(self, part: FilePart, options: ReadOptions, normalize: Callable[[str], str]) -> None:
        self._part = part
        self._options = options
        self._normalize = normalize
        self.kind = ""  # a key of KINDS, set before the first document is yielded
        self.dropped = 0  # documents that the normalizer left empty
        self.skipped = 0  # broken records
        self.first_skipped = ""  # the location and problem of the first broken record

    @property
    def are_pieces(self) -> bool:
        """Whether the documents are SentencePiece pieces with spaces between them."""
        return self.kind == "pieces"

    def __iter__(self) -> Iterator[str]:
        with self._part.open(self._options.encoding) as file:
            # Every part takes its kind and encoding from the start of the whole file, so that all parts agree.
            whole_file = CorpusFile(file.path, self._options.encoding) if self._part.start else file
            self.kind = self._options.detect_kind(whole_file)
            for line, text in self._read_texts(file, whole_file):
                if not text or text.isspace():
                    continue
                try:
                    text.encode()  # Undecodable bytes were read as lone surrogates, which can't be encoded.
                except UnicodeError:
                    self._on_broken(line, "it is not valid Unicode. If the file is not UTF-8, name its --encoding.")
                    continue
                if document := text.strip() if self.are_pieces else self._normalize(text.strip()):
                    yield document
                else:
                    self.dropped += 1

    def _read_texts(self, file: TextFile, whole_file: TextFile) -> _NumberedTexts:
        if self.kind == "table":
            rows = read_table(file, ColumnSpec([self._options.field]), TableFormat()).rows
            return ((row.line, row.fields[self._options.field]) for row in rows)
        lines = self._read_lines(file, whole_file.encoding)
        if self.kind == "jsonl":
            return self._read_json_fields(lines)
        if self.kind == "wiki":
            return self._read_articles(lines)
        if self.kind in ("line", "pieces"):
            return lines
        groups = (list(group) for _, group in groupby(lines, lambda x: self.kind == "paragraph" and x[1].isspace()))
        return ((group[0][0], "".join(text for _, text in group)) for group in groups)

    def _read_lines(self, file: TextFile, encoding: str) -> _NumberedTexts:
        """Unlike `TextFile.lines`, this can continue after a line that is too long or has undecodable bytes."""
        with file.open() as binary:
            text = io.TextIOWrapper(binary, encoding, "surrogateescape" if _has_ascii_newline(encoding) else "strict")
            try:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH + 1), ""), 1):
                    if len(line) <= MAX_LINE_LENGTH:
                        yield number, line.lstrip("\ufeff\x1a")
                        continue
                    self._on_broken(number, f"it is longer than the limit of {MAX_LINE_LENGTH:,} characters.")
                    while line and not line.endswith("\n"):
                        line = text.readline(MAX_LINE_LENGTH)
            except UnicodeError:
                raise file.encoding_error() from None

    def _read_json_fields(self, lines: _NumberedTexts) -> _NumberedTexts:
        name = self._options.field
        first_lines = list(islice(lines, _SAMPLE_LINES))
        has_seen_field = any(lookup(_parse_object(line), name) is not MISSING for _, line in first_lines)
        for number, line in chain(first_lines, lines):
            try:
                record: Any = json.loads(line) if line.strip() else {name: ""}
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "nested too deep").removesuffix(" at").removesuffix(" starting")
                self._on_broken(number, f"it is not valid JSON ({reason}).")
                continue
            value = lookup(record, name) if isinstance(record, dict) else MISSING
            if isinstance(value, str) or value is None:
                has_seen_field = True
                yield number, value or ""
            elif value is MISSING and isinstance(record, dict) and not has_seen_field and not self._part.start:
                # --skip-broken must not turn a misspelt field name into an empty corpus.
                hint = suggest(name, record)
                raise InputError(f"{self._part.address}, line {number}: there is no field {name!r} (--field). {hint}")
            else:
                self._on_broken(number, f"it has no text under {name!r}.")

    def _read_articles(self, lines: _NumberedTexts) -> _NumberedTexts:
        start = 0  # the line of the open <doc> tag, or 0 between articles
        body: list[str] = []
        for number, line in lines:
            if line.startswith("<doc "):
                if start:
                    self._on_broken(start, "this article has no </doc>.")
                start = number
                body = []
            elif start and line.startswith("</doc>"):
                yield start, "".join(body)
                start = 0
            elif start:
                body.append(line)
            elif not line.isspace():
                self._on_broken(number, "this line is outside any <doc>.")
        if start:
            self._on_broken(start, "this article has no </doc>. Is the file truncated?")

    def _on_broken(self, line: int, problem: str) -> None:
        """Count a broken record if they are to be skipped, and raise an InputError otherwise."""
        if not self.skipped:
            self.first_skipped = f"{self._part.address}, line {self._part.count_lines_before() + line}: {problem}"
        if not self._options.skip_broken:
            raise InputError(f"{self.first_skipped} Fix it, or skip such records with --skip-broken.")
        self.skipped += 1


def _parse_object(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _has_ascii_newline(encoding: str) -> bool:
    return "\n".encode(encoding) == b"\n"
