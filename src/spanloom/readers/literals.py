"""Parses a cell that holds a list or an object as text, as pandas, NumPy, R and JSON write them into a CSV."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_NUMBER = r"(?<![\w.])-?\d++(?:\.\d*+)?(?:e[+-]?\d++)?(?![\w.])"
_SCALAR = re.compile(rf"({_STRING})(\s*+,)?|({_NUMBER})(\s*+,)?")
_BRACKETED = re.compile(r"""\[.*\]|\{.*\}|(?:c|array)\(.*\)|\((['"]|\d+,[ )]).*""", re.DOTALL)
_ITEM = r"""[^\s,:'"\[\]{}][^,:'"\[\]{}]*+"""
_UNQUOTED_LIST = re.compile(rf"[\[{{]((?:{_ITEM}(?<! ), ?)++{_ITEM})[\]}}]")  # PostgreSQL writes braces.
_MAX_DEPTH = 8
_MAX_PYTHON_LENGTH = 2**20  # Python's parser takes hundreds of bytes for each character.


def parse_literal(cell: str) -> list[Any] | dict[str, Any] | None:
    """Return the list or object that a cell spells, with its numbers as text. Return None for any other cell."""
    cell = cell.strip()
    if not _BRACKETED.fullmatch(cell):
        return None
    with suppress(ValueError, RecursionError):
        value: list[Any] | dict[str, Any] = _JSON.decode(cell)
        return value
    if len(cell) > _MAX_PYTHON_LENGTH:
        return None
    if unquoted := _UNQUOTED_LIST.fullmatch(cell):
        return [item.strip() for item in unquoted[1].split(",")]
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        parsed = _evaluate(ast.parse(_SCALAR.sub(_as_python, cell), mode="eval").body, _MAX_DEPTH)
        return parsed if isinstance(parsed, list | dict) else None
    return None


def as_list(value: Any) -> Any:
    """Return the list that a JSON value or a cell holds, also as Label Studio's {"choices": […]}, or else the value."""
    parsed = parse_literal(value) if isinstance(value, str) else value
    if isinstance(parsed, dict) and list(parsed) == ["choices"]:
        parsed = parsed["choices"]
    return parsed if isinstance(parsed, list) else value


def _as_python(scalar: re.Match[str]) -> str:
    """Quote a number so that it keeps its spelling, and add the comma that NumPy omits between items."""
    text = scalar[1] or repr(scalar[3])
    is_followed_by_item = scalar.string[scalar.end() : scalar.end() + 80].lstrip()[:1] not in ":)]}"
    return f"{text}," if scalar[2] or scalar[4] or is_followed_by_item else text


def _evaluate(node: ast.expr | None, max_depth: int) -> Any:
    """Like `ast.literal_eval`, but unwrap calls such as `array([…], dtype=object)` and R's `c(…)`, running nothing."""
    match node if max_depth else None:
        case ast.Constant(value=str() | bool() | None as value):
            return value
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items) | ast.Call(ast.Name("c"), items):
            return [_evaluate(item, max_depth - 1) for item in items]
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return {str(_evaluate(key, 1)): _evaluate(value, max_depth - 1) for key, value in pairs}
        case ast.Call(args=[argument]):
            return _evaluate(argument, max_depth - 1)
    raise ValueError("not a literal")
