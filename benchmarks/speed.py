"""Spanloom against its peers in training, decoding and starting.

SPANLOOM_DATA=DIR python -m benchmarks.speed [ROW…]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import contenders, decoding, workloads
from benchmarks.contenders import Job
from benchmarks.racing import chosen_hardware, race
from benchmarks.starting import starts
from benchmarks.workloads import BERT, T5
from spanloom.models.architectures import PRESETS
from spanloom.models.config import Heads
from spanloom.planning.flops import training_flops
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import find_model

TRAINING = {  # the title, the batch size, and the steps of a pass
    "mixture": ("Fine-tune t5-small, mixture", 64, 4),
    "circa": ("Fine-tune t5-small, Circa", 64, 4),
    "t5": ("Pre-train T5 1.1 small", 8, 1),
    "bert": ("Pre-train bert-base", 32, 1),
    "sst2": ("Fine-tune bert-base, SST-2", 32, 4),
}
DECODING = {"wmt": ("WMT", 1), "cnn": ("CNN/DailyMail", 1), "rte": ("RTE", 1), "beam": ("WMT", 4)}
ROWS = [*TRAINING, *DECODING, "start"]


def training_job(row: str, options: argparse.Namespace, folder: Path) -> Job:
    hardware = chosen_hardware(options.precision)
    size, steps = options.batch_size or TRAINING[row][1], options.steps or TRAINING[row][2]
    job = partial(Job, device=hardware.device.type, precision=hardware.precision)
    if row == "bert":
        batches, heads = workloads.from_wikipedia(BERT, size, steps, folder), Heads(masked_lm=True, next_sentence=True)
        return job(BERT, "bert_adam", grouped=batches, heads=heads)
    if row == "sst2":
        heads = Heads(classifier={"kind": "label", "labels": ["negative", "positive"]})
        return job(BERT, "adamw", grouped=workloads.sst2(size, steps), heads=heads)
    if row == "t5":
        batches = workloads.from_wikipedia(T5, size, steps, folder)
        return job(options.model or "t5-1.1-small", "adafactor", grouped=batches, dropout=0.0)
    tasks = (workloads.mixture if row == "mixture" else workloads.circa)(find_tokenizer(T5))
    return job(options.model or T5, "adafactor", grouped=workloads.grouped_batches(tasks, size, steps))


def train(row: str, options: argparse.Namespace, folder: Path) -> None:
    job = training_job(row, options, folder)
    peer = contenders.transformers_bert if job.heads else contenders.transformers_t5
    peers = {"shuffled": partial(peer, grouped=False)}
    peers |= {"grouped": partial(peer, grouped=True)} if job.steps > 1 else {}
    peers |= {"compiled": partial(peer, grouped=True, compile=True)} if options.compiled else {}
    results, limit = race(job, {"Spanloom": contenders.spanloom} | peers, options.rounds)

    config, examples = PRESETS.get(job.model) or find_model(job.model).config, [e for own in job.grouped for e in own]
    tokens, flops = (
        sum(len(e.input) + len(e.target) for e in examples),
        sum(training_flops(config.shape, e) for e in examples),
    )
    for name, own in results.items():
        seconds, is_ours = median(own.seconds), name == "Spanloom"
        share = f"{flops / seconds / limit:.0%}" + f" of {limit / 1e9:,.0f} GFLOP/s" * is_ours
        cells = (
            f"{tokens / seconds:,.0f} tokens/s, {share}",
            own.against(results["Spanloom"]),
            f"{own.memory / 1e9:.1f}",
        )
        show(TRAINING[row][0] * is_ours, name, *cells)


def decode(row: str, options: argparse.Namespace, folder: Path) -> None:
    task, beams = DECODING[row]
    job = decoding.decoding_job(task, beams, folder)
    peers = {
        f"CTranslate2, {workers} x {size}": partial(decoding.ctranslate2, batch_size=size, workers=workers)
        for workers, size in decoding.BEST_SETTINGS[row]
    }
    peers |= {"`generate`": decoding.transformers} if options.generate else {}
    results = race(job, {"Spanloom": decoding.spanloom} | peers, options.rounds)[0]
    for name, own in results.items():
        ours = results["Spanloom"]
        same = sum(a == b for a, b in zip(own.last, ours.last, strict=True))
        speed = f"{len(job.inputs) / median(own.seconds):.1f} rows/s" + f", {same} the same" * (own is not ours)
        title = f"{f'Beam {beams}' if beams > 1 else 'Greedy'}, {task}, {len(job.inputs)} rows" * (own is ours)
        show(title, name, speed, own.against(ours), f"{own.memory / 1e9:.1f}")


def start(row: str, options: argparse.Namespace, folder: Path) -> None:
    rounds = [starts(folder / f"run-{number}") for number in range(options.rounds + 1)][1:]  # The first fills caches.
    for name in rounds[0]:
        times = [own[name] for own in rounds]
        title = {"spanloom --help": "Help", "spanloom run": "To the first step"}.get(name, "")
        show(title, f"`{name}`", f"{median(times):.2f} s ({min(times):.2f} to {max(times):.2f})", "", "")


def show(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", choices=[*ROWS, []], metavar="ROW", help=" ".join(ROWS))
    parser.add_argument("--compiled", action=argparse.BooleanOptionalAction, default=True, help="a compiled peer too")
    parser.add_argument("--generate", action="store_true", help="decode with transformers too")
    parser.add_argument("--model", help="another T5; a preset has fresh weights")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--steps", type=int, help="batches in one pass over the examples")
    parser.add_argument("--rounds", type=int, default=3, help="passes")
    parser.add_argument("--precision", default="fp32", help="of training")
    options = parser.parse_args()

    print(chosen_hardware(options.precision).describe(), end="\n\n")
    print("| Work | Contender | Speed | Spanloom is ahead by | Peak GB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for row in options.rows or ROWS:
            (train if row in TRAINING else decode if row in DECODING else start)(row, options, Path(folder))


if __name__ == "__main__":
    main()
