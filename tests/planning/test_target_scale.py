"""An encoder learns numbers of any size, and every saved form of it predicts them in their own units."""

import json

import pytest
import transformers

import spanloom
from spanloom.planning import heads
from spanloom.sources.model_source import find_model
from tests.helpers import WORDS, json_lines, stop_at, weights_bytes, write_csv
from tests.sample_runs import ROWS, TRAIN, train_task

TEXTS = ["the old apple", "a new horse", "very small hammer"]  # one of each kind, in the order of WORDS
SHORT = TRAIN | {"steps": 2}


def number_task(folder, first, step):
    rows = [(text, first + step * list(WORDS).index(kind)) for text, kind in ROWS]
    path = write_csv(folder / f"rows-{first}.csv", ["text", "size"], rows)
    return {"train": str(path), "validation": 0.2, "input": "{text}", "target": "{size}", "predicts": "number"}


def predictions(model):
    return [float(output) for output in spanloom.load(model).predict(TEXTS)]


def scale_of(model):
    return find_model(model).config.heads.classifier.target_scale


@pytest.fixture(scope="module")
def prices(tiny_bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prices")
    train_task(tiny_bert, number_task(folder, 137_000, 100_000), folder / "run")
    return folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "first", "step"),
    [("tiny_bert", 237_000, 9e4), ("tiny_roberta", 3e-5, 1e-5), ("tiny_distilbert", -1990, 1)],
)
def test_numbers_far_from_one_are_learnt_and_transformers_gives_the_same(family, first, step, request, tmp_path):
    run = tmp_path / "run"
    task = number_task(tmp_path, first, step)
    results = train_task(request.getfixturevalue(family), task, run, train=TRAIN | {"steps": 90})
    assert next(score["value"] for score in results["scores"] if score["metric"] == "rmse") < 0.5 * step
    assert predictions(run) == predictions(run / "model")

    lines = json_lines(run / f"eval/validation/task-{results['best_step']:06}.jsonl")[:8]
    pipeline = transformers.pipeline("text-classification", str(run / "model"), function_to_apply="none")
    outputs = [output["score"] for output in pipeline([line["input"]["text"] for line in lines])]
    assert outputs == pytest.approx([float(line["output"]) for line in lines], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "step", "is_scaled"), [(0, 2.5, False), (0, 0.5, False), (10, 1, True), (0, 0.01, True)]
)
def test_targets_near_unit_scale_are_learnt_as_they_are(first, step, is_scaled, tiny_bert, tmp_path):
    train_task(tiny_bert, number_task(tmp_path, first, step), tmp_path / "run", train=SHORT)
    assert ("spanloom" in json.loads((tmp_path / "run/model/config.json").read_text())) == is_scaled


def test_an_export_of_an_export_is_the_same(prices, tmp_path):
    again = spanloom.export(prices / "model", out=tmp_path / "again")
    for name in ("model.safetensors", "config.json"):
        assert (again / name).read_bytes() == (prices / "model" / name).read_bytes()


@pytest.mark.parametrize("start", ["model", "."])
def test_training_continues_from_the_predictions_of_an_export_or_a_run(start, prices, tmp_path):
    task = number_task(tmp_path, 150_000, 100_000)
    train_task(prices / start, task, tmp_path / "run", train=SHORT | {"learning_rate": 1e-7})
    assert predictions(tmp_path / "run/model") == pytest.approx(predictions(prices), rel=1e-3)


@pytest.mark.parametrize(("first", "step"), [(3e-5, 1e-5), (0, 1)])
def test_a_head_for_another_scale_is_drawn_afresh(first, step, prices, tmp_path, log_text):
    train_task(prices / "model", number_task(tmp_path, first, step), tmp_path / "run", train=SHORT)
    assert "is new." in log_text()
    assert predictions(tmp_path / "run") == pytest.approx([first + step] * 3, abs=4 * step)


def test_a_stopped_run_resumes_to_the_same_bits(prices, tiny_bert, tmp_path, monkeypatch):
    stop_at(monkeypatch, 7)
    with pytest.raises(spanloom.Stopped):
        train_task(tiny_bert, number_task(tmp_path, 137_000, 100_000), tmp_path / "run")
    spanloom.run(tmp_path / "run")
    assert weights_bytes(tmp_path / "run", 60) == weights_bytes(prices, 60)


def test_a_run_that_began_without_a_scale_keeps_none_and_says_to_start_anew(tiny_bert, tmp_path, monkeypatch, log_text):
    with monkeypatch.context() as patch:  # This is how release 0.1.0 trained.
        patch.setattr(heads, "with_target_scale", lambda classifier, *_: classifier)
        train_task(tiny_bert, number_task(tmp_path, 137_000, 100_000), tmp_path / "run", train=SHORT)
    spanloom.run(tmp_path / "run", ["train.steps=3"])
    assert scale_of(tmp_path / "run") is None and "a new --out" in log_text()
    spanloom.run(tmp_path / "run/recipe.yaml", out=tmp_path / "new")
    assert scale_of(tmp_path / "new").mean == pytest.approx(237_000, rel=0.1)


def test_a_task_that_the_shared_scale_does_not_suit_is_named(tiny_bert, tmp_path, log_text):
    tasks = {"large": number_task(tmp_path, 137_000, 100_000), "small": number_task(tmp_path, 1, 1)}
    sections = {"tasks": tasks, "train": [SHORT | {"task": name} for name in tasks]}
    train_task(tiny_bert, None, tmp_path / "run", **sections)
    assert "small: the targets have a mean" in log_text() and "large: the targets" not in log_text()


def test_differences_that_float32_blurs_are_reported(tiny_bert, tmp_path, log_text):
    train_task(tiny_bert, number_task(tmp_path, 1_700_000_000, 200), tmp_path / "run", train=SHORT)
    assert "Subtract a constant" in log_text()
