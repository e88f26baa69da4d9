"""Templates such as `question: {question}`. A name in braces is a column, whatever characters it has."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from spanloom.errors import quote
from spanloom.tokenization.vocabulary_files import END

_PART = re.compile(r"(\{\{|\}\})|\{([^{}]*)\}|([{}])|([^{}]+)")


class Span(NamedTuple):
    """Where a column's value stands in a rendered text."""

    field: str
    start: int
    end: int


class Text(NamedTuple):
    string: str
    spans: tuple[Span, ...] = ()
    second_start: int = 0  # where the second of a pair of texts begins


class Template:
    def __init__(self, source: str | list[str]) -> None:
        """A list is joined with spaces, and its first item is the first of a pair.

        Raises ValueError if the braces don't pair.
        """
        is_pair = isinstance(source, list) and len(source) > 1 and source[0].strip()
        self._first = Template(source[0]) if is_pair else None
        source = (source if isinstance(source, str) else " ".join(source)).strip()
        self._parts: list[tuple[str, bool]] = []  # (text, whether it is a column's name)
        for part in _PART.finditer(source):
            brace, name, stray, literal = part.groups()
            if stray or (name is not None and not name.strip()):
                fault = f"a lone {stray!r}" if stray else "braces with no column name"
                raise ValueError(
                    f"{quote(source)} has {fault}. Write a column as {{name}}, and a brace as {{{{ or }}}}."
                )
            self._parts.append((name.strip(), True) if name else (literal or brace[0], False))
        self.fields = list(dict.fromkeys(text for text, is_field in self._parts if is_field))

    def render(self, fields: Mapping[str, str]) -> Text:
        string, spans, second = "", [], self._first._length(fields) + 1 if self._first else 0
        for text, is_field in self._parts:
            if is_field:
                spans.append(Span(text, len(string), len(string) + len(fields[text])))
            string += fields[text] if is_field else text
        # Older tutorials have people type the end token. It is added as an id, once.
        return Text(string.rstrip().removesuffix(END).rstrip(), tuple(spans), second)

    def _length(self, fields: Mapping[str, str]) -> int:
        return sum(len(fields[text] if is_field else text) for text, is_field in self._parts)
