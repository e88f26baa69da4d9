"""Lets a child process exit with its parent, and find its share of the machine."""

import os
import threading
import time

CONCURRENT_RUNS_VARIABLE = "SPANLOOM_SHARERS"  # says how many members of a sweep run at once


def machine_share() -> float:
    return 1 / int(os.environ.get(CONCURRENT_RUNS_VARIABLE, 1))


def exit_with_parent(parent_pid: int) -> None:
    """Make this process exit when its parent does, since a parent that is killed cannot stop its children."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()
