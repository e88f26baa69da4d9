"""YAML as nested dictionaries of text, with the line of every key.

No scalar is given a type here. The setting that receives it decides, so `1e-3` is a number where a rate is due,
and `No`, `007` and `1.50` are just those characters where a label is.
"""

import copy
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from spanloom.errors import InputError, SettingError
from spanloom.readers.files import TextFile

LARGEST = 2**18  # characters
_MOST_VALUES = 50_000  # after aliases are expanded
DEEPEST = 16
_NULLS = ("", "~", "null", "Null", "NULL")
_ALWAYS_TEXT = ("labels", "where")  # `null` can be a label, or a value to filter by

Keys = tuple[str, ...]


@dataclass
class Document:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Keys, str] = field(default_factory=dict)  # where each key was given, as "FILE, line N"

    def error(self, keys: Keys, problem: str) -> InputError:
        """An error that names the place of `keys`, or of the nearest section around them."""
        return InputError(": ".join(filter(None, [self.origin(keys), ".".join(keys), problem])))

    def origin(self, keys: Keys) -> str | None:
        return next((self.origins[keys[:n]] for n in range(len(keys), -1, -1) if keys[:n] in self.origins), None)

    def located(self, error: SettingError) -> InputError:
        return self.error(tuple(error.key.split(".")), error.problem)


def read_document(path: Path) -> Document:
    text = ""
    for line in TextFile(path).lines():
        text += line
        if len(text) > LARGEST:
            raise InputError(f"{path} is longer than the limit of {LARGEST:,} characters. Is it a recipe?")
    lines: dict[Keys, int] = {}
    values = parse(text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a"), str(path), lines)
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a recipe: it should hold keys such as `model:`, `tasks:` and `train:`.")
    return Document(values, {(): str(path)} | {keys: f"{path}, line {line}" for keys, line in lines.items()})


def parse(text: str, source: str, lines: dict[Keys, int], at: Keys = ()) -> Any:
    """The value that `text` spells, to stand under the keys `at`. The line of each of its keys goes into `lines`."""
    budget = _MOST_VALUES

    def convert(node: Node, keys: Keys) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or len(keys) > DEEPEST:
            raise RecursionError
        if isinstance(node, ScalarNode):
            is_text = keys[:1] == ("tasks",) and len(keys) > 3 and keys[2] in _ALWAYS_TEXT
            if node.style is None and node.value in _NULLS and not is_text:
                return None
            return whole_characters(node.value, f"{source}, line {node.start_mark.line + 1}", may_name_a_file=True)
        if not isinstance(node, MappingNode):
            lines.update({(*keys, str(index)): item.start_mark.line + 1 for index, item in enumerate(node.value)})
            return [convert(item, (*keys, str(index))) for index, item in enumerate(node.value)]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            place = f"{source}, line {key.start_mark.line + 1}"
            if not isinstance(key, ScalarNode):
                raise InputError(f'{place}: a key must be plain text. Put a template in quotes: "{{column}}".')
            if (name := whole_characters(key.value, place)) in own:
                raise InputError(f"{place}: {name!r} is given twice. Keep one of them.")
            if name == "<<":
                for other in [value] if isinstance(value, MappingNode | ScalarNode) else value.value:
                    if not isinstance(other, MappingNode):
                        raise InputError(f"{place}: `<<` merges the keys of another section, as in `<<: *name`.")
                    merged = convert(other, keys) | merged
            else:
                lines[(*keys, name)] = key.start_mark.line + 1
                own[name] = convert(value, (*keys, name))
        return merged | own

    try:
        root = YAML(typ="safe", pure=True).compose(text)
        return None if root is None else convert(root, at)
    except RecursionError:
        raise InputError(f"{source} is past the limit of {DEEPEST} levels or {_MOST_VALUES:,} values.") from None
    except MarkedYAMLError as error:
        raise InputError(_explain(error, text, source)) from None
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


def whole_characters(text: str, place: str, may_name_a_file: bool = False) -> str:
    """JSON escapes an emoji as two halves, which YAML leaves apart. A half on its own is no character.

    Python also uses some halves for bytes that are not UTF-8, and a file's name may have those.
    """
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    try:
        text.encode(errors="surrogateescape" if may_name_a_file else "strict")
    except UnicodeError:
        raise InputError(
            f"{place}: {text[:60]!r} holds a byte that is not UTF-8, or half of a \\uD800-style pair."
        ) from None
    return text


def _explain(error: MarkedYAMLError, text: str, source: str) -> str:
    # An unclosed quote or bracket is noticed far below the line that opened it.
    unclosed = error.context_mark and any(word in (error.context or "") for word in ("quoted", "flow", "simple key"))
    number = (error.context_mark if unclosed else error.problem_mark or error.context_mark).line
    lines = re.split(r"\r\n?|\n", text)
    line = lines[number] if number < len(lines) else ""
    if "\t" in line[: len(line) - len(line.lstrip())] or "'\\t'" in (error.problem or ""):
        advice = "Indent with spaces, not tabs."
    elif line.startswith("```"):
        advice = "Remove the ``` lines, which came along from a page."
    elif any(mark in own for own in lines[max(0, number - 1) : number + 1] for mark in "\xa0“”‘’"):
        advice = "This line or the one above has curly quotes or no-break spaces. Type plain ones."
    elif "escape" in (error.problem or ""):
        advice = "A backslash is special between double quotes. Use single quotes."
    else:
        advice = "Check the indentation, and put quotes around text that holds `: ` or begins with `{`."
    return f"{source}, line {number + 1}: this is not valid YAML ({error.problem}). {advice}"


def from_mapping(values: dict[str, Any]) -> Document:
    """A recipe given from Python."""

    def plain(value: Any, depth: int) -> Any:
        if depth > DEEPEST:
            raise InputError(f"The recipe is past the limit of {DEEPEST} levels.")
        if isinstance(value, dict):
            return {whole_characters(str(key), "A key"): plain(inner, depth + 1) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [plain(inner, depth + 1) for inner in value]
        if isinstance(value, str | Path) and (text := whole_characters(str(value), "A value", True)) != value:
            return text
        return copy.copy(value)

    return Document(plain(values, 0))
