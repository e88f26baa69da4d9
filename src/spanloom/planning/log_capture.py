"""Captures what the checks log, so that the run's report can show it, or hides it where it would be a repeat."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler


@contextmanager
def capture_logs() -> Iterator[list[dict[str, str]]]:
    """Yield a list that gets the block's log records of level INFO and above, whatever the current log level is.

    When the block ends, the list is filled and the records are passed on to the usual handlers, warnings last.
    """
    logger = logging.getLogger("spanloom")
    capture = BufferingHandler(capacity=2**30)
    entries: list[dict[str, str]] = []
    old_state = (logger.level, logger.handlers, logger.propagate)
    logger.handlers = [capture]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    try:
        yield entries
    finally:
        level, logger.handlers, logger.propagate = old_state
        logger.setLevel(level)
        for record in capture.buffer:
            entries.append({"level": record.levelname.lower(), "text": record.getMessage()})
        for record in sorted(capture.buffer, key=lambda record: record.levelno):
            if logger.isEnabledFor(record.levelno):
                logger.handle(record)


@contextmanager
def quiet_logs(level: int = logging.ERROR) -> Iterator[None]:
    """Within the block, drop the log records below `level`."""
    logger = logging.getLogger("spanloom")
    old_level = logger.level
    logger.setLevel(max(level, logger.getEffectiveLevel()))
    try:
        yield
    finally:
        logger.setLevel(old_level)
