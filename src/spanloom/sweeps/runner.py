"""Runs a sweep's members, one by one or in parallel processes, and writes their comparison."""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from spanloom.errors import InputError, SpanloomError, Stopped, SweepFailed
from spanloom.processes import CONCURRENT_RUNS_VARIABLE
from spanloom.recipe.document import Document
from spanloom.recipe.loading import parse_recipe, resolve_values, to_yaml
from spanloom.recipe.sweeps import Member
from spanloom.reports.comparison import compare
from spanloom.runs.results import Results
from spanloom.runs.sweeps import SweepFolder
from spanloom.storage.cache import cache_path
from spanloom.storage.files import write_json, write_lines
from spanloom.storage.lock import lock_folder
from spanloom.sweeps.members import resolve_after, sweep_entry
from spanloom.sweeps.notices import VocabularyNotices, vocabulary_notices_once
from spanloom.trainer.options import RunOptions

log = logging.getLogger(__name__)
RunRecipe = Callable[[Document, str], Results]  # Runs a recipe into an output folder, in this process.


def run_sweep(members: list[Member], folder: SweepFolder, run: RunRecipe, slots: int, options: RunOptions) -> Results:
    """Run the members, as many as `slots` at a time, and return the sweep's results."""
    members = [resolve_after(member, folder) for member in members]
    folder.require_usable()
    local_folder = cache_path("sweeps", folder.address) if folder.store else folder.path
    runner = _SweepRunner(folder, options)
    with lock_folder(local_folder, folder.address):
        listed_names = {entry["name"] for entry in folder.members()}
        folder.add([sweep_entry(member) for member in members if member.name not in listed_names])
        if slots > 1:
            runner.run_in_parallel(members, min(slots, len(members)))
        else:
            with vocabulary_notices_once():
                runner.run_in_sequence(members, run)
        results = runner.write_summary(local_folder)
    errors = {name: outcome for name, outcome in runner.outcomes.items() if isinstance(outcome, Exception)}
    if len(runner.outcomes) < len(members) or any(isinstance(error, Stopped) for error in errors.values()):
        finished = len(runner.outcomes) - len(errors)
        raise Stopped(f"Stopped with {finished} of {len(members)} members finished. The same command resumes.")
    if errors:
        raise SweepFailed(errors, results)
    return results


@dataclass
class _SweepRunner:
    folder: SweepFolder
    options: RunOptions
    outcomes: dict[str, Results | Exception] = field(default_factory=dict)  # By member name.
    _processes: list[subprocess.Popen[str]] = field(default_factory=list)
    _notices: VocabularyNotices = field(default_factory=VocabularyNotices)

    def run_in_sequence(self, members: list[Member], run_recipe: RunRecipe) -> None:
        for number, member in enumerate(members, 1):
            if self.options.stop.is_set:
                return
            log.info("== %s (%d of %d)", member.name, number, len(members))
            try:
                self._require_predecessor(member)
                with self.folder.replace_member(sweep_entry(member)):
                    self.outcomes[member.name] = run_recipe(member.document, self.folder.address_of(member.name))
            except Stopped:
                return
            except Exception as error:  # No failure of one member should keep the others from running.
                log.warning("%s failed: %s", member.name, error)
                # Store a new exception, because this one's traceback would keep the member's model in memory.
                message = str(error) if isinstance(error, SpanloomError) else f"{type(error).__name__}: {error}"
                self.outcomes[member.name] = (InputError if isinstance(error, InputError) else SpanloomError)(message)

    def run_in_parallel(self, members: list[Member], slots: int) -> None:
        """Run each member as a `spanloom run` process, in a slot that has its share of the cores and GPUs."""
        envs = _slot_environments(slots, max(parse_recipe(member.document).hardware.devices for member in members))
        waiting = {member.name: member for member in members}
        running: dict[Future[Results], tuple[str, int]] = {}  # The member's name and its slot.
        terminated: set[subprocess.Popen[str]] = set()
        with self.options.stop, ThreadPoolExecutor(slots) as threads:
            try:
                while running or (waiting and not self.options.stop.is_set):
                    if self.options.stop.is_set:
                        waiting.clear()
                        for process in set(self._processes) - terminated:
                            process.send_signal(signal.SIGTERM)
                            terminated.add(process)
                    unfinished = waiting.keys() | {name for name, _ in running.values()}
                    ready = [name for name, member in waiting.items() if member.after not in unfinished]
                    free_slots = sorted(set(range(slots)) - {slot for _, slot in running.values()})
                    for name, slot in zip(ready, free_slots, strict=False):
                        running[threads.submit(self._run_in_slot, waiting.pop(name), envs[slot])] = name, slot
                    for future in wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done:
                        name, _ = running.pop(future)
                        error = future.exception()
                        self.outcomes[name] = error if isinstance(error, Exception) else future.result()
            finally:  # After a second Ctrl-C, do not wait for the members to save.
                for process in self._processes:
                    process.kill()

    def _require_predecessor(self, member: Member) -> None:
        """Refuse to start from an unfinished run, whose best checkpoint would be mistaken for its final model."""
        name = member.after
        if name and (not self.folder.results_of(name) or isinstance(self.outcomes.get(name), Exception)):
            raise InputError(f"it starts from {name}, which has not finished.")

    def _run_in_slot(self, member: Member, env: dict[str, str]) -> Results:
        self._require_predecessor(member)
        with self.folder.replace_member(sweep_entry(member)), tempfile.TemporaryDirectory() as scratch:
            recipe = Path(scratch, f"{member.name}.yaml")
            write_lines(recipe, [to_yaml(resolve_values(member.document))])
            command = [sys.executable, "-m", "spanloom", "run", str(recipe), "--json"]
            command.append(f"--out={self.folder.address_of(member.name)}")
            command += [f"--allow-change={key}" for key in self.options.allowed_changes]
            return self._run_process(member.name, command, env)

    def _run_process(self, name: str, command: list[str], env: dict[str, str]) -> Results:
        """Run the command, and relay its standard error to the log. Return the JSON it prints, or raise its error."""
        env = os.environ | env | {"SPANLOOM_PARENT": str(os.getpid())}
        with tempfile.TemporaryFile() as output:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.PIPE}
            with subprocess.Popen(command, env=env, encoding="utf-8", errors="replace", **streams) as process:
                self._processes.append(process)
                message = ""  # The last line, or everything from "Error: " on.
                for line in process.stderr or ():
                    message = message + line if message.startswith("Error: ") else line
                    level = logging.WARNING if line.startswith(("Warning: ", "Error: ")) else logging.INFO
                    if message.startswith("Error: ") or not self._notices.is_repeat(line):
                        log.log(level, "%s: %s", name, line.rstrip().removeprefix("Warning: "))
            if process.returncode == 0:
                output.seek(0)
                return dict(json.load(output))
        if process.returncode == Stopped.exit_code or self.options.stop.is_set:
            raise Stopped(message.strip())
        if process.returncode < 0:
            raise SpanloomError(f"it was killed by {signal.Signals(-process.returncode).name}.")
        error_type = InputError if process.returncode == InputError.exit_code else SpanloomError
        raise error_type(message.strip().removeprefix("Error: "))

    def write_summary(self, local_folder: Path) -> Results:
        """Write the sweep's results.json and report.html. They include members that earlier commands finished."""
        rows: list[Results] = []
        for entry in self.folder.members():
            outcome = self.outcomes.get(entry["name"]) or self.folder.results_of(entry["name"])
            row: Results = {"name": entry["name"], "values": entry["values"], "state": "stopped"}
            if outcome and isinstance(outcome, dict):
                row |= {"state": "finished", "results": outcome}
            elif outcome and not isinstance(outcome, Stopped):
                row |= {"state": "failed", "error": str(outcome)}
            rows.append(row)
        results: Results = {"members": rows, "comparison": None}
        if any(row.get("results", {}).get("scores") for row in rows):
            try:
                results["comparison"] = compare(self.folder.address, out=local_folder / "report.html")
            except InputError as error:
                log.warning("The members can't be compared. %s", error)
        write_json(local_folder / "results.json", results)
        for name in ("report.html", "results.json"):
            if self.folder.store and (local_folder / name).is_file():
                self.folder.store.put(local_folder / name, name)
        return results


def _slot_environments(slots: int, devices: int) -> list[dict[str, str]]:
    """Return the variables that give each slot its cores and GPUs. Slots share GPUs if there are too few."""
    import torch

    from spanloom.devices.group import threads_per_process

    env = {"OMP_NUM_THREADS": str(threads_per_process(slots * devices)), CONCURRENT_RUNS_VARIABLE: str(slots)}
    gpu_count = torch.cuda.device_count()
    if gpu_count < devices:
        return [env] * slots
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = cycle(visible.split(",")[:gpu_count] if visible else map(str, range(gpu_count)))
    return [env | {"CUDA_VISIBLE_DEVICES": ",".join(islice(gpus, devices))} for _ in range(slots)]
