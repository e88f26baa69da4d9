"""Measures three costs that must not grow with a run's length or with remote storage: resuming, saving and memory.

    python -m benchmarks.long_run

The model is a tiny T5, so that its cost does not hide them. The mock S3 server needs `make services`.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import spanloom
from benchmarks.processes import memory_kib
from spanloom.progress import Bar, Progress
from spanloom.storage.manifest import MANIFEST, write_manifest
from tests import services
from tests.helpers import TINY, sentences, write_csv, write_tiny_model

BATCH_SIZE = 2


class StepRecorder(Progress):
    """Records the time after each training step, and the memory after every thousandth."""

    def __init__(self) -> None:
        self.start_time = time.perf_counter()
        self.step_times: list[float] = []
        self.megabytes: dict[int, float] = {}  # by step

    @contextmanager
    def bar(self, label: str, total: int, done: int = 0) -> Iterator[Bar]:
        def record(done: int, detail: str = "") -> None:
            if label == "train":
                self.step_times.append(time.perf_counter())
                if done % 1000 == 0:
                    self.megabytes[done] = memory_kib("RssAnon") / 1e3

        yield record


def make_recipe(folder: Path) -> dict[str, Any]:
    rows = write_csv(folder / "rows.csv", ["text", "kind"], sentences(100))
    return {
        "model": write_tiny_model(folder / "model", TINY.changed(num_layers=1)),
        "tasks": {"kinds": {"train": rows, "input": "{text}", "target": "{kind}"}},
        "train": {"batch_size": BATCH_SIZE, "optimizer": "adamw"},
        "checkpoints": {"every": 1000},
    }


def record_run(recipe: dict[str, Any], out: str | Path, steps: int, **overrides: object) -> StepRecorder:
    recorder = StepRecorder()
    spanloom.run(recipe, {"train.steps": steps} | overrides, out=out, progress=recorder)
    return recorder


def fast_forward(run: Path, step: int) -> None:
    """Make a run of 10 steps look as it would at `step`: rewrite its position, and log a line for every tenth step."""
    checkpoint = (run / "checkpoints/10").rename(run / f"checkpoints/{step}")
    state = json.loads((checkpoint / "state.json").read_text())
    drawn = {"kinds": BATCH_SIZE * step}
    state |= {"step": step, "drawn": drawn, "task_draws": drawn, "validate": False}
    (checkpoint / "state.json").write_text(json.dumps(state))
    (checkpoint / MANIFEST).unlink()
    write_manifest(checkpoint)

    record = json.loads((run / "run.json").read_text())
    record["step"] = record["settings"]["train.steps"] = step
    (run / "run.json").write_text(json.dumps(record))

    last_line = json.loads((run / "train.jsonl").read_text().splitlines()[-1])
    lines = (json.dumps(last_line | {"step": logged_step}) + "\n" for logged_step in range(10, step + 1, 10))
    (run / "train.jsonl").write_text("".join(lines))


def measure_resuming(recipe: dict[str, Any], folder: Path) -> None:
    seconds_by_step: dict[int, list[float]] = {10: [], 1_000_000: []}
    for repetition in range(5):
        for step, seconds in seconds_by_step.items():
            out = folder / f"{step}-{repetition}"
            record_run(recipe, out, 10)
            fast_forward(out, step)
            os.sync()  # Otherwise the run would pay for flushing the log that was just written.
            recorder = record_run(recipe, out, step + 1)
            seconds.append(recorder.step_times[0] - recorder.start_time)
    for step, seconds in seconds_by_step.items():
        print(f"From the call to the first step, resuming at {step:,}: {median(seconds):.3f} s")


def measure_saving(recipe: dict[str, Any], folder: Path) -> None:
    every = 50
    for store, out in (("disk", f"{folder}/local"), ("S3", "s3://bucket/run")):
        step_times = record_run(recipe, out, 600, checkpoints={"every": every}).step_times
        intervals = [end - start for start, end in pairwise(step_times)]
        stall = median(intervals[every - 1 :: every]) - median(intervals)
        print(f"A save to {store} holds training up for {1e3 * stall:.0f} ms")


def measure_memory(recipe: dict[str, Any], folder: Path, steps: int) -> None:
    megabytes = record_run(recipe, folder / "long", steps).megabytes
    print("MB at step", ", ".join(f"{step:,}: {megabytes[step]:.0f}" for step in (2000, steps // 2, steps)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20_000, help="of the run that measures memory; a multiple of 2000")
    steps = parser.parse_args().steps
    os.environ |= services.CLIENT_SETTINGS
    with tempfile.TemporaryDirectory() as name, services.s3_server(services.find_program("moto_server")) as url:
        folder = Path(name)
        os.environ |= {"AWS_ENDPOINT_URL": url, "SPANLOOM_CACHE": str(folder / "cache")}
        recipe = make_recipe(folder)
        measure_resuming(recipe, folder)
        measure_saving(recipe, folder)
        measure_memory(recipe, folder, steps)


if __name__ == "__main__":
    main()
