"""Templates such as `question: {question}`. A name in braces is a column, and may contain any other character."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from spanloom.errors import quote
from spanloom.tokenization.vocabulary_files import END

_PART = re.compile(r"(\{\{|\}\})|\{([^{}]*)\}|([{}])|([^{}]+)")


class Span(NamedTuple):
    """The character range that a column's value takes up in a rendered text."""

    field: str
    start: int
    end: int


class Text(NamedTuple):
    """A rendered template."""

    string: str
    spans: tuple[Span, ...] = ()
    second_start: int = 0  # the character offset of the second text of a pair, or 0 for a single text


class Template:
    """A parsed template. A list is joined with spaces and makes a text pair, whose first text is the first item."""

    def __init__(self, source: str | list[str]) -> None:
        is_pair = isinstance(source, list) and len(source) > 1 and source[0].strip()
        self._first = Template(source[0]) if is_pair else None
        source = (source if isinstance(source, str) else " ".join(source)).strip()
        self._parts: list[tuple[str, bool]] = []  # (text, whether it is the name of a column)
        for match in _PART.finditer(source):
            escaped_brace, name, lone_brace, literal = match.groups()
            if lone_brace or (name is not None and not name.strip()):
                problem = f"a lone {lone_brace!r}" if lone_brace else "braces with no column name"
                hint = "Write a column as {name}, and a brace as {{ or }}."
                raise ValueError(f"{quote(source)} has {problem}. {hint}")
            self._parts.append((name.strip(), True) if name else (literal or escaped_brace[0], False))
        self.fields = list(dict.fromkeys(text for text, is_field in self._parts if is_field))

    def render(self, fields: Mapping[str, str]) -> Text:
        string = ""
        spans = []
        for text, is_field in self._parts:
            if is_field:
                spans.append(Span(text, len(string), len(string) + len(fields[text])))
            string += fields[text] if is_field else text
        second_start = self._first._rendered_length(fields) + 1 if self._first else 0
        # Older tutorials tell users to type the end token. Remove it, since its id is appended later.
        return Text(string.rstrip().removesuffix(END).rstrip(), tuple(spans), second_start)

    def _rendered_length(self, fields: Mapping[str, str]) -> int:
        return sum(len(fields[text] if is_field else text) for text, is_field in self._parts)
