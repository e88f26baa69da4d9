"""Times Spanloom against transformers, peft and CTranslate2 in training, decoding and start-up.

SPANLOOM_DATA=DIR python -m benchmarks.speed [ROW…]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import decoding, training, workloads
from benchmarks.racing import Contender, choose_hardware, race
from benchmarks.startup import time_startups
from benchmarks.tables import format_median, print_header, print_row
from benchmarks.training import TrainingWorkload
from benchmarks.workloads import BERT, T5, T5_BASE
from spanloom.models.architectures import PRESETS
from spanloom.models.config import Classifier, Heads
from spanloom.models.tuning_settings import LoraSettings, Tuning
from spanloom.planning.tuned_flops import training_flops_of
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import find_model


class TrainingRow(NamedTuple):
    title: str
    batch_size: int
    steps: int  # in one pass


TRAINING_ROWS = {
    "mixture": TrainingRow("Fine-tune t5-small, mixture", 64, 4),
    "circa": TrainingRow("Fine-tune t5-small, Circa", 64, 4),
    "t5": TrainingRow("Pre-train T5 1.1 small", 8, 1),
    "bert": TrainingRow("Pre-train bert-base", 32, 1),
    "sst2": TrainingRow("Fine-tune bert-base, SST-2", 32, 4),
    "lora": TrainingRow("LoRA on t5-base, mixture", 32, 4),
}
# The data set and the number of beams.
DECODING_ROWS = {"wmt": ("WMT", 1), "cnn": ("CNN/DailyMail", 1), "rte": ("RTE", 1), "beam": ("WMT", 4)}
ROWS = [*TRAINING_ROWS, *DECODING_ROWS, "start"]


def training_workload(row: str, options: argparse.Namespace, folder: Path) -> TrainingWorkload:
    hardware = choose_hardware(options.precision)
    batch_size = options.batch_size or TRAINING_ROWS[row].batch_size
    steps = options.steps or TRAINING_ROWS[row].steps
    workload = partial(TrainingWorkload, device=hardware.device.type, precision=hardware.precision)
    if row == "bert":
        batches = workloads.wikipedia_batches(BERT, batch_size, steps, folder)
        return workload(BERT, "bert_adam", grouped_batches=batches, heads=Heads(masked_lm=True, next_sentence=True))
    if row == "sst2":
        heads = Heads(classifier=Classifier(kind="label", labels=("negative", "positive")))
        return workload(BERT, "adamw", grouped_batches=workloads.sst2_batches(batch_size, steps), heads=heads)
    if row == "t5":
        batches = workloads.wikipedia_batches(T5, batch_size, steps, folder)
        return workload(options.model or "t5-1.1-small", "adafactor", grouped_batches=batches, dropout=0.0)
    tokenizer = find_tokenizer(T5)
    tasks = workloads.circa_tasks(tokenizer) if row == "circa" else workloads.mixture_tasks(tokenizer)
    batches = workloads.length_grouped_batches(tasks, batch_size, steps)
    if row == "lora":
        return workload(options.model or T5_BASE, "adamw", grouped_batches=batches, lora=LoraSettings(rank=8))
    return workload(options.model or T5, "adafactor", grouped_batches=batches)


def compare_training(row: str, options: argparse.Namespace, folder: Path) -> None:
    workload = training_workload(row, options, folder)
    peer = training.train_transformers_bert if workload.heads else training.train_transformers_t5
    contenders: dict[str, Contender] = {"Spanloom": training.train_spanloom}
    contenders["shuffled"] = partial(peer, is_grouped=False)
    if workload.steps > 1:
        contenders["grouped"] = partial(peer, is_grouped=True)
    if options.compiled:
        contenders["compiled"] = partial(peer, is_grouped=True, compile=True)
    results, matmul_rate = race(workload, contenders, options.rounds)

    config = PRESETS.get(workload.model) or find_model(workload.model).config
    tokens = sum(len(example.input) + len(example.target) for example in workload.examples)
    flops = sum(map(training_flops_of(config.changed(tuning=Tuning(lora=workload.lora))), workload.examples))
    for name, result in results.items():
        seconds = median(result.seconds)
        title = ""
        speed = f"{tokens / seconds:,.0f} tokens/s, {flops / seconds / matmul_rate:.0%}"
        if name == "Spanloom":
            title = TRAINING_ROWS[row].title
            speed += f" of {matmul_rate / 1e9:,.0f} GFLOP/s"
        print_row(title, name, speed, result.format_slowdown(results["Spanloom"]), f"{result.peak_bytes / 1e9:.1f}")


def compare_decoding(row: str, options: argparse.Namespace, folder: Path) -> None:
    dataset, beams = DECODING_ROWS[row]
    workload = decoding.make_workload(dataset, beams, folder)
    contenders: dict[str, Contender] = {"Spanloom": decoding.decode_spanloom}
    for workers, batch_size in decoding.CTRANSLATE2_SETTINGS[row]:
        contender = partial(decoding.decode_ctranslate2, batch_size=batch_size, workers=workers)
        contenders[f"CTranslate2, {workers} x {batch_size}"] = contender
    if options.generate:
        contenders["`generate`"] = decoding.decode_transformers
    results, _ = race(workload, contenders, options.rounds)

    baseline = results["Spanloom"]
    search = f"Beam {beams}" if beams > 1 else "Greedy"
    for name, result in results.items():
        title = ""
        speed = f"{len(workload.inputs) / median(result.seconds):.1f} rows/s"
        if result is baseline:
            title = f"{search}, {dataset}, {len(workload.inputs)} rows"
        else:
            matches = sum(a == b for a, b in zip(result.last_output, baseline.last_output, strict=True))
            speed += f", {matches} the same"
        print_row(title, name, speed, result.format_slowdown(baseline), f"{result.peak_bytes / 1e9:.1f}")


def compare_startup(rounds: int, folder: Path) -> None:
    time_startups(folder / "warm-up")  # This fills the caches.
    timings = [time_startups(folder / f"run-{number}") for number in range(rounds)]
    titles = {"spanloom --help": "Help", "spanloom run": "To the first step"}
    for name in timings[0]:
        seconds = [timing[name] for timing in timings]
        print_row(titles.get(name, ""), f"`{name}`", format_median(seconds, unit=" s"), "", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    # Before Python 3.12, argparse checks the empty default against the choices.
    parser.add_argument("rows", nargs="*", choices=[*ROWS, []], metavar="ROW", help=" ".join(ROWS))
    parser.add_argument(
        "--compiled", action=argparse.BooleanOptionalAction, default=True, help="also train a compiled peer"
    )
    parser.add_argument("--generate", action="store_true", help="also decode with transformers")
    parser.add_argument("--model", help="another T5 to train; a preset has fresh weights")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--steps", type=int, help="batches in one pass over the examples")
    parser.add_argument("--rounds", type=int, default=3, help="passes to time")
    parser.add_argument("--precision", default="fp32", help="the precision of training")
    options = parser.parse_args()

    print(choose_hardware(options.precision).describe(), end="\n\n")
    print_header("Work", "Contender", "Speed", "Spanloom is ahead by", "Peak GB")
    with tempfile.TemporaryDirectory() as folder:
        for row in options.rows or ROWS:
            if row in TRAINING_ROWS:
                compare_training(row, options, Path(folder))
            elif row in DECODING_ROWS:
                compare_decoding(row, options, Path(folder))
            else:
                compare_startup(options.rounds, Path(folder))


if __name__ == "__main__":
    main()
