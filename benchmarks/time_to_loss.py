"""Measures how long a tiny T5 and a tiny BERT need to reach the held-out loss that transformers has after two minutes.

SPANLOOM_DATA=DIR python -m benchmarks.time_to_loss [t5] [bert]
"""

import argparse
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import spanloom
from benchmarks.racing import choose_hardware, race
from benchmarks.tables import print_header, print_row
from benchmarks.timed_trials import TURNS, LossCurve, Method, Trial, run_trial, spanloom_loop, transformers_loop
from spanloom.models.architectures import PRESETS
from spanloom.models.config import Heads, ModelConfig
from spanloom.tasks.benchmarks.fetching import data_folder
from spanloom.tasks.corpus_settings import CorpusSettings, MaskedLmSettings, SpanCorruptionSettings

INPUT_LENGTH = 32
VOCABULARY_SIZE = 4000
PEER = "`transformers`"
T5_PAPER = Method({"name": "adafactor", "scale_parameter": True}, "constant", (2e-2, 4e-2, 8e-2), clip_norm=None)
BERT_PAPER = Method("bert_adam", "bert", (5e-4, 1e-3, 2e-3))  # The peer is worse at 4e-3 and 8e-3.
BERT_SCALED = Method("adamw_scaled", "wsd", (1.5e-2, 3e-2, 6e-2))
METHODS = {  # Spanloom runs all but the peer's.
    "t5": {
        PEER: T5_PAPER,
        "The paper's optimizer": T5_PAPER,
        "`adamw_scaled`, `linear`": Method("adamw_scaled", "linear", (2.5e-2, 5e-2, 1e-1)),
        "`adamw_scaled`, `wsd`": Method("adamw_scaled", "wsd", (2.5e-2, 5e-2, 1e-1)),
    },
    "bert": {
        PEER: BERT_PAPER,
        "The paper's optimizer": BERT_PAPER,
        "`adamw_scaled`, `wsd`": BERT_SCALED,
        "`adamw_scaled`, `wsd`, 30% masked": replace(BERT_SCALED, task_overrides={"masked_lm_prob": 0.3}),
    },
}


class Candidate(NamedTuple):
    method: str  # a name in METHODS
    peak_rate: float


@dataclass(frozen=True)
class Comparison:
    """Races the methods of one model family. Spanloom gets half of the peer's time."""

    family: str
    config: ModelConfig
    task: CorpusSettings
    peer_seconds: float

    def run(self) -> None:
        methods = METHODS[self.family]
        candidates = [Candidate(name, rate) for name, method in methods.items() for rate in method.peak_rates]
        winners = self._race(candidates, seed=0)
        for seed in (1, 2, 3):  # The seed that selected the winners is biased in their favour.
            self._race(winners, seed)

    def _race(self, candidates: list[Candidate], seed: int) -> list[Candidate]:
        """Print a row for each candidate, and return the peer's best one and Spanloom's."""
        curves = self._loss_curves(candidates, seed)
        lowest_loss = {candidate: min(loss for _, loss in curve) for candidate, curve in curves.items()}
        peers = [candidate for candidate in candidates if candidate.method == PEER]
        best_peer = min(peers, key=lambda candidate: lowest_loss[candidate])
        times = {candidate: seconds_to_loss(curve, lowest_loss[best_peer]) for candidate, curve in curves.items()}
        peer_time = times[best_peer]
        assert peer_time
        for candidate, seconds in times.items():
            outcome = f"{seconds:.0f} s, {seconds / peer_time:.2f}" if seconds else "not reached"
            loss = lowest_loss[candidate]
            print_row(self.family, seed, candidate.method, f"{candidate.peak_rate:g}", f"{loss:.3f}", outcome)
        best_spanloom = min(
            (candidate for candidate in candidates if candidate not in peers),
            key=lambda candidate: (times[candidate] or self.peer_seconds, lowest_loss[candidate]),
        )
        return [best_peer, best_spanloom]

    def _loss_curves(self, candidates: list[Candidate], seed: int) -> dict[Candidate, LossCurve]:
        contenders = {}
        for name, rate in candidates:
            loop = transformers_loop if name == PEER else spanloom_loop
            seconds = self.peer_seconds if name == PEER else self.peer_seconds / 2
            trial = Trial(self.config, self.task, METHODS[self.family][name], rate, seed, seconds)
            contenders[f"{name} {rate}"] = partial(run_trial, loop, trial)
        results, _ = race(SimpleNamespace(device="cpu", precision="fp32", steps=TURNS), contenders, rounds=1)
        return {candidate: result.last_output for candidate, result in zip(candidates, results.values(), strict=True)}


def seconds_to_loss(curve: LossCurve, goal: float) -> float | None:
    return next((seconds for seconds, loss in curve if loss <= goal), None)


def prepare(family: str, folder: Path) -> tuple[ModelConfig, CorpusSettings]:
    """Build a vocabulary and a corpus in `folder`, and return the family's tiny model and its pre-training task."""
    files = [data_folder() / "wikipedia_en", data_folder() / "c4"]
    kind = "unigram" if family == "t5" else "wordpiece"
    spanloom.train_tokenizer(files, kind=kind, size=VOCABULARY_SIZE, out=folder / "vocabulary")
    spanloom.build_corpus(files, tokenizer=folder / "vocabulary", out=folder / "corpus")
    task_keys: dict[str, Any] = {"corpus": str(folder / "corpus"), "input_length": INPUT_LENGTH, "documents": "joined"}
    task: CorpusSettings
    if family == "t5":
        config = PRESETS["t5-1.1-small"].changed(d_model=128, d_ff=256, d_kv=32, num_heads=4, num_layers=2)
        task = SpanCorruptionSettings(**task_keys)
    else:
        config = PRESETS["bert-tiny"].changed(max_position_embeddings=INPUT_LENGTH, heads=Heads(masked_lm=True))
        task = MaskedLmSettings(**task_keys, next_sentence=False, whole_word=False)
    return config.changed(vocab_size=task.open().tokenizer.size, dropout_rate=0.0), task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    # Before Python 3.12, argparse checks the empty default against the choices.
    parser.add_argument("families", nargs="*", choices=[*METHODS, []], metavar="FAMILY")
    parser.add_argument("--seconds", type=float, default=120, help="the length of each of the peer's runs")
    options = parser.parse_args()

    print(choose_hardware("fp32").describe(), end="\n\n")
    print_header("Model", "Seed", "Method", "Rate", "Lowest loss", "Time to the peer's lowest")
    with tempfile.TemporaryDirectory() as folder:
        for family in options.families or METHODS:
            config, task = prepare(family, Path(folder, family))
            Comparison(family, config, task, options.seconds).run()


if __name__ == "__main__":
    main()
