"""Kills and harms runs at random, and checks that each ends as the unbroken run does, bit for bit.

    python -m benchmarks.faults --local 150 --s3 50

The numbers are SIGKILLs. It needs `make services`. Each start is a fork of this process, which spares the imports.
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
from spanloom.api.checkpoints import listing
from spanloom.models import tensor_files
from spanloom.runs.archive import Archive
from spanloom.runs.checkpoints import Checkpoints
from spanloom.runs.mirror import Mirror
from spanloom.sources.lookup import local_model
from spanloom.storage import background, lease
from spanloom.trainer import pipeline, trainer, validator  # noqa: F401  (imported before the forks)
from spanloom.trainer.stages import Stages
from tests import services
from tests.helpers import json_lines, sentences, write_csv, write_tiny_model

FORK = multiprocessing.get_context("fork")
STAGES = {  # The first that is under way names a kill, and "in training" is what is left of `_train`.
    "pruning": (Checkpoints, "prune"),
    "saving": (trainer.Trainer, "save"),
    "archiving": (Archive, "add"),
    "validating": (validator.Validator, "score"),
    "uploading": (Mirror, "_send"),
    "training": (Stages, "_train"),
    "finishing": (Stages, "_finish"),
}
STEPS = 24


class Campaign:
    def __init__(self, folder: Path, seed: int) -> None:
        self.folder, self.random, self.counts = folder, random.Random(seed), Counter[str]()
        self._active, self._entered = FORK.RawArray("i", len(STAGES)), FORK.RawArray("i", len(STAGES))
        task = {
            "train": write_csv(folder / "rows.csv", ["text", "kind"], sentences(100)),
            "validation": 0.15,
            "test": 0.15,
        }
        self._recipe = {
            "model": write_tiny_model(folder / "model"),
            "tasks": {"kinds": task | {"input": "kind: {text}", "target": "{kind}"}},
            "train": {"steps": STEPS, "batch_size": 8, "learning_rate": 5e-3},
            "hardware": {"device": "cpu", "precision": "fp32"},
        }
        self._machine = 0
        self._expected = self._ended(str(folder / "unbroken"))

    def kill(self, count: int, base: str) -> None:
        """Runs under `base`, until so many kills have struck."""
        last, is_remote = self.counts["kills"] + count, "://" in base
        while self.counts["kills"] < last:
            out = f"{base}/run-{self.counts['runs']}"
            while self.counts["kills"] < last and self._killed(out):
                if is_remote and self.random.random() < 0.3:
                    self._machine += 1
                    self.counts["moves to a bare machine"] += 1
                elif not is_remote and self.random.random() < 0.2:
                    self._harm(Path(out))
            self._check(out)

    def fill_the_disk(self) -> None:
        """The writer of tensors fails as on a full disk, at a random one of its files."""
        out, left, save_file = (
            str(self.folder / f"run-{self.counts['runs']}"),
            self.random.randrange(12),
            tensor_files.save_file,
        )

        def until_full(*arguments: Any) -> None:
            nonlocal left
            if (left := left - 1) < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            save_file(*arguments)

        child = self._start(out, lambda: setattr(tensor_files, "save_file", until_full))
        child.join()
        assert child.exitcode == 1
        self.counts["full disks"] += 1
        self._check(out)

    def lose_the_store(self, base: str, gate: "Gate") -> None:
        child = self._start(out := f"{base}/run-{self.counts['runs']}")
        self._wait_for("uploading", child)
        gate.close()
        time.sleep(self.random.uniform(3, 6))
        gate.open()
        child.join()
        assert child.exitcode == 0
        self.counts["outages"] += 1
        self._check(out)

    def _killed(self, out: str) -> bool:
        """Short stages would rarely be struck by the clock alone, so the kill comes soon after a random one begins."""
        child, stage = self._start(out), self.random.choice([*STAGES, "training", None])
        if stage == "uploading" and "://" not in out:
            stage = "training"
        self._wait_for(stage, child)
        time.sleep(self.random.random() * {"pruning": 0.002, "training": 0.8, None: 0.5}.get(stage, 0.03))
        child.kill()
        child.join()
        assert child.exitcode in (0, -9), child.exitcode
        if child.exitcode:
            struck = next((name for name, active in zip(STAGES, self._active, strict=True) if active), "starting")
            self.counts.update(["kills", f"kills while {struck}"])
        return bool(child.exitcode)

    def _wait_for(self, stage: str | None, child: Any) -> None:
        times = self.random.randint(1, 2) if stage not in ("training", "finishing") else 1
        while stage and self._entered[list(STAGES).index(stage)] < times and child.is_alive():
            time.sleep(0.001)

    def _harm(self, run: Path) -> None:
        """The newest checkpoint, which is the one that a crash can harm."""
        checkpoints = Checkpoints(run / "checkpoints").all()
        if checkpoints and not (run / "results.json").exists():
            path = self.random.choice(sorted(own for own in checkpoints[-1].path.rglob("*") if own.is_file()))
            if content := bytearray(path.read_bytes()):
                at, harm = self.random.randrange(len(content)), self.random.choice(["truncated files", "flipped bits"])
                content[at] ^= 1 << self.random.randrange(8)
                path.write_bytes(content[:at] if harm == "truncated files" else content)
                self.counts[harm] += 1

    def _check(self, out: str) -> None:
        ended = self._ended(out)
        assert ended == self._expected, (
            f"{out} differs in {[key for key in ended if ended[key] != self._expected.get(key)]}"
        )
        self.counts["runs"] += 1

    def _ended(self, out: str) -> dict[str, Any]:
        """All that the run leaves but for times, as its store has it."""

        def report() -> None:
            run = local_model(out, "checkpoints", "model")
            results = json.loads((run / "results.json").read_text())
            paths = [
                *run.glob("eval/*/*.jsonl"),
                run / "model/model.safetensors",
                *run.glob(f"checkpoints/{STEPS}/*/*"),
            ]
            left = {str(path.relative_to(run)): path.read_bytes().hex() for path in paths}
            left["log"] = [line | {"seconds": 0} for line in json_lines(run / "train.jsonl")]
            left["scores"] = [own | {"seconds": 0} for own in results["scores"]]
            left["archived"] = [
                own["step"] for own in listing(out, verify=True) if own["archived"] and not own["damage"]
            ]
            (self.folder / "left.json").write_text(json.dumps(left))

        child = self._start(out, after=report)
        child.join()
        assert child.exitcode == 0, child.exitcode
        return json.loads((self.folder / "left.json").read_text())

    def _start(
        self, out: str, before: Callable[[], None] = lambda: None, after: Callable[[], None] = lambda: None
    ) -> Any:
        def work() -> None:
            torch.set_num_threads(1)
            logging.disable(logging.WARNING)
            lease.SECONDS, background.FIRST_PAUSE = 2.0, 0.1
            os.environ["SPANLOOM_CACHE"] = str(self.folder / f"cache-{self._machine}")
            for number, (owner, name) in enumerate(STAGES.values()):
                setattr(owner, name, self._noted(getattr(owner, name), number))
            before()
            archive = {"to": f"{out}-archive", "every": 8, "move": True}
            try:
                spanloom.run(
                    self._recipe | {"checkpoints": {"every": 4, "keep": {"last": 2}, "archive": archive}}, out=out
                )
            except spanloom.SpanloomError as error:
                sys.exit(1 if "is full" in str(error) else f"{out}: {error}")
            after()

        self._active[:] = self._entered[:] = [0] * len(STAGES)
        (child := FORK.Process(target=work)).start()
        return child

    def _noted(self, function: Callable[..., Any], number: int) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._active[number] = 1
            self._entered[number] += 1
            try:
                return function(*arguments)
            finally:
                self._active[number] = 0

        return call


class Gate:
    """A port in front of the store. While it is closed, connections break and new ones are refused."""

    def __init__(self, store: str) -> None:
        self._target, self._port = int(store.rpartition(":")[2]), services.free_port()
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
        def pump(source: socket.socket, sink: socket.socket) -> None:
            with suppress(OSError):
                while data := source.recv(2**16):
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_WR)

        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))
            for pair in (ends, ends[::-1]):
                threading.Thread(target=pump, args=pair, daemon=True).start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--local", type=int, default=150)
    parser.add_argument("--s3", type=int, default=50)
    parser.add_argument("--others", type=int, default=3, help="full disks, and outages")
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
                os.environ["AWS_ENDPOINT_URL"] = (gate := Gate(url)).url
                for _ in range(options.others):
                    campaign.lose_the_store("s3://bucket", gate)
    print(json.dumps(dict(sorted(campaign.counts.items())), indent=1))


if __name__ == "__main__":
    main()
