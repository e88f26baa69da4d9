"""Scores that version 1 of the metrics stored are computed again from their predictions."""

import json
import shutil

import pytest

import spanloom
from spanloom.runs.corrections import has_wrong_scores
from spanloom.runs.folder import RunFolder
from spanloom.runs.scores import ScoreFiles
from tests.helpers import json_lines, snapshot, write_csv

RIGHT = pytest.approx(55.56, abs=0.01)  # the macro F1 of "acbb" against "aabb"


def store_as_version_1(run, predictions, f1_macro):
    """Replace the predictions, and store these scores for them as Spanloom 0.1.0 did."""
    values = {"f1_macro": f1_macro, "qa_em": 75.0, "squad_em": 75.0}
    estimates = {name: {"value": value, "low": value - 1, "high": value + 1} for name, value in values.items()}
    for path in run.glob("eval/*/*-0*.json"):
        lines = zip(json_lines(path.with_suffix(".jsonl")), predictions, strict=True)
        path.with_suffix(".jsonl").write_text("".join(json.dumps(a | {"prediction": b * 2}) + "\n" for a, b in lines))
        score = json.loads(path.read_text().replace("SQuAD 2.0", "SQuAD 1.1"))
        del score["version"]
        path.write_text(json.dumps(score | {"metrics": estimates, "mean_error": 1.0}))
    results = json.loads((run / "results.json").read_text())
    for entry in results["scores"]:
        del entry["settings"]["version"]
    estimates["average"] = {"value": sum(values.values()) / 3}
    results["scores"] = [entry | estimates[entry["metric"]] for entry in results["scores"]]
    (run / "results.json").write_text(json.dumps(results))
    return results


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("finished")
    train = write_csv(folder / "train.csv", ["text", "kind"], [("fox", "aa"), ("saw", "bb")])
    rows = [("horse", "aa"), ("tiger", "aa"), ("drill", "bb"), ("jack", "bb")]
    task = {"train": train, "validation": write_csv(folder / "validation.csv", ["text", "kind"], rows)}
    task |= {"input": "{text}", "target": "{kind}", "metrics": ["f1_macro", "qa_em", "squad_em"]}
    recipe = {"model": tiny_model, "tasks": {"kinds": task}, "train": {"steps": 1, "task": "kinds"}}
    recipe |= {"mixtures": {"all": {"tasks": ["kinds"], "average": ["kinds"]}}}
    spanloom.run(recipe, out=folder / "run")
    return folder / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_wrong_score_is_corrected_wherever_it_is_read_and_the_run_is_left_alone(run, tmp_path, log_text):
    store_as_version_1(run, "acbb", 83.33)
    before = snapshot(run)
    assert has_wrong_scores(RunFolder(run))
    f1, average = spanloom.compare(run, metrics=["f1_macro", "average"])["scores"]
    assert f1["value"] == RIGHT and average["value"] == pytest.approx((55.56 + 150) / 3, abs=0.01)
    assert "stored kinds/f1_macro (validation) as 83.33. By its predictions it is 55.56" in log_text()
    assert spanloom.evaluate(run)["scores"][0]["value"] == RIGHT
    assert "scored already" in log_text()
    page = spanloom.report(run, out=tmp_path / "page.html").read_text()
    assert "55.56" in page and "83.33" not in page
    assert snapshot(run) == before


def test_a_run_whose_scores_were_right_is_still_finished_and_is_compared_with_new_intervals(run, log_text):
    stored = store_as_version_1(run, "abbb", 100 * (2 / 3 + 4 / 5) / 2)
    assert not has_wrong_scores(RunFolder(run))
    assert spanloom.run(run)["scores"][0]["value"] == pytest.approx(stored["scores"][0]["value"])
    assert "is finished" in log_text()
    score = spanloom.compare(run)["scores"][0]
    assert score["high"] - score["low"] > 50 and "earlier version" not in log_text()


def test_a_run_that_goes_on_keeps_its_old_scores_corrected(run):
    store_as_version_1(run, "acbb", 83.33)
    spanloom.run(run, ["train.steps=2"])
    assert json_lines(run / "eval/validation/kinds-metrics.jsonl")[0]["f1_macro"] == RIGHT
    assert json.loads((run / "eval/validation/kinds-000001.json").read_text())["metrics"]["f1_macro"]["value"] == RIGHT


def test_an_old_score_is_not_reused_without_all_of_its_predictions(run, log_text):
    store_as_version_1(run, "acbb", 83.33)
    path = run / "eval/validation/kinds-000001.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:2]))
    assert ScoreFiles(run).read_score("kinds", "validation", 1) is None
    spanloom.compare(run)
    assert "without the predictions they can't be checked" in log_text()


def test_a_finished_run_with_a_wrong_score_is_exported_again_without_training(run, tmp_path):
    store_as_version_1(run, "acbb", 83.33)
    assert "55.56" in (spanloom.export(run, out=tmp_path / "export") / "README.md").read_text()
    checkpoints = snapshot(run / "checkpoints")
    assert spanloom.run(run)["scores"][0]["value"] == RIGHT
    assert not has_wrong_scores(RunFolder(run))
    assert "55.56" in (run / "model/README.md").read_text()
    assert snapshot(run / "checkpoints") == checkpoints
