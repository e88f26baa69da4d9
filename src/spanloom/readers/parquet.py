"""Parquet files. Each record is read as the JSON object that it would be."""

import json
import math
from collections.abc import Iterator
from typing import Any

from spanloom.errors import InputError
from spanloom.readers.files import TextFile
from spanloom.readers.json_rows import json_row
from spanloom.readers.rows import Row, Table, Wanted


def read_parquet(file: TextFile, wanted: Wanted) -> Table:
    return Table(_rows(file, wanted))


def _rows(file: TextFile, wanted: Wanted) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file.path if file.path.is_file() else file.as_bytes()).iter_batches(1024)
        for number, record in enumerate((record for batch in batches for record in _as_shown(batch).to_pylist()), 1):
            yield json_row(file, number, json.dumps(_plain(record), ensure_ascii=False), wanted, "row")
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{file.path} is not a Parquet file that can be read; is it cut short? ({error})") from None


def _as_shown(batch: Any) -> Any:
    """A float32 3.8 is 3.8, and not the 3.799999952316284 that it is as a double."""
    import pyarrow

    columns = [own.cast("string").cast("double") if own.type == pyarrow.float32() else own for own in batch.columns]
    return pyarrow.RecordBatch.from_arrays(columns, batch.schema.names)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # NaN is how pandas says "missing".
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, str | int) else str(value)
