"""Finds the characters that each token came from, for `tokenizers` 1.x, which gives only ids.

The text is normalized one grapheme at a time, so that each normalized character knows its source. The tokens are then
matched against the result from left to right.
"""

import re
from collections.abc import Callable
from functools import lru_cache

import regex

from spanloom.tokenization.pipelines import BYTE_PIECES, SPACE_DROPPERS, Pipeline, has_step, pieces_of, vocabulary_of

Offsets = list[tuple[int, int]]

_PUNCTUATION = r"\p{P}!-/:-@\[-`{-~"
WORDPIECE_WORD = regex.compile(rf"[^\s{_PUNCTUATION}]+|[{_PUNCTUATION}]")  # what BertPreTokenizer splits a text into
_GRAPHEME = regex.compile(r"\X")
_WHITESPACE = regex.compile(r"\s")
_SPACES = re.compile(" *")
_BYTE_FALLBACK = re.compile("<0x([0-9A-F]{2})>")
_FROM_BYTE_PIECES = {ord(piece): byte for byte, piece in enumerate(BYTE_PIECES)}


class OffsetFinder:
    """Gives a text's offsets as `tokenizers` 0.x does. They can differ in spaces and marks at a token's edge."""

    def __init__(self, pipeline: Pipeline, normalize: Callable[[str], str]) -> None:
        model = pipeline["model"]
        self._normalize = normalize
        self._pieces = pieces_of(pipeline)
        self._added_ids = {token["id"] for token in pipeline["added_tokens"]}
        self._right_stripping_ids = {token["id"] for token in pipeline["added_tokens"] if token["rstrip"]}
        self._is_wordpiece = model["type"] == "WordPiece"
        self._space_mark = " " if self._is_wordpiece else "▁"
        self._subword_prefix = model.get("continuing_subword_prefix") or ""
        self._unknown_id = model.get("unk_id", vocabulary_of(pipeline).get(model.get("unk_token")))
        self._fuses_unknowns = model.get("fuse_unk", True)
        self._has_byte_fallback = bool(model.get("byte_fallback"))
        self._is_byte_level = has_step(pipeline, "pre_tokenizer", "ByteLevel")
        self._drops_spaces = any(has_step(pipeline, "pre_tokenizer", kind) for kind in SPACE_DROPPERS)
        self._normalized_grapheme = lru_cache(2**16)(self._normalize_grapheme)
        self._spelling = lru_cache(None)(self._spell)

    def __call__(self, text: str, ids: list[int]) -> Offsets:
        normalized, sources = self._normalize_text(text)
        if not sources:
            return [(0, len(text))] * len(ids)
        last = len(sources) - 1
        offsets = []
        position = 0
        for index, id_ in enumerate(ids):
            spelling = self._spelling(id_)
            if not self._drops_spaces and spelling and normalized.startswith(spelling, position):
                start = position
                position += len(spelling)
            else:
                start, position = self._find(normalized, position, id_, ids[index + 1 : index + 2])
            while id_ in self._right_stripping_ids and position <= last and text[sources[position][0]].isspace():
                position += 1
            # A space that the tokenizer put before a word has no character, and gets the word's first.
            offsets.append((sources[min(start, last)][0], sources[min(max(start, position - 1), last)][1]))
        return offsets

    def _find(self, normalized: str, position: int, id_: int, next_ids: list[int]) -> tuple[int, int]:
        """Return the start and end of a token that may follow spaces, or that is not spelled as the text is."""
        spelling = self._spelling(id_)
        start = _SPACES.match(normalized, position).end()  # type: ignore[union-attr]  # It matches everywhere.
        if self._has_byte_fallback and (byte := _BYTE_FALLBACK.fullmatch(self._pieces[id_])):
            continues_character = 0x80 <= int(byte[1], 16) < 0xC0
            return (position - 1, position) if continues_character else (start, start + 1)
        # An added token can take in any kind of space before it, and may itself be one.
        is_literal = id_ in self._added_ids and (self._is_byte_level or id_ != self._unknown_id)
        if is_literal and (found := normalized.find(spelling, position)) >= 0:
            return found, found + len(spelling)
        visible = spelling.lstrip(" ")
        if normalized.startswith(visible, start):
            has_space = visible != spelling and start > position and not self._drops_spaces
            return start - has_space, start + len(visible)
        if self._is_wordpiece and (word := WORDPIECE_WORD.match(normalized, start)):
            return start, word.end()
        return start, self._end_of_unknown(normalized, start, next_ids) if self._fuses_unknowns else start + 1

    def _end_of_unknown(self, normalized: str, start: int, next_ids: list[int]) -> int:
        """An unknown token stands for all characters up to the next token or space."""
        stops = (" ", *filter(None, map(self._spelling, next_ids)))
        end = start + 1
        while end < len(normalized) and not normalized.startswith(stops, end):
            end += 1
        return end

    def _spell(self, id_: int) -> str:
        """Return a token as it would stand in the normalized text."""
        piece = self._pieces[id_]
        if id_ in self._added_ids:
            return self._normalize_text(piece)[0]
        if self._is_byte_level:
            return piece.translate(_FROM_BYTE_PIECES)
        return (piece.removeprefix(self._subword_prefix) or piece).replace(self._space_mark, " ")

    def _normalize_text(self, text: str) -> tuple[str, Offsets]:
        """Return the normalized text, and for each of its characters the offsets of its source."""
        parts = []
        sources: Offsets = []
        start = 0
        for grapheme in text if text.isascii() else _GRAPHEME.findall(text):
            for length, part in self._normalized_grapheme(grapheme):
                parts.append(part)
                sources += [(start, start + length)] * len(part)
                start += length
        return "".join(parts), sources

    def _normalize_grapheme(self, grapheme: str) -> list[tuple[int, str]]:
        """Return a source length and its normalized text for each character, or just one if they affect each other."""
        whole = self._normalize_within_text(grapheme)
        singles = [self._normalize_within_text(character) for character in grapheme]
        return [(1, single) for single in singles] if "".join(singles) == whole else [(len(grapheme), whole)]

    def _normalize_within_text(self, characters: str) -> str:
        # The digits shield the characters from steps that strip a text's ends, or prepend to it.
        normalized = self._normalize(f"0{characters}0").partition("0")[2].rpartition("0")[0]
        if self._is_byte_level:
            return normalized.encode().decode("latin-1")
        normalized = normalized.replace(self._space_mark, " ")
        return _WHITESPACE.sub(" ", normalized) if self._drops_spaces else normalized
