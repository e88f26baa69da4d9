"""Reads Parquet files. Each record is converted to a JSON object, and read like one."""

import io
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from spanloom.errors import InputError
from spanloom.readers.files import TextFile
from spanloom.readers.json_rows import parse_row
from spanloom.readers.rows import ColumnSpec, Row, Table, TableFormat


def read_parquet(file: TextFile, wanted: ColumnSpec, format: TableFormat) -> Table:
    return Table(_read_rows(file, wanted))


def open_parquet(file: TextFile) -> Any:
    """Return a `ParquetFile` that reads a little at a time, however large the file's row groups are."""
    import pyarrow.parquet

    source = file.stored_at or io.BytesIO(file.read_bytes())
    return pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)


def count_rows(file: TextFile) -> int:
    with _errors_explained(file):
        return int(open_parquet(file).metadata.num_rows)


def _read_rows(file: TextFile, wanted: ColumnSpec) -> Iterator[Row]:
    with _errors_explained(file):
        batches = open_parquet(file).iter_batches(1024, use_threads=False)
        records = (record for batch in batches for record in _widen_floats(batch).to_pylist())
        for number, record in enumerate(records, 1):
            yield parse_row(file, number, json.dumps(to_json_value(record), ensure_ascii=False), wanted, "row")


@contextmanager
def _errors_explained(file: TextFile) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{file.path} is not a Parquet file that can be read. Is it truncated? ({error})") from None


def _widen_floats(batch: Any) -> Any:
    """Convert float32 columns to double through their text, so that 3.8 does not become 3.799999952316284."""
    columns = [column.cast("string").cast("double") if column.type == "float32" else column for column in batch.columns]
    return batch.from_arrays(columns, batch.schema.names)


def to_json_value(value: Any) -> Any:
    """Return a cell as JSON can hold it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: to_json_value(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(child) for child in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # pandas writes a missing value as NaN.
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, str | int) else str(value)
