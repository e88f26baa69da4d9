"""Tests of `evaluate` on finished runs, live runs and benchmarks."""

import json
import shutil
import subprocess
import sys
import time

import pytest

import spanloom
from spanloom.api import scorer
from spanloom.errors import InputError
from spanloom.evaluation.scoring import Evaluation
from tests.helpers import json_lines, snapshot, weights_bytes, write_csv
from tests.sample_runs import LABELS, train_kinds


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    return train_kinds(tmp_path_factory.mktemp("trained"), tiny_model)


@pytest.fixture
def evaluated_steps(monkeypatch):
    """The step of each evaluation that is computed, and not reused."""
    steps = []
    original_run = Evaluation.run

    def record_and_run(self, runner, step, *arguments):
        steps.append(step)
        return original_run(self, runner, step, *arguments)

    monkeypatch.setattr(Evaluation, "run", record_and_run)
    return steps


def score_summaries(results):
    keys = ("task", "split", "step", "value", "low", "examples")
    return [[score[key] for key in keys] for score in results["scores"]]


def test_eval_reproduces_the_scores_from_the_run_its_export_or_a_checkpoint_and_changes_nothing(run, tmp_path):
    before = snapshot(run)
    results = json.loads((run / "results.json").read_text())
    validation, test = score_summaries(results)
    assert score_summaries(spanloom.evaluate(run, "kinds")) == [validation]
    for model in (run, run / "model", run / "checkpoints" / str(results["best_step"])):
        assert score_summaries(spanloom.evaluate(model, split="test")) == [test]
    elsewhere = shutil.copytree(run / "model", tmp_path / "copy")
    assert score_summaries(spanloom.evaluate(elsewhere, "kinds", recipe=run.parent / "recipe.yaml")) == [validation]
    with pytest.raises(InputError, match="never changes"):
        spanloom.evaluate(run, out=run)
    assert snapshot(run) == before


def test_all_checkpoints_are_scored_on_the_same_sample(run, tmp_path):
    results = spanloom.evaluate(run, "kinds", checkpoint="all", limit=6, beams=2, out=tmp_path / "out")
    assert [(score["step"], score["examples"]) for score in results["scores"]] == [(50, 6), (100, 6), (150, 6)]
    assert results == json.loads((tmp_path / "out/results.json").read_text())
    samples = [[line["input"] for line in json_lines(path)] for path in tmp_path.glob("out/eval/*/kinds-0*.jsonl")]
    assert samples == [samples[0]] * 3
    assert spanloom.evaluate(run, checkpoint=50)["best_step"] == 50


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tasks": "kind"}, "Did you mean 'kinds'"),
        ({"split": "dev"}, "no split 'dev'"),
        ({"checkpoint": 7}, "Choose from: best, last, 50, 100, 150"),
        ({"limit": 0}, "--limit"),
        ({"beams": 0}, "--beams"),
        ({"split": "test", "overrides": ["tasks.kinds.test=null"]}, "no test split"),
    ],
)
def test_eval_explains_bad_arguments(run, keys, message):
    with pytest.raises(InputError, match=message):
        spanloom.evaluate(run, **keys)


def test_all_checkpoints_are_scored_once_and_the_run_is_unchanged(recipe, tmp_path, evaluated_steps, log_text):
    run = tmp_path / "run"
    spanloom.run(recipe, out=run)
    before = snapshot(run)
    for keys, expected in (({}, []), ({"limit": 5}, [4, 8, 12]), ({"limit": 5}, []), ({"split": "test"}, [4, 8])):
        evaluated_steps.clear()
        results = spanloom.evaluate(run, checkpoint="all", **keys)
        assert [score["step"] for score in results["scores"]] == [4, 8, 12] and len(evaluated_steps) == len(expected)
        assert all(score["seconds"] > 0 for score in results["scores"])
    spanloom.evaluate(run, checkpoint="all", out=tmp_path / "out")
    assert snapshot(run) == before
    assert (tmp_path / "out/eval/validation/kinds-metrics.jsonl").read_text() == (
        run / "eval/validation/kinds-metrics.jsonl"
    ).read_text()

    (run / "checkpoints/8/weights/rank-0.safetensors").write_bytes(weights_bytes(run, 4))
    shutil.rmtree(run / "checkpoints/4/weights")
    assert [score["step"] for score in spanloom.evaluate(run, checkpoint="all", limit=3)["scores"]] == [12]
    assert "Skipping checkpoint 8: weights/rank-0.safetensors does not match" in log_text()


@pytest.mark.long
def test_follow_waits_for_a_live_run_but_not_for_a_crashed_one(recipe, tmp_path, monkeypatch, log_text):
    monkeypatch.setattr(scorer, "POLL_SECONDS", 0.05)
    run = tmp_path / "run"
    arguments = ["run", recipe, "train.steps=300", "checkpoints.every=100", "--out", run]
    with subprocess.Popen([sys.executable, "-m", "spanloom", *arguments], stderr=subprocess.DEVNULL) as child:
        while not (run / "recipe.yaml").exists() and child.poll() is None:
            time.sleep(0.01)
        results = spanloom.evaluate(run, follow=True, split="test")
    assert child.returncode == 0 and "Waiting for the next checkpoint" in log_text()
    assert [score["step"] for score in results["scores"]] == [100, 200, 300]

    (run / "run.json").write_text((run / "run.json").read_text().replace('"finished"', '"running"'))
    assert spanloom.evaluate(run, follow=True, split="test")["scores"] == results["scores"]
    assert "no process is training it" in log_text()


def test_an_unlabelled_split_gives_predictions_and_no_score(recipe, tiny_model, tmp_path):
    path = write_csv(tmp_path / "new.csv", ["text"], [("old fox",), ("a pear",)])
    results = spanloom.evaluate(
        tiny_model, "kinds", [f"tasks.kinds.validation={path}", LABELS], recipe=recipe, out=tmp_path / "out"
    )
    assert results["scores"] == [] and len(json_lines(next(tmp_path.glob("out/eval/validation/kinds-*.jsonl")))) == 2


@pytest.mark.long
def test_a_benchmark_has_an_average_only_when_every_task_is_score_summaries(public_data, tiny_model, log_text):
    results = spanloom.evaluate(tiny_model, ["superglue", "glue"], limit=3)
    (line,) = [score for score in results["scores"] if score["metric"] == "average"]
    assert (line["task"], line["note"]) == ("superglue", "see the note on superglue/record")
    assert len({score["task"] for score in results["scores"]}) == 8 + 5 + 1
    assert "glue/qqp is left out of glue" in log_text()
    with pytest.raises(InputError, match=r"QQP-clean\.zip"):
        spanloom.evaluate(tiny_model, "glue/qqp")
