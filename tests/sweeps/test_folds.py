"""Runs with `folds`: what they leave, what they resume from, and how they are compared."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score
from typer.testing import CliRunner

import spanloom
from spanloom.cli.app import app
from spanloom.errors import InputError, Stopped
from spanloom.reports.tables import comparison_table
from spanloom.storage import files
from spanloom.sweeps import folds
from tests.api.test_spans import question_task
from tests.helpers import json_lines, sentences, snapshot, stop_at, weights_bytes, write_csv, write_files

ROWS = sentences(90)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny_bert):
    rows = write_csv(tmp_path_factory.mktemp("rows") / "rows.csv", ["text", "kind"], ROWS)
    task = {"train": str(rows), "input": "{text}", "target": "{kind}", "metrics": ["accuracy", "f1_macro"]}
    train = {"epochs": 2, "batch_size": 10, "learning_rate": 3e-3}
    sections = {"checkpoints": {"every": "epoch"}, "hardware": {"device": "cpu", "precision": "fp32"}}
    return {"model": str(tiny_bert), "tasks": {"kinds": task}, "train": train, "folds": 3} | sections


@pytest.fixture(scope="module")
def finished(recipe, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished") / "run"
    spanloom.run(recipe, out=run)
    return run


@pytest.fixture
def trained_folds(monkeypatch):
    """The folds that are started from here on, as REPEAT-NUMBER."""
    started = []
    run_fold = folds.run_fold

    def record(recipe, folder, *arguments):
        started.append(folder.name)
        return run_fold(recipe, folder, *arguments)

    monkeypatch.setattr(folds, "run_fold", record)
    return started


def predictions(run, task="kinds"):
    (path,) = (run / "eval/folds").glob(f"{task}-0*.jsonl")
    return json_lines(path)


def results_of(run):
    return json.loads((run / "results.json").read_text())


def test_after_a_fold_the_run_says_how_long_all_the_rest_will_take(recipe, tmp_path, monkeypatch, log_text):
    clock = SimpleNamespace(monotonic=lambda: 600.0 * log_text().count("== Fold"))  # Each fold takes ten minutes.
    monkeypatch.setattr(folds, "time", clock)
    spanloom.run(recipe, {"train.steps": 1}, out=tmp_path / "run")
    assert re.findall("About (.*) left for the whole run", log_text()) == ["30m 00s", "20m 00s"]


def test_every_row_is_scored_once_by_the_model_of_its_fold(finished):
    lines = predictions(finished)
    assert [(line["row"], line["input"]["text"], line["target"]) for line in lines] == [
        (number, *row) for number, row in enumerate(ROWS, 1)
    ]
    assert Counter(line["fold"] for line in lines) == {1: 30, 2: 30, 3: 30}
    accuracy, f1 = results_of(finished)["scores"]
    targets, outputs, fold_numbers = (
        np.array([line[key] for line in lines]) for key in ("target", "prediction", "fold")
    )
    assert (accuracy["split"], accuracy["examples"], accuracy["step"]) == ("folds", 90, 18)
    assert accuracy["low"] < accuracy["value"] == pytest.approx(100 * np.mean(targets == outputs))
    assert accuracy["fold_values"] == pytest.approx(
        [100 * np.mean((targets == outputs)[fold_numbers == n]) for n in (1, 2, 3)]
    )
    assert f1["value"] == pytest.approx(100 * f1_score(targets, outputs, average="macro"))


def test_a_fold_is_a_plain_run_on_the_other_rows_and_the_final_model_one_on_all(recipe, finished, tmp_path):
    held_out = [line for line in predictions(finished) if line["fold"] == 2]
    texts = {line["input"]["text"] for line in held_out}
    rest = write_csv(tmp_path / "rest.csv", ["text", "kind"], [row for row in ROWS if row[0] not in texts])
    test = write_csv(tmp_path / "test.csv", ["text", "kind"], [row for row in ROWS if row[0] in texts])
    spanloom.run(recipe, {"folds": None, "tasks.kinds.train": rest, "tasks.kinds.test": test}, out=tmp_path / "fold")
    plain = json_lines(tmp_path / "fold/eval/test/kinds-000012.jsonl")
    assert [line["probabilities"] for line in held_out] == [line["probabilities"] for line in plain]
    spanloom.run(recipe, {"folds": None}, out=tmp_path / "all")
    assert weights_bytes(finished, 18) == weights_bytes(tmp_path / "all", 18)


def test_only_the_final_model_is_kept_and_the_folder_is_an_ordinary_run(finished, tmp_path, trained_folds):
    weights = {path.relative_to(finished).parts[:2] for path in finished.rglob("*.safetensors")}
    assert weights == {("checkpoints", "18"), ("model", "model.safetensors")}
    before = snapshot(finished)
    assert spanloom.run(finished) == results_of(finished)
    assert spanloom.load(finished).predict("a fox") in ("animal", "fruit", "tool")
    assert spanloom.evaluate(finished, split="train", limit=5)["scores"][0]["examples"] == 5
    assert (
        "| kinds | folds | accuracy |" in (spanloom.export(finished, out=tmp_path / "model") / "README.md").read_text()
    )
    assert "Predictions: <bdi>kinds</bdi>, folds" in (finished / "report.html").read_text()
    assert snapshot(finished) == before and not trained_folds


@pytest.mark.slow
def test_a_stopped_fold_resumes_from_its_step_by_the_folder_alone(recipe, finished, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 7)
        with pytest.raises(Stopped, match="In fold 1 of 3: Stopped at step 7"):
            spanloom.run(recipe, out=tmp_path / "run")
        record = json.loads((tmp_path / "run/run.json").read_text())
        assert record["state"] == "stopped" and record["wall_seconds"] > 0
        with pytest.raises(Stopped, match="In fold 2 of 3: Stopped at step 7"):
            spanloom.run(tmp_path / "run")
    assert spanloom.run(tmp_path / "run")["wall_seconds"] > record["wall_seconds"]
    assert predictions(tmp_path / "run") == predictions(finished)
    assert weights_bytes(tmp_path / "run", 18) == weights_bytes(finished, 18)


@pytest.mark.long
def test_it_resumes_from_the_folder_as_a_kill_before_a_commit_leaves_it(recipe, tmp_path, monkeypatch):
    run = tmp_path / "run"
    recipe = recipe | {"folds": 2, "train": recipe["train"] | {"batch_size": 45}}
    copies = []
    commit = files._commit

    def copy_and_commit(partial, path):
        if path.is_relative_to(run) and not any(part.startswith(".") for part in path.relative_to(run).parts):
            copies.append(shutil.copytree(run, tmp_path / f"killed-{len(copies)}"))
        commit(partial, path)

    with monkeypatch.context() as patch:
        patch.setattr(files, "_commit", copy_and_commit)
        spanloom.run(recipe, out=run)
    assert len(copies) > 30
    for copy in copies[::5]:
        spanloom.run(recipe, out=copy)
        assert predictions(copy) == predictions(run) and weights_bytes(copy, 4) == weights_bytes(run, 4)
        assert sorted(path.name for path in copy.glob("folds/*/*")) == ["1-1.json", "1-2.json"]


@pytest.mark.slow
def test_only_the_folds_that_a_change_affects_are_trained(finished, tmp_path, trained_folds):
    run = shutil.copytree(finished, tmp_path / "run")
    assert [score["metric"] for score in spanloom.run(run, ["tasks.kinds.metrics=f1_micro"])["scores"]] == ["f1_micro"]
    (score,) = spanloom.run(run, ["folds.repeats=2"])["scores"]
    assert trained_folds == ["2-1", "2-2", "2-3"]
    assert (score["examples"], len(score["fold_values"]), len(predictions(run))) == (90, 6, 180)
    assert score["value"] == pytest.approx(np.mean(score["fold_values"]))
    assert predictions(run)[:90] == predictions(finished)
    with pytest.raises(InputError, match="This run has other settings: seed"):
        spanloom.run(run, ["seed=1"])
    assert spanloom.run(run, ["folds=null"])["scores"] == []
    assert weights_bytes(run, 18) == weights_bytes(finished, 18) and len(trained_folds) == 3
    spanloom.run(run, ["folds=3", "train.steps=19"])
    assert trained_folds[3:] == ["1-1", "1-2", "1-3"] and len(list(run.glob("folds/*/*"))) == 3


@pytest.mark.slow
def test_folds_with_other_settings_are_not_mixed_in(recipe, finished, tmp_path):
    for _ in range(2):  # Each attempt takes one of the fold's two steps, and the third only scores it.
        with pytest.raises(Stopped):
            spanloom.run(recipe, {"train.steps": 2}, out=tmp_path / "run", stop_after="0.001s")
    spanloom.run(recipe, out=tmp_path / "run")
    assert predictions(tmp_path / "run") == predictions(finished)
    assert not list((tmp_path / "run/folds").rglob("*.safetensors"))


@pytest.mark.slow
def test_a_remote_run_resumes_a_fold_on_another_machine(recipe, finished, store, tmp_path, monkeypatch, trained_folds):
    with monkeypatch.context() as patch:
        stop_at(patch, 7)
        for machine, fold in (("first", 1), ("second", 2)):
            patch.setenv("SPANLOOM_CACHE", str(tmp_path / machine))
            with pytest.raises(Stopped, match=f"In fold {fold} of 3"):
                spanloom.run(recipe, out=store)
    spanloom.run(store)
    remote = Path(store.removeprefix("file://"))
    assert trained_folds == ["1-1", "1-1", "1-2", "1-2", "1-3"]
    assert predictions(remote) == predictions(finished) and not list((remote / "folds").rglob("*.safetensors"))
    assert spanloom.audit(store) == spanloom.audit(finished)


def test_an_encoder_decoder_selects_on_validation_and_gives_label_probabilities(recipe, tiny_model, tmp_path):
    overrides = {"model": tiny_model, "folds": 2, "tasks.kinds.validation": 0.2, "tasks.kinds.test": 0.2}
    scores = spanloom.run(recipe, overrides | {"tasks.kinds.metrics": "accuracy"}, out=tmp_path / "run")["scores"]
    assert [(score["split"], score["examples"]) for score in scores] == [
        ("validation", 18),
        ("folds", 54),
        ("test", 18),
    ]
    lines = predictions(tmp_path / "run")
    others = [line for path in tmp_path.glob("run/eval/[vt]*/kinds-0*.jsonl") for line in json_lines(path)]
    assert not {line["input"]["text"] for line in lines} & {line["input"]["text"] for line in others}
    assert all(line["probabilities"].keys() == {"animal", "fruit", "tool"} for line in lines)
    assert all(sum(line["probabilities"].values()) == pytest.approx(1) for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("predicts", ["labels", "number", "tags", "entities", "span", None])
def test_every_kind_of_task_is_cross_validated_and_audited(predicts, tiny_bert, tiny_model, tmp_path):
    rows = [
        {"text": text, "labels": [kind], "number": len(text), "tags": " ".join("ab"[len(w) % 2] for w in text.split())}
        | {"entities": [[0, len(text.split()[0]), kind]]}
        for text, kind in ROWS[:40]
    ]
    write_files(tmp_path, {"rows.jsonl": rows})
    task = {"train": tmp_path / "rows.jsonl", "input": "{text}", "target": f"{{{predicts}}}", "predicts": predicts}
    if predicts == "span":
        task = question_task(tmp_path) | {"test": None, "take": 40}
    elif predicts is None:
        task |= {"target": "{text} today", "metrics": ["chrf"]}
    recipe = {
        "model": tiny_bert if predicts else tiny_model,
        "tasks": {"task": task},
        "train": {"steps": 1},
        "folds": 2,
    }
    score = spanloom.run(recipe, out=tmp_path / "run")["scores"][-1]
    assert (score["split"], score["examples"], len(score["fold_values"])) == ("folds", 40, 2)
    assert spanloom.audit(tmp_path / "run")["columns"][:4] == ["row", "given", "suggested", "score"]


@pytest.mark.slow
def test_a_mixture_folds_each_task_averages_them_and_notes_a_leak(recipe, tmp_path):
    (tmp_path / "metric.py").write_text("def share(targets, predictions):\n    return 1 / targets.count('odd')\n")
    rows = [(text, "odd" if number == 0 else kind) for number, (text, kind) in enumerate(ROWS[:30])]
    other = {"like": "kinds", "train": write_csv(tmp_path / "few.csv", ["text", "kind"], rows)}
    overrides = {"tasks.few": other | {"metrics": ["accuracy", f"{tmp_path}/metric.py:share"]}, "folds": 2}
    overrides |= {"mixtures.both": {"tasks": ["kinds", "few"], "average": ["kinds", "few"]}, "train.steps": 2}
    scores = spanloom.run(recipe, overrides | {"checkpoints": None}, out=tmp_path / "run")["scores"]
    by_name = {f"{score['task']}/{score['metric']}": score for score in scores}
    assert list(by_name) == ["kinds/accuracy", "kinds/f1_macro", "few/accuracy", "few/share", "both/average"]
    assert by_name["few/share"]["value"] == 1 and {*by_name["few/share"]["fold_values"]} == {1, None}
    assert "in fold 1 of 2, the run's training data holds" in by_name["few/accuracy"]["note"]
    assert spanloom.audit(tmp_path / "run")["columns"][-3:] == ["reason", "file", "task"]


@pytest.mark.long
def test_two_ranks_train_the_same_folds(recipe, finished, tmp_path):
    overrides = {"model.dropout_rate": 0, "folds": 2, "train.epochs": 1}
    for devices in (1, 2):
        spanloom.run(recipe, overrides | {"hardware.devices": devices}, out=tmp_path / str(devices))
    for one, two in zip(predictions(tmp_path / "1"), predictions(tmp_path / "2"), strict=True):
        assert one["probabilities"] == pytest.approx(two["probabilities"], abs=1e-3)


def test_a_fold_that_cannot_train_is_refused_before_anything_is_written(recipe, corpus, tiny_model, tmp_path):
    rows = write_csv(tmp_path / "rows.csv", ["text", "kind"], [(f"the {n}", "ab"[n == 7]) for n in range(12)])
    with pytest.raises(InputError, match=r"in fold \d of 3: a classifier needs two labels"):
        spanloom.run(recipe, {"tasks.kinds.train": rows}, out=tmp_path / "run")
    with pytest.raises(InputError, match="folds: 91 folds need as many groups of rows"):
        spanloom.run(recipe, {"folds": 91}, out=tmp_path / "run")
    with pytest.raises(InputError, match="folds: this needs a task with labelled rows"):
        spanloom.run(recipe, {"model": tiny_model, "tasks": {"text": {"corpus": corpus}}}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_plan_counts_the_folds(recipe):
    estimate = spanloom.plan(recipe, on="T4")
    assert estimate["folds"]["times"] == 3
    assert 2 < estimate["folds"]["seconds"] / estimate["train"]["seconds"] < 2.5  # Each trains on two thirds.
    assert estimate["seconds"] == pytest.approx(estimate["folds"]["seconds"] + estimate["train"]["seconds"])


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"folds": None, "tasks.kinds.test": 0.1}, "9 test rows are too few to score on. An accuracy on 9 can be 27 p"),
        ({"tasks.kinds.validation": 0.1}, "9 validation rows are too few to select a checkpoint on"),
        ({"tasks.kinds.test": 0.1}, None),
    ],
)
def test_a_small_split_is_a_warning_that_names_folds(recipe, caplog, keys, warning):
    spanloom.plan(recipe, keys, on="T4")
    found = [message for message in caplog.messages if "too few" in message]
    assert [warning in message and "`folds" in message for message in found] == ([True] if warning else [])


@pytest.fixture(scope="module")
def sweep(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep") / "sweep"
    axes = {"tasks.kinds.fraction": ["1/8", "1"], "seed": [0, 1]}
    spanloom.run(recipe | {"sweep": axes}, {"train.steps": 30, "checkpoints.every": 30}, out=folder)
    return folder


@pytest.mark.slow
def test_a_comparison_averages_the_seeds_and_uses_the_corrected_test(sweep):
    def fold_values(fraction):
        runs = sorted(sweep.glob(f"fraction-{fraction}_seed-*"))
        return np.mean([results_of(run)["scores"][0]["fold_values"] for run in runs], 0)

    comparison = spanloom.compare(sweep, baseline="tasks.kinds.fraction=1/8")
    _, row = comparison["scores"]
    differences = fold_values("1") - fold_values("1-8")
    statistic = differences.mean() / np.sqrt((1 / 3 + 1 / 2) * differences.var(ddof=1))
    assert row["split"] == "folds" and row["low"] < row["value"] < row["high"]
    assert row["difference"]["value"] == pytest.approx(differences.mean())
    assert row["difference"]["p"] == pytest.approx(2 * stats.t.sf(abs(statistic), 2))
    assert "corrected resampled t-test" in " ".join(comparison_table(comparison).notes)
    (choice,) = spanloom.compare(sweep, best_of="tasks.kinds.fraction")["choices"]
    assert (choice["chosen"], choice["split"]) == ("fraction-1", "folds")


def test_runs_with_different_folds_are_not_paired(recipe, finished, tmp_path):
    spanloom.run(recipe, {"tasks.kinds.split_seed": 1, "train.steps": 1}, out=tmp_path / "other")
    with pytest.raises(InputError, match="have different folds"):
        spanloom.compare([tmp_path / "other"], baseline=finished)


@pytest.mark.slow
def test_a_sweep_over_fraction_has_a_learning_curve(sweep):
    comparison = results_of(sweep)["comparison"]
    (curve,) = comparison["learning_curves"]
    assert [(point["fraction"], point["rows"]) for point in curve["points"]] == [(0.125, 10), (1, 90)]
    assert [point["value"] for point in curve["points"]] == [row["value"] for row in comparison["scores"]]
    assert curve["last_difference"]["value"] == pytest.approx(curve["points"][1]["value"] - curve["points"][0]["value"])
    page = (sweep / "report.html").read_text()
    assert "<h2>Learning curves</h2>" in page and 'aria-label="kinds: accuracy (folds) by training rows"' in page
    printed = CliRunner().invoke(app, ["compare", str(sweep)]).stdout
    assert "Learning curve of kinds: from 10 to 90 training rows, accuracy changes by +" in printed


@pytest.mark.slow
def test_separate_runs_form_a_curve_only_if_nothing_but_the_fraction_differs(recipe, tmp_path):
    base = {"folds": None, "tasks.kinds.test": 0.2}
    changes = {"all": {}, "half": {"tasks.kinds.fraction": 0.5}, "faster": {"train.learning_rate": 1e-2}}
    for name, overrides in changes.items():
        spanloom.run(recipe, base | overrides, out=tmp_path / name)
    (curve,) = spanloom.compare([tmp_path / name for name in changes])["learning_curves"]
    assert [(point["run"], point["fraction"]) for point in curve["points"]] == [("half", 0.5), ("all", 1)]
