"""Tests of several tasks that train one classifier."""

import pytest

import spanloom
from spanloom.errors import InputError
from tests.helpers import WORDS, json_lines, load_spanloom
from tests.sample_runs import TRAIN, write_tasks


def test_tasks_of_a_mixture_share_the_classifier_and_predict_only_their_own_labels(tiny_bert, tmp_path):
    tasks = write_tasks(tmp_path)
    both_tasks = {"kinds": tasks["label"], "sizes": tasks["label"] | {"input": "{text}", "target": "{size}"}}
    recipe = {
        "model": str(tiny_bert),
        "tasks": both_tasks,
        "mixtures": {"all": {"tasks": list(both_tasks)}},
        "train": {"steps": 2},
    }
    spanloom.run(recipe, out=tmp_path / "run")
    assert spanloom.load(tmp_path / "run", task="sizes").probabilities(["fox"])[0].keys() == {"0.5", "1.5", "2.5"}
    assert json_lines(tmp_path / "run/eval/validation/kinds-000002.jsonl")[0]["probabilities"].keys() == WORDS.keys()
    same = {name: task | {"input": "{text}"} for name, task in both_tasks.items()}
    spanloom.run(recipe | {"tasks": same}, out=tmp_path / "same")
    with pytest.raises(InputError, match="Choose with --task"):
        spanloom.load(tmp_path / "same").predict("fox")
    with pytest.raises(InputError, match="one classifier"):
        spanloom.run(recipe | {"tasks": both_tasks | {"sizes": tasks["tags"]}}, out=tmp_path / "other")


def test_a_row_does_not_train_the_labels_of_another_task(tiny_bert, tmp_path):
    tasks = write_tasks(tmp_path)
    both_tasks = {"topics": tasks["labels"], "kinds": tasks["labels"] | {"target": "{kind}"}}
    phases = [TRAIN | {"task": name, "steps": 2} for name in both_tasks]
    spanloom.run({"model": str(tiny_bert), "tasks": both_tasks, "train": phases}, out=tmp_path / "run")
    classifier = load_spanloom(tmp_path / "run/checkpoints/2")
    biases = zip(classifier.config.heads.classifier.labels, classifier.head("classifier").output.bias, strict=True)
    assert [label for label, bias in biases if bias != 0] == ["new", "old"]
