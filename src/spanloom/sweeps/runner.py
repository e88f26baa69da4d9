"""Runs a sweep's members, in turn or several at a time, and compares them."""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

from spanloom.errors import InputError, SpanloomError, Stopped, SweepFailed
from spanloom.processes import SHARERS
from spanloom.recipe.document import Document
from spanloom.recipe.loading import parse_recipe, resolve_values, to_yaml
from spanloom.recipe.sweeps import Member
from spanloom.reports.comparison import compare
from spanloom.reports.formats import write_comparison
from spanloom.runs.results import Results
from spanloom.runs.sweeps import Listed, SweepFolder
from spanloom.signals import StopRequest
from spanloom.storage.cache import cache_place
from spanloom.storage.files import write_json, write_lines
from spanloom.storage.lock import locked
from spanloom.sweeps.members import listed, placed

log = logging.getLogger(__name__)
Outcome = Results | Exception


def run_sweep(
    members: list[Member],
    folder: SweepFolder,
    run_one: Callable[[Document, str], Results],
    parallel: int,
    allowed: list[str],
    stop: StopRequest,
) -> Results:
    members = [placed(member, folder) for member in members]
    folder.require_usable()
    home = cache_place("sweeps", folder.address) if folder.store else folder.path
    with locked(home, folder.address):
        known = {own["name"] for own in folder.members()}
        folder.add([listed(member) for member in members if member.name not in known])
        outcomes = dict[str, Outcome]()
        if parallel > 1:
            _Pool(folder, min(parallel, len(members)), allowed, stop).run(members, outcomes)
        else:
            _in_turn(members, folder, run_one, stop, outcomes)
        results = _summary(outcomes, folder, home)
    if len(outcomes) < len(members) or any(isinstance(own, Stopped) for own in outcomes.values()):
        done = sum(isinstance(own, dict) for own in outcomes.values())
        raise Stopped(f"Stopped with {done} of {len(members)} members finished. The same command continues.")
    if failures := {name: own for name, own in outcomes.items() if isinstance(own, Exception)}:
        raise SweepFailed(failures, results)
    return results


def _in_turn(
    members: list[Member],
    folder: SweepFolder,
    run_one: Callable[[Document, str], Results],
    stop: StopRequest,
    outcomes: dict[str, Outcome],
) -> None:
    for number, member in enumerate(members, 1):
        if stop.is_set:
            return
        log.info("== %s (%d of %d)", member.name, number, len(members))
        try:
            _require_start(member, folder, outcomes)
            with folder.relisted(listed(member)):
                outcomes[member.name] = run_one(member.document, folder.place(member.name))
        except Stopped:
            return
        except Exception as error:  # Whatever it is, it is no reason to leave the others undone.
            log.warning("%s failed: %s", member.name, error)
            outcomes[member.name] = _bare(error)


def _require_start(member: Member, folder: SweepFolder, outcomes: dict[str, Outcome]) -> None:
    """A run that is half done has a best checkpoint too, and would pass for a model."""
    if member.after and not (folder.results_of(member.after) and isinstance(outcomes.get(member.after, {}), dict)):
        raise InputError(f"it starts from {member.after}, which has not finished.")


def _bare(error: Exception) -> Exception:
    """Without the frames, which hold the failed member's model."""
    kind = InputError if isinstance(error, InputError) else SpanloomError
    return kind(str(error) if isinstance(error, SpanloomError) else f"{type(error).__name__}: {error}")


class _Pool:
    """Each member is a `spanloom run` of its own, with its share of the cores and of the GPUs."""

    def __init__(self, folder: SweepFolder, size: int, allowed: list[str], stop: StopRequest) -> None:
        self._folder, self._size, self._stop = folder, size, stop
        self._flags = [f"--allow-change={key}" for key in allowed]
        self._processes: dict[str, subprocess.Popen[str]] = {}

    def run(self, members: list[Member], outcomes: dict[str, Outcome]) -> None:
        waiting, running = list(members), dict[Future[Results], tuple[Member, int]]()
        devices, told = max(parse_recipe(own.document).hardware.devices for own in members), set[str]()
        environments = _shares(self._size, devices)
        with self._stop, ThreadPoolExecutor(self._size) as threads, ExitStack() as stack:
            stack.callback(self._kill)  # on a second Ctrl-C
            while running or (waiting and not self._stop.is_set):
                pending = {own.name for own in (*waiting, *(own for own, _ in running.values()))}
                ready = (own for own in list(waiting) if own.after not in pending and not self._stop.is_set)
                free = sorted({*range(self._size)} - {slot for _, slot in running.values()})
                for slot, member in zip(free, ready, strict=False):
                    waiting.remove(member)
                    running[threads.submit(self._one, member, environments[slot], outcomes)] = member, slot
                for name in self._processes.keys() - told if self._stop.is_set else ():
                    self._processes[name].send_signal(signal.SIGTERM)
                    told.add(name)
                for future in wait(running, 0.2, FIRST_COMPLETED).done:
                    name, error = running.pop(future)[0].name, future.exception()
                    outcomes[name] = error if isinstance(error, Exception) else future.result()

    def _kill(self) -> None:
        for process in list(self._processes.values()):
            process.kill()

    def _one(self, member: Member, environment: dict[str, str], outcomes: dict[str, Outcome]) -> Results:
        _require_start(member, self._folder, outcomes)
        with self._folder.relisted(listed(member)):
            return self._in_a_process(member, environment | {SHARERS: str(self._size)})

    def _in_a_process(self, member: Member, environment: dict[str, str]) -> Results:
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", encoding="utf-8") as output:
            write_lines(recipe := Path(scratch) / f"{member.name}.yaml", [to_yaml(resolve_values(member.document))])
            command = [sys.executable, "-m", "spanloom", "run", str(recipe), f"--out={self._folder.place(member.name)}"]
            process = self._processes[member.name] = subprocess.Popen(
                [*command, "--json", *self._flags],
                env=os.environ | environment | {"SPANLOOM_PARENT": str(os.getpid())},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            )
            last = ""
            with process:
                for line in process.stderr or ():
                    level = logging.WARNING if line.startswith(("Warning: ", "Error: ")) else logging.INFO
                    last = last + line if last.startswith("Error: ") else line
                    log.log(level, "%s: %s", member.name, line.rstrip().removeprefix("Warning: "))
            if not process.returncode:
                output.seek(0)
                return dict(json.load(output))
        if process.returncode == Stopped.exit_code or self._stop.is_set:
            raise Stopped(last.strip())
        if process.returncode < 0:
            raise SpanloomError(f"it was killed by {signal.Signals(-process.returncode).name}.")
        kind = InputError if process.returncode == InputError.exit_code else SpanloomError
        raise kind(last.strip().removeprefix("Error: "))


def _shares(slots: int, devices: int) -> list[dict[str, str]]:
    """The environment of each slot. With too few GPUs for all, some are shared."""
    import torch

    from spanloom.devices.group import threads_for

    threads, visible = {"OMP_NUM_THREADS": str(threads_for(slots * devices))}, os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = (visible.split(",") if visible else [str(n) for n in range(1024)])[: torch.cuda.device_count()]
    if len(gpus) < devices:
        return [threads] * slots
    own = [[gpus[(slot * devices + n) % len(gpus)] for n in range(devices)] for slot in range(slots)]
    return [threads | {"CUDA_VISIBLE_DEVICES": ",".join(names)} for names in own]


def _summary(outcomes: dict[str, Outcome], folder: SweepFolder, home: Path) -> Results:
    """The sweep's own results.json and report.html, over all its members that have finished."""

    def entry(member: Listed) -> Results:
        outcome = outcomes.get(member["name"]) or folder.results_of(member["name"]) or Stopped()
        state = "finished" if isinstance(outcome, dict) else "stopped" if isinstance(outcome, Stopped) else "failed"
        own = (
            {"results": outcome} if isinstance(outcome, dict) else {"error": str(outcome)} if state == "failed" else {}
        )
        return {"name": member["name"], "values": member["values"], "state": state} | own

    results: Results = {"members": [entry(member) for member in folder.members()], "comparison": None}
    if any(own.get("results", {}).get("scores") for own in results["members"]):
        try:
            results["comparison"] = compare(folder.address)
            write_comparison(results["comparison"], home / "report.html")
        except InputError as error:
            log.warning("The members can't be compared. %s", error)
    write_json(home / "results.json", results)
    for name in ("report.html", "results.json"):
        if folder.store and (home / name).is_file():
            folder.store.put(home / name, name)
    return results
