"""Files of named tensors, whole or in shards."""

import json
import os
import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from spanloom.errors import InputError, SpanloomError
from spanloom.storage.files import read_json, write_json
from spanloom.storage.manifest import combined_hash, file_hash

SHARD_BYTES = 10**10
_SLICES = "DCP_SHARDING_INFO"  # where torch.distributed.checkpoint notes the offsets of a rank's slices
LazyTensors = dict[str, Callable[[], Tensor]]


def save_tensors(
    tensors: Mapping[str, Tensor],
    folder: Path,
    stem: str,
    shard_bytes: int = SHARD_BYTES,
    values: LazyTensors | None = None,
) -> None:
    """Write `stem.safetensors`, or numbered shards with their index if that would pass `shard_bytes`.

    With `values`, the `tensors` give their sizes alone, and no more than a shard is in memory.
    """
    values = values or as_lazy(tensors)
    shards: list[list[str]] = [[]]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > shard_bytes:
            shards, size = [*shards, []], 0
        shards[-1].append(name)
        size += tensor.nbytes
    folder.mkdir(exist_ok=True)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        path = folder / f"{stem}{f'-{number:05}-of-{len(shards):05}' if len(shards) > 1 else ''}.safetensors"
        try:
            save_file({name: values[name]().cpu().contiguous() for name in names}, path, {"format": "pt"})
        except SafetensorError as error:
            if code := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None
            raise SpanloomError(f"Could not write {path}: {error}") from None
        path.chmod(folder.stat().st_mode & 0o666)  # The library's temporary file is private to its owner.
        weight_map |= dict.fromkeys(names, path.name)
    if len(shards) > 1:
        metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        write_json(folder / f"{stem}.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})


def as_lazy(tensors: Mapping[str, Tensor]) -> LazyTensors:
    return {name: tensor.detach for name, tensor in tensors.items()}


def weights_fingerprint(folder: Path) -> str:
    return combined_hash(map(file_hash, weight_files(folder)))


def weight_files(folder: Path) -> list[Path]:
    """The weights of a Hugging Face folder or of a checkpoint."""
    if in_checkpoint := sorted((folder / "weights").glob("*.safetensors")):
        return in_checkpoint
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
    """For each of a model's tensors, a function that reads it, so that the model is never in memory twice."""
    return open_tensor_files(weight_files(folder))


def open_tensor_files(paths: Iterable[Path]) -> LazyTensors:
    """The slices that several ranks have written are joined."""
    parts: dict[str, list[tuple[list[int], Callable[[], Tensor]]]] = {}
    for path in paths:
        try:
            if path.suffix == ".safetensors":
                file = safe_open(path, "pt")
                slices = json.loads((file.metadata() or {}).get(_SLICES, "{}"))
                for name in file.keys():  # noqa: SIM118
                    if name not in slices:
                        parts.pop(name, None)
                    offsets = slices.get(name, {}).get("saved_offsets", [])
                    parts.setdefault(name, []).append((offsets, partial(file.get_tensor, name)))
            else:
                stored = torch.load(path, map_location="cpu", weights_only=True)
                parts |= {name: [([], partial(stored.get, name))] for name in stored}
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"{path} is not a file of plain tensors; is it damaged or cut short? ({reason})") from None
    return {name: partial(_joined, own) if len(own) > 1 else own[0][1] for name, own in parts.items()}


def _joined(parts: list[tuple[list[int], Callable[[], Tensor]]]) -> Tensor:
    return torch.cat([read() for _, read in sorted(parts, key=lambda part: part[0])])


def matching_tensors(tensors: Mapping[str, Tensor], readers: LazyTensors, folder: Path) -> LazyTensors:
    """The readers of just these `tensors`. One that is missing, left over or of another shape is an error."""
    for fault, names in (("lack", tensors.keys() - readers.keys()), ("have a spare", readers.keys() - tensors.keys())):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise InputError(f"{folder}: the weights {fault} tensor {min(names)}{more}, so they don't fit the config.")

    def read(name: str) -> Tensor:
        if (stored := readers[name]()).shape != tensors[name].shape:
            raise InputError(
                f"{folder}: {name} has the shape {list(stored.shape)}, but the config asks for "
                f"{list(tensors[name].shape)}. Sizes can be set only with `preset`, which starts from fresh weights."
            )
        return stored.float()

    return {name: partial(read, name) for name in tensors}
