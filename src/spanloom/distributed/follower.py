"""The life of every rank but the leader: it does what it is told, until its watchman hears the leader's last word."""

import logging
import signal
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn, cast

import torch

from spanloom.devices.group import joined
from spanloom.devices.heartbeat import NO_MEMORY, STOP
from spanloom.devices.ranks import Ranks, ranks_from_launcher
from spanloom.distributed.worker import Worker
from spanloom.processes import end_with
from spanloom.signals import SIGNALS
from spanloom.training.loop import NonFiniteError

log = logging.getLogger(__name__)


def follow(ranks: Ranks, purpose: str | None = None) -> NoReturn:
    logging.getLogger("spanloom").setLevel(logging.ERROR)  # The leader says it all once.
    with joined(ranks) as group:
        watchman, worker = group.heartbeat, None
        assert watchman is not None
        for number in SIGNALS:
            signal.signal(number, lambda *_: watchman.say(STOP))
        try:
            if purpose is not None:
                group.all_gather(purpose)
            while True:
                method, arguments = cast(Any, group.broadcast(None))
                if method is Worker:
                    worker = Worker(group, arguments[0])
                    continue
                with suppress(NonFiniteError):  # The leader has it too, and decides.
                    method(worker, *arguments)
        except torch.OutOfMemoryError:
            watchman.say(NO_MEMORY)
            time.sleep(1)
            sys.exit(75)
        except Exception as error:
            time.sleep(3)  # If the leader has failed first, it has the better message, and ends this process.
            log.error("Rank %d has failed: %s", ranks.rank, watchman.loss or f"{type(error).__name__}: {error}")
            sys.exit(1)


if __name__ == "__main__":
    end_with(int(sys.argv[1]))
    follow(ranks_from_launcher() or Ranks())
