"""Times competing implementations ("contenders") of one workload.

Each runs in a separate process. They take turns, so that a drift in the machine's speed affects all alike.
"""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch

from benchmarks.limits import matmul_rates, time_call
from benchmarks.processes import memory_kib
from benchmarks.tables import format_median
from spanloom.devices.hardware import Hardware
from spanloom.devices.settings import HardwareSettings

Contender = Callable[[Any], Iterator[Any]]  # takes the workload, and yields after each step


class Workload(Protocol):
    @property
    def device(self) -> str: ...

    @property
    def precision(self) -> str: ...

    @property
    def steps(self) -> int:
        """The number of steps in one pass."""


class Result(NamedTuple):
    seconds: list[float]  # of each pass
    peak_bytes: int
    last_output: Any  # what the contender yielded last

    def format_slowdown(self, baseline: "Result") -> str:
        """Format how many times longer than the baseline's the passes took. The baseline itself gets an empty cell."""
        if self is baseline:
            return ""
        pairs = zip(self.seconds, baseline.seconds, strict=True)
        return format_median([seconds / baseline_seconds for seconds, baseline_seconds in pairs], unit="x")


def choose_hardware(precision: str) -> Hardware:
    """Return the hardware that Spanloom would use, and silence transformers in the processes started later."""
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages speed up any use of torch, so the peers get them too.
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    with mock.patch.dict(os.environ):  # The variables that Spanloom sets for itself must not reach the peers.
        return Hardware.choose(HardwareSettings(precision=precision))


def race(workload: Workload, contenders: Mapping[str, Contender], rounds: int) -> tuple[dict[str, Result], float]:
    """Time `rounds` passes of each contender. Return their results, and the best matmul FLOP/s meanwhile."""
    context = multiprocessing.get_context("spawn")
    pipes = {}
    processes = []
    for name, contender in contenders.items():
        pipes[name], child_pipe = context.Pipe()
        processes.append(context.Process(target=_serve_steps, args=(contender, workload, child_pipe), daemon=True))
        processes[-1].start()
        child_pipe.close()
    for name, pipe in pipes.items():
        pipe.send(_warmup_steps(workload, is_compiled="compiled" in name))
    for pipe in pipes.values():
        pipe.recv()

    steps_per_turn = workload.steps if workload.device == "cuda" else 1  # A GPU's step is too short to time alone.
    pass_seconds = {name: [0.0] * rounds for name in pipes}
    results = {}
    best_rate = 0.0
    for index in range(rounds):
        best_rate = max(best_rate, *matmul_rates(workload.device, workload.precision).values())
        for _ in range(workload.steps // steps_per_turn):
            for name, pipe in pipes.items():
                pipe.send(steps_per_turn)
                seconds, peak_bytes, last_output = pipe.recv()
                pass_seconds[name][index] += seconds
                results[name] = Result(pass_seconds[name], peak_bytes, last_output)
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(0)
        process.join()
    return results, best_rate


def _warmup_steps(workload: Workload, is_compiled: bool) -> int:
    """A compiler must see every shape before timing starts, which takes a whole pass. On a GPU, Spanloom compiles."""
    if workload.device == "cuda":
        return max(workload.steps, 3)
    return workload.steps if is_compiled else 1


def _serve_steps(contender: Contender, workload: Workload, pipe: Connection) -> None:
    """Take as many steps as each message asks for, until one asks for 0.

    The reply has their seconds, the peak memory so far, and the last step's output.
    """
    steps = contender(workload)
    last_output: deque[Any] = deque(maxlen=1)
    while count := pipe.recv():
        seconds = time_call(lambda: last_output.extend(islice(steps, count)), workload.device)
        pipe.send((seconds, _peak_bytes(workload.device), last_output[0]))


def _peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * memory_kib("VmHWM")  # getrusage would include the peak of the parent process.
