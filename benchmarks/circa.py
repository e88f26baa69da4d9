"""The five shipped Circa experiments, scaled down for two cores: t5-small, batches of 32, and 1,000 rows to score.

    SPANLOOM_DATA=DIR python -m benchmarks.circa --out DIR

Circa has a larger share of the mixture than in the study, and e-SNLI's development set replaces its training set.
Run the same command again to resume.
"""

import argparse
import json
import shutil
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
UNTUNED_MODELS = ("google-t5/t5-small", "google-t5/t5-base")
SIMULATOR = {
    "model": "sentence-transformers/all-MiniLM-L6-v2",
    "train.batch_size": 32,
    "train.steps": 180,
    "train.learning_rate": {"schedule": "linear", "peak": 2e-4, "warmup": 0.1},
    "evaluate.every": 180,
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


def print_causes(out: Path) -> None:
    """Score what may account for the distance from the study: the request for an explanation, and the model's size."""
    models = {name: out / name for name in ("mixture", "zero-shot")}
    for name, model in (models | {name: name for name in UNTUNED_MODELS}).items():
        results = spanloom.evaluate(model, "circa", split="test", limit=1000, out=out / "labels" / Path(name).name)
        print_row(f"{name}, asked for the label alone", format_score(results["scores"][0], digits=1))


def simulate(out: Path) -> None:
    """Measure the mixture's explanations, and the same ones shuffled."""
    for name, shuffle in (("las", False), ("las-shuffled", True)):
        if shuffle and not (out / name).exists():  # Both have the same predictions.
            shutil.copytree(out / "las/predictions", out / name / "predictions")
        results = spanloom.simulate(out / "mixture", SIMULATOR, out=out / name, limit=1500, shuffle=shuffle)
        for score in results["scores"]:
            print_row(name, score["split"], format_score(score, digits=1), score["leaking"], score["not_leaking"])


def print_explanations(run: Path) -> None:
    """Print the first five test predictions that come with an explanation."""
    file = next((run / "eval/test").glob("*-0*.jsonl"))
    predictions = map(json.loads, file.read_bytes().splitlines())
    explained = [prediction for prediction in predictions if prediction["explanations"]]
    for prediction in explained[:5]:
        row = prediction["input"]
        print_row(row["question-X"], row["answer-Y"], prediction["target"], prediction["output"])


def main() -> None:
    steps = [*EXPERIMENTS, "causes", "simulate"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=steps, default=steps)
    options = parser.parse_args()

    print_row("Recipe", "Step", "Accuracy (95% interval)", "Weighted F1", "With an explanation", "Minutes")
    for name in filter(EXPERIMENTS.get, options.only):
        run_experiment(name, options.out / name)
    if "mixture" in options.only:
        print("\nThe mixture's first explanations:")
        print_explanations(options.out / "mixture")
    if "causes" in options.only:
        print_causes(options.out)
    if "simulate" in options.only:
        simulate(options.out)


if __name__ == "__main__":
    main()
