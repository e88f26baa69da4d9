"""Times `--help` and the demo's first step, for `speed.py`. Run as a script, it takes that step with transformers."""

import csv
import subprocess
import sys
import time
from pathlib import Path

T5 = "google-t5/t5-small"
BATCH_SIZE = 8
TICKETS = Path(__file__).parents[1] / "src/spanloom/recipe/shipped/demo-tickets.csv"
FIRST_STEP = "train 1/"  # the start of the progress line after step 1


def seconds_until_line(prefix: str, module: str, *arguments: str) -> float:
    """Run a module in a new Python process, and return the time until it prints a line that starts with `prefix`."""
    command = [sys.executable, "-m", module, *arguments]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout
        next(line for line in process.stdout if line.startswith(prefix))
        process.kill()
        return time.perf_counter() - start


def time_startups(out: Path) -> dict[str, float]:
    demo = ["run", "demo", f"train.batch_size={BATCH_SIZE}", "hardware.precision=fp32", "--out", str(out)]
    return {
        "spanloom --help": seconds_until_line("Commands", "spanloom", "--help"),
        "spanloom run": seconds_until_line(FIRST_STEP, "spanloom", *demo),
        "transformers": seconds_until_line(FIRST_STEP, "benchmarks.startup"),
    }


def take_transformers_step() -> None:
    """Do the least that a script needs for one training step, with no checks."""
    from transformers import Adafactor, AutoTokenizer, T5ForConditionalGeneration

    tokenizer = AutoTokenizer.from_pretrained(T5)
    model = T5ForConditionalGeneration.from_pretrained(T5).train()
    with TICKETS.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[:BATCH_SIZE]
    inputs = [f"triage: {row['subject']}. {row['body']}" for row in rows]
    targets = [row["queue"] for row in rows]
    model(**tokenizer(inputs, text_target=targets, padding=True, return_tensors="pt")).loss.backward()
    Adafactor(model.parameters(), lr=1e-3, scale_parameter=False, relative_step=False).step()
    print(f"\n{FIRST_STEP}", flush=True)


if __name__ == "__main__":
    take_transformers_step()
