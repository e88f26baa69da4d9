"""A user's own function as a metric."""

import hashlib
import importlib
import inspect
import math
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from spanloom.errors import InputError, suggest
from spanloom.metrics.outcomes import Outcomes, Statistic, Weights

IMPORT_PATH = re.compile(r"(?P<module>.+\.py|[^\W\d][\w.]*)[:.](?P<function>[^\W\d]\w*)")


class UndefinedScore(InputError):
    """A user's function has no value for some rows: it divides by zero, or returns NaN."""


class CustomMetric:
    """`function(targets, predictions)`, named as `module:function` or `file.py:function`."""

    def __init__(self, path: str) -> None:
        """Raises ValueError if it can't be imported."""
        parts = IMPORT_PATH.fullmatch(path)
        assert parts is not None
        self.path, self._name = path, parts["function"]
        try:
            module = _imported(parts["module"])
        except Exception as error:  # The user's module may raise anything.
            raise ValueError(f"{parts['module']} can't be imported ({type(error).__name__}: {error}).") from None
        if not callable(function := getattr(module, self._name, None)):
            public = [name for name, value in vars(module).items() if inspect.isfunction(value)]
            raise ValueError(f"{parts['module']} has no function {self._name!r}. {suggest(self._name, public)}")
        self._function: Callable[..., Any] = function
        source = Path(getattr(module, "__file__", None) or "")
        # A score made by other code is not the same score.
        digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12] if source.is_file() else "unknown"
        self.method = f"{self._name}, from source {digest}"

    def __call__(self, outcomes: Outcomes) -> Statistic:
        columns = outcomes.targets, outcomes.predictions, outcomes.references

        def statistic(weights: Weights) -> float:
            rows = np.repeat(np.arange(len(weights)), weights.astype(np.int64)).tolist()
            return self._value(*([column[row] for row in rows] for column in columns))

        return statistic

    def _value(self, targets: list[Any], predictions: list[Any], references: list[Any]) -> float:
        try:
            wants_all = "references" in inspect.signature(self._function).parameters
            value = self._function(targets, predictions, **({"references": references} if wants_all else {}))
        except Exception as error:
            kind = UndefinedScore if isinstance(error, ZeroDivisionError) else InputError
            raise kind(f"The metric {self.path} raised {type(error).__name__}: {error}") from error
        if isinstance(value, Mapping) and len(value) == 1:  # as the metrics of T5 and of `evaluate` do
            (value,) = value.values()
        if not hasattr(value, "__float__") or np.size(value) != 1:
            raise InputError(f"The metric {self.path} must return one number, and returned {value!r:.80}.")
        if not math.isfinite(value):
            raise UndefinedScore(f"The metric {self.path} returned {value}, which can't be a score.")
        return float(value)


def _imported(name: str) -> ModuleType:
    if not name.endswith(".py"):
        return importlib.import_module(name)
    source = Path(name).read_bytes()
    key = f"spanloom_metric_{hashlib.sha256(name.encode() + source).hexdigest()[:16]}"
    if key not in sys.modules:
        module = sys.modules[key] = ModuleType(key)
        module.__file__ = name
        sys.path.append(str(Path(name).parent))  # for the modules beside it
        try:
            exec(compile(source, name, "exec"), vars(module))
        except BaseException:
            del sys.modules[key]
            raise
    return sys.modules[key]
