"""Flips 10% of 2,000 SST-2 labels at random, and counts the flipped rows among the first 100 that `audit` lists.

    SPANLOOM_DATA=DIR python -m benchmarks.label_noise --out DIR

cleanlab ranks the same rows from the same out-of-fold probabilities. Run the same command again to resume.
"""

import argparse
import csv
import random
import sys
from pathlib import Path

import numpy as np
from cleanlab.filter import find_label_issues

import spanloom
from benchmarks.tables import format_score, print_header, print_row, read_rows
from spanloom.cli.terminal import terminal
from spanloom.runs.scores import ScoreFiles
from spanloom.tasks.benchmarks.fetching import data_folder

ROWS = 2000
FLIPPED = 200
FIRST = 100
LABELS = ["0", "1"]


def write_noisy_rows(path: Path, seed: int) -> set[int]:
    """Write a sample of SST-2's training rows, and return the numbers, from 1, of those whose label was flipped."""
    rows = read_rows(data_folder() / "glue/SST-2/train.tsv")
    generator = random.Random(seed)
    sample = generator.sample(rows, ROWS)
    flipped = set(generator.sample(range(1, ROWS + 1), FLIPPED))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["sentence", "label"])
        for number, row in enumerate(sample, 1):
            writer.writerow([row["sentence"], int(row["label"]) ^ (number in flipped)])
    return flipped


def cleanlab_rows(run: Path, step: int, ranking: str) -> list[int]:
    lines = list(ScoreFiles(run).read_predictions("sst2", "folds", step))
    labels = np.array([LABELS.index(line["target"]) for line in lines])
    probabilities = np.array([[line["probabilities"][label] for label in LABELS] for line in lines])
    indices = find_label_issues(labels, probabilities, return_indices_ranked_by=ranking, n_jobs=1)
    return [lines[index]["row"] for index in indices]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seed", type=int, default=0, help="Chooses the rows, and the labels to flip.")
    parser.add_argument("--stop-after", metavar="TIME", help="Save, and exit with status 75, after e.g. 5m.")
    options = parser.parse_args()

    terminal.install()
    options.out.mkdir(parents=True, exist_ok=True)
    data = options.out / f"sst2-{options.seed}.csv"
    flipped = write_noisy_rows(data, options.seed)
    task = {"train": data, "input": "{sentence}", "target": "{label}", "labels": LABELS}
    recipe = {"model": options.model, "tasks": {"sst2": task}, "train": {}, "folds": 5}
    run = options.out / f"{options.model.rpartition('/')[2]}-{options.seed}"
    try:
        results = spanloom.run(recipe, out=run, stop_after=options.stop_after, progress=terminal)
    except spanloom.Stopped as error:
        terminal.print(str(error))
        sys.exit(error.exit_code)

    listed = {"spanloom audit": [row["row"] for row in spanloom.audit(run)["rows"]]}
    for ranking in ("self_confidence", "normalized_margin"):
        listed[f"cleanlab, by {ranking}"] = cleanlab_rows(run, results["best_step"], ranking)
    print(f"Out-of-fold accuracy on the noisy labels: {format_score(results['scores'][0], digits=1)}\n")
    print_header("List", f"Flipped among the first {FIRST}", "Rows listed", "Flipped among all")
    for name, rows in listed.items():
        print_row(name, len(flipped.intersection(rows[:FIRST])), len(rows), len(flipped.intersection(rows)))


if __name__ == "__main__":
    main()
