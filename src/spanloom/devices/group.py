"""The process group of a distributed job. Rank 0, the leader, directs the others and alone touches the run folder."""

import logging
import os
import re
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from subprocess import DEVNULL, Popen
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from spanloom.devices.failures import error_text
from spanloom.devices.heartbeat import HeartbeatMonitor
from spanloom.devices.ranks import Ranks
from spanloom.errors import SpanloomError, Stopped

log = logging.getLogger(__name__)
T = TypeVar("T")
_REPORT_SECONDS = 30  # between the lines that say which ranks the rendezvous waits for
_TIMEOUT = timedelta(minutes=30)  # for the rendezvous, and for collectives on tensors
_MESSAGE_TIMEOUT = timedelta(days=30)  # Ranks may wait long for the leader. The heartbeat detects a dead one.


@dataclass(frozen=True)
class Group:
    """Collective operations across the ranks. The default is a single process, for which they do nothing."""

    ranks: Ranks = field(default_factory=Ranks)
    heartbeat: HeartbeatMonitor | None = None
    _message_group: Any = None  # the torch process group for Python objects, as opposed to tensors

    @property
    def rank(self) -> int:
        return self.ranks.rank

    @property
    def size(self) -> int:
        return self.ranks.size

    def broadcast(self, message: T) -> T:
        """Return rank 0's message on every rank."""
        messages = [message]
        if self.size > 1:
            dist.broadcast_object_list(messages, 0, self._message_group)
        return messages[0]

    def all_gather(self, message: T) -> list[T]:
        """Return the messages of all ranks, in rank order, on every rank."""
        messages = [message] * self.size
        if self.size > 1:
            dist.all_gather_object(messages, message, self._message_group)
        return messages

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks in place, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor


SINGLE_PROCESS = Group()


@contextmanager
def join_group(ranks: Ranks, store: Store | None = None, children: Sequence[Popen[bytes]] = ()) -> Iterator[Group]:
    """Join the job's process group. When the leader leaves the block, the other ranks exit with its exit code."""
    monitor = None
    try:
        with _reporting_wait(ranks, lambda: monitor.unseen_ranks if monitor else {0}):
            store = store or _connect_to_store(ranks)
            monitor = HeartbeatMonitor(ranks, store, children)
            backend = "gloo"
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            if accelerator and accelerator.type != "mps":
                backend = f"cpu:gloo,{accelerator.type}:{dist.get_default_backend_for_device(accelerator)}"
            prefixed = PrefixStore("ranks", store)
            dist.init_process_group(backend, store=prefixed, rank=ranks.rank, world_size=ranks.size, timeout=_TIMEOUT)
            message_group = dist.new_group(backend="gloo", timeout=_MESSAGE_TIMEOUT)
    except RuntimeError as error:
        if monitor:
            monitor.shut_down(1)
        raise SpanloomError(
            f"The {ranks.size} processes could not connect at {ranks.host}:{ranks.port}: {error_text(error)}. "
            "Across machines, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME must name a network that they share."
        ) from None
    exit_code = 1
    try:
        yield Group(ranks, monitor, message_group)
        exit_code = 0
    except (SpanloomError, KeyboardInterrupt) as error:
        exit_code = getattr(error, "exit_code", Stopped.exit_code)
        raise
    finally:
        monitor.shut_down(exit_code)
        forced_exit = threading.Timer(30, os._exit, [exit_code or 1])  # NCCL may hang on a dead rank.
        forced_exit.start()
        dist.destroy_process_group()
        forced_exit.cancel()


@contextmanager
def spawn_group(size: int, module: str) -> Iterator[Group]:
    """Start `size - 1` local processes that run `module`, and join them as rank 0. All listen on loopback only."""
    listener = socket.create_server(("127.0.0.1", 0))
    ranks = Ranks(size=size, local_size=size, host="127.0.0.1", port=listener.getsockname()[1])
    store = TCPStore(ranks.host, ranks.port, None, True, _TIMEOUT, False, master_listen_fd=listener.detach())
    threads = threads_per_process(size)
    command = [sys.executable, "-P", "-m", module, str(os.getpid())]
    previous_threads = torch.get_num_threads()
    had_interface = "GLOO_SOCKET_IFNAME" in os.environ
    loopback = next(name for _, name in socket.if_nameindex() if re.fullmatch(r"lo\d?", name))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    children = []
    try:
        for rank in range(1, size):
            env = os.environ | ranks._replace(rank=rank, local_rank=rank).environment()
            env["OMP_NUM_THREADS"] = str(threads)
            # Each child gets a new session, so that Ctrl-C reaches only the leader.
            children.append(Popen(command, env=env, stdin=DEVNULL, stdout=DEVNULL, start_new_session=True))
        torch.set_num_threads(threads)
        with join_group(ranks, store, children) as group:
            yield group
    finally:
        for child in children:
            child.kill()
            child.wait()
        torch.set_num_threads(previous_threads)
        if not had_interface:
            del os.environ["GLOO_SOCKET_IFNAME"]


def threads_per_process(processes: int) -> int:
    """Return the threads for each of `processes` on this machine: OMP_NUM_THREADS if set, else an equal share."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return int(requested) if requested.isdecimal() else max(1, torch.get_num_threads() // processes)


@contextmanager
def _reporting_wait(ranks: Ranks, missing_ranks: Callable[[], set[int]]) -> Iterator[None]:
    """While the block runs, log from time to time which ranks have not started."""
    done = threading.Event()

    def report() -> None:
        while not done.wait(_REPORT_SECONDS):
            missing = sorted(missing_ranks())
            names = ", ".join(map(str, missing[:8])) + (f" and {len(missing) - 8} more" if missing[8:] else "")
            log.warning(
                f"Rank {ranks.rank} of {ranks.size} is waiting at {ranks.host}:{ranks.port} for "
                f"{f'rank {names}' if missing else 'the others'} to connect. "
                "To run alone, unset WORLD_SIZE and SLURM_STEP_NUM_TASKS."
            )

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _connect_to_store(ranks: Ranks) -> Store:
    """Connect to the rendezvous store. torchrun hosts one that outlives its restarts; otherwise rank 0 hosts it."""
    has_agent_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    is_host = ranks.rank == 0 and not has_agent_store
    store = TCPStore(ranks.host, ranks.port, is_master=is_host, timeout=_TIMEOUT, wait_for_workers=False)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    return PrefixStore(f"spanloom/{attempt}", store) if has_agent_store else store
