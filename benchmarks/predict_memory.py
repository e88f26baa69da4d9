"""Measures the peak memory of `spanloom predict` on files of several sizes. It prints a Markdown table.

python -m benchmarks.predict_memory --rows 100000 10000000 --cases txt stdin csv:parquet
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

INPUTS = ("txt", "stdin", "csv", "tsv", "jsonl", "parquet", "conll")
WORDS = ["the", "a", "very", "old", "new", "quick", "small", "big", "fox", "pear", "saw", "here"]


def texts(count: int) -> Iterator[str]:
    """Yield short texts. Each has a word of its own, which no cache can hold for ever."""
    generator = random.Random(0)
    return (f"{' '.join(generator.sample(WORDS, 3))} {number}" for number in range(count))


def write_input(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet

        remaining = texts(count)
        with pyarrow.parquet.ParquetWriter(path, pa.schema({"input": "string"})) as writer:
            while group := list(islice(remaining, 2**20)):  # the size of pyarrow's own row groups
                writer.write_table(pa.table({"input": group}))
        return
    delimiter = {".csv": ",", ".tsv": "\t"}.get(path.suffix)
    with path.open("w") as file:
        if delimiter:
            file.write(f"id{delimiter}input\n")
        for number, text in enumerate(texts(count)):
            if delimiter:
                text = f"{number}{delimiter}{text}"
            elif path.suffix == ".jsonl":
                text = json.dumps({"id": number, "input": text})
            elif path.suffix == ".conll":
                text = text.replace(" ", "\n") + "\n"
            file.write(text + "\n")


def train_tiny_model(folder: Path, task: str) -> str:
    from tests.helpers import write_tiny_bert
    from tests.sample_runs import train_task, write_tasks

    train_task(write_tiny_bert(folder / "base"), write_tasks(folder)[task], folder / "run")
    return str(folder / "run")


def measure(model: str | None, case: str, count: int) -> tuple[float, float]:
    """Return the command's peak resident memory in MB, and its seconds."""
    kind, _, output = case.partition(":")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"input.{kind}")
        with ProcessPoolExecutor(1) as pool:  # A child's peak starts from that of its parent, which must stay small.
            pool.submit(write_input, path, count).result()
            model = (
                model or pool.submit(train_tiny_model, Path(folder), "tags" if kind == "conll" else "label").result()
            )
        command = [sys.executable, "-m", "spanloom", "predict", model, "-" if kind == "stdin" else str(path)]
        if kind != "conll":
            command.append("--raw")
        if output:
            command += ["--json"] if output == "json" else ["--out", f"{folder}/output.{output}"]
        start_time = time.perf_counter()
        with path.open("rb") as stdin:
            process = subprocess.Popen(command, stdin=stdin, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed.")
        bytes_per_unit = 1 if sys.platform == "darwin" else 1024
        return usage.ru_maxrss * bytes_per_unit / 1e6, time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="By default the tests' tiny BERT is trained, so that rows go quickly.")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument(
        "--cases",
        nargs="+",
        default=["txt"],
        help=f"INPUT[:OUTPUT]. An input is one of {', '.join(INPUTS)}. An output is json, or a suffix for --out.",
    )
    arguments = parser.parse_args()
    print("| Case | Rows | Peak memory, MB | Seconds |\n|---|--:|--:|--:|")
    for case in arguments.cases:
        for count in arguments.rows:
            megabytes, seconds = measure(arguments.model, case, count)
            print(f"| {case} | {count:,} | {megabytes:,.0f} | {seconds:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
