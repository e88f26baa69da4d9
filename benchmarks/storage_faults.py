"""Injects one storage fault into each of many tiny runs, and checks that none loses anything.

    python -m benchmarks.storage_faults --trials 1000

A run with a fault must finish, or end with a clear error. It must still have its newest checkpoint, and the same
command must then give the bits of an undisturbed run. Each run with a fault is a fork of this process, to save the time
of imports.
"""

import argparse
import errno
import gc
import json
import logging
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import tempfile
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from fsspec.implementations.local import LocalFileSystem

import spanloom
from spanloom.runs.archive import Archive
from spanloom.runs.checkpoints import Checkpoint, Checkpoints
from spanloom.runs.folder import RunFolder
from spanloom.storage import background, files, lease
from tests.helpers import json_lines, sentences, write_csv, write_tiny_model

FORK = multiprocessing.get_context("fork")
KINDS = ("failed rename", "kill", "full disk", "two writers", "store answers 503")
# A trial starts a run, or adds steps to a finished one whose export holds a file of the user's.
SCENARIOS = ("new", "extended", "new at a URL", "extended at a URL")
STEPS = 4
_RENAMES = [(os, "rename"), (os, "replace")]
_REQUESTS = [
    (LocalFileSystem, name) for name in ("info", "ls", "get_file", "put_file", "cat_file", "pipe_file", "rm_file")
]


class Fault(NamedTuple):
    kind: str
    scenario: str
    point: str  # the operation before which the fault begins
    occurrence: int  # of that operation, from 1
    length: int  # how many operations fail, or how many bytes a file may have on the full disk


class Trials:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._work = folder / "work"  # Every trial runs here, because runs store absolute paths.
        self._run = self._work / "run"
        os.environ["SPANLOOM_CACHE"] = str(folder / "cache")
        rows = write_csv(folder / "rows.csv", ["text", "kind"], sentences(20))
        task = {"train": f"file://{rows}", "validation": 0.1, "test": 0.1, "input": "kind: {text}", "target": "{kind}"}
        self._recipe = {
            "model": write_tiny_model(folder / "model"),
            "tasks": {"kinds": task | {"target_length": 4}},
            "train": {"steps": STEPS, "batch_size": 2, "learning_rate": 5e-3},
            "evaluate": {"select": "last", "every": 2},
            "checkpoints": {"every": 2, "keep": {"last": 1}, "archive": {"to": f"file://{self._work}/archive"}},
            "hardware": {"device": "cpu", "precision": "fp32"},
        }
        spanloom.run(self._recipe, {"train.steps": 2}, out=self._run)
        (self._run / "model/LICENSE").write_text("the user's")
        self._work.rename(folder / "finished")
        self._expected = {}
        self._points = {}  # how often each operation occurs, by scenario and by whether it is a request to a store
        for scenario in SCENARIOS:
            for is_request in (False, True):
                self._reset(scenario)
                self._points[scenario, is_request] = self._count_operations(scenario, is_request)
            self._expected[scenario] = self._outcome()

    def draw(self, kind: str, generator: random.Random) -> Fault:
        """Choose among the distinct operations, so that a rare one such as the export is hit as often as any."""
        scenario = generator.choice(SCENARIOS)
        point, count = generator.choice(sorted(self._points[scenario, kind == "store answers 503"].items()))
        length = generator.choice([0, 100, 5000] if kind == "full disk" else [1, 2, 10**6])
        return Fault(kind, scenario, point, generator.randint(1, count), length)

    def check(self, fault: Fault) -> str:
        """Run one trial, and return how the run with the fault ended."""
        self._reset(fault.scenario)
        first_step = self._newest_step(self._run)
        saved_step = FORK.RawValue("i", first_step)
        connection, child_connection = FORK.Pipe()
        child = FORK.Process(target=self._run_with_fault, args=(fault, saved_step, child_connection))
        child.start()
        child_connection.close()
        try:
            ending = self._serve(connection, fault)
        finally:
            child.kill()
            child.join()
        is_refused = ending == "refused" and fault.kind == "two writers"
        assert ending in ("finished", "clear error") or is_refused or ending == fault.kind == "kill", ending

        working_copies = (self._folder / "cache/runs").glob("*/run")
        assert max(map(self._newest_step, [self._run, *working_copies])) >= saved_step.value, "a checkpoint is lost"
        assert self._newest_step(self._run) >= first_step, "the store has lost its checkpoint"
        self._start(fault.scenario)
        outcome = self._outcome()
        expected = self._expected[fault.scenario]
        assert outcome == expected, [key for key in outcome | expected if outcome.get(key) != expected.get(key)]
        return ending

    def _serve(self, connection: Connection, fault: Fault) -> str:
        """Act as the second writer when the child asks for one, and return how the child ended."""
        while True:
            assert connection.poll(120), "the run hangs"
            try:
                message = connection.recv()
            except EOFError:
                return "kill"
            if message != "paused":
                return str(message)
            if (self._run / "run.json").exists() and "URL" not in fault.scenario:
                spanloom.report(self._run)  # This takes no lock.
            try:
                self._start(fault.scenario)
            except spanloom.InputError as error:
                assert "Another process is using" in str(error), error
            connection.send("continue")

    def _run_with_fault(self, fault: Fault, saved_step: Any, connection: Connection) -> None:
        seen: Counter[str] = Counter()
        failures_left = 0

        def inject(point: str) -> None:
            nonlocal failures_left
            seen[point] += 1
            if (point, seen[point]) == (fault.point, fault.occurrence):
                if fault.kind == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                elif fault.kind == "full disk":  # From here on, real writes fail part of the way through.
                    resource.setrlimit(resource.RLIMIT_FSIZE, (fault.length, fault.length))
                elif fault.kind == "two writers":
                    connection.send("paused")
                    connection.recv()
                else:
                    failures_left = fault.length
            if failures_left:
                failures_left -= 1
                # s3fs turns a 503 into EBUSY.
                raise OSError(errno.EIO if fault.kind == "failed rename" else errno.EBUSY, fault.kind)

        def save_and_note(checkpoints: Checkpoints, state: Any, *arguments: Any, save: Any = Checkpoints.save) -> None:
            save(checkpoints, state, *arguments)
            saved_step.value = state.position.step

        Checkpoints.save = save_and_note  # type: ignore[method-assign]
        self._intercept(fault.kind == "store answers 503", inject)
        try:
            self._start(fault.scenario)
            connection.send("finished")
        except spanloom.InputError as error:
            is_in_use = re.search("Another process is using|already holds other files", str(error))
            connection.send("refused" if is_in_use else f"exit code 2: {error}")
        except (spanloom.SpanloomError, OSError) as error:  # The command line prints these without a traceback.
            connection.send(traceback.format_exc() if isinstance(error, FileNotFoundError) else "clear error")
        except Exception:
            connection.send(traceback.format_exc())

    def _count_operations(self, scenario: str, is_request: bool) -> Counter[str]:
        points: list[str] = []
        originals = self._intercept(is_request, points.append)
        self._start(scenario)
        for (owner, name), function in originals.items():
            setattr(owner, name, function)
        return Counter(points)

    def _intercept(self, is_request: bool, before: Callable[[str], None]) -> dict[tuple[Any, str], Any]:
        """Call `before` ahead of each request to a store, or else each rename. Return the functions replaced."""
        lock = threading.Lock()

        def wrap(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
            def wrapper(*arguments: Any, **options: Any) -> Any:
                path = str(arguments[1]).rpartition("/")[2]
                with lock:
                    before(f"{name} {re.sub(r'[-0-9a-f]{8,}|[0-9]+', '#', path)}")
                return function(*arguments, **options)

            return wrapper

        originals = {(owner, name): getattr(owner, name) for owner, name in (_REQUESTS if is_request else _RENAMES)}
        for (owner, name), function in originals.items():
            setattr(owner, name, wrap(name, function))
        return originals

    def _reset(self, scenario: str) -> None:
        for folder in (self._work, self._folder / "cache/runs"):
            shutil.rmtree(folder, ignore_errors=True)
        (self._folder / "cache/runs").mkdir()
        if "extended" in scenario:
            shutil.copytree(self._folder / "finished", self._work)

    def _start(self, scenario: str) -> None:
        spanloom.run(self._recipe, out=f"file://{self._run}" if "URL" in scenario else self._run)

    def _newest_step(self, run: Path) -> int:
        checkpoint = Checkpoints(run / "checkpoints").newest_resumable()
        return checkpoint.step if checkpoint else 0

    def _outcome(self) -> dict[str, Any]:
        """Return what the finished run holds, except for timings."""
        run = self._run
        paths = [*run.glob("eval/*/*.jsonl"), *run.glob("model/[!R]*"), *run.glob(f"checkpoints/{STEPS}/*/*")]
        outcome: dict[str, Any] = {str(path.relative_to(run)): path.read_bytes() for path in paths}
        outcome["log"] = [line | {"seconds": 0} for line in json_lines(run / "train.jsonl")]
        outcome["scores"] = [score | {"seconds": 0} for score in files.read_json(run / "results.json")["scores"]]
        outcome["state"] = files.read_json(run / "run.json")["state"]
        # A checkpoint may leave the run only once the archive has it.
        archived = [Path(copy["address"].removeprefix("file://")) for copy in Archive(RunFolder(run)).copies()]
        intact = [path for path in [*archived, *run.glob("checkpoints/*")] if not Checkpoint(path).find_damage()]
        outcome["checkpoints"] = {Checkpoint(path).fingerprint for path in intact}
        return outcome


def make_runs_cheap() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    lease.SECONDS = 0.6
    background.FIRST_PAUSE = 0.0005
    # No trial cuts the power, so none needs a sync. The others take much of a tiny run's time, and store nothing.
    for name in (
        "os.fsync",
        "spanloom.trainer.checks.summarize",
        "spanloom.trainer.trainer.Trainer.try_evaluation",
        "spanloom.reports.run_page.render_page",
    ):
        mock.patch(name, lambda *_, **__: "").start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--kind", choices=KINDS, action="append", help="default: each in turn")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    make_runs_cheap()
    generator = random.Random(options.seed)
    kinds = options.kind or KINDS
    endings: dict[str, Counter[str]] = {kind: Counter() for kind in kinds}
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(Path(folder))
        gc.freeze()  # Otherwise a collection in a fork copies most of this process's memory.
        for number in range(options.trials):
            fault = trials.draw(kinds[number % len(kinds)], generator)
            try:
                endings[fault.kind][trials.check(fault)] += 1
            except Exception:
                failures.append(f"Trial {number}, {fault}:\n{traceback.format_exc(-2)}")
    print(json.dumps(endings, indent=1))
    if failures:
        raise SystemExit("\n".join([*failures, f"{len(failures)} of {options.trials} trials failed."]))


if __name__ == "__main__":
    main()
