"""Flat arrays in files. A file's suffix is the little-endian NumPy dtype of its items, such as `.i4` or `.u8`."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def append_array(path: Path, values: ArrayLike) -> None:
    with path.open("ab") as file:
        file.write(np.ascontiguousarray(values, _dtype(path)).data)


def map_array(path: Path) -> NDArray[Any]:
    """Memory-map the file as a read-only array. A missing file gives an empty array."""
    if not path.exists() or not path.stat().st_size:
        return np.empty(0, _dtype(path))
    return np.asarray(np.memmap(path, _dtype(path), "r"))


def _dtype(path: Path) -> str:
    return f"<{path.suffix[1:]}"
