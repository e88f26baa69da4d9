"""The speed and memory of `spanloom corpus`, against bare SentencePiece on every core.

    SPANLOOM_DATA=DIR python -m benchmarks.corpus

The text is the C4 samples over and over, each copy with its own number, so that no document is a duplicate.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import sentencepiece

from spanloom.sources.lookup import find_tokenizer
from spanloom.tasks.benchmarks.fetching import data_folder

CORES = len(os.sched_getaffinity(0))
C4_GB = 750  # of English text (Raffel et al., 2020)


def memory(pid: int) -> int:
    """Resident bytes of a process and of all below it."""
    with suppress(OSError, TypeError):
        own = 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
        children = [
            child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()
        ]
        return own + sum(map(memory, map(int, children)))
    return 0


def ours(file: Path, tokenizer: Path) -> tuple[float, int]:
    """The whole command: its start, reading, hashing, sorting and writing included."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "spanloom", "corpus", file, "--tokenizer", tokenizer, "--out", out]
        began, peak = time.perf_counter(), 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
            while child.poll() is None:
                peak = max(peak, memory(child.pid))
                time.sleep(0.05)
        assert child.returncode == 0
        return time.perf_counter() - began, peak


def bare(texts: list[str], tokenizer: Path) -> float:
    """Text that is in memory already, to arrays that are thrown away."""
    model, began = sentencepiece.SentencePieceProcessor(str(tokenizer / "spiece.model")), time.perf_counter()
    for start in range(0, len(texts), 2000):
        model.encode_as_numpy(texts[start : start + 2000], num_threads=CORES)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    lines = [line for path in sorted(data_folder().glob("c4/*.jsonl")) for line in path.read_bytes().splitlines()]
    samples = [json.loads(line)["text"] for line in lines]

    print(f"| Text MB | MB/s on {CORES} cores | SentencePiece | Ratio (range) | Peak MB | Core-hours for C4 |")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        find_tokenizer("google-t5/t5-small").save(folder)
        for megabytes in options.megabytes:
            texts, size = [], 0
            for text in cycle(samples):
                texts.append(f"{len(texts)} {text}")
                if (size := size + len(texts[-1].encode())) >= megabytes * 1e6:
                    break
            with (folder / "text.jsonl").open("w") as file:
                file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
            rounds = [(*ours(folder / "text.jsonl", folder), bare(texts, folder)) for _ in range(options.rounds)]
            seconds, peak, theirs = map(statistics.median, zip(*rounds, strict=True))
            ratios = [other / own for own, _, other in rounds]
            print(
                f"| {megabytes} | {megabytes / seconds:.1f} | {megabytes / theirs:.1f} | "
                f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%}) | {peak / 1e6:.0f} | "
                f"{C4_GB * 1e3 / megabytes * seconds * CORES / 3600:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
