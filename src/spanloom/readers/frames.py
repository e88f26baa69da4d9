"""Reads a pandas or Polars frame, and builds one of the same kind for results.

Neither library is a dependency. Their frames are known by their methods, and only then is one imported.
A series is no frame: it is read like any other iterable, and gives a list, as it did in version 0.1.0.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from spanloom.errors import InputError
from spanloom.readers.rows import find_columns, missing_column_error


class Frame(ABC):
    def __init__(self, data: Any) -> None:
        self._data = data
        self._names = list(data.columns)

    def records(self, fields: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """Return the cells of each row: those for a template's `fields`, or else all."""
        names = list(map(str, self._names))
        columns = {}
        for field in fields or names:
            if not (found := find_columns(field, names)):
                raise missing_column_error("The table", field, names)
            if len(found) > 1:
                raise InputError(f"The table has {len(found)} columns named {field!r}. Rename all but one.")
            columns[field] = self._values(self._data[self._names[found[0]]])
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def check_can_add(self, name: str) -> None:
        if name in self._names:
            raise InputError(f"The table has a column {name!r} already. Rename it, so that both are kept.")

    @abstractmethod
    def with_column(self, name: str, values: list[Any]) -> Any:
        """Return a copy of the frame with a new column."""

    @abstractmethod
    def like(self, columns: Mapping[str, list[float | None]]) -> Any:
        """Return a frame of the same kind, with the same index, that has only these columns."""

    @abstractmethod
    def _values(self, column: Any) -> list[Any]:
        """Return a column's values as plain Python, with None for those that are missing."""


class _Pandas(Frame):
    def with_column(self, name: str, values: list[Any]) -> Any:
        return self._data.assign(**{name: import_module("pandas").Series(values).array})

    def like(self, columns: Mapping[str, list[float | None]]) -> Any:
        return import_module("pandas").DataFrame(columns, self._data.index, dtype=float)

    def _values(self, column: Any) -> list[Any]:
        values = [value.tolist() if isinstance(value, np.ndarray) else value for value in column.tolist()]
        return [None if is_missing else value for value, is_missing in zip(values, column.isna(), strict=True)]


class _Polars(Frame):
    def with_column(self, name: str, values: list[Any]) -> Any:
        return self._data.with_columns(import_module("polars").Series(name, values))

    def like(self, columns: Mapping[str, list[float | None]]) -> Any:
        return import_module("polars").DataFrame(columns, dict.fromkeys(columns, float))

    def _values(self, column: Any) -> list[Any]:
        return list(column.to_list())


def as_frame(value: Any) -> Frame | None:
    """Return None for anything else, such as a list."""
    kind = type(value)  # A pandas frame has an attribute for each of its columns, and its class does not.
    if hasattr(kind, "iterrows"):
        return _Pandas(value)
    return _Polars(value) if hasattr(kind, "iter_rows") else None
