"""Measures the wait before step 1, and the memory, against the number of rows and the bare tokenizer.

    SPANLOOM_DATA=DIR python -m benchmarks.many_rows --rows 100000 500000

The rows are runs of 6 to 20 words from Wikipedia. The models are tiny, with the released tokenizers, so the data
dominates. Memory is the peak anonymous memory. Mapped files don't count, since the system can reclaim their pages.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.processes import SPANLOOM, memory_kib
from benchmarks.tables import print_header, print_row

MODELS = {  # by the name of their tokenizer
    "google-t5/t5-small": "preset: t5-small, d_model: 32, d_ff: 64, d_kv: 8, num_heads: 2, num_layers: 1",
    "google-bert/bert-base-uncased": "preset: bert-tiny",
}
RECIPE = """
model: {{{model}, tokenizer: {tokenizer}}}
tasks: {{rows: {{train: rows.csv, validation: 0.1, test: 0.1, input: "{{text}}", target: "{{label}}"}}}}
train: {{steps: 100}}
"""
_TOKENIZER_BATCH = 5000


def write_rows(path: Path, count: int) -> list[str]:
    """Write a CSV, and return its texts."""
    files = sorted(Path(os.environ["SPANLOOM_DATA"]).glob("wikipedia_en/wiki_*"))
    words = " ".join(file.read_text() for file in files).split()
    generator = random.Random(0)
    starts = (generator.randrange(len(words) - 20) for _ in range(count))
    texts = [" ".join(words[start : start + generator.randint(6, 20)]) for start in starts]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label"])
        writer.writerows((row, text, generator.choice(["good", "fair", "bad"])) for row, text in enumerate(texts))
    return texts


def time_bare_tokenizer(name: str, texts: list[str]) -> float:
    """Time the fastest call of `tokenizers`, on every core, with the texts in memory already."""
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    start = time.perf_counter()
    for first in range(0, len(texts), _TOKENIZER_BATCH):
        for encoding in tokenizer.encode_batch_fast(texts[first : first + _TOKENIZER_BATCH]):
            assert encoding.ids
    return time.perf_counter() - start


def time_first_step(folder: Path, out: str) -> tuple[float, int]:
    """Run the recipe in `folder`, and return the seconds and the peak bytes until it has logged its first step."""
    command = [*SPANLOOM, "run", "recipe.yaml", "--out", out]
    environment = os.environ | {"SPANLOOM_CACHE": str(folder / "cache")}
    train_log = folder / out / "train.jsonl"
    peak_bytes = 0
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.DEVNULL) as child:
        while not (train_log.exists() and train_log.stat().st_size):
            if child.poll() is not None:
                sys.exit(f"The run has failed, with exit status {child.returncode}.")
            peak_bytes = max(peak_bytes, 1024 * memory_kib("RssAnon", child.pid))
            time.sleep(0.02)
        child.kill()
        return time.perf_counter() - start, peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 500_000])
    options = parser.parse_args()

    print_header("Tokenizer", "Rows", "Bare tokenizer", "First start", "Ratio", "Peak GB", "Later start", "Peak GB")
    for rows in options.rows:
        for tokenizer, model in MODELS.items():
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                (folder / "recipe.yaml").write_text(RECIPE.format(model=model, tokenizer=tokenizer))
                bare = time_bare_tokenizer(tokenizer, write_rows(folder / "rows.csv", rows))
                first, first_bytes = time_first_step(folder, "first")
                later, later_bytes = time_first_step(folder, "second")
            cells = [f"{bare:.1f} s", f"{first:.1f} s", f"{first / bare:.2f}x", f"{first_bytes / 1e9:.2f}"]
            print_row(Path(tokenizer).name, f"{rows:,}", *cells, f"{later:.1f} s", f"{later_bytes / 1e9:.2f}")


if __name__ == "__main__":
    main()
