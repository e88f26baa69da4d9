"""Metrics that the user writes as a Python function."""

import hashlib
import importlib
import inspect
import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from spanloom.errors import InputError, suggest
from spanloom.metrics.outcomes import Outcomes, Statistic

IMPORT_PATH = re.compile(r"(?P<module>.+\.py|[^\W\d][\w.]*)[:.](?P<function>[^\W\d]\w*)")


class UndefinedScore(InputError):
    """A custom metric has no value on some set of rows: it divides by zero, or returns NaN."""


class CustomMetric:
    """Wraps `function(targets, predictions)`, which may also take a `references` argument."""

    def __init__(self, path: str) -> None:
        """Import `module:function` or `file.py:function`. Raise ValueError if that fails."""
        match = IMPORT_PATH.fullmatch(path)
        assert match is not None
        module_name, name = match.groups()
        try:
            module = _import_module(module_name)
        except Exception as error:  # The user's module may raise anything.
            raise ValueError(f"{module_name} can't be imported ({type(error).__name__}: {error}).") from None
        self.path = path
        self._function: Any = getattr(module, name, None)
        if not callable(self._function):
            functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
            raise ValueError(f"{module_name} has no function {name!r}. {suggest(name, functions)}")
        # `method` is stored with each score. It includes the source's hash, so editing the code invalidates old scores.
        source = Path(getattr(module, "__file__", None) or "")
        digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12] if source.is_file() else "unknown"
        self.method = f"{name}, from source {digest}"

    def __call__(self, outcomes: Outcomes) -> Statistic:
        return lambda weights: self._score(outcomes, np.repeat(np.arange(len(weights)), weights.astype(int)).tolist())

    def _score(self, outcomes: Outcomes, rows: list[int]) -> float:
        """Call the function on the examples at `rows`, which repeats each index by its weight."""
        references = [outcomes.references[row] for row in rows]
        targets = [answers[0] for answers in references]
        try:
            extra = {"references": references} if "references" in inspect.signature(self._function).parameters else {}
            value = self._function(targets, [outcomes.predictions[row] for row in rows], **extra)
        except Exception as error:
            error_type = UndefinedScore if isinstance(error, ZeroDivisionError) else InputError
            raise error_type(f"The metric {self.path} raised {type(error).__name__}: {error}") from error
        if isinstance(value, Mapping) and len(value) == 1:  # The metrics of T5 and of `evaluate` return a dict.
            (value,) = value.values()
        if not hasattr(value, "__float__") or np.size(value) != 1:
            raise InputError(f"The metric {self.path} must return one number, but returned {value!r:.80}.")
        if not math.isfinite(value):
            raise UndefinedScore(f"The metric {self.path} returned {value}, which is not a valid score.")
        return float(value)


def _import_module(name: str) -> ModuleType:
    """Import a module by its dotted name, or a .py file by its path. An edited file is executed again."""
    if not name.endswith(".py"):
        return importlib.import_module(name)
    source = Path(name).read_bytes()
    key = f"spanloom_metric_{hashlib.sha256(name.encode() + source).hexdigest()[:16]}"
    if key not in sys.modules:
        module = sys.modules[key] = ModuleType(key)
        module.__file__ = name
        sys.path.append(str(Path(name).parent))  # Let it import the modules beside it.
        try:
            exec(compile(source, name, "exec"), vars(module))
        except BaseException:
            del sys.modules[key]
            raise
    return sys.modules[key]
