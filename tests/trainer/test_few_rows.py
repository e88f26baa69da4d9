"""The defaults for few rows, and the classifier that starts from a logistic regression."""

import numpy as np
import pytest
import torch
from ruamel.yaml import YAML
from sklearn.linear_model import LogisticRegression

import spanloom
from spanloom.errors import InputError, Stopped
from spanloom.recipe.folds import fold_recipe
from spanloom.recipe.loading import load_recipe
from spanloom.tasks.few_rows import are_few
from spanloom.trainer import pipeline
from spanloom.trainer.classifier_init import fit_logistic_regression
from tests.helpers import json_lines, sentences, stop_at, weights_bytes, write_csv, write_tiny_bert

FITTED = {"classifier_init": "logistic_regression"}
UNTRAINED = {"steps": 1, "learning_rate": 1e-12}


@pytest.fixture
def few(tmp_path, tiny_bert):
    """Return a function that runs a recipe of 48 training rows, and gives its results and its stored recipe."""
    rows = sentences(148)
    task = {
        "train": str(write_csv(tmp_path / "train.csv", ["text", "kind"], rows[:48])),
        "test": str(write_csv(tmp_path / "test.csv", ["text", "kind"], rows[48:])),
        "input": "{text}",
        "target": "{kind}",
    }

    def run(name="run", model=None, task_keys=None, **sections):
        recipe = {"model": {"from": str(tiny_bert)} | (model or {}), "tasks": {"kinds": task | (task_keys or {})}}
        recipe |= {"train": {}, "hardware": {"precision": "fp32"}} | sections
        results = spanloom.run(recipe, out=tmp_path / name)
        return results, YAML(typ="safe").load((tmp_path / name / "recipe.yaml").read_text())

    return run


def accuracy(results):
    return results["scores"][0]["value"]


def test_the_defaults_learn_from_few_rows_where_the_usual_ones_do_not(few, tmp_path, log_text):
    results, stored = few()
    assert "mean pooling, classifier from logistic regression, frozen embeddings" in log_text()
    assert (stored["train"]["steps"], stored["train"]["batch_size"]) == (75, 16)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["75"]
    assert "learns little" not in log_text()
    assert spanloom.run(tmp_path / "run") == few()[0] == results

    usual, stored = few("usual", {"classifier_init": "random"})
    assert stored["train"]["steps"] == 5 and stored["model"].keys().isdisjoint({"freeze", "classifier_pooling"})
    assert accuracy(usual) < 45 < 60 < accuracy(results)


def test_a_length_in_the_recipe_keeps_the_usual_defaults_with_a_warning_if_it_is_short(few, log_text):
    assert "classifier_init" not in few("long", train={"steps": 30})[1]["model"]
    assert "starts from random weights. For the defaults" in log_text() and "learns little" not in log_text()
    assert "classifier_init" not in few("short", train={"epochs": 2})[1]["model"]
    assert "learns little in 3 steps. For the defaults" in log_text()
    _, stored = few("advised", FITTED, train={"epochs": 2})
    assert (stored["model"]["classifier_pooling"], stored["train"]["steps"]) == ("mean", 6)


def test_another_kind_of_head_is_warned_of_few_steps(few, log_text):
    few(task_keys={"predicts": "labels"})
    assert "learns little in 5 steps. Raise train.epochs" in log_text()


@pytest.mark.slow
def test_class_weights_and_keys_beside_the_rate_keep_the_defaults(few, tmp_path):
    train = {"optimizer": "adamw", "learning_rate": {"schedule": "linear"}}
    _, stored = few(task_keys={"class_weights": "balanced"}, train=train)
    assert (stored["train"]["steps"], stored["train"]["learning_rate"]["peak"]) == (75, 3e-5)

    spanloom.run(tmp_path / "run/recipe.yaml", {"model.lora": 2}, out=tmp_path / "lora")
    stored = YAML(typ="safe").load((tmp_path / "lora/recipe.yaml").read_text())
    assert stored["train"]["learning_rate"]["peak"] == 3e-4 and "classifier_pooling" not in stored["model"]


def test_a_fraction_of_many_rows_keeps_the_usual_defaults(few, monkeypatch):
    monkeypatch.setattr("spanloom.tasks.few_rows._MAX_ROWS", 40)
    monkeypatch.setattr("spanloom.tasks.few_rows._MAX_ROWS_PER_CLASS", 1)
    assert "classifier_init" not in few(task_keys={"fraction": "1/2"})[1]["model"]


def test_keys_in_the_recipe_win(few):
    model = {"classifier_pooling": "cls", "freeze": {"embeddings": False}}
    _, stored = few(model=model, train={"batch_size": 24, "learning_rate": 2e-4}, checkpoints={"every": 10})
    assert stored["model"].items() >= (FITTED | model).items()
    assert (stored["train"]["steps"], stored["train"]["learning_rate"]["peak"]) == (50, 2e-4)
    assert stored["checkpoints"]["every"] == stored["evaluate"]["every"] == 10


def test_few_means_up_to_1000_rows_or_64_for_each_class():
    assert are_few(1000, 2) and are_few(64 * 77, 77)
    assert not are_few(1001, 2) and not are_few(64 * 77 + 1, 77)


@pytest.mark.slow
def test_a_model_with_a_classifier_keeps_it(few, tmp_path):
    few("first", train={"steps": 1})
    first = {"from": str(tmp_path / "first")}
    assert "classifier_init" not in few(model=first)[1]["model"]
    assert few("relabelled", first, {"target": "a {kind}"})[1]["model"]["classifier_init"]


@pytest.mark.slow
@pytest.mark.parametrize("by_folder", [False, True])
def test_a_stopped_run_resumes_to_the_same_weights(by_folder, few, tmp_path, monkeypatch):
    few("whole")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 7)
        few()
    spanloom.run(tmp_path / "run") if by_folder else few()
    assert weights_bytes(tmp_path / "run", 75) == weights_bytes(tmp_path / "whole", 75)


def test_a_run_that_began_with_the_usual_defaults_keeps_them(few, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr("spanloom.planning.few_rows.are_few", lambda rows, classes: False)
        stop_at(patch, 2)
        few()
    assert few()[0]["best_step"] == 5


@pytest.mark.slow
def test_each_fold_trains_as_the_final_model_does(few, monkeypatch):
    recipes = []
    predict_fold = pipeline.predict_fold

    def record(session, *arguments):
        recipes.append(session.plan.recipe)
        return predict_fold(session, *arguments)

    monkeypatch.setattr(pipeline, "predict_fold", record)
    _, stored = few(folds=2)
    assert len(recipes) == 2
    for recipe in recipes:
        assert recipe.model.classifier_init == "logistic_regression"
        assert recipe.model.config_keys["classifier_pooling"] == "mean" and recipe.model.freeze.embeddings
        assert (recipe.train[0].steps, recipe.train[0].batch_size) == (38, 16)
        assert recipe.train[0].learning_rate[0].peak == stored["train"]["learning_rate"]["peak"] == 3e-5


@pytest.mark.parametrize("family", ["roberta", "distilbert", "mpnet", "deberta-v2", "modernbert"])
def test_every_kind_of_pooler_starts_from_a_fit_of_the_training_rows(family, few, tmp_path):
    model = {"from": str(write_tiny_bert(tmp_path / "model", family))} | FITTED
    results, _ = few(model=model, task_keys={"test": str(tmp_path / "train.csv")}, train=UNTRAINED)
    assert accuracy(results) > 60


def test_lora_keeps_the_pooling_so_that_its_adapter_can_be_exported(few, tmp_path):
    _, stored = few(model={"lora": 2})
    assert "classifier_pooling" not in stored["model"] and stored["model"]["classifier_init"]
    folder = spanloom.export(tmp_path / "run", out=tmp_path / "adapter", format="adapter")
    lines = json_lines(tmp_path / "run/eval/test/kinds-000075.jsonl")
    assert spanloom.load(folder).predict([line["input"] for line in lines]) == [line["output"] for line in lines]


@pytest.mark.long
def test_two_ranks_start_from_the_same_classifier_as_one(few):
    one, _ = few("one", FITTED, train=UNTRAINED)
    two, _ = few("two", FITTED, train=UNTRAINED, hardware={"precision": "fp32", "devices": 2, "shard": True})
    assert accuracy(one) == accuracy(two)


@pytest.mark.parametrize("seen", [[1, 3], [0, 1, 3]])
def test_the_fit_gives_the_probabilities_of_scikit_learn_and_none_to_a_label_without_rows(seen):
    generator = np.random.default_rng(0)
    labels = generator.choice(seen, 40)
    features = 5 + generator.normal(size=(40, 6)) + labels[:, None] * generator.normal(size=6)
    weights = generator.uniform(0.5, 2, 40)
    weight, bias = fit_logistic_regression(torch.tensor(features).float(), *map(torch.tensor, (labels, weights)), 4)
    probabilities = (torch.tensor(features).float() @ weight.T + bias).softmax(1).numpy()

    centered = features - features.mean(0)
    scaled = centered / np.sqrt((centered**2).sum(1).mean())
    expected = LogisticRegression().fit(scaled, labels, weights).predict_proba(scaled)
    np.testing.assert_allclose(probabilities[:, seen], expected, atol=1e-4)


def test_equal_features_or_a_single_label_give_a_finite_classifier():
    for features, labels in [(torch.ones(4, 3), [0, 1, 0, 1]), (torch.eye(4), [1, 1, 1, 1])]:
        weight, bias = fit_logistic_regression(features, torch.tensor(labels), torch.ones(4), 2)
        assert not weight.any() and bias[1] == bias.max() == 0


def test_other_outputs_refuse_the_key_and_an_encoder_decoder_does_without_it(few, tiny_model):
    with pytest.raises(InputError, match=r"model\.classifier_init.*one label for each text"):
        few(model=FITTED, task_keys={"predicts": "labels"})
    assert few(model={"from": str(tiny_model)} | FITTED)[0]["best_step"] == 5


@pytest.mark.slow
def test_steps_added_after_the_schedule_leave_the_folds_on_that_schedule_too(few, tmp_path):
    few(folds=2)
    spanloom.run(tmp_path / "run", {"train.epochs": 40})
    recipe = fold_recipe(load_recipe(tmp_path / "run")[0], load_recipe(tmp_path / "run")[0].folds.all()[0])
    assert (recipe.train[0].epochs, recipe.train[0].learning_rate[0].steps) == (40, 75)


def test_the_same_rows_get_baselines_as_a_validation_and_as_a_test_split(few, tmp_path):
    as_validation = {"test": None, "validation": str(tmp_path / "test.csv")}
    results = [few(name, task_keys=keys, train={"steps": 1})[0] for name, keys in [("a", as_validation), ("b", {})]]
    assert [{row["split"] for row in result["baselines"]} for result in results] == [{"validation"}, {"test"}]
