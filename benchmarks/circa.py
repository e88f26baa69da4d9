"""The five shipped Circa experiments, scaled down for two cores: t5-small, batches of 32, and 1,000 rows to score.

    SPANLOOM_DATA=DIR python -m benchmarks.circa --out DIR

Circa has a larger share of the mixture than in the study, and e-SNLI's development set replaces its training set.
Run the same command again to resume.
"""

import argparse
import json
from pathlib import Path

import spanloom
from benchmarks.tables import format_score, print_row

CIRCA = "circa_v100_0_expln_nli_relaxed_matched13"
ESNLI = [f"tasks.{task}.splits={{train: validation}}" for task in ("esnli_v010", "esnli_v010_0_expln")]
EXPLAINED = "circa_eval_v100_nli_relaxed_matched13"
RATES = f"{{esnli_v010: 25, esnli_v010_0_expln: 12, cos_e_v001_like_esnli: 1, {CIRCA}: 62, {EXPLAINED}: 0}}"
EXPERIMENTS = {
    "baseline": ["train.steps=500"],
    "premise-only": ["train.steps=250"],
    "hypothesis-only": ["train.steps=250"],
    "zero-shot": ["train.steps=100", *ESNLI],
    "mixture": ["train.steps=1000", *ESNLI, f"mixtures.esnli_and_cos_e_to_circa_nli_relaxed_matched13.rates={RATES}"],
}
SIZE_OVERRIDES = [
    "model=google-t5/t5-small",
    "train.batch_size=32",
    "train.optimizer={name: adafactor, scale_parameter: false}",
    "train.learning_rate={schedule: linear, peak: 1.5e-3, warmup: 30}",
    "checkpoints.every=250",
    "evaluate.limit=250",
    "evaluate.test_limit=1000",
]


def run_experiment(name: str, out: Path) -> None:
    """Run one experiment and print its row."""
    results = spanloom.run(f"circa-{name}", [*SIZE_OVERRIDES, *EXPERIMENTS[name]], out=out)
    test_scores = {score["metric"]: score for score in results["scores"] if score["split"] == "test"}
    print_row(
        f"circa-{name}",
        results["best_step"],
        format_score(test_scores["accuracy"], digits=1),
        f"{test_scores['f1_weighted']['value']:.1f}",
        f"{test_scores['explanation_share']['value']:.1f}%" if "explanation_share" in test_scores else "",
        f"{results['wall_seconds'] / 60:.0f}",
    )


def print_explanations(run: Path) -> None:
    """Print the first five test predictions that come with an explanation."""
    file = next((run / "eval/test").glob("*-0*.jsonl"))
    predictions = map(json.loads, file.read_bytes().splitlines())
    explained = [prediction for prediction in predictions if prediction["explanations"]]
    for prediction in explained[:5]:
        row = prediction["input"]
        print_row(row["question-X"], row["answer-Y"], prediction["target"], prediction["output"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    options = parser.parse_args()

    print_row("Recipe", "Step", "Accuracy (95% interval)", "Weighted F1", "With an explanation", "Minutes")
    for name in options.only:
        run_experiment(name, options.out / name)
    if "mixture" in options.only:
        print("\nThe mixture's first explanations:")
        print_explanations(options.out / "mixture")


if __name__ == "__main__":
    main()
