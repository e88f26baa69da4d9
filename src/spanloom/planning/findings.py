"""Keeps what the checks say, for the run's report."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler


@contextmanager
def recorded_logs() -> Iterator[list[dict[str, str]]]:
    """The block's notes and warnings, whatever the caller's level of logging is. They are passed on at its end."""
    logger, keeper, findings = logging.getLogger("spanloom"), BufferingHandler(2**30), list[dict[str, str]]()
    level, handlers, propagates = logger.level, logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [keeper], False
    logger.setLevel(logging.INFO)
    try:
        yield findings
    finally:
        logger.handlers, logger.propagate = handlers, propagates
        logger.setLevel(level)
        for record in keeper.buffer:
            findings.append({"level": record.levelname.lower(), "text": record.getMessage()})
            if logger.isEnabledFor(record.levelno):
                logger.handle(record)
