"""Measures how full the packed layout's rows are, and the speed-up on Circa from one single-threaded process to two.

SPANLOOM_DATA=DIR python -m benchmarks.ranks
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch

from benchmarks.processes import run_spanloom
from benchmarks.tables import format_median
from benchmarks.workloads import T5, mixture_tasks
from spanloom.batching.order import DataOrder
from spanloom.devices.hardware import Hardware
from spanloom.sources.lookup import find_tokenizer
from spanloom.training.batches import new_phase
from spanloom.training.settings import TrainSettings


def packing_efficiency(micro_batch_tokens: int) -> float:
    """Return the share of the encoder's slots that hold a token, over 20 batches of 65,536 tokens.

    A batch's last micro-batch is left out, unless it is the only one.
    """
    tasks = mixture_tasks(find_tokenizer(T5))
    order = DataOrder(tasks, dict.fromkeys(tasks, 1.0), 0)
    hardware = Hardware(torch.device("cpu"), "fp32", compile=True)  # Compiling selects the packed layout.
    phase = new_phase(TrainSettings(batch_tokens=65_536), order, hardware, micro_batch_tokens)
    drawn = 0
    segments = []
    for _ in range(20):
        examples, micro_batches = phase.batch_after(drawn)
        drawn += len(examples)
        segments += [batch.inputs.layout.segments for batch in micro_batches[:-1] or micro_batches]
    return float((torch.cat(segments) != 0).float().mean())


def training_seconds(devices: int, steps: int) -> float:
    """Time `steps` steps after the first. Each run is a new process, so none starts with warm memory or kernels."""
    recipe = {
        "model": T5,
        "tasks": {"circa": {"splits": ["train"]}},
        "train": {"steps": steps + 1, "batch_tokens": 16_384},
        "checkpoints": {"every": 1000},
        "hardware": {"devices": devices},
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        results = run_spanloom("run", folder / "recipe.yaml", "--out", folder / "run").output
        first_step = json.loads((folder / "run/train.jsonl").read_text().splitlines()[0])
        return results["train"]["seconds"] - first_step["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="steps to time after the first, which is not counted")
    options = parser.parse_args()
    for tokens in (8192, 32_768, 131_072):
        print(f"Packed, in micro-batches of {tokens:,} tokens: {packing_efficiency(tokens):.1%} full", flush=True)

    os.environ["OMP_NUM_THREADS"] = "1"
    speedups = [training_seconds(1, options.steps) / training_seconds(2, options.steps) for _ in range(options.rounds)]
    print(f"Two processes: {format_median(speedups, unit='x')}")


if __name__ == "__main__":
    main()
