"""Stores the frames and lists of rows in a recipe from Python as files, so that the run can resume without them."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from spanloom.errors import InputError
from spanloom.readers.frames import as_frame
from spanloom.readers.parquet import to_json_value
from spanloom.recipe.document import MAX_DEPTH, Keys
from spanloom.recipe.keys import find_key
from spanloom.storage.cache import cache_folder
from spanloom.storage.files import json_line, write_lines


def with_tables_as_files(value: Any, keys: Keys = ()) -> Any:
    """Return `value`, a recipe or overrides, with the path of a file in place of each table."""
    if len(keys) > MAX_DEPTH:  # The caller refuses it.
        return value
    if isinstance(value, dict):
        return {key: with_tables_as_files(item, (*keys, *str(key).split("."))) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return _as_file_if_table(value, keys)
    if value and all(isinstance(item, Mapping) for item in value) and find_key(keys).path == "data":
        return _store(value, ".".join(keys))
    return [_as_file_if_table(item, keys) for item in value]


def _as_file_if_table(value: Any, keys: Keys) -> Any:
    if frame := as_frame(value):
        return _store(frame.records(), ".".join(keys))
    is_dataset = hasattr(type(value), "flatten_indices")  # of the `datasets` library
    return _store(list(value.with_format(None)), ".".join(keys)) if is_dataset else value


def _store(rows: Sequence[Mapping[Any, Any]], key: str) -> str:
    """Write the rows to a file that is named by their hash. Nothing evicts it, since it can't be built again."""
    if not rows:
        raise InputError(f"{key}: the table has no rows.")
    lines = [json_line(to_json_value(dict(row))) for row in rows]
    digest = hashlib.sha256()
    for line in lines:
        digest.update(line.encode(errors="surrogatepass"))
    path = cache_folder().absolute() / "tables" / f"{digest.hexdigest()[:16]}.jsonl"
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not path.is_file():
        write_lines(path, lines)
    return str(path)
