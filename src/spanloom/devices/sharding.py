"""A model over several ranks: whole on each, or in slices under FSDP2. All ranks call these functions together."""

import errno
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from spanloom.devices.hardware import Hardware
from spanloom.errors import SpanloomError
from spanloom.models.config import ModelConfig
from spanloom.models.model import Model
from spanloom.models.tensor_files import LazyTensors, save_tensors
from spanloom.models.weights import allocate_empty, build_on_meta

_GATHERED_BYTES = 2 * 10**9  # of one file, when the leader writes for all


def allocate_model(config: ModelConfig, hardware: Hardware, shard: bool) -> Model:
    """With memory for this rank's part, and no values yet."""
    if not shard:
        return allocate_empty(config, hardware.device)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = build_on_meta(config), init_device_mesh(hardware.device.type, (hardware.group.size,))
    for module in (*model.sharding_units(), model):
        fully_shard(module, mesh=mesh)
    return model.to_empty(device=hardware.device)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # DTensor's own module takes a second to import.


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's rows of it, which share its memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def full_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


def zeros_for_rows(matrix: Tensor) -> Tensor:
    """A vector that is sliced as the rows are."""
    zeros = local_shard(matrix).new_zeros(len(local_shard(matrix)))
    if not is_sharded(matrix):
        return zeros
    from torch.distributed.tensor import DTensor

    assert isinstance(matrix, DTensor)
    return DTensor.from_local(zeros, matrix.device_mesh, matrix.placements, shape=matrix.shape[:1], stride=(1,))


@torch.no_grad()
def broadcast_weights(tensors: Mapping[str, Tensor], values: LazyTensors | None, hardware: Hardware) -> None:
    """Fill them with the leader's `values`, one at a time. No other rank needs the files."""
    for name, tensor in tensors.items():
        if not is_sharded(tensor):
            if values is not None:
                tensor.copy_(values[name]())
            if hardware.group.size > 1:
                dist.broadcast(tensor.detach(), 0)
            continue
        from torch.distributed.tensor import DTensor, distribute_tensor

        assert isinstance(tensor, DTensor)
        full = (
            torch.empty(tensor.shape, device=hardware.device) if values is None else values[name]().to(hardware.device)
        )
        local_shard(tensor).copy_(distribute_tensor(full, tensor.device_mesh, tensor.placements).to_local())


def load(
    tensors: Mapping[str, Tensor],
    folder: Path,
    seen: tuple[Path, bytes],
    values: LazyTensors | None,
    hardware: Hardware,
) -> None:
    """From a checkpoint's `folder`, each rank reading its own slices if all have `seen`, a file with that content."""
    if not (any(map(is_sharded, tensors.values())) and _all_see(*seen, hardware)):
        return broadcast_weights(tensors, values, hardware)
    from torch.distributed import checkpoint

    wanted = {name: tensor.detach() for name, tensor in tensors.items()}
    checkpoint.load(wanted, storage_reader=checkpoint.HuggingFaceStorageReader(str(folder)))


def save(tensors: Mapping[str, Tensor], folder: Path, hardware: Hardware) -> None:
    """Each rank writes its own slices. If they share no disk, the leader gathers and writes a few at a time."""
    is_leader = not hardware.group.rank
    if not any(map(is_sharded, tensors.values())):
        return save_tensors(tensors, folder, "rank-0") if is_leader else None
    token, content = folder.with_name(".token"), hardware.group.broadcast(uuid.uuid4().bytes)
    if is_leader:
        token.write_bytes(content)
    hardware.group.all_gather(None)
    is_shared = _all_see(token, content, hardware)
    if is_leader:
        token.unlink()
    if is_shared:
        _save_slices(tensors, folder)
    elif is_leader:
        sizes = {name: torch.empty(own.shape, dtype=own.dtype, device="meta") for name, own in tensors.items()}
        save_tensors(
            sizes, folder, "rank-0", _GATHERED_BYTES, {name: partial(full_tensor, own) for name, own in tensors.items()}
        )
    else:
        for tensor in tensors.values():
            full_tensor(tensor)


def _save_slices(tensors: Mapping[str, Tensor], folder: Path) -> None:
    from torch.distributed import checkpoint

    try:
        writer = checkpoint.HuggingFaceStorageWriter(str(folder), save_distributed=True)  # Its default is corrupt here.
        checkpoint.save({name: tensor.detach() for name, tensor in tensors.items()}, storage_writer=writer)
    except checkpoint.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise cause from None
        raise SpanloomError(f"Could not write {folder}: {cause}") from None


def _all_see(path: Path, content: bytes, hardware: Hardware) -> bool:
    return all(hardware.group.all_gather(path.is_file() and path.read_bytes() == content))
