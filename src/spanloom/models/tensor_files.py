"""Reads and writes files of named tensors, whole or in shards."""

import json
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from spanloom.errors import InputError, SpanloomError
from spanloom.storage.files import read_json, write_json
from spanloom.storage.manifest import combined_hash, file_hash

SHARD_BYTES = 10**10
_SLICE_METADATA = "DCP_SHARDING_INFO"  # where torch.distributed.checkpoint records the offsets of a rank's slices
LazyTensors = dict[str, Callable[[], Tensor]]  # a function that reads each tensor, so that few are in memory at once
_Slice = tuple[list[int], Callable[[], Tensor]]  # its offsets in the whole tensor, and the function that reads it


class PickledTensors(dict[str, Tensor]):
    """The content of a pytorch_model.bin. While anything refers to it, the file is not loaded again."""


_loaded_pickles = WeakValueDictionary[tuple[Path, int, int], PickledTensors]()  # by path, size and modification time


def save_tensors(
    tensors: Mapping[str, Tensor],
    folder: Path,
    stem: str,
    shard_bytes: int = SHARD_BYTES,
    values: LazyTensors | None = None,
) -> None:
    """Write `stem.safetensors`, or numbered shards and their index if it would be larger than `shard_bytes`.

    If `values` are given, `tensors` supply only the sizes, and the values are read in order, a shard at a time.
    """
    values = values or {name: tensor.detach for name, tensor in tensors.items()}
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: min(tensor.nbytes, shard_bytes),  # A larger one would be moved out of order.
        filename_pattern=f"{stem}{{suffix}}.safetensors",
        max_shard_size=shard_bytes,
    )
    folder.mkdir(exist_ok=True)
    for file_name, names in split.filename_to_tensors.items():
        path = folder / file_name
        try:
            save_file({name: values[name]().cpu().contiguous() for name in names}, path, {"format": "pt"})
        except SafetensorError as error:
            if code := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None
            raise SpanloomError(f"Could not write {path}: {error}") from None
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors creates a file that only its owner can read.
    if split.is_sharded:
        metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        index = {"metadata": metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / f"{stem}.safetensors.index.json", index)


def weights_fingerprint(folder: Path) -> str:
    return combined_hash(map(file_hash, _weight_files(folder)))


def _weight_files(folder: Path) -> list[Path]:
    """Return the weight files of a Hugging Face folder or of a checkpoint."""
    if checkpoint_files := sorted((folder / "weights").glob("*.safetensors")):
        return checkpoint_files
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = sorted(set(read_json(index).get("weight_map", {}).values()))
            for shard in shards:
                if Path(shard).name != shard or not (folder / shard).is_file():
                    raise InputError(f"{index} names the shard {shard!r}, which is not in that folder.")
            return [folder / shard for shard in shards]
    raise InputError(f"{folder} has no weights: expected model.safetensors or pytorch_model.bin, whole or in shards.")


def open_weights(folder: Path) -> LazyTensors:
    """A checkpoint's files stay open, since its run may delete them at any time."""
    return open_tensor_files(_weight_files(folder), keep_open=(folder / "weights").is_dir())


def open_pickles(folder: Path) -> LazyTensors:
    """Open those of the folder's weights that are pickled. Holding the result spares `open_weights` a second load."""
    return open_tensor_files(path for path in _weight_files(folder) if path.suffix != ".safetensors")


def _load_pickle(path: Path) -> PickledTensors:
    """Memory-map the file. Those that torch wrote before version 1.6 are no zip archives, and must be read whole."""
    status = path.stat()
    key = path.resolve(), status.st_size, status.st_mtime_ns
    if (tensors := _loaded_pickles.get(key)) is None:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        if not isinstance(content, dict):
            raise ValueError(f"it holds a {type(content).__name__}")
        tensors = _loaded_pickles[key] = PickledTensors(content)
    return tensors


def open_tensor_files(paths: Iterable[Path], keep_open: bool = True) -> LazyTensors:
    """Open safetensors or pickled files. Slices of one tensor that several ranks wrote are concatenated.

    What has been read of an open file stays mapped, and counts as the process's memory. Without `keep_open`, a
    safetensors file is mapped anew for each tensor, so that loading a model does not take twice its size.
    """
    tensors: LazyTensors = {}
    slices: dict[str, list[_Slice]] = {}
    for path in paths:
        try:
            if path.suffix != ".safetensors":
                stored = _load_pickle(path)
                tensors |= {name: partial(stored.__getitem__, name) for name in stored}
                continue
            file = safe_open(path, "pt")
            metadata = json.loads((file.metadata() or {}).get(_SLICE_METADATA, "{}"))
            for name in file.keys():  # noqa: SIM118
                tensors[name] = partial(file.get_tensor, name) if keep_open else partial(_read_tensor, path, name)
                if name in metadata:
                    slices.setdefault(name, []).append((metadata[name].get("saved_offsets", []), tensors[name]))
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"{path} is not a file of plain tensors; is it damaged or cut short? ({reason})") from None
    return tensors | {name: partial(_concatenate, parts) for name, parts in slices.items() if len(parts) > 1}


def _read_tensor(path: Path, name: str) -> Tensor:
    tensor: Tensor = safe_open(path, "pt").get_tensor(name)
    return tensor


def _concatenate(slices: list[_Slice]) -> Tensor:
    return torch.cat([read() for _, read in sorted(slices, key=lambda part: part[0])])


def matching_tensors(expected: Mapping[str, Tensor], stored: LazyTensors, folder: Path) -> LazyTensors:
    """Return the `expected` tensors in fp32. A stored one that is missing, spare or of another shape is an error."""
    for problem, names in (
        ("lack", expected.keys() - stored.keys()),
        ("have a spare", stored.keys() - expected.keys()),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise InputError(
                f"{folder}: the weights {problem} tensor {min(names)}{more}, so they don't fit the config."
            )

    def read(name: str) -> Tensor:
        tensor = stored[name]()
        if tensor.shape != expected[name].shape:
            raise InputError(
                f"{folder}: {name} has the shape {list(tensor.shape)}, but the config asks for "
                f"{list(expected[name].shape)}. Sizes can be set only with `preset`, which starts from fresh weights."
            )
        return tensor.float()

    return {name: partial(read, name) for name in expected}
