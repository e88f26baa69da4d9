"""Times training against transformers, eager and compiled, with fresh weights and random tokens. It reads no files.

python -m benchmarks.gpu [ROW…]
"""

import argparse
from typing import NamedTuple

import numpy as np

from benchmarks.racing import choose_hardware
from benchmarks.speed import TWO_LABELS, compare_training, print_titles
from benchmarks.training import TrainingWorkload
from benchmarks.workloads import ExampleList, length_grouped_batches
from spanloom.tasks.examples import CLASSIFIER, Example, HeadTargets


class Row(NamedTuple):
    title: str
    preset: str
    batch_size: int
    input_length: int  # the median
    target_length: int  # the median; 0 for a classifier
    spread: float  # the standard deviation of a length's logarithm


ROWS = {
    "t5": Row("Fine-tune t5-small", "t5-small", 256, 32, 6, 0.5),
    "bert": Row("Fine-tune bert-base", "bert-base", 128, 40, 0, 0.7),
    "pretrain": Row("Pre-train T5 1.1 base", "t5-1.1-base", 64, 512, 114, 0.0),
}
EXAMPLES = 2000


def random_examples(row: Row) -> ExampleList:
    generator = np.random.default_rng(0)

    def random_ids(median_length: int) -> np.ndarray:
        length = np.clip(round(median_length * generator.lognormal(0, row.spread)), 2, 512)
        return generator.integers(1000, 30_000, length)

    def example() -> Example:
        if row.target_length:
            return Example(random_ids(row.input_length), random_ids(row.target_length))
        label = HeadTargets(np.zeros(1, np.int64), generator.integers(2, size=1))
        return Example(random_ids(row.input_length), head_targets={CLASSIFIER: label})

    return ExampleList(example() for _ in range(EXAMPLES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", choices=[*ROWS, []], metavar="ROW", help=" ".join(ROWS))
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--steps", type=int, default=8, help="batches in one pass over the examples")
    parser.add_argument("--compiled", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()

    print_titles()
    hardware = choose_hardware("auto")
    for name in options.rows or ROWS:
        row = ROWS[name]
        batches = length_grouped_batches(
            {name: random_examples(row)}, options.batch_size or row.batch_size, options.steps
        )
        optimizer, heads = ("adafactor", None) if row.target_length else ("adamw", TWO_LABELS)
        workload = TrainingWorkload(row.preset, optimizer, hardware.device.type, hardware.precision, batches, heads)
        compare_training(row.title, workload, rounds=3, with_compiled=options.compiled)


if __name__ == "__main__":
    main()
