"""Measures memory and start-up time against the number of training rows. The model is tiny, so the data dominates.

    python -m benchmarks.many_rows --rows 100000 10000000

Memory is the process's peak anonymous memory. Mapped files don't count, since the system can reclaim their pages.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import SPANLOOM, memory_kib
from benchmarks.tables import print_row

RECIPE = """
model: {preset: t5-small, d_model: 32, d_ff: 64, d_kv: 8, num_heads: 2, num_layers: 1}
tasks: {rows: {train: rows.csv, input: "kind: {text}", target: "{kind}"}}
train: {steps: 200, batch_size: 64}
checkpoints: {every: 200}
"""
WORDS = ["the", "old", "new", "small", "horse", "tiger", "apple", "lemon", "hammer", "drill", "is", "here", "today"]


def write_rows(path: Path, count: int) -> None:
    generator = random.Random(0)
    with path.open("w") as file:
        file.write("text,kind\n")
        file.writelines(f"{' '.join(generator.choices(WORDS, k=8))},{WORDS[row % 3]}\n" for row in range(count))


def measure_run(folder: Path, out: str) -> list[str]:
    """Run the recipe in `folder`, and return the cells for its seconds and its peak gigabytes."""
    command = [*SPANLOOM, "run", "recipe.yaml", "--out", out]
    environment = os.environ | {"SPANLOOM_CACHE": str(folder / "cache")}
    peak_bytes = 0
    start = time.monotonic()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            peak_bytes = max(peak_bytes, 1024 * memory_kib("RssAnon", child.pid))
            time.sleep(0.05)
    if child.returncode:
        sys.exit(child.returncode)
    return [f"{time.monotonic() - start:.0f}", f"{peak_bytes / 1e9:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 10_000_000])
    options = parser.parse_args()

    print_row("Rows", "File MB", "Cache MB", "First run: seconds", "GB", "Cached: seconds", "GB")
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "recipe.yaml").write_text(RECIPE)
            write_rows(folder / "rows.csv", rows)
            first_run = measure_run(folder, "first")
            cached_run = measure_run(folder, "second")
            file_bytes = (folder / "rows.csv").stat().st_size
            cache_bytes = sum(path.stat().st_size for path in (folder / "cache").rglob("*"))
            print_row(f"{rows:,}", f"{file_bytes / 1e6:,.0f}", f"{cache_bytes / 1e6:,.0f}", *first_run, *cached_run)


if __name__ == "__main__":
    main()
