"""Tests of early stopping, and of the choice of the best checkpoint."""

import pytest

import spanloom
from spanloom.errors import InputError
from tests.helpers import json_lines
from tests.sample_runs import train_task, write_tasks


@pytest.mark.slow
def test_patience_ends_training_at_the_same_step_however_it_is_resumed(recipe, tmp_path, log_text):
    keys = ["train.steps=40", "train.learning_rate=1e-9", "evaluate.patience=2", "checkpoints.keep.last=1"]
    assert spanloom.run(recipe, keys, out=tmp_path / "run")["train"]["steps"] == 12
    assert "Training ends at step 12" in log_text()
    (tmp_path / "run/results.json").unlink()
    assert spanloom.run(tmp_path / "run")["train"]["steps"] == 12
    assert spanloom.run(tmp_path / "run", ["evaluate.patience=4"])["train"]["steps"] == 20
    with pytest.raises(InputError, match="needs a validation score"):
        spanloom.run(recipe, [*keys, "tasks.kinds.validation=null"], out=tmp_path / "other")


@pytest.mark.slow
def test_a_better_score_resets_the_patience(recipe, tmp_path):
    results = spanloom.run(
        recipe, ["train.steps=900", "checkpoints.every=30", "evaluate.patience=3"], out=tmp_path / "run"
    )
    values = [line["accuracy"] for line in json_lines(tmp_path / "run/eval/validation/kinds-metrics.jsonl")]
    assert values.index(max(values)) == len(values) - 4 > 0 and results["train"]["steps"] == 30 * len(values) < 900


def test_a_custom_metric_selects_the_checkpoint_and_its_failure_loses_no_work(recipe, tmp_path):
    source = "def late(targets, predictions):\n    assert len(targets) < 5, 'too many'\n    return 0.5\n"
    (tmp_path / "mine.py").write_text(source)
    recipe.write_text(recipe.read_text().replace("    test:", "    metrics: [mine:late, accuracy]\n    test:"))
    with pytest.raises(InputError, match="raised AssertionError: too many"):
        spanloom.run(recipe, out=tmp_path / "run")
    assert (tmp_path / "run/checkpoints/4").is_dir() and (tmp_path / "run/eval/validation/kinds-000004.jsonl").is_file()
    (tmp_path / "mine.py").write_text(source.replace("< 5", "> 0"))
    first = spanloom.run(tmp_path / "run")["scores"][0]
    assert (first["metric"], first["value"], first["step"]) == ("late", 0.5, 12)


def test_the_lowest_error_is_selected(tiny_bert, tmp_path):
    tasks = write_tasks(tmp_path)
    results = train_task(
        tiny_bert,
        tasks["number"] | {"predicts": "number", "metrics": ["rmse"]},
        tmp_path / "run",
        checkpoints={"every": 10},
    )
    history = json_lines(tmp_path / "run/eval/validation/task-metrics.jsonl")
    assert results["best_step"] == min(history, key=lambda line: line["rmse"])["step"] != 10
