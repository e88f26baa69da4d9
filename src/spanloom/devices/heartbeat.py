"""A thread beside each rank, so that no job hangs. It talks through the store, which needs no rank to be in step."""

import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from torch._C._distributed_c10d import Store

from spanloom.devices.ranks import Ranks

log = logging.getLogger(__name__)
_TICK = 0.2  # seconds. Ticks are counted, since a job that was suspended as a whole has not been silent.
_GRACE = 50  # ticks that a rank has to end by itself, once the job is lost
STOP, NO_MEMORY, _END, _ENDED = "stop", "no memory", "end", "ended"


class HeartbeatMonitor:
    def __init__(self, ranks: Ranks, store: Store, children: Sequence[subprocess.Popen[bytes]] = ()) -> None:
        self._ranks, self._store, self._children = ranks, store.clone(), children  # type: ignore[attr-defined]
        self._patience = float(os.environ.get("SPANLOOM_SILENCE") or 120) / _TICK
        self._watched = [0] if ranks.rank else list(range(1, ranks.size))
        self._silent, self._turn = dict.fromkeys(self._watched, 0), threading.Lock()
        self._done, self._to_say = threading.Event(), set[str]()
        self.heard: set[str] = set()  # STOP or NO_MEMORY, from any rank
        # For a leader that is stuck in a collective. It says whether the next start is sure to ask for less.
        self.on_no_memory: Callable[[], bool] = lambda: bool(ranks.rank)
        self.is_out_of_step = False  # as the leader knows it
        self.loss: str | None = None  # why the job can't go on
        for work in (self._listen, self._count):
            threading.Thread(target=work, daemon=True).start()

    def say(self, word: str) -> None:
        """It may be called from a signal's handler."""
        self._to_say.add(word)

    def dismiss(self, code: int) -> None:
        """The leader's last word. It waits a moment for the others to hear it, since the store may be its own."""
        self._done.set()
        if self._ranks.rank or not self._turn.acquire(timeout=2):
            return
        with suppress(RuntimeError):
            self._store.set(_END, str(code))
            for _ in range(0 if self._children else _GRACE // 2):
                if self._store.add(_ENDED, 0) < len(self._watched):
                    time.sleep(_TICK)
        self._turn.release()

    def _listen(self) -> None:
        beats = dict.fromkeys(self._watched, 0)
        while not self._done.wait(_TICK):
            try:
                with self._turn:
                    self._exchange(beats)
            except RuntimeError:
                self.loss = self.loss or "the leader has gone"
                return

    def _exchange(self, beats: dict[int, int]) -> None:
        store = self._store
        store.add(f"beat {self._ranks.rank}", 1)
        for word in list(self._to_say - self.heard):
            store.set(word, "")
        self.heard |= {word for word in (STOP, NO_MEMORY) if store.check([word])}
        for rank in self._watched:
            # One that has not begun to beat is still starting, which has a time limit of its own.
            if (now := store.add(f"beat {rank}", 0)) != beats[rank] or not now:
                beats[rank], self._silent[rank] = now, 0
        if self._ranks.rank and store.check([_END]):
            code = int(store.get(_END))
            store.add(_ENDED, 1)
            self._done.set()
            time.sleep(2 if code else 0)  # At the first failure, torchrun ends the leader before it has said why.
            os._exit(code)

    def _count(self) -> None:
        since = 0
        while not self._done.wait(_TICK):
            for rank in self._watched:
                self._silent[rank] += 1
                if self._silent[rank] > self._patience:
                    self.loss = self.loss or f"rank {rank} has been silent for {self._patience * _TICK:.0f} s"
            for rank, child in enumerate(self._children, 1):
                if child.poll() is not None:
                    self.loss = self.loss or f"rank {rank} has ended with code {child.returncode}"
            if NO_MEMORY in self.heard:
                self.loss = "a rank has run out of memory"
            since += self.loss is not None
            if since == 1:
                for child in self._children:  # which frees a leader that waits for one of them
                    child.kill()
            if since > _GRACE:
                code = 1  # A cluster repeats 75 without limit.
                try:
                    code = 75 if NO_MEMORY in self.heard and self.on_no_memory() else 1
                finally:
                    log.warning("Rank %d ends, since %s. The same command goes on.", self._ranks.rank, self.loss)
                    os._exit(code)
