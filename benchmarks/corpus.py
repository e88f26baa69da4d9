"""Measures the speed and memory of `spanloom corpus`, against SentencePiece alone on every core.

    SPANLOOM_DATA=DIR python -m benchmarks.corpus

The text is the C4 samples, repeated. Each copy gets a number, so that no document is dropped as a duplicate.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from itertools import cycle
from pathlib import Path
from statistics import median

import sentencepiece

from benchmarks.processes import SPANLOOM, memory_kib
from benchmarks.tables import format_median, print_row
from spanloom.sources.lookup import find_tokenizer
from spanloom.tasks.benchmarks.fetching import data_folder

CORES = len(os.sched_getaffinity(0))
C4_GB = 750  # of English text (Raffel et al., 2020)
DOCUMENTS_PER_CALL = 2000


def process_tree_bytes(pid: int) -> int:
    """Return the resident memory of a process and all its descendants."""
    try:
        resident = 1024 * memory_kib("VmRSS", pid)
        child_lists = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for path in child_lists for child in path.read_text().split()]
    except OSError:  # The process has exited.
        return 0
    return resident + sum(map(process_tree_bytes, children))


def measure_spanloom(file: Path, tokenizer: Path) -> tuple[float, int]:
    """Return the command's seconds and peak bytes. They include starting, reading, hashing, sorting and writing."""
    with tempfile.TemporaryDirectory() as out:
        command = [*SPANLOOM, "corpus", str(file), "--tokenizer", str(tokenizer), "--out", out]
        peak = 0
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
            while child.poll() is None:
                peak = max(peak, process_tree_bytes(child.pid))
                time.sleep(0.05)
        assert child.returncode == 0
        return time.perf_counter() - start, peak


def time_sentencepiece(texts: list[str], tokenizer: Path) -> float:
    """Return the seconds needed to tokenize text that is already in memory, without storing the ids."""
    model = sentencepiece.SentencePieceProcessor(str(tokenizer / "spiece.model"))
    start = time.perf_counter()
    for first in range(0, len(texts), DOCUMENTS_PER_CALL):
        model.encode_as_numpy(texts[first : first + DOCUMENTS_PER_CALL], num_threads=CORES)
    return time.perf_counter() - start


def repeat_to_size(samples: list[str], megabytes: int) -> list[str]:
    texts: list[str] = []
    size = 0
    for number, sample in enumerate(cycle(samples)):
        texts.append(f"{number} {sample}")
        size += len(texts[-1].encode())
        if size >= megabytes * 1e6:
            break
    return texts


def compare(samples: list[str], megabytes: int, rounds: int, folder: Path) -> None:
    """Print the row for one size of text. `folder` holds the tokenizer."""
    texts = repeat_to_size(samples, megabytes)
    with (folder / "text.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    measurements = [
        (*measure_spanloom(folder / "text.jsonl", folder), time_sentencepiece(texts, folder)) for _ in range(rounds)
    ]
    seconds, peak_bytes, peer_seconds = map(median, zip(*measurements, strict=True))
    print_row(
        megabytes,
        f"{megabytes / seconds:.1f}",
        f"{megabytes / peer_seconds:.1f}",
        format_median([peer_time / spanloom_time for spanloom_time, _, peer_time in measurements], spec=".0%"),
        f"{peak_bytes / 1e6:.0f}",
        f"{C4_GB * 1e3 / megabytes * seconds * CORES / 3600:.0f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    lines = [line for path in sorted(data_folder().glob("c4/*.jsonl")) for line in path.read_bytes().splitlines()]
    samples = [json.loads(line)["text"] for line in lines]

    print_row("Text MB", f"MB/s on {CORES} cores", "SentencePiece", "Ratio (range)", "Peak MB", "Core-hours for C4")
    with tempfile.TemporaryDirectory() as folder:
        find_tokenizer("google-t5/t5-small").save(Path(folder))
        for megabytes in options.megabytes:
            compare(samples, megabytes, options.rounds, Path(folder))


if __name__ == "__main__":
    main()
