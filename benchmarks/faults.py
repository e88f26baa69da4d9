"""Kills and damages runs at random, and checks that each ends bit for bit as an uninterrupted run does.

    python -m benchmarks.faults --local 150 --s3 50

The numbers count SIGKILLs. It needs `make services`. Each run is a fork of this process, to save the time of imports.
"""

import argparse
import errno
import json
import logging
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import spanloom
from spanloom.api.checkpoints import list_checkpoints
from spanloom.models import tensor_files
from spanloom.runs.archive import Archive
from spanloom.runs.checkpoints import Checkpoints
from spanloom.runs.mirror import Mirror
from spanloom.sources.lookup import local_model
from spanloom.storage import background, lease
from spanloom.trainer import pipeline, stages, trainer, validator  # noqa: F401  (imported before the forks)
from tests import services
from tests.helpers import json_lines, sentences, write_csv, write_tiny_model

FORK = multiprocessing.get_context("fork")
# The function that each activity runs in. A kill is counted under the first activity here that was under way.
ACTIVITIES = {
    "pruning": (Checkpoints, "prune"),
    "saving": (trainer.Trainer, "save"),
    "archiving": (Archive, "add"),
    "validating": (validator.Validator, "score"),
    "uploading": (Mirror, "_send"),
    "training": (stages, "train"),
    "exporting": (stages, "export"),
    "reporting": (stages, "report"),
}
STEPS = 24


class Campaign:
    """Injects faults into runs of one tiny recipe, and counts them."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.folder = folder
        self.random = random.Random(seed)
        self.counts: Counter[str] = Counter()
        # The child process writes these two, which have an entry for each activity.
        self._is_active = FORK.RawArray("i", len(ACTIVITIES))
        self._times_entered = FORK.RawArray("i", len(ACTIVITIES))
        rows = write_csv(folder / "rows.csv", ["text", "kind"], sentences(100))
        task = {"train": rows, "validation": 0.15, "test": 0.15, "input": "kind: {text}", "target": "{kind}"}
        self._recipe = {
            "model": write_tiny_model(folder / "model"),
            "tasks": {"kinds": task},
            "train": {"steps": STEPS, "batch_size": 8, "learning_rate": 5e-3},
            "hardware": {"device": "cpu", "precision": "fp32"},
        }
        self._machine = 0  # Each simulated machine has its own cache folder.
        self._expected = self._finish_run(str(folder / "uninterrupted"))

    def kill(self, count: int, base: str) -> None:
        """Start runs under the folder or URL `base`, until `count` of their processes have been killed."""
        target = self.counts["kills"] + count
        is_remote = "://" in base
        while self.counts["kills"] < target:
            out = f"{base}/run-{self.counts['runs']}"
            while self.counts["kills"] < target and self._start_and_kill(out):
                if is_remote and self.random.random() < 0.3:
                    self._machine += 1
                    self.counts["moves to a bare machine"] += 1
                elif not is_remote and self.random.random() < 0.2:
                    self._damage_checkpoint(Path(out))
            self._check(out)

    def fill_the_disk(self) -> None:
        """Make the writing of a random tensor file fail, as it would on a full disk."""
        out = str(self.folder / f"run-{self.counts['runs']}")
        files_that_fit = self.random.randrange(12)
        save_file = tensor_files.save_file

        def save_until_full(*arguments: Any) -> None:
            nonlocal files_that_fit
            if files_that_fit == 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            files_that_fit -= 1
            save_file(*arguments)

        child = self._start(out, lambda: setattr(tensor_files, "save_file", save_until_full))
        child.join()
        assert child.exitcode == 1
        self.counts["full disks"] += 1
        self._check(out)

    def interrupt_storage(self, base: str, proxy: "Proxy") -> None:
        """Make the object store unreachable for a few seconds during an upload."""
        out = f"{base}/run-{self.counts['runs']}"
        child = self._start(out)
        self._wait_for("uploading", child)
        proxy.close()
        time.sleep(self.random.uniform(3, 6))
        proxy.open()
        child.join()
        assert child.exitcode == 0
        self.counts["outages"] += 1
        self._check(out)

    def _start_and_kill(self, out: str) -> bool:
        """Start or resume a run and kill it. Return False if it finished first."""
        child = self._start(out)
        # A random time would rarely fall into a short activity, so kill soon after a random activity begins.
        activity = self.random.choice([*ACTIVITIES, "training", None])
        if activity == "uploading" and "://" not in out:
            activity = "training"
        self._wait_for(activity, child)
        time.sleep(self.random.random() * {"pruning": 0.002, "training": 0.8, None: 0.5}.get(activity, 0.03))
        child.kill()
        child.join()
        assert child.exitcode in (0, -9), child.exitcode
        if child.exitcode:
            active = (name for name, is_active in zip(ACTIVITIES, self._is_active, strict=True) if is_active)
            self.counts.update(["kills", f"kills while {next(active, 'starting')}"])
        return bool(child.exitcode)

    def _wait_for(self, activity: str | None, child: Any) -> None:
        times = 1 if activity in ("training", "exporting", "reporting") else self.random.randint(1, 2)
        while activity and self._times_entered[list(ACTIVITIES).index(activity)] < times and child.is_alive():
            time.sleep(0.001)

    def _damage_checkpoint(self, run: Path) -> None:
        """Truncate or corrupt a file of the newest checkpoint, which is the one that a crash can damage."""
        checkpoints = Checkpoints(run / "checkpoints").all()
        if checkpoints and not (run / "results.json").exists():
            path = self.random.choice(sorted(file for file in checkpoints[-1].path.rglob("*") if file.is_file()))
            if content := bytearray(path.read_bytes()):
                offset = self.random.randrange(len(content))
                damage = self.random.choice(["truncated files", "flipped bits"])
                content[offset] ^= 1 << self.random.randrange(8)
                path.write_bytes(content[:offset] if damage == "truncated files" else content)
                self.counts[damage] += 1

    def _check(self, out: str) -> None:
        outcome = self._finish_run(out)
        differences = [key for key in outcome if outcome[key] != self._expected.get(key)]
        assert outcome == self._expected, f"{out} differs in {differences}"
        self.counts["runs"] += 1

    def _finish_run(self, out: str) -> dict[str, Any]:
        """Run to the end, and return everything that is stored at `out` except for timings."""

        def write_outcome() -> None:
            run = local_model(out, "checkpoints", "model")
            results = json.loads((run / "results.json").read_text())
            paths = [*run.glob("eval/*/*.jsonl"), run / "model/model.safetensors"]
            paths += run.glob(f"checkpoints/{STEPS}/*/*")
            outcome = {str(path.relative_to(run)): path.read_bytes().hex() for path in paths}
            outcome["log"] = [line | {"seconds": 0} for line in json_lines(run / "train.jsonl")]
            outcome["scores"] = [score | {"seconds": 0} for score in results["scores"]]
            entries = list_checkpoints(out, verify=True)
            outcome["archived"] = [entry["step"] for entry in entries if entry["archived"] and not entry["damage"]]
            (self.folder / "outcome.json").write_text(json.dumps(outcome))

        child = self._start(out, after=write_outcome)
        child.join()
        assert child.exitcode == 0, child.exitcode
        return json.loads((self.folder / "outcome.json").read_text())

    def _start(
        self, out: str, before: Callable[[], None] = lambda: None, after: Callable[[], None] = lambda: None
    ) -> Any:
        """Start or resume the run in a child process, which calls `before` and `after` around it."""

        def run_in_child() -> None:
            torch.set_num_threads(1)
            logging.disable(logging.WARNING)
            lease.SECONDS = 2.0
            background.FIRST_PAUSE = 0.1
            os.environ["SPANLOOM_CACHE"] = str(self.folder / f"cache-{self._machine}")
            for index, (owner, name) in enumerate(ACTIVITIES.values()):
                setattr(owner, name, self._track(getattr(owner, name), index))
            before()
            archive = {"to": f"{out}-archive", "every": 8, "move": True}
            checkpoints = {"every": 4, "keep": {"last": 2}, "archive": archive}
            try:
                spanloom.run(self._recipe | {"checkpoints": checkpoints}, out=out)
            except spanloom.SpanloomError as error:
                sys.exit(1 if "is full" in str(error) else f"{out}: {error}")
            after()

        self._is_active[:] = self._times_entered[:] = [0] * len(ACTIVITIES)
        child = FORK.Process(target=run_in_child)
        child.start()
        return child

    def _track(self, function: Callable[..., Any], index: int) -> Callable[..., Any]:
        """Wrap an activity's function, so that the parent process can see when it runs."""

        def wrapper(*arguments: Any) -> Any:
            self._is_active[index] = 1
            self._times_entered[index] += 1
            try:
                return function(*arguments)
            finally:
                self._is_active[index] = 0

        return wrapper


class Proxy:
    """A TCP proxy in front of the object store. While it is closed, connections break and new ones are refused."""

    def __init__(self, store_url: str) -> None:
        self._store_port = int(store_url.rpartition(":")[2])
        self._port = services.free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.open()

    def open(self) -> None:
        with socket.create_server(("127.0.0.1", self._port)) as listener:
            self._process = FORK.Process(target=self._serve, args=(listener,), daemon=True)
            self._process.start()

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _serve(self, listener: socket.socket) -> None:
        def forward(source: socket.socket, sink: socket.socket) -> None:
            with suppress(OSError):
                while data := source.recv(2**16):
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_WR)

        while True:
            client, _ = listener.accept()
            store = socket.create_connection(("127.0.0.1", self._store_port))
            for pair in ((client, store), (store, client)):
                threading.Thread(target=forward, args=pair, daemon=True).start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--local", type=int, default=150, help="kills of runs in a local folder")
    parser.add_argument("--s3", type=int, default=50, help="kills of runs on a mock S3 server")
    parser.add_argument("--others", type=int, default=3, help="full disks, and as many storage outages")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ |= services.CLIENT_SETTINGS | {"TOKENIZERS_PARALLELISM": "false"}
    torch.set_num_threads(1)
    for module in ("s3fs", "torch._dynamo"):
        __import__(module)
    with tempfile.TemporaryDirectory() as folder:
        campaign = Campaign(Path(folder), options.seed)
        campaign.kill(options.local, folder)
        for _ in range(options.others):
            campaign.fill_the_disk()
        if options.s3:
            with services.s3_server(services.find_program("moto_server")) as url:
                os.environ["AWS_ENDPOINT_URL"] = url
                campaign.kill(options.s3, "s3://bucket")
                proxy = Proxy(url)
                os.environ["AWS_ENDPOINT_URL"] = proxy.url
                for _ in range(options.others):
                    campaign.interrupt_storage("s3://bucket", proxy)
    print(json.dumps(dict(sorted(campaign.counts.items())), indent=1))


if __name__ == "__main__":
    main()
