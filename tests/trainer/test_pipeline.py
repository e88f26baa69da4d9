"""A whole run, from its checks to its export."""

import json
import shutil

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import spanloom
from spanloom.errors import InputError, SpanloomError
from spanloom.metrics.catalogue import METRICS, Metric
from spanloom.models.weights import named_tensors
from spanloom.storage.lock import lock_folder
from tests.helpers import json_lines, load_spanloom, load_transformers, sentences, snapshot, weights_bytes, write_csv


def steps_kept(run):
    return sorted(int(path.name) for path in (run / "checkpoints").iterdir())


@pytest.mark.slow
def test_a_run_learns_selects_the_best_checkpoint_and_tests_it_once(recipe, tmp_path):
    run = tmp_path / "run"
    overrides = ["train.steps=200", "checkpoints.every=25", "train.batch_size=16", "hardware.price_per_hour=36"]
    results = spanloom.run(recipe, overrides, out=run)

    assert results == json.loads((run / "results.json").read_text())
    assert list(results) == [
        "best_step",
        "parameters",
        "devices",
        "wall_seconds",
        "machine_seconds",
        "cost",
        "scores",
        "train",
        "baselines",
        "classes",
        "calibration",
    ]
    assert results["cost"] == pytest.approx(results["wall_seconds"] / 100, abs=1e-4)
    curve = json_lines(run / "eval/validation/kinds-metrics.jsonl")
    assert [line["step"] for line in curve] == steps_kept(run) == list(range(25, 201, 25))
    best = results["best_step"]
    assert best == max((line["accuracy"], line["step"]) for line in curve)[1]

    validation, test = results["scores"]
    assert list(test)[:9] == ["task", "split", "step", "metric", "value", "low", "high", "examples", "seconds"]
    assert (validation["split"], test["split"], test["step"], test["examples"]) == ("validation", "test", best, 15)
    assert test["low"] < test["value"] <= test["high"] and test["value"] > 70
    assert json_lines(run / "eval/test/kinds-metrics.jsonl") == [{"step": best, "accuracy": test["value"]}]
    lines = json_lines(run / f"eval/test/kinds-{best:06}.jsonl")
    assert test["value"] == pytest.approx(100 * sum(line["target"] == line["prediction"] for line in lines) / 15)
    assert list(lines[0]) == ["input", "target", "output", "prediction", "group"]
    assert lines[0]["input"]["inputs_pretokenized"] == f"kind: {lines[0]['input']['text']}"

    exported = named_tensors(load_spanloom(run / "model"))
    selected = named_tensors(load_spanloom(run / "checkpoints" / str(best)))
    assert all(torch.equal(exported[name], selected[name]) for name in selected)

    log = json_lines(run / "train.jsonl")
    assert [line["step"] for line in log] == list(range(10, 201, 10))
    assert log[-1]["loss"] < log[0]["loss"] / 2
    assert (log[-1]["tokens"], log[-1]["learning_rate"]) == (results["train"]["tokens"], 5e-3)
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx([line["loss"] for line in log])
    assert [event.step for event in board.Scalars("validation/kinds/accuracy")] == steps_kept(run)


def test_an_earlier_checkpoint_that_wins_is_kept_tested_and_exported(recipe, tmp_path, monkeypatch):
    values = iter([0, 0, 30, 80, 50, 10, 77])  # two trials, four validations, the test

    def scripted(outcomes):
        value = next(values)
        return lambda weights: value

    monkeypatch.setitem(METRICS, "accuracy", Metric(scripted))
    monkeypatch.setattr("spanloom.trainer.diagnosis.baseline_entries", lambda *_: [])  # They would use the metric too.
    run = tmp_path / "run"
    results = spanloom.run(recipe, ["train.steps=16", "checkpoints.keep.last=1"], out=run)
    assert (results["best_step"], [score["value"] for score in results["scores"]]) == (8, [80, 77])
    assert steps_kept(run) == [8, 16]
    assert torch.equal(
        load_spanloom(run / "model").embedding.weight, load_spanloom(run / "checkpoints/8").embedding.weight
    )
    assert not torch.equal(
        load_spanloom(run / "model").embedding.weight, load_spanloom(run / "checkpoints/16").embedding.weight
    )


def test_the_stored_recipe_reproduces_the_weights(recipe, tmp_path):
    spanloom.run(recipe, {"train.epochs": 1.5, "train.learning_rate.schedule": "cosine"}, out=tmp_path / "first")
    spanloom.run(tmp_path / "first" / "recipe.yaml", out=tmp_path / "second")
    assert weights_bytes(tmp_path / "first", 14) == weights_bytes(tmp_path / "second", 14)


def test_a_finished_run_only_repeats_its_result(recipe, tmp_path):
    run = tmp_path / "run"
    results = spanloom.run(recipe, out=run)
    shutil.rmtree(run / "checkpoints")
    before = snapshot(run)
    assert spanloom.run(recipe, out=run) == results
    with pytest.raises(InputError, match="no checkpoint to resume"):
        spanloom.run(run, ["train.steps=20"])
    (tmp_path / "rows.csv").unlink()
    assert spanloom.run(run) == results
    assert snapshot(run) == before


@pytest.mark.slow
def test_a_long_target_is_learnt_in_full_and_the_export_generates_it(recipe, tmp_path):
    rows = [(text, " ".join(other for other, _ in sentences(9, seed))) for seed, (text, _) in enumerate(sentences(4))]
    write_csv(tmp_path / "rows.csv", ["text", "kind"], rows)
    overrides = ["tasks.kinds.validation=null", f"tasks.kinds.test={tmp_path / 'rows.csv'}", "model.dropout_rate=0"]
    overrides += [
        "train.steps=250",
        "train.batch_size=4",
        "checkpoints.every=250",
        "train.learning_rate.schedule=linear",
    ]
    results = spanloom.run(recipe, [*overrides, "train.learning_rate.peak=1e-2"], out=tmp_path / "run")
    assert [(score["split"], score["value"]) for score in results["scores"]] == [("test", 100)]

    folder = tmp_path / "run" / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    outputs = load_transformers(folder).generate(
        **tokenizer([f"kind: {text}" for text, _ in rows], padding=True, return_tensors="pt")
    )
    assert outputs.shape[1] > 40
    assert tokenizer.batch_decode(outputs, skip_special_tokens=True) == [target for _, target in rows]

    # References are the original strings, so an output that is cut short is wrong.
    truncated = spanloom.evaluate(
        tmp_path / "run", "kinds", ["tasks.kinds.target_length=8"], split="test", out=tmp_path / "cut"
    )
    assert truncated["scores"][0]["value"] == 0
    assert json.loads((tmp_path / "cut/eval/test/kinds-000250.json").read_text())["counts"]["outputs_at_limit"] == 4


def test_a_preset_starts_from_fresh_weights(recipe, tmp_path, tiny_model):
    sizes = {"d_model": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "d_kv": 8}
    results = spanloom.run(
        recipe, {"model": {"preset": "t5-1.1-small", "tokenizer": tiny_model} | sizes}, out=tmp_path / "run"
    )
    reference = load_transformers(tmp_path / "run" / "model")
    assert results["parameters"] == reference.num_parameters()
    assert (reference.config.vocab_size, reference.config.feed_forward_proj) == (128, "gated-gelu")


def test_a_test_file_without_labels_gives_predictions_and_no_score(recipe, tmp_path):
    hidden = write_csv(tmp_path / "hidden.csv", ["text"], [["old fox"], ["big pear"]])
    results = spanloom.run(recipe, {"tasks.kinds.test": hidden}, out=tmp_path / "run")
    assert [score["split"] for score in results["scores"]] == ["validation"]
    assert [line["target"] for line in json_lines(next((tmp_path / "run/eval/test").glob("*.jsonl")))] == [None, None]


def test_a_failing_metric_is_caught_before_step_1_and_a_later_failure_loses_no_work(recipe, tmp_path, monkeypatch):
    accuracy = METRICS["accuracy"].statistic
    monkeypatch.setitem(METRICS, "accuracy", Metric(lambda outcomes: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        spanloom.run(recipe, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()

    def fail_after_the_trial(outcomes):
        return accuracy(outcomes) if len(outcomes.targets) <= 2 else 1 / 0

    monkeypatch.setitem(METRICS, "accuracy", Metric(fail_after_the_trial))
    with pytest.raises(ZeroDivisionError):
        spanloom.run(recipe, out=tmp_path / "run")
    assert steps_kept(tmp_path / "run") == [4]
    assert len(json_lines(tmp_path / "run/eval/validation/kinds-000004.jsonl")) == 15


def test_a_diverging_run_stops_and_resumes_from_its_checkpoint(recipe, tmp_path):
    run = tmp_path / "run"
    schedule = "train.learning_rate=[{peak: 1e-3, steps: 5}, {peak: 1e30}]"
    with pytest.raises(SpanloomError, match=r"Step 7 has a loss of .* Checkpoint 4 is intact"):
        spanloom.run(recipe, [schedule], out=run)
    assert json.loads((run / "run.json").read_text())["state"] == "failed"
    assert spanloom.run(run, ["train.learning_rate=1e-4"], allow_change=["train.learning_rate"])["train"]["steps"] == 12


def test_a_folder_that_is_in_use_or_holds_other_files_is_left_alone(recipe, tmp_path):
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="already holds other files"):
        spanloom.run(recipe, out=tmp_path)
    with pytest.raises(InputError, match="is a file"):
        spanloom.run(recipe, out=recipe / "run")
    with lock_folder(tmp_path / "run"), pytest.raises(InputError, match="Another process"):
        spanloom.run(recipe, out=tmp_path / "run")
    assert snapshot(tmp_path) == before


def test_a_newer_format_is_refused(recipe, tmp_path):
    spanloom.run(recipe, out=tmp_path / "run")
    (tmp_path / "run" / "run.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade Spanloom to"):
        spanloom.run(tmp_path / "run")
