"""The time that a tiny T5 and a tiny BERT need for the held-out loss that transformers reaches in two minutes.

SPANLOOM_DATA=DIR python -m benchmarks.time_to_loss [t5] [bert]
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import spanloom
from benchmarks.learners import TURNS, Curve, Method, Trial, in_turns, with_spanloom, with_transformers
from benchmarks.racing import chosen_hardware, race
from benchmarks.speed import show
from spanloom.models.architectures import PRESETS
from spanloom.models.config import Heads, ModelConfig
from spanloom.tasks.benchmarks.fetching import data_folder
from spanloom.tasks.corpus_settings import CorpusSettings, MaskedLmSettings, SpanCorruptionSettings

PEER, LENGTH, VOCABULARY = "`transformers`", 32, 4000
PAPERS = {
    "t5": Method({"name": "adafactor", "scale_parameter": True}, "constant", (2e-2, 4e-2, 8e-2), clip_norm=None),
    "bert": Method("bert_adam", "bert", (5e-4, 1e-3, 2e-3)),  # The peer is worse at 4e-3 and 8e-3.
}
CANDIDATES = {
    "t5": {
        "The paper's optimizer": PAPERS["t5"],
        "`adamw_scaled`, `linear`": Method("adamw_scaled", "linear", (2.5e-2, 5e-2, 1e-1)),
        "`adamw_scaled`, `wsd`": Method("adamw_scaled", "wsd", (2.5e-2, 5e-2, 1e-1)),
    },
    "bert": {
        "The paper's optimizer": PAPERS["bert"],
        "`adamw_scaled`, `wsd`": (_SCALED := Method("adamw_scaled", "wsd", (1.5e-2, 3e-2, 6e-2))),
        "`adamw_scaled`, `wsd`, 30% masked": replace(_SCALED, task={"masked_lm_prob": 0.3}),
    },
}
Entry = tuple[str, float]  # a method's name, and a rate


def prepared(family: str, folder: Path) -> tuple[ModelConfig, CorpusSettings]:
    files, kind = [data_folder() / "wikipedia_en", data_folder() / "c4"], "unigram" if family == "t5" else "wordpiece"
    spanloom.train_tokenizer(files, kind=kind, size=VOCABULARY, out=folder / "vocabulary")
    spanloom.build_corpus(files, tokenizer=folder / "vocabulary", out=folder / "corpus")
    shared = {"corpus": str(folder / "corpus"), "input_length": LENGTH, "documents": "joined"}
    if family == "t5":
        sizes = {"d_model": 128, "d_ff": 256, "d_kv": 32, "num_heads": 4, "num_layers": 2}
        config, task = PRESETS["t5-1.1-small"].changed(**sizes), SpanCorruptionSettings(**shared)
    else:
        config = PRESETS["bert-tiny"].changed(max_position_embeddings=LENGTH, heads=Heads(masked_lm=True))
        task = MaskedLmSettings(**shared, next_sentence=False, whole_word=False)
    return config.changed(vocab_size=task.open().tokenizer.size, dropout_rate=0.0), task


def compare(family: str, seconds: float, folder: Path) -> None:
    trial, methods = partial(Trial, *prepared(family, folder)), {PEER: PAPERS[family]} | CANDIDATES[family]

    def best_of(entries: list[Entry], seed: int) -> list[Entry]:
        """The peer's and Spanloom's, from one race. Spanloom's runs are half as long."""
        contenders = {}
        for name, rate in entries:
            learner, own = (with_transformers, seconds) if name == PEER else (with_spanloom, seconds / 2)
            contenders[f"{name} {rate}"] = partial(in_turns, learner, trial(methods[name], rate, seed, own))
        results = race(SimpleNamespace(device="cpu", precision="fp32", steps=TURNS), contenders, rounds=1)[0]
        curves = {entry: own.last for entry, own in zip(entries, results.values(), strict=True)}
        lowest = {entry: min(loss for _, loss in own) for entry, own in curves.items()}
        peer = min((own for own in entries if own[0] == PEER), key=lowest.get)
        reached = {entry: time_to(lowest[peer], own) for entry, own in curves.items()}
        for (name, rate), spent in reached.items():
            outcome = f"{spent:.0f} s, {spent / reached[peer]:.2f}" if spent else "not reached"
            show(family, str(seed), name, f"{rate:g}", f"{lowest[name, rate]:.3f}", outcome)
        ours = (own for own in entries if own[0] != PEER)
        return [peer, min(ours, key=lambda own: (reached[own] or seconds, lowest[own]))]

    winners = best_of([(name, rate) for name, method in methods.items() for rate in method.rates], 0)
    for seed in (1, 2, 3):  # The seed that chose the winners would flatter them.
        best_of(winners, seed)


def time_to(goal: float, curve: Curve) -> float | None:
    return next((spent for spent, loss in curve if loss <= goal), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", choices=[*PAPERS, []], metavar="FAMILY")
    parser.add_argument("--seconds", type=float, default=120, help="of each of the peer's runs")
    options = parser.parse_args()

    print(chosen_hardware("fp32").describe(), end="\n\n")
    print("| Model | Seed | Method | Rate | Lowest loss | Time to the peer's lowest |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for family in options.families or PAPERS:
            compare(family, options.seconds, Path(folder, family))


if __name__ == "__main__":
    main()
