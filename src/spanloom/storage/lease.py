"""A lock on a folder in an object store. Its holder loses it by failing to renew it."""

import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Self

from spanloom.errors import InputError
from spanloom.storage.stores import Bucket, StoreError

log = logging.getLogger(__name__)
LEASE = "lease.json"
SECONDS = 60.0  # A lease that is not renewed for this long can be taken over.


class Lease:
    """Holds the lease on `store` for the length of a `with` block, and renews it in a thread.

    `working_copy_id` ("seat" in the file) names a local folder whose lock the caller holds. An earlier holder with the
    same id must therefore be dead, and is replaced without waiting.
    """

    def __init__(self, store: Bucket, working_copy_id: str) -> None:
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        self.is_lost = False
        self._store = store
        self._identity = {"id": uuid.uuid4().hex, "seat": working_copy_id, "holder": holder}
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)
        self._lock = threading.RLock()  # On a plain file system, a read during a renewal would find nothing.

    def __enter__(self) -> Self:
        previous = self._store.read_json(LEASE)
        is_same_copy = previous.get("seat") == self._identity["seat"]
        if previous and not is_same_copy:
            # Clocks differ between machines, so watch for a renewal instead of comparing timestamps.
            holder = previous.get("holder")
            log.info("%s has a lease on %s. Waiting up to %.0f s for it to expire.", holder, self._store.url, SECONDS)
            deadline = time.monotonic() + SECONDS
            while time.monotonic() < deadline and (current := self._store.read_json(LEASE)):
                if current != previous:
                    raise self._in_use_error(current.get("holder"))
                time.sleep(SECONDS / 30)
        self._store.write_json(LEASE, self._identity | {"beat": 0})
        if not is_same_copy:
            time.sleep(SECONDS / 60)  # If two processes write at once, the later wins, and the other finds out here.
            current = self._store.read_json(LEASE)
            if current.get("id") != self._identity["id"]:
                raise self._in_use_error(current.get("holder"))
        self._renewal_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewal_thread.join(SECONDS / 6)
        with suppress(StoreError):
            if self.is_held():
                self._store.remove(LEASE)

    def is_held(self) -> bool:
        """Ask the store whether this process holds the lease. Once taken over, it stays lost even if it is released."""
        with self._lock:
            self.is_lost = self.is_lost or self._store.read_json(LEASE).get("id") != self._identity["id"]
        return not self.is_lost

    def _renew_until_released(self) -> None:
        heartbeat = 0
        while not self._released.wait(SECONDS / 6) and not self.is_lost:
            with suppress(StoreError), self._lock:
                if self.is_held() and not self._released.is_set():
                    heartbeat += 1
                    self._store.write_json(LEASE, self._identity | {"beat": heartbeat})

    def _in_use_error(self, holder: str | None) -> InputError:
        return InputError(f"{self._store.url} is in use by {holder}. Wait for it, or choose another --out.")
