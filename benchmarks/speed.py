"""Times Spanloom's defaults against its peers at their best, in training, classifying, decoding and start-up.

SPANLOOM_DATA=DIR python -m benchmarks.speed [ROW…]
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks import classifying, decoding, training, workloads
from benchmarks.racing import Contender, Result, choose_hardware, race
from benchmarks.startup import time_startups
from benchmarks.tables import format_median, print_header, print_row
from benchmarks.training import PeerSettings, TrainingWorkload
from benchmarks.workloads import BERT, FLAN_T5_BASE, MINILM, MODERNBERT, T5, T5_BASE
from spanloom.kernels.matmul import has_bf16_instructions
from spanloom.models.architectures import PRESETS
from spanloom.models.config import Classifier, Heads
from spanloom.models.tuning_settings import LoraSettings, Tuning
from spanloom.planning.tuned_flops import training_flops_of
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import find_model


class TrainingRow(NamedTuple):
    title: str
    model: str
    batch_size: int
    steps: int  # in one pass


TRAINING_ROWS = {
    "mixture": TrainingRow("Fine-tune t5-small, mixture", T5, 64, 4),
    "circa": TrainingRow("Fine-tune t5-small, Circa", T5, 64, 4),
    "t5": TrainingRow("Pre-train T5 1.1 small", "t5-1.1-small", 8, 1),
    "bert": TrainingRow("Pre-train bert-base", BERT, 32, 1),
    "sst2": TrainingRow("Fine-tune bert-base, SST-2", BERT, 32, 4),
    "boolq": TrainingRow("Fine-tune bert-base, paragraphs", BERT, 8, 3),
    "modernbert-sst2": TrainingRow("Fine-tune ModernBERT-base, SST-2", MODERNBERT, 32, 4),
    "modernbert-boolq": TrainingRow("Fine-tune ModernBERT-base, paragraphs", MODERNBERT, 8, 3),
    "lora": TrainingRow("LoRA on t5-base, mixture", T5_BASE, 32, 4),
}
CLASSIFYING_ROWS = {"classify-minilm": MINILM, "classify-bert": BERT, "classify-modernbert": MODERNBERT}
# The data set and the number of beams.
_SEARCHES = {"wmt": ("WMT", 1), "cnn": ("CNN/DailyMail", 1), "rte": ("RTE", 1), "beam": ("WMT", 4)}
DECODING_ROWS = {name: (T5, name) for name in _SEARCHES} | {f"flan-{name}": (FLAN_T5_BASE, name) for name in _SEARCHES}
ROWS = [*TRAINING_ROWS, *CLASSIFYING_ROWS, *DECODING_ROWS, "start"]
PEER_BATCH_TOKENS = (256, 1024)
TWO_LABELS = Heads(classifier=Classifier(kind="label", labels=("negative", "positive")))


def training_workload(row: str, options: argparse.Namespace, folder: Path) -> TrainingWorkload:
    hardware = choose_hardware("auto")
    _, model, batch_size, steps = TRAINING_ROWS[row]
    batch_size = options.batch_size or batch_size
    steps = options.steps or steps
    workload = partial(TrainingWorkload, model, device=hardware.device.type, precision=hardware.precision)
    if row == "bert":
        batches = workloads.wikipedia_batches(BERT, batch_size, steps, folder)
        return workload("bert_adam", grouped_batches=batches, heads=Heads(masked_lm=True, next_sentence=True))
    if row.endswith(("sst2", "boolq")):
        task, split = ("glue/sst2", "train") if row.endswith("sst2") else ("superglue/boolq", "validation")
        batches = workloads.length_grouped_batches(
            {task: workloads.encoder_examples(task, model, split)}, batch_size, steps
        )
        return workload("adamw", grouped_batches=batches, heads=TWO_LABELS, dropout=0.1 if model == BERT else 0.0)
    if row == "t5":
        batches = workloads.wikipedia_batches(T5, batch_size, steps, folder)
        return workload("adafactor", grouped_batches=batches, dropout=0.0)
    tokenizer = find_tokenizer(T5)
    tasks = workloads.circa_tasks(tokenizer) if row == "circa" else workloads.mixture_tasks(tokenizer)
    batches = workloads.length_grouped_batches(tasks, batch_size, steps)
    if row == "lora":
        return workload("adamw", grouped_batches=batches, lora=LoraSettings(rank=8))
    return workload("adafactor", grouped_batches=batches)


def compare_training(title: str, workload: TrainingWorkload, rounds: int, with_compiled: bool) -> None:
    """Where Spanloom's default is bf16, its fp32 runs too, and so do the peer's."""
    peer = training.train_transformers_bert if workload.heads else training.train_transformers_t5
    contenders: dict[str, Contender] = {"Spanloom": training.train_spanloom}
    peers = [PeerSettings(workload.precision)]
    peers += [PeerSettings(workload.precision, compile=True)] if with_compiled else []
    if workload.device == "cpu":
        peers.append(PeerSettings("fp32", onednn=True))
        if workload.precision != "fp32":
            contenders["Spanloom, fp32"] = partial(training.train_spanloom, precision="fp32")
    contenders |= {settings.name: partial(peer, settings=settings) for settings in peers}
    results, limit = race(workload, contenders, rounds)

    config = PRESETS.get(workload.model) or find_model(workload.model).config
    config = config.changed(tuning=Tuning(lora=workload.lora), heads=workload.heads or config.heads)
    tokens = sum(len(example.input) + len(example.target) for example in workload.examples)
    flops = sum(map(training_flops_of(config), workload.examples))

    def describe(result: Result) -> str:
        seconds = median(result.seconds)
        return f"{tokens / seconds:,.0f} tokens/s, {flops / seconds / limit:.0%} of {limit / 1e9:,.0f} GFLOP/s"

    print_results(title, results, describe)


def compare_classifying(row: str, arithmetic: str, is_bulk: bool, rounds: int, folder: Path) -> None:
    model = CLASSIFYING_ROWS[row]
    workload = classifying.make_workload(model, arithmetic, is_bulk, folder)
    contenders: dict[str, Contender] = {"Spanloom": classifying.classify_spanloom}
    peers: dict[str, Callable[..., Iterator[Any]]] = {}
    if arithmetic != "bf16":  # Of the peers, only OpenVINO is run in bf16.
        peers = {"ONNX Runtime": classifying.classify_onnxruntime, "OpenVINO": classifying.classify_openvino}
    if has_bf16_instructions():  # There, bf16 is OpenVINO's default.
        peers["OpenVINO with bf16"] = partial(classifying.classify_openvino, float_type="bf16")
    for name, peer in peers.items():
        for tokens in PEER_BATCH_TOKENS if is_bulk else [0]:
            contenders[f"{name}, {tokens} tokens" if is_bulk else name] = partial(peer, batch_tokens=tokens)
    results, _ = race(workload, contenders, rounds)

    def describe(result: Result) -> str:
        seconds = median(result.seconds) / len(workload.inputs)
        difference = np.abs(result.last_output - results["Spanloom"].last_output).max()
        speed = f"{1 / seconds:.1f} rows/s" if is_bulk else f"{1000 * seconds:.1f} ms"
        return f"{speed}, logits within {difference:.1g}" if difference else speed

    print_results(f"{Path(model).name}, {arithmetic}, {'in bulk' if is_bulk else 'one text'}", results, describe)


def compare_decoding(row: str, arithmetic: str, options: argparse.Namespace, folder: Path) -> None:
    model, search = DECODING_ROWS[row]
    dataset, beams = _SEARCHES[search]
    workload = decoding.make_workload(model, arithmetic, dataset, beams, folder)
    contenders: dict[str, Contender] = {"Spanloom": decoding.decode_spanloom}
    for workers, batch_size in decoding.CTRANSLATE2_SETTINGS[search]:
        contender = partial(decoding.decode_ctranslate2, batch_size=batch_size, workers=workers)
        contenders[f"CTranslate2, {workers} x {batch_size}"] = contender
    if options.generate:
        contenders["`generate`"] = decoding.decode_transformers
    results, _ = race(workload, contenders, options.rounds)

    def describe(result: Result) -> str:
        speed = f"{len(workload.inputs) / median(result.seconds):.1f} rows/s"
        matches = sum(a == b for a, b in zip(result.last_output, results["Spanloom"].last_output, strict=True))
        return speed if result is results["Spanloom"] else f"{speed}, {matches} the same"

    method = f"beam {beams}" if beams > 1 else "greedy"
    print_results(f"{Path(model).name}, {arithmetic}, {method}, {len(workload.inputs)} of {dataset}", results, describe)


def print_results(title: str, results: Mapping[str, Result], describe: Callable[[Result], str]) -> None:
    """Print a row for each contender. The ratio to the fastest peer, which is the one that counts, is in bold."""
    baseline = results["Spanloom"]
    peers = [result for name, result in results.items() if not name.startswith("Spanloom")]
    fastest = min(peers, key=lambda result: median(result.seconds))
    for name, result in results.items():
        ratio = result.format_slowdown(baseline)
        ratio = f"**{ratio}**" if result is fastest else ratio
        print_row(title if result is baseline else "", name, describe(result), ratio, f"{result.peak_bytes / 1e9:.1f}")


def compare_startup(rounds: int, folder: Path) -> None:
    time_startups(folder / "warm-up")  # This fills the caches.
    timings = [time_startups(folder / f"run-{number}") for number in range(rounds)]
    titles = {"spanloom --help": "Help", "spanloom run": "To the first step"}
    for name in timings[0]:
        seconds = [timing[name] for timing in timings]
        print_row(titles.get(name, ""), f"`{name}`", format_median(seconds, unit=" s"), "", "")


def print_titles() -> None:
    """Print the processor, and whether the C kernels are in use, above the table."""
    print(choose_hardware("auto").describe(), end="\n\n")
    print_header("Work", "Contender", "Speed", "Spanloom is ahead by", "Peak GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    # Before Python 3.12, argparse checks the empty default against the choices.
    parser.add_argument("rows", nargs="*", choices=[*ROWS, []], metavar="ROW", help=" ".join(ROWS))
    parser.add_argument(
        "--compiled", action=argparse.BooleanOptionalAction, default=True, help="also train a compiled peer"
    )
    parser.add_argument("--generate", action="store_true", help="also decode with transformers")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--steps", type=int, help="batches in one pass over the examples")
    parser.add_argument("--rounds", type=int, default=3, help="passes to time")
    precisions = ["fp32", "bf16", "int8"] if has_bf16_instructions() else ["fp32", "int8"]
    parser.add_argument("--inference", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--keep", type=Path, help="a folder in which the peers' converted models are kept")
    options = parser.parse_args()

    print_titles()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        for row in options.rows or ROWS:
            if row in TRAINING_ROWS:
                workload = training_workload(row, options, folder)
                compare_training(TRAINING_ROWS[row].title, workload, options.rounds, options.compiled)
            elif row == "start":
                compare_startup(options.rounds, Path(scratch))
            for arithmetic in options.inference:
                if row in DECODING_ROWS and arithmetic != "bf16":
                    compare_decoding(row, arithmetic, options, folder)
                for is_bulk in (True, False) if row in CLASSIFYING_ROWS else ():
                    compare_classifying(row, arithmetic, is_bulk, options.rounds, folder)


if __name__ == "__main__":
    main()
