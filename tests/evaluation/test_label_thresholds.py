"""The thresholds of a multi-label classifier."""

import re

import numpy as np
import pytest
from sklearn.metrics import f1_score

import spanloom
from spanloom.errors import InputError
from spanloom.evaluation.label_thresholds import tune_label_thresholds
from spanloom.metrics.label_sets import join_labels
from tests.helpers import json_lines
from tests.sample_runs import TRAIN, train_task, write_tasks


def test_a_tuned_threshold_has_the_best_f1_and_a_rare_label_shares_one():
    generator = np.random.default_rng(0)
    is_true = generator.random((200, 3)) < [0.4, 0.2, 0.02]
    probabilities = (0.3 * generator.random(is_true.shape) + is_true * [0.2, 0.1, 0.1]).round(2)
    thresholds = tune_label_thresholds(probabilities, is_true, "abc")
    for label, rows in (("a", np.s_[:, 0]), ("b", np.s_[:, 1]), ("c", np.s_[:])):
        values, flags = probabilities[rows].ravel(), is_true[rows].ravel()
        best = max(f1_score(flags, values >= value) for value in np.unique(values))
        assert f1_score(flags, values > thresholds[label]) == pytest.approx(best)


def test_thresholds_tuned_on_validation_are_used_everywhere_else(tiny_bert, tmp_path, monkeypatch):
    task = write_tasks(tmp_path)["labels"] | {"test": 0.2, "validation": 0.3, "label_thresholds": "tuned"}
    run = tmp_path / "run"
    results = train_task(tiny_bert, task, run, train=TRAIN | {"steps": 4})
    thresholds = results["scores"][0]["label_thresholds"]
    lines = json_lines(run / "eval/test/task-000004.jsonl")
    expected = [join_labels(k for k, p in line["probabilities"].items() if p > thresholds[k]) for line in lines]
    assert [line["prediction"] for line in lines] == expected
    assert any(max(line["probabilities"].values()) < 0.5 and line["prediction"] != "-" for line in lines)
    texts = [line["input"]["text"] for line in lines]
    for model in (run, run / "model", spanloom.export(run, out=tmp_path / "export")):
        assert spanloom.load(model).predict(texts) == expected
        scores = spanloom.evaluate(model, recipe=run / "recipe.yaml", split="test")["scores"]
        assert scores[0]["value"] == results["scores"][2]["value"]
    assert spanloom.load(run).probabilities(texts[0]) == pytest.approx(lines[0]["probabilities"], abs=1e-5)
    exported = spanloom.export(run, out=tmp_path / "ct2", format="ctranslate2")
    card = {"print": lambda _: None}
    monkeypatch.chdir(exported)
    exec(re.search(r"```python\n(.*?)```", (exported / "README.md").read_text(), re.S)[1], card)
    assert [join_labels(card["predict"]({"text": text})) for text in texts] == expected
    fixed = spanloom.evaluate(run, overrides=["tasks.task.label_thresholds=1"], split="test")
    assert not any(row["predicted"] for row in fixed["classes"])


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("label", {"label_thresholds": 0.3}, "this is for `predicts: labels`"),
        ("labels", {"label_thresholds": "best"}, "write `tuned`"),
        ("labels", {"label_thresholds": {"olde": 0.3}}, "Did you mean 'old'"),
        ("labels", {"label_thresholds": "tuned", "validation": None}, "tuned on `validation`"),
    ],
)
def test_thresholds_that_cannot_apply_are_refused(kind, keys, message, tiny_bert, tmp_path):
    with pytest.raises(InputError, match=message):
        train_task(tiny_bert, write_tasks(tmp_path)[kind] | keys, tmp_path / "run")
