"""Allocates, loads and saves a model that is replicated, or sharded with FSDP2. All ranks must make these calls."""

import errno
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from spanloom.devices.group import Group
from spanloom.devices.hardware import Hardware
from spanloom.errors import SpanloomError
from spanloom.models.config import ModelConfig
from spanloom.models.model import Model
from spanloom.models.tensor_files import LazyTensors, save_tensors
from spanloom.models.weights import allocate_empty, build_on_meta

_GATHERED_FILE_BYTES = 2 * 10**9  # the size of each file, when rank 0 gathers and writes all shards


def allocate_model(
    config: ModelConfig, hardware: Hardware, shard: bool, shared: Mapping[str, Tensor] | None = None
) -> Model:
    """Return a model with uninitialized memory for this rank's part of the weights. If whole, it may use `shared`."""
    if not shard:
        return allocate_empty(config, hardware.device, shared)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = build_on_meta(config)
    mesh = init_device_mesh(hardware.device.type, (hardware.group.size,))
    for module in (*model.sharding_units(), model):
        fully_shard(module, mesh=mesh)
    return model.to_empty(device=hardware.device)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # Importing DTensor for `isinstance` would take a second.


def local_shard(tensor: Tensor) -> Tensor:
    """Return a view of the rows that this rank holds."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def full_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


def zeros_for_rows(matrix: Tensor) -> Tensor:
    """Return a vector with a zero for each row of `matrix`, sharded like those rows."""
    zeros = local_shard(matrix).new_zeros(len(local_shard(matrix)))
    if not is_sharded(matrix):
        return zeros
    from torch.distributed.tensor import DTensor

    assert isinstance(matrix, DTensor)
    return DTensor.from_local(zeros, matrix.device_mesh, matrix.placements, shape=matrix.shape[:1], stride=(1,))


@torch.no_grad()
def broadcast_tensors(tensors: Mapping[str, Tensor], values: LazyTensors | None, hardware: Hardware) -> None:
    """Fill `tensors` from `values`, one at a time. Only rank 0 has `values`, so no other rank needs the files."""
    for name, tensor in tensors.items():
        if is_sharded(tensor):
            from torch.distributed.tensor import DTensor, distribute_tensor

            assert isinstance(tensor, DTensor)
            device = hardware.device
            full = torch.empty(tensor.shape, device=device) if values is None else values[name]().to(device)
            local_shard(tensor).copy_(distribute_tensor(full, tensor.device_mesh, tensor.placements).to_local())
        else:
            if values is not None:
                tensor.copy_(values[name]())
            if hardware.group.size > 1:
                dist.broadcast(tensor.detach(), 0)


def load_shards(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Fill sharded tensors from a folder that all ranks can read. Each rank reads only its own rows."""
    from torch.distributed import checkpoint

    state = {name: tensor.detach() for name, tensor in tensors.items()}
    checkpoint.load(state, storage_reader=checkpoint.HuggingFaceStorageReader(str(folder)))


def save(tensors: Mapping[str, Tensor], folder: Path, group: Group) -> None:
    """Write each rank's shards. Without a shared file system, rank 0 gathers and writes a few tensors at a time."""
    if not any(map(is_sharded, tensors.values())):
        if group.rank == 0:
            save_tensors(tensors, folder, "rank-0")
    elif _share_file_system(folder.with_name(".token"), group):
        _save_shards(tensors, folder)
    elif group.rank == 0:
        meta = {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()}
        gatherers: LazyTensors = {name: partial(full_tensor, tensor) for name, tensor in tensors.items()}
        save_tensors(meta, folder, "rank-0", _GATHERED_FILE_BYTES, gatherers)
    else:
        for tensor in tensors.values():
            full_tensor(tensor)  # Take part in each of rank 0's gathers.


def _save_shards(tensors: Mapping[str, Tensor], folder: Path) -> None:
    from torch.distributed import checkpoint

    try:
        # Without `save_distributed`, the writer makes corrupt files of sharded tensors.
        writer = checkpoint.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        checkpoint.save({name: tensor.detach() for name, tensor in tensors.items()}, storage_writer=writer)
    except checkpoint.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise cause from None
        raise SpanloomError(f"Could not write {folder}: {cause}") from None


def _share_file_system(probe: Path, group: Group) -> bool:
    """Return whether all ranks can read a file that rank 0 briefly writes at `probe`."""
    content = group.broadcast(uuid.uuid4().bytes)
    if group.rank == 0:
        probe.write_bytes(content)
    group.all_gather(None)  # a barrier
    is_shared = all_ranks_see(probe, content, group)
    if group.rank == 0:
        probe.unlink()
    return is_shared


def all_ranks_see(path: Path, content: bytes, group: Group) -> bool:
    return all(group.all_gather(path.is_file() and path.read_bytes() == content))
