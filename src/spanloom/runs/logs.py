"""Writes a run's training logs: train.jsonl, TensorBoard event files and, optionally, Weights & Biases."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from spanloom.runs.folder import RunFolder
from spanloom.runs.tracker import WandbTracker
from spanloom.storage.files import json_line


class TrainLog:
    """Appends to the logs of a run that continues from `step`, after dropping their entries for later steps."""

    def __init__(self, folder: Path, step: int, tracker: WandbTracker | None = None) -> None:
        run = RunFolder(folder)
        self._tracker = tracker
        self._file = run.train_log.open("a+b")
        length, self.last_kept_step = _last_line_through(self._file, step)
        self._file.truncate(length)
        run.tensorboard.mkdir(exist_ok=True)
        # TensorBoard reads event files in name order, so the names hold only the time.
        self._events = RecordWriter((run.tensorboard / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self._write_event(file_version="brain.Event:2")
        # A START event makes TensorBoard ignore what older files hold for its step and later ones.
        self._write_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for writer in (self._file, self._events):
            with suppress(OSError):  # On a full disk closing fails too, which would hide the original error.
                writer.close()
        if self._tracker:
            self._tracker.close()

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Log scalars to TensorBoard and to the tracker."""
        scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self._write_event(step=step, summary={"value": scalars})
        if self._tracker:
            self._tracker.add(step, values)

    def add_step(self, line: Mapping[str, Any]) -> None:
        """Append a line to train.jsonl."""
        self._file.write(json_line(line).encode() + b"\n")
        self._file.flush()

    def sync(self) -> None:
        """Flush train.jsonl to disk. Call this before saving a checkpoint, so that none is ever ahead of the log."""
        os.fsync(self._file.fileno())

    def _write_event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()


def _last_line_through(file: BinaryIO, step: int) -> tuple[int, int]:
    """Return the end offset and the step of the last intact line for `step` or earlier. This reads from the end."""
    size = file.seek(0, os.SEEK_END)
    window = 2**16
    while True:
        start = file.seek(max(0, size - window))
        lines = file.read().splitlines(keepends=True)
        length = size
        for line in reversed(lines[1:] if start else lines):  # The window may start in the middle of a line.
            with suppress(ValueError, KeyError, TypeError):  # A crash can leave a half-written line.
                if line.endswith(b"\n") and (line_step := json.loads(line)["step"]) <= step:
                    return length, line_step
            length -= len(line)
        if not start:
            return 0, 0
        window *= 4
