import json

import openpyxl
import pytest

import spanloom
from spanloom.errors import InputError
from spanloom.readers.rows import TableFormat
from spanloom.recipe.loading import load_recipe, shipped_recipes
from spanloom.recipe.starter import starter_recipe
from spanloom.tasks.loading import load_splits
from tests.helpers import sentences, write_csv, write_files

ROWS = sentences(60)


def init(path, target=None):
    """Write a starter recipe for the file, check that its data loads, and return the recipe's path and task."""
    recipe = path.parent / "recipes" / "first.yaml"
    recipe.parent.mkdir(exist_ok=True)
    recipe.write_text(starter_recipe(str(path), recipe.parent, target, TableFormat()))
    ((name, task),) = load_recipe(recipe)[0].tasks.items()
    assert len(load_splits(name, task)["train"]) > 40
    return recipe, task


def test_a_starter_recipe_runs_as_it_is(tmp_path, tiny_model):
    rows = [(n, "2020-01-01", kind, text, "en") for n, (text, kind) in enumerate(ROWS)]
    recipe, task = init(write_csv(tmp_path / "My rows.csv", ["ID", "date", "kind", "Full Text", "lang"], rows))
    assert (task.input, task.target, task.labels) == ("my rows: {Full Text}", "{kind}", ["animal", "fruit", "tool"])
    results = spanloom.run(recipe, {"model": tiny_model, "train.steps": 2}, out=tmp_path / "run")
    assert {score["metric"] for score in results["scores"]} == {"accuracy", "f1_macro"}


def test_the_target_decides_the_metrics_and_the_script_decides_the_model(tmp_path):
    rows = [
        {"a": text, "b": text[::-1], "score": n / 7, "summary": f"{text} " * 3 + str(n)}
        for n, (text, _) in enumerate(ROWS)
    ]
    write_files(tmp_path, {"rows.jsonl": rows})
    assert init(tmp_path / "rows.jsonl")[1].metrics[0] == "rougeLsum"
    task = init(tmp_path / "rows.jsonl", "Score")[1]
    assert (task.metrics[0], task.input) == ("pearson_corrcoef", "a: {a} b: {b} summary: {summary}")
    recipe, _ = init(
        write_csv(tmp_path / "ar.csv", ["نص", "فئة"], [(f"ذهب الولد {n}", "نعم لا"[n % 2]) for n in range(60)])
    )
    assert "model: google/mt5-small" in recipe.read_text()
    with pytest.raises(InputError, match="Did you mean 'score'"):
        init(tmp_path / "rows.jsonl", "scor")


def test_the_squad_layout_gives_a_question_answering_task(tmp_path):
    paragraphs = [
        {
            "context": f"{text} {n}",
            "qas": [{"id": f"q{n}", "question": f"what is {n}", "answers": [{"text": f"n{n}", "answer_start": 0}]}],
        }
        for n, (text, _) in enumerate(ROWS)
    ]
    write_files(tmp_path, {"qa.json": json.dumps({"data": [{"title": "T", "paragraphs": paragraphs}]})})
    task = init(tmp_path / "qa.json")[1]
    assert (task.input, task.target, task.metrics[0]) == (
        "context: {context} question: {question}",
        "{answers.text.0}",
        "qa_f1",
    )


def test_yaml_syntax_in_the_data_is_escaped(tmp_path):
    labels = ["null", 'a: "b"\nmodel: x', "#1\x85\u2028z", "007"]
    rows = [(text, labels[n % 4]) for n, (text, _) in enumerate(ROWS)]
    _, task = init(write_csv(tmp_path / "#a: [b].csv", ["x\nseed: 5 #", "label: \\"], rows))
    assert (task.labels, task.target) == (sorted(labels), "{label: \\}")


@pytest.mark.parametrize(
    "name",
    [name for name in shipped_recipes() if name.startswith("circa-") and name not in ("circa-small", "circa-grid")],
)
def test_the_circa_recipes_have_the_published_settings(name):
    recipe = load_recipe(name, ["vars.kind=unmatched", "seed=948"])[0]
    (train,) = recipe.train
    assert (recipe.model.source, train.steps, train.batch_tokens) == ("google-t5/t5-large", 20_000, 65_536)
    assert (train.optimizer.name, train.optimizer.scale_parameter, train.learning_rate[0].peak) == (
        "adafactor",
        True,
        1e-3,
    )
    scored = recipe.tasks[(recipe.evaluate.task or [train.task])[0]]
    assert (scored.dataset, scored.split_seed) == ("circa/unmatched", 948)


def test_spellings_of_a_label_are_merged_and_a_header_is_required(tmp_path):
    rows = [(text, ["Yes", "No", "Yes", "No", "NO", "yes", "-1"][n % 7]) for n, (text, _) in enumerate(sentences(70))]
    assert init(write_csv(tmp_path / "rows.csv", ["text", "label"], rows))[1].labels == ["No", "Yes"]
    with pytest.raises(InputError, match="seems to have no header"):
        init(write_csv(tmp_path / "rows.csv", rows[0], rows[1:]))


@pytest.mark.parametrize("sheet", ["", "#Rows"])
def test_a_workbook_with_a_cover_note_and_stray_spaces_in_its_labels(tmp_path, sheet):
    book = openpyxl.Workbook()
    book.active.append(["Exported on Monday"])
    rows = book.create_sheet("Rows")
    for n, (text, kind) in enumerate([("text", "kind"), *ROWS]):
        rows.append([text, f"an{'  ' if n % 7 == 0 else ' '}{kind}" if n else kind])
    book.save(tmp_path / "book.xlsx")
    assert init(tmp_path / f"book.xlsx{sheet}")[1].labels == ["an animal", "an fruit", "an tool"]


@pytest.mark.parametrize(
    ("values", "warning"), [(["yes", "no", "#N/A"], "error cells"), (["1,37", "2"], "decimal point")]
)
def test_spreadsheet_errors_and_decimal_commas_in_targets_warn(tmp_path, log_text, values, warning):
    rows = [(text, values[n % len(values)]) for n, (text, _) in enumerate(ROWS)]
    init(write_csv(tmp_path / "rows.csv", ["text", "label"], rows))
    assert warning in log_text()
