"""Joins the rows of concurrent requests into batches. Requests wait on the event loop, and the model has a thread."""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spanloom.serving.metrics import Metrics

Row = Mapping[str, str]
# Returns a result for each row. It calls its last argument now and then, which raises if nobody waits any more.
Predict = Callable[[list[Row], Any, Callable[[], None]], Sequence[Any]]

BATCH_ROWS = 256
BATCH_TOKENS = 16_384
_BATCH_CHARACTERS = 4 * BATCH_TOKENS  # Requests are joined before they are tokenized.
# The clients of a batch tend to send their next requests as soon as they have their answers. Waiting for them gives
# one large batch where there would be two small ones. The wait is at most this share of the last batch's time.
_GATHER_SHARE = 0.25
_GATHER_SECONDS = 0.02


class Answer(NamedTuple):
    results: Sequence[Any]
    queue_seconds: float
    model_seconds: float


@dataclass(eq=False)
class _Job:
    rows: Sequence[Row]
    settings: Hashable
    future: asyncio.Future[Answer]
    queued_at: float = field(default_factory=time.perf_counter)


class _Abandoned(Exception):
    """Every client of the running batch has hung up."""


class Batcher:
    """A queue of requests, served oldest first. Those with equal settings share a batch."""

    def __init__(self, predict: Predict, metrics: Metrics) -> None:
        self._predict = predict
        self._metrics = metrics
        self._waiting: dict[_Job, None] = {}  # an ordered set
        self._changed = threading.Condition()
        self._is_closed = False
        self._expected = 0  # how many requests to wait for, until `_gather_until`
        self._gather_until = 0.0
        metrics.queue_size.set_function(self._waiting.__len__)

    async def submit(self, rows: Sequence[Row], settings: Hashable, hung_up: asyncio.Future[Any]) -> Answer | None:
        """Return the rows' results; or give up their place, and return None, as soon as `hung_up` is done."""
        job = _Job(rows, settings, asyncio.get_running_loop().create_future())
        with self._changed:
            self._waiting[job] = None
            if len(self._waiting) == 1 or len(self._waiting) >= self._expected:
                self._changed.notify()
        try:
            await asyncio.wait([job.future, hung_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if job.future.cancel():
                with self._changed:
                    self._waiting.pop(job, None)
        return None if job.future.cancelled() else job.future.result()

    def run(self) -> None:
        """Run batches in this thread, until `close` is called."""
        while jobs := self._next_batch():
            start = time.perf_counter()
            self._run_batch(jobs)
            end = time.perf_counter()
            self._gather_until = end + min(_GATHER_SECONDS, _GATHER_SHARE * (end - start))

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _next_batch(self) -> list[_Job]:
        with self._changed:
            self._changed.wait_for(self._has_gathered, self._gather_until - time.perf_counter())
            self._expected = 0
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            jobs = _joinable(list(self._waiting))
            for job in jobs:
                del self._waiting[job]
            return jobs

    def _has_gathered(self) -> bool:
        return len(self._waiting) >= self._expected

    def _run_batch(self, jobs: list[_Job]) -> None:
        """If the batch fails, run each half of it, so that only the request at fault fails."""

        def check_wanted() -> None:
            if all(job.future.cancelled() for job in jobs):
                raise _Abandoned

        rows = [row for job in jobs for row in job.rows]
        start = time.perf_counter()
        try:
            check_wanted()
            results = self._predict(rows, jobs[0].settings, check_wanted)
        except _Abandoned:
            return
        except Exception as error:
            if len(jobs) == 1:
                self._deliver(jobs, [error])
                return
        else:
            seconds = time.perf_counter() - start
            self._metrics.batch_size.observe(len(rows))
            remaining = iter(results)
            answers = [Answer([next(remaining) for _ in job.rows], start - job.queued_at, seconds) for job in jobs]
            self._deliver(jobs, answers)
            return
        # This is outside the handler, whose traceback holds the memory of the batch that failed.
        self._run_batch(jobs[: len(jobs) // 2])
        self._run_batch(jobs[len(jobs) // 2 :])

    def _deliver(self, jobs: list[_Job], outcomes: Sequence[Answer | Exception]) -> None:
        with self._changed:
            self._expected = min(len(self._waiting) + len(jobs), BATCH_ROWS)
        with suppress(RuntimeError):  # The loop has closed, after the last client hung up.
            jobs[0].future.get_loop().call_soon_threadsafe(_resolve, jobs, outcomes)


def _joinable(waiting: list[_Job]) -> list[_Job]:
    """Return the oldest job, and those with its settings that fit in the batch."""
    jobs: list[_Job] = []
    rows = 0
    characters = 0
    for job in waiting:
        if job.settings == waiting[0].settings:
            rows += len(job.rows)
            characters += sum(len(cell) for row in job.rows for cell in row.values())
            if jobs and (rows > BATCH_ROWS or characters > _BATCH_CHARACTERS):
                break
            jobs.append(job)
    return jobs


def _resolve(jobs: list[_Job], outcomes: Sequence[Answer | Exception]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=True):
        if job.future.cancelled():
            continue
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)
