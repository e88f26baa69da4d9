"""Runs the `spanloom` command and measures the memory of processes, on Linux.

This module must not import torch, because a child's peak memory starts from that of its parent.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

SPANLOOM = (sys.executable, "-m", "spanloom")


class CommandResult(NamedTuple):
    output: dict[str, Any]  # what the command prints under --json
    seconds: float
    peak_bytes: int


def run_spanloom(*arguments: object) -> CommandResult:
    """Run a command in a new process. If it fails, exit with its error message."""
    command = [*SPANLOOM, *map(str, arguments), "--json"]
    start = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as child,
    ):
        assert child.stdout
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read())
    return CommandResult(json.loads(output), time.perf_counter() - start, 1024 * usage.ru_maxrss)


def memory_kib(field: str, pid: int | str = "self") -> int:
    """Return a field of /proc/PID/status, such as VmRSS. A process that is exiting has none, which counts as 0."""
    match = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) if match else 0
