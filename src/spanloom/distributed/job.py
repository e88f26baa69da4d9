"""Splits the processes that torchrun or srun started into the leader (rank 0) and its followers."""

from collections.abc import Iterator
from contextlib import contextmanager

from spanloom.devices.ranks import ranks_from_launcher


@contextmanager
def on_rank_0_only(job_name: str) -> Iterator[None]:
    """Run the block on rank 0 only. The other ranks execute its calls, and exit when it leaves the block."""
    if not (ranks := ranks_from_launcher()):
        yield
        return
    from spanloom.distributed.follower import follow  # These two import torch, which is slow.
    from spanloom.distributed.worker_group import lead

    if ranks.rank:
        follow(ranks, job_name)
    with lead(ranks, job_name):
        yield
