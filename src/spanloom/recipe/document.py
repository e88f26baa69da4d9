"""Reads YAML as nested dictionaries of strings, and records the line of every key.

Scalars get their types later, from the settings that receive them. So `1e-3` is a number where a learning rate is
expected, while `No`, `007` and `1.50` stay exactly that text where a label is expected.
"""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from spanloom.errors import InputError
from spanloom.readers.files import TextFile
from spanloom.recipe.keys import find_key

MAX_DEPTH = 16
_MAX_CHARACTERS = 2**18
_MAX_VALUES = 50_000  # after aliases are expanded
_NULLS = ("", "~", "null", "Null", "NULL")

Keys = tuple[str, ...]  # the parts of a dotted key, such as ("train", "steps")


@dataclass
class Document:
    """A recipe before validation, and the origin of each key: "FILE, line N", or an override."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Keys, str] = field(default_factory=dict)

    def error(self, keys: Keys, problem: str) -> InputError:
        """Return an error that names the key and its origin."""
        return InputError(": ".join(filter(None, [self.origin(keys), ".".join(keys), problem])))

    def origin(self, keys: Keys) -> str | None:
        """Return the origin of the key, or else that of the nearest section around it."""
        return next((self.origins[keys[:n]] for n in range(len(keys), -1, -1) if keys[:n] in self.origins), None)


def read_document(path: Path) -> Document:
    text = ""
    for line in TextFile(path).lines():
        text += line
        if len(text) > _MAX_CHARACTERS:
            raise InputError(f"{path} is longer than the limit of {_MAX_CHARACTERS:,} characters. Is it a recipe?")
    values, origins = parse_yaml(re.sub(r"\r\n?", "\n", text).rstrip("\x1a"), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a recipe: it should hold keys such as `model:`, `tasks:` and `train:`.")
    return Document(values, origins)


def parse_yaml(text: str, source: str, parent: Keys = ()) -> tuple[Any, dict[Keys, str]]:
    """Parse `text` as the value of the key `parent`. Return that value, and the origin of each key in it."""
    origins = {parent: source}
    values_left = _MAX_VALUES

    def locate(node: Node) -> str:
        return f"{source}, line {node.start_mark.line + 1}"

    def convert(node: Node, keys: Keys) -> Any:
        nonlocal values_left
        values_left -= 1
        if values_left < 0 or len(keys) > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, MappingNode):
            return convert_mapping(node, keys)
        if isinstance(node, ScalarNode):
            if node.style is None and node.value in _NULLS and not find_key(keys[:-1]).keeps_null:
                return None
            return join_surrogates(node.value, locate(node), may_be_path=True)
        origins.update({(*keys, str(index)): locate(item) for index, item in enumerate(node.value)})
        return [convert(item, (*keys, str(index))) for index, item in enumerate(node.value)]

    def convert_mapping(node: MappingNode, keys: Keys) -> dict[str, Any]:
        merged: dict[str, Any] = {}  # from `<<`
        explicit: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise InputError(f'{locate(key)}: a key must be plain text. Put a template in quotes: "{{column}}".')
            name = join_surrogates(key.value, locate(key))
            if name in explicit:
                raise InputError(f"{locate(key)}: {name!r} is given twice. Keep one of them.")
            if name == "<<":
                for other in [value] if isinstance(value, MappingNode | ScalarNode) else value.value:
                    if not isinstance(other, MappingNode):
                        raise InputError(f"{locate(key)}: `<<` merges the keys of another section, as in `<<: *name`.")
                    merged = convert(other, keys) | merged
            else:
                origins[(*keys, name)] = locate(key)
                explicit[name] = convert(value, (*keys, name))
        return merged | explicit

    try:
        root = YAML(typ="safe", pure=True).compose(text)
        return (None if root is None else convert(root, parent)), origins
    except RecursionError:
        raise InputError(f"{source} is past the limit of {MAX_DEPTH} levels or {_MAX_VALUES:,} values.") from None
    except MarkedYAMLError as error:
        raise InputError(_explain_syntax_error(error, text, source)) from None
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


def join_surrogates(text: str, origin: str, may_be_path: bool = False) -> str:
    """Join UTF-16 surrogate pairs, which JSON uses for emoji and YAML leaves apart. Reject unpaired surrogates.

    A path may contain the surrogates with which Python represents bytes that are not UTF-8.
    """
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    try:
        text.encode(errors="surrogateescape" if may_be_path else "strict")
    except UnicodeError:
        problem = "holds a byte that is not UTF-8, or half of a \\uD800-style pair."
        raise InputError(f"{origin}: {text[:60]!r} {problem}") from None
    return text


def _explain_syntax_error(error: MarkedYAMLError, text: str, source: str) -> str:
    # The parser notices an unclosed quote or bracket far below the line that opened it.
    unclosed = error.context_mark and any(word in (error.context or "") for word in ("quoted", "flow", "simple key"))
    index = (error.context_mark if unclosed else error.problem_mark or error.context_mark).line
    lines = re.split(r"\r\n?|\n", text)
    line = lines[index] if index < len(lines) else ""
    if re.match(r"\s*\t", line) or "'\\t'" in (error.problem or ""):
        advice = "Indent with spaces, not tabs."
    elif line.startswith("```"):
        advice = "Remove the ``` lines, which were copied with the recipe."
    elif re.search("[\xa0“”‘’]", "".join(lines[max(0, index - 1) : index + 1])):
        advice = "This line or the one above has curly quotes or no-break spaces. Type plain ones."
    elif "escape" in (error.problem or ""):
        advice = "A backslash is special between double quotes. Use single quotes."
    else:
        advice = "Check the indentation, and put quotes around text that holds `: ` or begins with `{`."
    return f"{source}, line {index + 1}: this is not valid YAML ({error.problem}). {advice}"


def copy_values(value: Any, depth: int = 0) -> Any:
    """Copy a recipe or overrides that were passed from Python. Keys and paths become strings, and tuples lists."""
    if depth > MAX_DEPTH:
        raise InputError(f"The recipe is past the limit of {MAX_DEPTH} levels.")
    if isinstance(value, dict):
        return {join_surrogates(str(key), "A key"): copy_values(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copy_values(item, depth + 1) for item in value]
    if isinstance(value, str | Path) and (text := join_surrogates(str(value), "A value", may_be_path=True)) != value:
        return text
    return copy.copy(value)


def find_strings(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, str]]:
    """Yield each string in nested dictionaries and lists, with its key. The items of a list have the list's key."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from find_strings(item, (*keys, name))
    elif isinstance(value, list):
        for item in value:
            yield from find_strings(item, keys)
    elif isinstance(value, str):
        yield keys, value


def map_strings(function: Callable[[Keys, str], str], value: Any, keys: Keys = ()) -> Any:
    """Return a copy of nested dictionaries and lists in which each string is replaced by `function(keys, string)`."""
    if isinstance(value, dict):
        return {name: map_strings(function, item, (*keys, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [map_strings(function, item, keys) for item in value]
    return function(keys, value) if isinstance(value, str) else value
