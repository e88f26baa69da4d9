"""A target means the same in every file of a task, however each spells it. Each hint in an error is followed."""

import re
import zipfile

import pytest

import spanloom
from spanloom.errors import InputError
from spanloom.planning.column_checks import check_columns
from spanloom.recipe.loading import load_recipe
from spanloom.tasks.loading import PriorReading, load_splits
from tests.helpers import stop_at
from tests.tables import delimited, json_lines, save, texts, workbook

TEXTS = texts()


@pytest.fixture
def load(tmp_path):
    """Return a function that writes each split's targets to a file, and returns the targets that the task reads."""

    def load(targets, overrides=(), known=(), **keys):
        files = {
            split: str(save(tmp_path, f"{split}.csv", delimited(["text", "y"], zip(TEXTS, values, strict=False))))
            for split, values in targets.items()
        }
        task = load_recipe({"tasks": {"t": files | {"input": "{text}", "target": "{y}"} | keys}}, overrides)[0].tasks[
            "t"
        ]
        splits = load_splits("t", task, prior=PriorReading(known))
        return {name: [record.target for record in split] for name, split in splits.items()}

    return load


def hinted_overrides(error):
    return re.findall(r"tasks\.t\.[\w.]+=\w+", str(error.value))


@pytest.mark.parametrize("predicts", ["label", None])
@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        (["good", "good", "Good", "bad"], ["GOOD", "Bad"], ["good", "bad"]),
        (["0", "1"], ["1.0", "0,0"], ["1", "0"]),
        (["0.5", "7"], ["0,50", "007"], ["0.5", "7"]),
        (["not_sure", "it’s ok"], ["Not sure", "it's  ok"], ["not_sure", "it’s ok"]),
    ],
    ids=range(4),
)
def test_every_split_gets_the_spelling_of_the_training_file(load, log_text, predicts, train, test, expected):
    if predicts is None and train[0] == "0.5":
        predicts = "label"
    targets = load({"train": train * 5, "test": test}, predicts=predicts)
    assert targets["test"] == expected and set(targets["train"]) == set(expected)
    assert "a label has several spellings" in log_text()
    assert load({"test": test}, labels=expected)["test"] == expected
    assert load({"test": test}, known=expected, predicts=predicts)["test"] == expected


def test_labels_stay_apart_if_they_are_listed_known_or_different_codes(load):
    assert set(load({"train": ["US", "us"] * 5}, labels=["US", "us"], predicts="label")["train"]) == {"US", "us"}
    assert set(load({"train": ["US", "us"] * 5}, known=["US", "us"], predicts="label")["train"]) == {"US", "us"}
    assert set(load({"train": ["1.1", "1.10"] * 5}, predicts="label")["train"]) == {"1.1", "1.10"}
    free_text = [*TEXTS[:20], TEXTS[0].upper()]
    assert load({"train": free_text})["train"] == free_text


def test_labels_are_split_at_spaces_only_if_they_combine(load):
    cells = ["a", "b", "c", "a b", "c b"]
    assert load({"train": cells, "test": ["c a"]}, predicts="labels")["test"] == ["a, c"]
    assert load({"train": cells}, predicts="labels", known=cells)["train"] == cells
    cells = ["credit card", "credit report", "loan", "loan, credit card"]
    assert load({"train": cells}, predicts="labels")["train"] == [*cells[:3], "credit card, loan"]


def test_each_file_has_its_own_decimal_mark(load):
    targets = load({"train": ["0,5", "1,234", "2.000,5"], "test": ["0.5", "1,234", "45%"]}, predicts="number")
    assert targets == {"train": ["0.5", "1.234", "2000.5"], "test": ["0.5", "1234", "0.45"]}


def test_a_number_that_reads_both_ways_is_an_error_with_both_settings(load, log_text):
    with pytest.raises(InputError, match=r"'1,234' is 1234 .* and 1\.234 ") as error:
        load({"train": ["1,234", "7"]}, metrics=["rmse"])
    results = [load({"train": ["1,234", "7"]}, [hint], metrics=["rmse"])["train"] for hint in hinted_overrides(error)]
    assert results == [["1234", "7"], ["1.234", "7"]]
    assert load({"train": ["61.000", "950"]}, predicts="number")["train"][0] == "61.000"
    assert "It is read with the point" in log_text()
    assert load({"train": ["61.000", "950"]}, predicts="number", format={"decimal": "comma"})["train"][0] == "61000"


def test_both_hints_for_an_empty_target_work(load):
    with pytest.raises(InputError, match=r"line 3: the target's column 'y' is empty") as error:
        load({"train": ["a", ""]})
    assert [load({"train": ["a", ""]}, [hint])["train"] for hint in hinted_overrides(error)] == [
        ["a"],
        ["a", "unanswerable"],
    ]
    assert load({"train": ["1", "NaN", "n/a", "2"]}, predicts="number", skip_unlabelled=True)["train"] == ["1", "2"]


def test_the_end_token_is_cut_from_a_template_and_never_from_a_cell(load):
    assert load({"train": ["was <s>10</s>", "x"]}, target="{y} </s>")["train"] == ["was <s>10</s>", "x"]
    assert load({"train": ["good </s>", "x"]}, format={"strip_end_token": True})["train"] == ["good", "x"]


def test_a_run_that_learned_two_spellings_as_two_classes_resumes_with_them(tiny_bert, tmp_path, monkeypatch):
    path = save(tmp_path, "rows.csv", delimited(["text", "y"], zip(TEXTS, ["a", "A", "b"] * 20, strict=True)))
    task = {"train": str(path), "validation": 0.2, "input": "{text}", "target": "{y}"}
    recipe = {"model": tiny_bert, "tasks": {"t": task}, "train": {"steps": 2}, "checkpoints": {"every": 1}}
    with monkeypatch.context() as patch, pytest.raises(spanloom.Stopped):  # Version 0.1.0 merged no spellings.
        patch.setattr("spanloom.tasks.target_spelling.find_respellings", lambda files, known: [{} for _ in files])
        stop_at(patch, 1)
        spanloom.run(recipe, out=tmp_path / "run")
    (score,) = spanloom.run(recipe, out=tmp_path / "run")["scores"]
    assert set(spanloom.load(tmp_path / "run").probabilities("the fox")) == {"A", "a", "b"}
    assert spanloom.evaluate(tmp_path / "run", "t")["scores"][0]["value"] == score["value"]


@pytest.mark.parametrize(
    ("cells", "target", "expected"),
    [
        ([["a"], ["b"], ["a", "b"], ["c", "a"], ["c"]], "{y.0}", "labels"),
        (["a", "b", "a b", "c a", "c"], "{y}", "labels"),
        ([f"{n / 7:.2f}" for n in range(12)], "{y}", "number"),
    ],
    ids=range(3),
)
def test_the_checks_name_a_column_that_is_read_as_another_kind(tmp_path, log_text, cells, target, expected):
    path = save(tmp_path, "a.jsonl", json_lines(["text", "y"], zip(TEXTS, cells * 12, strict=False)))

    def check(**keys):
        task = {"train": str(path), "input": "{text}", "target": target, "predicts": "label"} | keys
        settings = load_recipe({"tasks": {"t": task}})[0].tasks["t"]
        check_columns("t", settings, load_splits("t", settings)["train"])

    check()
    predicts, template = re.search(r'set `predicts: (\w+)` and `target: "(.*?)"`', log_text()).groups()
    check(predicts=predicts, target=template)
    assert predicts == expected and log_text().count("the target's column") == 1


def with_saved_values(path, cell):
    """Replace the empty result of each formula in a workbook by the XML `cell`."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, re.sub(rb"(<c r=\"\w+\")><f>(.*?)</f><v ?(/>|></v>)", cell, content))


def test_a_formula_without_a_saved_value_is_an_error_that_names_its_cell(tmp_path):
    path = tmp_path / "a.xlsx"

    def load(target, saved=None):
        save(tmp_path, path.name, workbook([("text", "y", "z"), ("a", "p", "q"), ("b", "q", "=B2")]))
        if saved:
            with_saved_values(path, saved)
        task = {"train": str(path), "input": "{text}", "target": target, "labels": ["p", "q", "0"]}
        return [
            record.target for record in load_splits("t", load_recipe({"tasks": {"t": task}})[0].tasks["t"])["train"]
        ]

    assert load("{y}") == ["p", "q"]
    assert load("{z}", rb'\1 t="str"><f>\2</f><v>p</v>') == ["q", "p"]
    assert load("{z}", rb'\1 t="str"><f>\2</f><v></v>') == ["q"]
    for saved in (None, rb"\1><f>\2</f><v>0</v>"):  # The second is XlsxWriter's placeholder.
        with pytest.raises(InputError, match="cell C3 of the sheet 'Sheet' has a formula with no saved value"):
            load("{z}", saved)
