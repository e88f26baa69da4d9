"""The five shipped Circa experiments, scaled down for two cores: t5-small, 300 steps of 64, and 1,000 rows to score.

    SPANLOOM_DATA=DIR python -m benchmarks.circa --out DIR

Tasks are mixed at equal rates, and e-SNLI's development set replaces its training set.
Run the same command again to resume.
"""

import argparse
import json
from pathlib import Path

import spanloom
from benchmarks.tables import format_score, print_row

EXPERIMENTS = {  # the mixture that each one trains on, if any
    "baseline": None,
    "premise-only": None,
    "hypothesis-only": None,
    "zero-shot": "esnli_and_cos_e_to_circa_zero_shot",
    "mixture": "esnli_and_cos_e_to_circa_nli_relaxed_matched13",
}
SIZE_OVERRIDES = [
    "model=google-t5/t5-small",
    "train.steps=300",
    "train.batch_size=64",
    "checkpoints.every=150",
    "evaluate.limit=1000",
    "evaluate.test_limit=1000",
]
ESNLI_OVERRIDES = [f"tasks.{task}.splits={{train: validation}}" for task in ("esnli_v010", "esnli_v010_0_expln")]


def run_experiment(name: str, out: Path) -> None:
    """Run one experiment and print its row."""
    mixture = EXPERIMENTS[name]
    overrides = [*SIZE_OVERRIDES, *ESNLI_OVERRIDES, f"mixtures.{mixture}.rates=equal"] if mixture else SIZE_OVERRIDES
    results = spanloom.run(f"circa-{name}", overrides, out=out)
    test_scores = {score["metric"]: score for score in results["scores"] if score["split"] == "test"}
    print_row(
        f"circa-{name}",
        results["best_step"],
        format_score(test_scores["accuracy"], digits=1),
        f"{test_scores['f1_weighted']['value']:.1f}",
        f"{test_scores['explanation_share']['value']:.1f}%" if mixture else "",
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
