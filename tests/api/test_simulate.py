"""`simulate`: the score of a table of guesses, and the way from a run to that table."""

import json
import random

import numpy as np
import pytest

import spanloom
from spanloom.errors import InputError, Stopped
from spanloom.recipe.loading import load_recipe
from spanloom.simulation.simulator import simulator_recipe, simulator_rows
from tests.helpers import WORDS, json_lines, sentences, stop_at, write_csv
from tests.sample_runs import train_task

COLUMNS = ["prediction", "xe", "x", "e"]


def score_table(path, rows, header=COLUMNS):
    return spanloom.simulate(from_file=write_csv(path, header, rows))["scores"][0]


@pytest.mark.parametrize(
    ("split", "las", "groups", "interval"),
    [("dev", 18.517530, (5621, 351), (15.5, 21.5)), ("test", 17.069621, (5738, 587), (15.1, 19.0))],
)
def test_the_circa_studys_guesses_give_its_figures(split, las, groups, interval, public_data):
    (score,) = spanloom.simulate(from_file=public_data / f"circa-las/{split}.csv")["scores"]
    assert score["value"] == pytest.approx(las, abs=1e-6)
    assert (score["leaking"], score["not_leaking"]) == groups
    assert (score["low"], score["high"]) == pytest.approx(interval, abs=0.2)
    if split == "test":
        assert [round(label["value"], 2) for label in score["labels"][:3]] == [33.66, 21.31, 8.23]


def test_the_score_and_its_interval_are_those_of_a_plain_bootstrap_over_rows(tmp_path):
    generator = np.random.default_rng(1)
    rows = generator.integers(2, size=(300, 4))

    def las(rows):
        gains = (rows[:, 1] == rows[:, 0]).astype(int) - (rows[:, 2] == rows[:, 0])
        leaks = rows[:, 3] == rows[:, 0]
        return 50 * (gains[leaks].mean() + gains[~leaks].mean())

    score = score_table(tmp_path / "rows.csv", rows.tolist())
    bounds = np.quantile([las(generator.choice(rows, len(rows))) for _ in range(3000)], [0.025, 0.975])
    assert score["value"] == pytest.approx(las(rows))
    assert [score["low"], score["high"]] == pytest.approx(bounds, abs=0.7)
    assert [label["value"] for label in score["labels"]] == pytest.approx([las(rows[rows[:, 0] == i]) for i in (0, 1)])
    assert score == score_table(tmp_path / "rows.csv", rows.tolist())


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        (COLUMNS, ["aaba", "bbbb"], "undefined.*There are 2 and 0"),
        (COLUMNS, [["a", "a", "", "a"]], "line 2: x is empty"),
        (COLUMNS[:3], ["aaa"], "column.*'e'"),
    ],
)
def test_a_table_that_has_no_score_is_refused(header, rows, message, tmp_path):
    with pytest.raises(InputError, match=message):
        score_table(tmp_path / "rows.csv", list(map(list, rows)), header)


def test_outputs_that_are_no_label_are_left_out_and_none_explained_is_an_error():
    def line(prediction, *explanations):
        return {"input": {"inputs_pretokenized": "a"}, "target": "yes"} | locals() | {"explanations": explanations}

    rows = simulator_rows([line("maybe", "b"), line("yes", "c", "d"), line("no")], ["yes", "no"], "test", False)
    assert [(row["number"], row["explanation"]) for row in rows] == [(1, "c d"), (2, "")]
    with pytest.raises(InputError, match="None of the model's 2 outputs"):
        simulator_rows([line("maybe", "b"), line("no")], ["yes", "no"], "test", False)


@pytest.fixture(scope="module")
def explaining_run(tmp_path_factory, tiny_model):
    """A model that explains a kind by a word that fits it. "old" is said of two kinds, and so does not always leak.

    Animals are the commonest, so that a simulator that can't tell guesses them, whatever the rounding.
    """
    folder = tmp_path_factory.mktemp("explaining")
    reasons = dict(zip(WORDS, ["old", "old", "new"], strict=True))
    rows = []
    for kind, count in {"animal": 300, "fruit": 150, "tool": 150}.items():
        rows += [(text, kind, reasons[kind]) for text, other in sentences(1200) if other == kind][:count]
    random.Random(0).shuffle(rows)
    task = {"train": str(write_csv(folder / "rows.csv", ["text", "kind", "why"], rows)), "validation": 0.1, "test": 0.3}
    task |= {
        "input": "{text}",
        "target": "{kind}",
        "explanation": "{why}",
        "labels": list(WORDS),
        "allow_unknown": True,
    }
    train = {"steps": 300, "batch_size": 16, "optimizer": "adamw", "learning_rate": 5e-3}
    train_task(tiny_model, task, folder / "run", train=train, checkpoints={"every": 300})
    return folder / "run"


@pytest.mark.slow
def test_explanations_that_help_score_above_the_shuffled_control(explaining_run, tiny_bert, tmp_path, monkeypatch):
    # The simulator sees too little of the input to do without the explanation.
    overrides = {"model": tiny_bert, "train.steps": 60, "train.learning_rate": 3e-3, "evaluate.every": 60}
    overrides |= {"tasks.x.input": "a {number}", "tasks.xe.input": ["a {number}", "{explanation}"]}
    overrides |= {f"tasks.{view}.allow_unknown": True for view in ("xe", "x", "e")}
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 5)
        spanloom.simulate(explaining_run, overrides, out=tmp_path / "las")
    results = spanloom.simulate(explaining_run, overrides, out=tmp_path / "las")
    assert results == json.loads((tmp_path / "las/results.json").read_text())
    validation, test = results["scores"]
    assert (validation["split"], test["split"], test["metric"]) == ("validation", "test", "las")
    assert test["examples"] == len(json_lines(tmp_path / "las/rows-test.jsonl")) > 150
    assert spanloom.simulate(from_file=tmp_path / "las/guesses-test.jsonl")["scores"][0]["value"] == test["value"]

    control = spanloom.simulate(explaining_run, overrides, out=tmp_path / "control", shuffle=True)["scores"][1]
    assert test["low"] > 10 and abs(control["value"]) < 5
    assert 0 < test["seconds"] < results["wall_seconds"]


def test_named_test_sets_stay_apart_in_the_simulators_recipe(tmp_path):
    files = {split: tmp_path / f"{split}.jsonl" for split in ("train", "validation", "test-a-b")}
    recipe, _ = load_recipe(simulator_recipe(files, 100, []))
    assert recipe.tasks["xe"].available_splits == list(files)
    assert recipe.model.source == "google-t5/t5-small"


@pytest.mark.slow
def test_a_run_without_explanations_and_mixed_up_options_are_refused(explaining_run, recipe, tmp_path):
    spanloom.run(recipe, ["train.steps=1"], out=tmp_path / "plain")
    (tmp_path / "used/notes.txt").parent.mkdir()
    (tmp_path / "used/notes.txt").write_text("mine")
    for arguments, message in [
        ({"run": tmp_path / "plain", "out": tmp_path / "out"}, "This run has none"),
        ({"run": explaining_run}, "--out DIR"),
        ({"run": tmp_path, "out": tmp_path / "out"}, "not the folder of a run"),
        ({"run": explaining_run, "out": tmp_path / "used"}, "already holds other files"),
        ({"run": explaining_run, "from_file": "rows.csv"}, "takes no run"),
    ]:
        with pytest.raises(InputError, match=message):
            spanloom.simulate(**arguments)
    assert not (tmp_path / "out").exists()
