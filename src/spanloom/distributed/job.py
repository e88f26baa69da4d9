"""Parts the processes that torchrun or srun has started into a leader and its followers."""

from collections.abc import Iterator
from contextlib import contextmanager

from spanloom.devices.ranks import ranks_from_launcher


@contextmanager
def as_one_job(purpose: str) -> Iterator[None]:
    """Only the leader enters the block. The others serve it, and their processes end when it leaves."""
    if not (ranks := ranks_from_launcher()):
        yield
        return
    from spanloom.distributed.follower import follow
    from spanloom.distributed.worker_group import leading

    if ranks.rank:
        follow(ranks, purpose)
    with leading(ranks, purpose):
        yield
