"""The baselines, classes and calibration of a run, against scikit-learn and seqeval."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import seqeval.metrics
from scipy.special import softmax
from sklearn.metrics import precision_recall_fscore_support
from typer.testing import CliRunner

import spanloom
from spanloom.cli.app import app
from spanloom.cli.output import print_results
from spanloom.diagnostics import baselines
from spanloom.diagnostics.linear_models import BASELINES, tfidf_features
from spanloom.errors import InputError
from spanloom.metrics.calibration import Decisions, expected_calibration_error, fit_temperature
from spanloom.metrics.label_sets import split_labels
from tests.helpers import WORDS, json_lines, sentences, write_csv
from tests.sample_runs import ROWS, TRAIN, train_task, write_tasks


def predictions(run, results, split):
    return json_lines(run / f"eval/{split}/task-{results['best_step']:06}.jsonl")


def rows_of(results, section, split, **keys):
    return [row for row in results[section] if row["split"] == split and keys.items() <= row.items()]


@pytest.fixture(scope="module")
def noisy_run(tiny_bert, tmp_path_factory):
    """A classifier of rows of which a fifth have a random label, with its results."""
    folder = tmp_path_factory.mktemp("noisy")
    generator = random.Random(0)
    rows = [(text, kind if generator.random() < 0.8 else generator.choice([*WORDS])) for text, kind in sentences(600)]
    task = {"train": str(write_csv(folder / "rows.csv", ["text", "kind"], rows)), "validation": 0.2, "test": 0.2}
    task |= {"input": "{text}", "target": "{kind}", "metrics": ["accuracy", "f1_macro"]}
    return folder / "run", train_task(tiny_bert, task, folder / "run", train=TRAIN | {"steps": 120})


def test_the_scores_of_each_class_are_those_of_scikit_learn(noisy_run):
    run, results = noisy_run
    for split in ("validation", "test"):
        lines = predictions(run, results, split)
        classes = rows_of(results, "classes", split)
        targets, outputs = ([line[key] for line in lines] for key in ("target", "prediction"))
        expected = precision_recall_fscore_support(targets, outputs, labels=[row["label"] for row in classes])
        assert len(classes) == 3 and [row["count"] for row in classes] == expected[3].tolist()
        for key, values in zip(("precision", "recall", "f1"), expected, strict=False):
            assert [row[key] for row in classes] == pytest.approx(100 * values)


def test_the_baselines_are_scored_on_the_models_rows(noisy_run):
    run, results = noisy_run
    targets = Counter(line["target"] for line in predictions(run, results, "test"))
    (score,) = rows_of(results, "scores", "test", metric="accuracy")
    majority, tfidf = rows_of(results, "baselines", "test", metric="accuracy")
    assert (majority["name"], tfidf["name"]) == ("majority", "tfidf") and majority.keys() >= {"low", "high", "seconds"}
    assert majority["value"] == pytest.approx(100 * max(targets.values()) / targets.total())
    assert tfidf["value"] > 70 and tfidf["examples"] == score["examples"]
    assert majority["difference"]["value"] == pytest.approx(score["value"] - majority["value"])
    assert (majority["difference"]["verdict"], tfidf["difference"]["verdict"]) == ("better", "undecided")
    assert len(rows_of(results, "baselines", "validation")) == 4


def test_the_terminal_and_the_report_say_how_good_the_model_is(noisy_run, capsys):
    run, results = noisy_run
    print_results(False, results, "model")
    worst = min(rows_of(results, "classes", "test"), key=lambda row: row["f1"])["label"]
    printed = capsys.readouterr().out
    assert printed.split("worst class first:\n")[1].splitlines()[1].startswith(worst)
    for text in (printed, (run / "report.html").read_text().replace("&#39;", "'")):
        assert "can't tell the model from TF-IDF" in text and "from always giving" not in text
        assert f"a temperature of {results['calibration']['temperature']:.2f}" in text


def test_the_temperature_is_fitted_on_validation_measured_on_test_and_stored_with_the_model(noisy_run):
    run, results = noisy_run

    def logits_and_targets(split):
        lines = predictions(run, results, split)
        logits = np.log([list(line["probabilities"].values()) for line in lines])
        return logits, np.array([list(line["probabilities"]).index(line["target"]) for line in lines])

    calibration = results["calibration"]
    temperature = calibration["temperature"]
    assert temperature == pytest.approx(fit_temperature([Decisions(*logits_and_targets("validation"))]))
    logits, targets = logits_and_targets("test")
    for key, divisor in (("ece_before", 1), ("ece_after", temperature)):
        confidence = softmax(logits / divisor, 1).max(1)
        assert calibration[key] == pytest.approx(expected_calibration_error(confidence, logits.argmax(1) == targets))
    assert json.loads((run / "model/spanloom.json").read_text())["temperature"] == temperature != 1


def test_a_model_with_one_answer_for_everything_is_called_out(tiny_bert, tmp_path, log_text, capsys):
    rows = [(text, "rare" if kind == "tool" else "neutral") for text, kind in ROWS]
    task = {"train": str(write_csv(tmp_path / "rows.csv", ["text", "kind"], rows)), "validation": 0.4}
    task |= {"input": "{text}", "target": "{kind}"}
    results = train_task(tiny_bert, task, tmp_path / "run", train=TRAIN | {"steps": 8, "batch_size": 64})
    assert "never predicts 'rare'" in log_text() and "tasks.task.class_weights=balanced" in log_text()
    print_results(False, results)
    printed = capsys.readouterr().out
    assert "can't tell the model from always giving the commonest answer" in printed
    assert "the model is worse than TF-IDF" in printed


@pytest.mark.slow
def test_multi_label_tasks_numbers_and_tags_get_what_suits_them(tiny_bert, tmp_path):
    tasks = write_tasks(tmp_path)
    results = {kind: train_task(tiny_bert, tasks[kind], tmp_path / kind) for kind in ("labels", "number", "tags")}
    lines = {kind: predictions(tmp_path / kind, results[kind], "validation") for kind in results}

    counts = Counter(label for line in lines["labels"] for label in split_labels(line["target"]))
    assert {row["label"]: row["count"] for row in results["labels"]["classes"]} == counts
    assert rows_of(results["labels"], "baselines", "validation", name="tfidf")[0]["value"] > 90
    assert results["labels"]["calibration"]["decisions"] == 2 * len(lines["labels"])

    mean, ridge = rows_of(results["number"], "baselines", "validation", metric="rmse")
    assert mean["value"] == pytest.approx(np.std([float(line["target"]) for line in lines["number"]]), abs=0.01)
    assert (mean["name"], ridge["name"]) == ("mean", "ridge") and ridge["value"] < mean["value"] / 2
    assert not results["number"]["classes"] and results["number"]["calibration"] is None

    sides = ([line[key].split() for line in lines["tags"]] for key in ("target", "prediction"))
    expected = seqeval.metrics.classification_report(*sides, output_dict=True, zero_division=0)
    by_type = {row["label"]: (row["f1"], row["count"]) for row in results["tags"]["classes"]}
    assert by_type == {
        kind: pytest.approx((100 * expected[kind]["f1-score"], expected[kind]["support"])) for kind in WORDS
    }


def test_an_encoder_decoder_has_classes_unless_it_writes_free_text(tiny_model, tmp_path):
    task = write_tasks(tmp_path)["label"]
    results = train_task(tiny_model, task, tmp_path / "labels", train={"steps": 2})
    assert {row["label"] for row in results["classes"]} == set(WORDS) and results["calibration"] is None
    assert [row["name"] for row in results["baselines"]] == ["majority", "tfidf"]
    results = train_task(tiny_model, task | {"target": "{text}"}, tmp_path / "text", train={"steps": 2})
    assert not results["classes"] and not results["baselines"]


def test_a_large_training_split_is_sampled_and_the_summary_says_so(tiny_bert, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(baselines, "_MAX_ROWS", 50)
    task = write_tasks(tmp_path)["label"] | {"validation": 0.25}
    print_results(False, train_task(tiny_bert, task, tmp_path / "run", train={"steps": 1}))
    assert "tfidf learned from a sample of 50 of the 180 rows" in capsys.readouterr().out


def test_with_very_many_classes_the_temperature_is_fitted_to_all_their_probabilities(tiny_bert, tmp_path):
    rows = [(text, f"class {index % 110}") for index, (text, _) in enumerate(sentences(440))]
    task = {"train": str(write_csv(tmp_path / "rows.csv", ["text", "kind"], rows)), "validation": 0.25}
    results = train_task(
        tiny_bert, task | {"input": "{text}", "target": "{kind}"}, tmp_path / "run", train={"steps": 2}
    )
    lines = predictions(tmp_path / "run", results, "validation")
    probabilities = spanloom.load(tmp_path / "run").probabilities([line["input"]["text"] for line in lines])
    targets = np.array([list(row).index(line["target"]) for row, line in zip(probabilities, lines, strict=True)])
    expected = fit_temperature([Decisions.of_classes(np.array([list(row.values()) for row in probabilities]), targets)])
    assert len(lines[0]["probabilities"]) == 10
    assert results["calibration"]["temperature"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("这个电影很好看", "这个电影太差了"),
        ("الخدمة ممتازة", "الخدمة سيئة"),
        ("सेवा अच्छी है", "सेवा बुरी है"),
        (":-)", ":-("),
    ],
)
def test_tfidf_tells_texts_apart_in_any_script(good, bad):
    features = tfidf_features([good, bad, good, bad, ""], [f"{bad}!", f"{good}!"])
    assert BASELINES["label"].linear(["good", "bad", "good", "bad", "none"], *features) == ["bad", "good"]


def test_predict_applies_the_temperature_only_when_asked(noisy_run, tiny_bert, tmp_path):
    run, results = noisy_run
    (tmp_path / "texts.txt").write_text("the old fox\n")
    plain = spanloom.load(run).probabilities("the old fox")
    expected = softmax(np.log(list(plain.values())) / results["calibration"]["temperature"])
    for model in (run, run / "model", spanloom.export(run, out=tmp_path / "export")):
        predictor = spanloom.load(model)
        assert predictor.probabilities("the old fox") == pytest.approx(plain)
        assert list(predictor.probabilities("the old fox", calibrated=True).values()) == pytest.approx(expected)
    printed = CliRunner().invoke(app, ["predict", str(run), str(tmp_path / "texts.txt"), "--calibrated"]).stdout
    assert [float(cell.split("=")[1]) for cell in printed.split("\t")[1:]] == pytest.approx(expected, abs=1e-6)
    other_step = next(step for step in (30, 60) if step != results["best_step"])
    with pytest.raises(InputError, match="no temperature"):
        spanloom.load(run, checkpoint=other_step).probabilities("the old fox", calibrated=True)


def test_eval_gives_the_classes_too(noisy_run):
    run, results = noisy_run
    assert spanloom.evaluate(run, split="test")["classes"] == rows_of(results, "classes", "test")


def test_folds_get_baselines_classes_and_a_temperature_from_their_held_out_rows(tiny_bert, tmp_path):
    generator = random.Random(0)
    rows = [(text, generator.choice("ab")) for text, _ in sentences(120)]
    task = {"train": str(write_csv(tmp_path / "rows.csv", ["text", "kind"], rows)), "input": "{text}"}
    sections = {"folds": {"k": 2, "repeats": 2}, "train": {"steps": 2}}
    results = train_task(tiny_bert, task | {"target": "{kind}"}, tmp_path / "run", **sections)
    (tfidf,) = rows_of(results, "baselines", "folds", name="tfidf")
    assert tfidf["examples"] == 120 and tfidf["value"] < 65  # It would learn its own rows by heart.
    assert sum(row["count"] for row in results["classes"]) == 120 and results["calibration"]["fitted_on"] == "folds"
