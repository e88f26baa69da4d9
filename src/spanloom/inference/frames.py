"""Takes inputs from a pandas or Polars frame or series, or a `datasets.Dataset`, and returns results as the like.

None of these libraries is a dependency. Their objects are known by their methods, and only then is one imported.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from spanloom.errors import InputError
from spanloom.readers.rows import find_columns, missing_column_error


class Frame(ABC):
    """A table, or a single column."""

    def __init__(self, data: Any, names: Iterable[Any] | None) -> None:
        self._data = data
        self._names = None if names is None else list(names)  # None for a single column

    def inputs(self, fields: Sequence[str]) -> list[Any]:
        """Return a string or a dictionary for each row. Only the columns for the template's `fields` are read."""
        if self._names is None:
            values = self._values(self._data)
            return [value if isinstance(value, str | Mapping) else {fields[0]: value} for value in values]
        names = list(map(str, self._names))
        columns = []
        for field in fields:
            if not (found := find_columns(field, names)):
                raise missing_column_error("The table", field, names)
            if len(found) > 1:
                raise InputError(f"The table has {len(found)} columns named {field!r}. Rename all but one.")
            columns.append(self._values(self._data[self._names[found[0]]]))
        return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]

    def check_can_add(self, name: str) -> None:
        if name in (self._names or ()):
            raise InputError(f"The table has a column {name!r} already. Rename it, so that both are kept.")

    @abstractmethod
    def with_column(self, name: str, values: list[Any]) -> Any:
        """Return a copy of the table with a new column. For a single column, return just the new one."""

    @abstractmethod
    def like(self, columns: Mapping[str, list[float | None]]) -> Any:
        """Return a table of the same kind, with the same index, that has only these columns."""

    @abstractmethod
    def _values(self, column: Any) -> list[Any]:
        """Return a column's values as plain Python, with None for those that are missing."""


class _Pandas(Frame):
    def with_column(self, name: str, values: list[Any]) -> Any:
        column = import_module("pandas").Series(values, self._data.index, name=name)
        return column if self._names is None else self._data.assign(**{name: column.array})

    def like(self, columns: Mapping[str, list[float | None]]) -> Any:
        return import_module("pandas").DataFrame(columns, self._data.index, dtype=float)

    def _values(self, column: Any) -> list[Any]:
        values = [value.tolist() if isinstance(value, np.ndarray) else value for value in column.tolist()]
        return [None if is_missing else value for value, is_missing in zip(values, column.isna(), strict=True)]


class _Polars(Frame):
    def with_column(self, name: str, values: list[Any]) -> Any:
        column = import_module("polars").Series(name, values)
        return column if self._names is None else self._data.with_columns(column)

    def like(self, columns: Mapping[str, list[float | None]]) -> Any:
        return import_module("polars").DataFrame(columns, dict.fromkeys(columns, float))

    def _values(self, column: Any) -> list[Any]:
        return list(column.to_list())


class _Dataset(Frame):
    def __init__(self, data: Any) -> None:
        super().__init__(data.with_format(None), data.column_names)
        self._original = data

    def with_column(self, name: str, values: list[Any]) -> Any:
        return self._original.add_column(name, values)

    def like(self, columns: Mapping[str, list[float | None]]) -> Any:
        return type(self._data).from_dict(columns)

    def _values(self, column: Any) -> list[Any]:
        return list(column[:])


def as_frame(inputs: Any) -> Frame | None:
    """Return None for anything else, such as a list."""
    kind = type(inputs)  # A pandas frame has an attribute for each of its columns, and its class does not.
    if hasattr(kind, "iloc"):
        return _Pandas(inputs, inputs.columns if inputs.ndim == 2 else None)
    if hasattr(kind, "null_count") and hasattr(kind, "rechunk"):
        return _Polars(inputs, inputs.columns if hasattr(kind, "columns") else None)
    if hasattr(kind, "flatten_indices") and hasattr(kind, "add_column"):
        return _Dataset(inputs)
    return None
