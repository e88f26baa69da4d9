"""The processes of one job. Rank 0 leads: it alone touches the run's folder, and the others do as it says."""

import logging
import os
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from spanloom.devices.heartbeat import HeartbeatMonitor
from spanloom.devices.ranks import Ranks
from spanloom.errors import SpanloomError

log = logging.getLogger(__name__)
T = TypeVar("T")
_JOINING, _WORKING = timedelta(minutes=30), timedelta(minutes=30)
_WAITING = timedelta(days=30)  # for the leader's next word. It is the watchman who notices a death.


@dataclass(frozen=True)
class Group:
    """By default, one process on its own."""

    ranks: Ranks = field(default_factory=Ranks)
    heartbeat: HeartbeatMonitor | None = None
    _talk: Any = None  # the process group of messages, as opposed to tensors

    @property
    def rank(self) -> int:
        return self.ranks.rank

    @property
    def size(self) -> int:
        return self.ranks.size

    def broadcast(self, message: T) -> T:
        """The leader's."""
        box = [message]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self._talk)
        return box[0]

    def all_gather(self, message: T) -> list[T]:
        """Each rank's, on every rank."""
        box = [message] * self.size
        if self.size > 1:
            dist.all_gather_object(box, message, self._talk)
        return box

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Summed over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor


SINGLE_PROCESS = Group()


@contextmanager
def joined(
    ranks: Ranks, store: Store | None = None, children: tuple[subprocess.Popen[bytes], ...] = ()
) -> Iterator[Group]:
    """When the leader leaves the block, the others end with its exit code."""
    watchman = None
    try:
        store = store or _meeting_place(ranks)
        watchman = HeartbeatMonitor(ranks, store, children)
        backend, accelerator = "gloo", torch.accelerator.current_accelerator(check_available=True)
        if accelerator and accelerator.type != "mps":
            backend = f"cpu:gloo,{accelerator.type}:{dist.get_default_backend_for_device(accelerator)}"
        prefixed = PrefixStore("ranks", store)
        dist.init_process_group(backend, store=prefixed, rank=ranks.rank, world_size=ranks.size, timeout=_WORKING)
        talk = dist.new_group(backend="gloo", timeout=_WAITING)
    except RuntimeError as error:
        if watchman:
            watchman.dismiss(1)
        raise SpanloomError(
            f"The {ranks.size} processes could not meet at {ranks.host}:{ranks.port}: {str(error).splitlines()[0]} "
            "Across machines, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME must name a network that joins them."
        ) from None
    code = 1
    try:
        yield Group(ranks, watchman, talk)
        code = 0
    except (SpanloomError, KeyboardInterrupt) as error:
        code = getattr(error, "exit_code", 75)
        raise
    finally:
        watchman.dismiss(code)
        (limit := threading.Timer(30, os._exit, [code or 1])).start()  # NCCL may wait for a rank that is dead.
        dist.destroy_process_group()
        limit.cancel()


@contextmanager
def spawned(size: int, module: str) -> Iterator[Group]:
    """This process as the leader of others on this machine, which run `module`. They listen on loopback alone."""
    listener, before = socket.create_server(("127.0.0.1", 0)), (torch.get_num_threads(), dict(os.environ))
    ranks = Ranks(0, size, 0, size, "127.0.0.1", listener.getsockname()[1])
    store = TCPStore(ranks.host, ranks.port, None, True, _JOINING, False, master_listen_fd=listener.detach())
    threads, children = threads_for(size), list[subprocess.Popen[bytes]]()
    os.environ.setdefault(
        "GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if re.fullmatch(r"lo\d?", name))
    )
    try:
        for rank in range(1, size):
            own = ranks._replace(rank=rank, local_rank=rank).environment() | {"OMP_NUM_THREADS": str(threads)}
            command = [sys.executable, "-P", "-m", module, str(os.getpid())]
            # In a session of its own, so that Ctrl-C reaches the leader alone.
            children.append(
                subprocess.Popen(
                    command,
                    env=os.environ | own,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                )
            )
        torch.set_num_threads(threads)
        with joined(ranks, store, tuple(children)) as group:
            yield group
    finally:
        for child in children:
            child.kill()
            child.wait()
        torch.set_num_threads(before[0])
        if "GLOO_SOCKET_IFNAME" not in before[1]:
            del os.environ["GLOO_SOCKET_IFNAME"]


def threads_for(processes: int) -> int:
    """For each of so many on this machine, unless the user has said."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return int(given) if given.isdecimal() else max(1, torch.get_num_threads() // processes)


def _meeting_place(ranks: Ranks) -> Store:
    """torchrun keeps a store of its own, across its restarts. Under any other launcher the leader keeps it."""
    is_kept = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    store = TCPStore(ranks.host, ranks.port, None, not (ranks.rank or is_kept), _JOINING, False)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    return PrefixStore(f"spanloom/{attempt}", store) if is_kept else store
