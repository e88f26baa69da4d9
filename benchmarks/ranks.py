"""Two processes of one thread each against one, on Circa; and how full the packed layout's rows are.

SPANLOOM_DATA=DIR python -m benchmarks.ranks
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks.plan import spanloom
from benchmarks.workloads import mixture
from spanloom.batching.order import DataOrder
from spanloom.devices.hardware import Hardware
from spanloom.sources.lookup import find_tokenizer
from spanloom.training.batches import new_phase
from spanloom.training.settings import TrainSettings

MODEL = "google-t5/t5-small"


def fill(micro_batch_tokens: int) -> float:
    """The share of the encoder's slots that hold a token, in batches of 65,536, each one's last micro-batch aside."""
    tasks = mixture(find_tokenizer(MODEL))
    order, packed = DataOrder(tasks, dict.fromkeys(tasks, 1.0), 0), Hardware(torch.device("cpu"), "fp32", compile=True)
    phase, drawn, slots = new_phase(TrainSettings(batch_tokens=65_536), order, packed, micro_batch_tokens), 0, []
    for _ in range(20):
        examples, batches = phase.batch_after(drawn)
        drawn, slots = drawn + len(examples), [*slots, *(own.input_layout.segments for own in batches[:-1] or batches)]
    return float((torch.cat(slots) != 0).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="after the first, which is not counted")
    options = parser.parse_args()
    for tokens in (8192, 32_768, 131_072):
        print(f"Packed, in micro-batches of {tokens:,} tokens: {fill(tokens):.1%} full", flush=True)

    os.environ["OMP_NUM_THREADS"] = "1"
    recipe = {"model": MODEL, "tasks": {"circa": {"splits": ["train"]}}, "checkpoints": {"every": 1000}}
    recipe |= {"train": {"steps": options.steps + 1, "batch_tokens": 16_384}}

    def seconds(devices: int) -> float:
        """Each run is a command of its own, so that none finds its memory and kernels ready."""
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "recipe.yaml")).write_text(json.dumps(recipe | {"hardware": {"devices": devices}}))
            results, *_ = spanloom("run", file, "--out", out := Path(folder, "run"))
            first = json.loads((out / "train.jsonl").read_text().splitlines()[0])
            return results["train"]["seconds"] - first["seconds"]

    ratios = [seconds(devices=1) / seconds(devices=2) for _ in range(options.rounds)]
    print(f"Two processes: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
