"""A task with several test sets, and votes over the rows of a group."""

import numpy as np
import pytest
from sklearn.metrics import f1_score

import spanloom
from spanloom.errors import InputError
from spanloom.metrics.catalogue import METRICS
from spanloom.metrics.intervals import estimate_metric
from spanloom.metrics.outcomes import Outcomes
from tests.helpers import sentences, write_csv
from tests.sample_runs import train_task


@pytest.fixture
def task(tmp_path):
    rows = sentences(150)
    parts = {"train": rows[:100], "news": rows[100:130], "tweets": [(text, kind.upper()) for text, kind in rows[130:]]}
    files = {name: str(write_csv(tmp_path / f"{name}.csv", ["text", "kind"], part)) for name, part in parts.items()}
    return {"train": files.pop("train"), "test_sets": files, "input": "{text}", "target": "{kind}"}


def values(results):
    return {score["split"]: (score["value"], score["examples"]) for score in results["scores"]}


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny_bert", "tiny_model"])
def test_each_test_set_scores_as_it_would_as_the_only_one(model, task, request, tmp_path):
    run = tmp_path / "run"
    results = train_task(request.getfixturevalue(model), task | {"validation": 0.2}, run)
    scored = values(results)
    assert list(scored) == ["validation", "test-news", "test-tweets"]
    assert {entry["split"] for entry in results["baselines"]} == {*scored}
    for name, path in task["test_sets"].items():
        alone = spanloom.evaluate(run, "task", {"tasks.task.test": path, "tasks.task.test_sets": None}, split="test")
        assert values(alone) == {"test": scored[f"test-{name}"]}
        assert f"test-{name}" in (run / "report.html").read_text()
    del scored["validation"]
    assert values(spanloom.evaluate(run, split="test")) == scored
    assert values(spanloom.compare(run)) == scored
    assert list(values(spanloom.compare(run, split="test-news"))) == ["test-news"]
    assert list(values(spanloom.evaluate(run, split="test-news", out=tmp_path / "news"))) == ["test-news"]
    with pytest.raises(InputError, match="Choose with --split from: train, validation, test-news, test-tweets"):
        spanloom.evaluate(run, split="test-blogs")

    added = spanloom.run(run, {"tasks.task.test_sets.again": task["test_sets"]["news"]})
    assert values(added)["test-again"] == scored["test-news"]


def test_runs_with_other_test_sets_are_compared_on_validation(tiny_bert, task, tmp_path, log_text):
    task |= {"validation": 0.2}
    train_task(tiny_bert, task, tmp_path / "named", train={"steps": 1})
    assert "20 test-tweets rows are too few" in log_text()
    plain = task | {"test": task["test_sets"]["news"], "test_sets": None}
    train_task(tiny_bert, plain, tmp_path / "plain", train={"steps": 2})
    comparison = spanloom.compare([tmp_path / "named", tmp_path / "plain"], baseline="plain")
    assert {score["split"] for score in comparison["scores"]} == {"validation"}


def test_folds_come_before_the_test_sets(tiny_bert, task, tmp_path):
    results = train_task(tiny_bert, task, tmp_path / "run", folds=2, train={"steps": 1})
    assert list(values(results)) == ["folds", "test-news", "test-tweets"]


@pytest.mark.parametrize(
    ("test_sets", "message"),
    [
        (["a.csv"], "give each a name"),
        ({"../up": "a.csv"}, "a name is up to"),
        ({"a": "a.csv", "A": "b.csv"}, "differ only in case"),
        ({"a": 0.1}, "name a file"),
        ({"lost": "lost.csv"}, r"tasks\.task\.test_sets\.lost"),
    ],
)
def test_a_bad_test_set_is_refused_before_training(test_sets, message, tiny_bert, task, tmp_path):
    with pytest.raises(InputError, match=message):
        train_task(tiny_bert, task | {"test_sets": test_sets}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_vote_scores_each_group_once_in_any_order_of_the_rows():
    targets = ["a", "b", "c", "a"]
    predictions = [["a", "b", "a"], ["c", "c", "c", "b", "b"], ["c"], ["b", "a"]]  # The last is a tie.
    rows = [(targets[group], text, group) for group, texts in enumerate(predictions) for text in texts]
    for seed in range(3):
        references, outputs, groups = zip(*(rows[i] for i in np.random.default_rng(seed).permutation(11)), strict=True)
        outcomes = Outcomes([[target] for target in references], outputs, np.array(groups))
        voted = Outcomes([[target] for target in targets], ["a", "c", "c", "a"], np.arange(4))
        assert estimate_metric(METRICS["vote_accuracy"], outcomes).value == 75
        estimate = estimate_metric(METRICS["vote_f1_macro"], outcomes)
        assert estimate.value == pytest.approx(100 * f1_score(targets, voted.predictions, average="macro"))
        assert estimate == pytest.approx(estimate_metric(METRICS["f1_macro"], voted))


def test_a_run_votes_by_its_group_column(tiny_bert, tmp_path):
    rows = [(text, kind, f"{kind}{number % 8}") for number, (text, kind) in enumerate(sentences(150))]
    task = {"train": write_csv(tmp_path / "rows.csv", ["text", "kind", "user"], rows), "validation": 0.5}
    task |= {"input": "{text}", "target": "{kind}", "metrics": ["vote_accuracy", "vote_f1_macro"]}
    with pytest.raises(InputError, match="needs the task's `group_by`"):
        train_task(tiny_bert, task, tmp_path / "run")
    score, _ = train_task(tiny_bert, task | {"group_by": "user"}, tmp_path / "run")["scores"]
    assert score["settings"]["method"].startswith("by group")
    assert spanloom.compare(tmp_path / "run")["scores"][0]["value"] == score["value"]
