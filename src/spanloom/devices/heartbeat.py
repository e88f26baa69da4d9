"""Detects dead and hung ranks, so that a distributed job never hangs."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from subprocess import Popen

from torch._C._distributed_c10d import Store

from spanloom.devices.ranks import Ranks
from spanloom.errors import SpanloomError, Stopped

log = logging.getLogger(__name__)
_TICK_SECONDS = 0.2  # Time is counted in ticks, not read from a clock, so that suspending a whole job is no timeout.
_GRACE_TICKS = 50  # how long a rank has to exit by itself after a failure
# The events that any rank can publish.
STOP = "stop"
OUT_OF_MEMORY = "no memory"


class HeartbeatMonitor:
    """Background threads through which rank 0 watches all other ranks, and they watch rank 0.

    They communicate through the rendezvous store, which, unlike a collective, works when the ranks are out of step.
    """

    def __init__(self, ranks: Ranks, store: Store, children: Sequence[Popen[bytes]] = ()) -> None:
        self._rank = ranks.rank
        self._store = store.clone()  # type: ignore[attr-defined]
        self._store_lock = threading.Lock()
        self._children = children
        self._timeout_seconds = float(os.environ.get("SPANLOOM_SILENCE") or 120)
        self._silent_ticks = dict.fromkeys([0] if ranks.rank else range(1, ranks.size), 0)  # by watched rank
        self._done = threading.Event()
        self._outbox: set[str] = set()
        self.events: set[str] = set()  # the events that any rank has published
        self.unseen_ranks = set(self._silent_ticks)  # the watched ranks that have not started yet
        # The leader calls this before a forced exit for lack of memory. It returns whether a restart will use less.
        self.on_out_of_memory: Callable[[], bool] = lambda: False
        self.is_out_of_step = False  # set on the leader after a failure that not all ranks shared
        self.failure: str | None = None  # why the job cannot continue
        threading.Thread(target=self._poll_store, daemon=True).start()
        threading.Thread(target=self._exit_on_failure, daemon=True).start()

    def publish(self, event: str) -> None:
        """Publish an event to all ranks. This is safe to call from a signal handler."""
        self._outbox.add(event)

    def shut_down(self, exit_code: int) -> None:
        """Stop monitoring. On the leader, also tell the other ranks to exit with `exit_code`."""
        self._done.set()
        if self._rank != 0 or not self._store_lock.acquire(timeout=2):
            return
        with suppress(RuntimeError):
            self._store.set("exit code", str(exit_code))
            # Give ranks that a launcher started a moment to read it, since the store may die with this process.
            for _ in range(0 if self._children else _GRACE_TICKS // 2):
                if self._store.add("exited", 0) < len(self._silent_ticks):
                    time.sleep(_TICK_SECONDS)
        self._store_lock.release()

    def _poll_store(self) -> None:
        last_beats = dict.fromkeys(self._silent_ticks, 0)
        try:
            while not self._done.wait(_TICK_SECONDS):
                with self._store_lock:
                    self._exchange_heartbeats(last_beats)
        except RuntimeError:
            self.failure = self.failure or "the leader is unreachable"

    def _exchange_heartbeats(self, last_beats: dict[int, int]) -> None:
        self._store.add(f"beat {self._rank}", 1)
        for event in self._outbox - self.events:
            self._store.set(event, "")
        self.events |= {event for event in (STOP, OUT_OF_MEMORY) if self._store.check([event])}
        for rank in last_beats:
            beats = self._store.add(f"beat {rank}", 0)
            if beats != last_beats[rank] or beats == 0:  # A rank that is still starting has a separate timeout.
                last_beats[rank] = beats
                self._silent_ticks[rank] = 0
        self.unseen_ranks = {rank for rank, beats in last_beats.items() if beats == 0}
        if self._rank != 0 and self._store.check(["exit code"]):
            exit_code = int(self._store.get("exit code"))
            self._store.add("exited", 1)
            self._done.set()
            time.sleep(2 if exit_code else 0)  # Let the leader print its error: torchrun kills it once a rank fails.
            os._exit(exit_code)

    def _detect_failure(self) -> None:
        for rank in self._silent_ticks:
            self._silent_ticks[rank] += 1
            if self._silent_ticks[rank] > self._timeout_seconds / _TICK_SECONDS:
                self.failure = self.failure or f"rank {rank} has been silent for {self._timeout_seconds:.0f} s"
        for rank, child in enumerate(self._children, 1):
            if child.poll() is not None:
                self.failure = self.failure or f"rank {rank} has ended with code {child.returncode}"
        if OUT_OF_MEMORY in self.events and self._rank == 0:  # The others wait for the leader's exit code.
            self.failure = "a rank has run out of memory"

    def _exit_on_failure(self) -> None:
        ticks_since_failure = 0
        while not self._done.wait(_TICK_SECONDS):
            self._detect_failure()
            if self.failure is None:
                continue
            ticks_since_failure += 1
            if ticks_since_failure == 1:
                for child in self._children:  # This unblocks a leader that is waiting for one of them.
                    child.kill()
            if ticks_since_failure > _GRACE_TICKS:
                exit_code = 1
                try:
                    if OUT_OF_MEMORY in self.events and self.on_out_of_memory():
                        exit_code = Stopped.exit_code  # A cluster retries this code without limit.
                except SpanloomError as error:
                    log.error("%s", error)
                finally:
                    log.warning("Rank %d exits because %s. Run the same command to resume.", self._rank, self.failure)
                    if OUT_OF_MEMORY in self.events:
                        self.shut_down(exit_code)
                    os._exit(exit_code)
