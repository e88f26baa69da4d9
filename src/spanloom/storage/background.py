"""A thread for work, such as uploads, that must neither delay training nor stop it by failing."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)
FIRST_PAUSE = 1.0  # seconds before the first retry
_LONGEST_PAUSE = 300.0


class BackgroundWorker:
    """Calls `work` in a thread after each `wake`, and retries it with exponential backoff until it succeeds."""

    def __init__(self, description: str, work: Callable[[], object]) -> None:
        self.failure: str | None = None  # the error of the last attempt, if it failed
        self._changed = threading.Condition()
        self._requested = 0
        self._completed = 0
        self._failure_count = 0
        self._is_closed = False
        self._retry_now = False
        self._thread = threading.Thread(target=self._work_until_closed, args=(description, work), daemon=True)
        self._thread.start()

    def wake(self) -> None:
        with self._changed:
            self._requested += 1
            self._changed.notify_all()

    def finish(self, max_attempts: int, should_stop: Callable[[], bool] = lambda: False) -> bool:
        """Retry at once, wait through at most `max_attempts` more failures, and return whether all work is done."""
        with self._changed:
            failure_limit = self._failure_count + max_attempts
            self._retry_now = True
            self._changed.notify_all()
            while self._completed < self._requested and self._failure_count < failure_limit and not should_stop():
                self._changed.wait(0.1)
            return self._completed == self._requested

    def close(self, wait: bool = True) -> None:
        """Start no more work. If `wait`, return only once the work in progress has returned."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if wait:
            self._thread.join()

    def _work_until_closed(self, description: str, work: Callable[[], object]) -> None:
        pause = FIRST_PAUSE
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._completed < self._requested)
                if self._is_closed:
                    return
                requested = self._requested
            try:
                work()
            except Exception as error:  # If the thread died, `finish` would wait forever.
                if self._is_closed:
                    return
                if self.failure is None:
                    log.warning("%s failed, and will be retried: %s", description, error)
                with self._changed:
                    self.failure = str(error)
                    self._failure_count += 1
                    self._changed.wait_for(lambda: self._is_closed or self._retry_now, pause)
                    pause = FIRST_PAUSE if self._retry_now else min(2 * pause, _LONGEST_PAUSE)
                    self._retry_now = False
            else:
                if self.failure:
                    log.info("%s works again.", description)
                pause = FIRST_PAUSE
                with self._changed:
                    self.failure = None
                    self._completed = requested
                    self._changed.notify_all()
