"""Templates such as `question: {question}`. A name in braces is a column, and may contain any other character."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from spanloom.errors import quote
from spanloom.tokenization.vocabulary_files import END

_PART = re.compile(r"(\{\{|\}\})|\{([^{}]*)\}|([{}])|([^{}]+)")


Span = tuple[str, int, int]  # a column's name, and the start and end of its value in a rendered text


class Text(NamedTuple):
    """A rendered template."""

    string: str
    spans: tuple[Span, ...] = ()
    second_start: int = 0  # the character offset of the second text of a pair, or 0 for a single text


class Template:
    """A parsed template. A list is joined with spaces and makes a text pair, whose first text is the first item."""

    def __init__(self, source: str | list[str], strips_end: bool = False, is_first_text: bool = False) -> None:
        """An end token that ends the template is always dropped. With `strips_end`, so is one that a cell supplies."""
        self._strips_end = strips_end
        is_pair = isinstance(source, list) and len(source) > 1 and source[0].strip()
        self._first = Template(source[0], is_first_text=True) if is_pair else None
        source = (source if isinstance(source, str) else " ".join(source)).strip()
        # Older tutorials tell users to type the end token. Remove it, since its id is appended later.
        source = source if is_first_text or strips_end else source.removesuffix(END).rstrip()
        self._parts: list[tuple[str, bool]] = []  # (text, whether it is the name of a column)
        for match in _PART.finditer(source):
            escaped_brace, name, lone_brace, literal = match.groups()
            if lone_brace or (name is not None and not name.strip()):
                problem = f"a lone {lone_brace!r}" if lone_brace else "braces with no column name"
                hint = "Write a column as {name}, and a brace as {{ or }}."
                raise ValueError(f"{quote(source)} has {problem}. {hint}")
            self._parts.append((name.strip(), True) if name else (literal or escaped_brace[0], False))
        self.fields = list(dict.fromkeys(text for text, is_field in self._parts if is_field))
        self.last_field = next((text for text, is_field in reversed(self._parts) if is_field), "")
        self.has_words = any(re.search(r"\w", text) for text, is_field in self._parts if not is_field)

    def render(self, fields: Mapping[str, str]) -> Text:
        string = ""
        spans = []
        for text, is_field in self._parts:
            if is_field:
                start = len(string)
                string += fields[text]
                spans.append((text, start, len(string)))
            else:
                string += text
        second_start = self._first._rendered_length(fields) + 1 if self._first else 0
        string = string.rstrip().removesuffix(END) if self._strips_end else string
        return Text(string.rstrip(), tuple(spans), second_start)

    def _rendered_length(self, fields: Mapping[str, str]) -> int:
        return sum(len(fields[text] if is_field else text) for text, is_field in self._parts)
