"""The main loop of every rank except rank 0, the leader."""

import logging
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn, cast

from spanloom.devices.failures import error_text, is_out_of_memory
from spanloom.devices.group import join_group
from spanloom.devices.heartbeat import OUT_OF_MEMORY, STOP
from spanloom.devices.ranks import Ranks, ranks_from_launcher
from spanloom.distributed.worker import Worker
from spanloom.processes import exit_with_parent
from spanloom.signals import STOP_SIGNALS
from spanloom.training.loop import NonFiniteError

log = logging.getLogger(__name__)


def follow(ranks: Ranks, job_name: str | None = None) -> NoReturn:
    """Execute the `Worker` calls that rank 0 broadcasts. The heartbeat thread ends the process when rank 0 is done."""
    with join_group(ranks) as group:
        logging.getLogger("spanloom").setLevel(logging.ERROR)  # Rank 0 logs everything else.
        heartbeat = group.heartbeat
        assert heartbeat is not None
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, lambda *_: heartbeat.publish(STOP))
        try:
            if job_name is not None:
                group.all_gather(job_name)  # Rank 0 checks that all ranks name the same job.
            worker = None
            while True:
                method, arguments = cast(Any, group.broadcast(None))
                if method is Worker:  # Each new WorkerGroup starts with this message.
                    worker = Worker(group, arguments[0])
                    continue
                with suppress(NonFiniteError):  # Rank 0 gets the same error, and handles it.
                    method(worker, *arguments)
        except Exception as error:
            if is_out_of_memory(error):
                heartbeat.publish(OUT_OF_MEMORY)
                # Exiting now would make the launcher kill rank 0 before it has recorded a smaller micro-batch.
                threading.Event().wait()
            time.sleep(3)  # If rank 0 failed first, it has the better message and will end this process.
            cause = f" because {heartbeat.failure}" if heartbeat.failure else ""
            log.error("Rank %d has failed%s. %s: %s.", ranks.rank, cause, type(error).__name__, error_text(error))
            sys.exit(1)


if __name__ == "__main__":
    exit_with_parent(int(sys.argv[1]))
    follow(ranks_from_launcher() or Ranks())
