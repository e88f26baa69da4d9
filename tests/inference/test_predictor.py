"""Tests of `load` and of the `Predictor` that it returns."""

import re

import pytest

import spanloom
from spanloom.errors import InputError
from spanloom.readers.files import TextFile
from tests.helpers import json_lines, write_csv
from tests.sample_runs import LABELS, ROWS, conll_text, saved_test_predictions, train_kinds, train_task, write_tasks


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    return train_kinds(tmp_path_factory.mktemp("trained"), tiny_model)


def test_predict_applies_the_template_and_matches_the_saved_test_predictions(run):
    lines = saved_test_predictions(run)
    predictor = spanloom.load(run)
    expected = [line["output"] for line in lines]
    assert len(set(expected)) == 3
    assert predictor.predict(line["input"]["text"] for line in lines) == expected
    assert predictor.predict([{"Text": line["input"]["text"], "id": 1} for line in lines]) == expected
    assert predictor.predict([line["input"]["inputs_pretokenized"] for line in lines], raw=True) == expected
    assert predictor.predict(lines[0]["input"]["text"]) == expected[0]
    assert predictor.predict([]) == []


def test_predict_gives_a_line_for_each_line_and_a_column_for_a_table(run, tmp_path):
    predictor = spanloom.load(run / "model")
    first, second = predictor.predict(["old fox", "big pear"])
    (tmp_path / "lines.txt").write_bytes("old fox\r\n\r\nbig pear".encode("utf-16"))
    assert list(predictor.predict_file(TextFile(tmp_path / "lines.txt"))[1]) == [first, "", second]
    table = write_csv(tmp_path / "rows.csv", ["id", "text"], [("007", "old fox"), ("a,b", "big pear")])
    expected = ["id,text,prediction", f"007,old fox,{first}", f'"a,b",big pear,{second}']
    assert list(predictor.predict_file(TextFile(table))[1]) == expected
    with pytest.raises(InputError, match=r"no column 'text'.* template is 'kind: \{text\}'"):
        predictor.predict_file(TextFile(write_csv(table, ["id", "body"], [("1", "x")])))


def test_predict_needs_every_field_of_the_template(recipe, tmp_path):
    spanloom.run(recipe, ["tasks.kinds.input={kind} {text}"], out=tmp_path / "run")
    with pytest.raises(InputError, match="has the fields kind, text"):
        spanloom.load(tmp_path / "run").predict(["one line"])


def test_a_hub_model_translates_and_fills_gaps():
    predictor = spanloom.load("google-t5/t5-small")
    translated, filled = predictor.predict(
        ["translate English to German: Thank you.", "The <extra_id_0> barks."], max_tokens=8
    )
    assert "Dank" in translated and filled.startswith("<extra_id_0>")


@pytest.mark.slow
def test_likelihood_gives_probabilities_in_eval_and_predict(recipe, tmp_path):
    run = tmp_path / "run"
    results = spanloom.run(recipe, [LABELS, "tasks.kinds.scoring=likelihood", "train.steps=60"], out=run)
    lines = json_lines(next(run.glob("eval/test/kinds-0*.jsonl")))
    predictor = spanloom.load(run / "model")
    texts = [line["input"]["text"] for line in lines]
    assert results["scores"][-1]["settings"]["scoring"] == "likelihood"
    assert predictor.predict(texts) == [line["prediction"] for line in lines]
    for line, probabilities in zip(lines, predictor.probabilities(texts), strict=True):
        assert probabilities == pytest.approx(line["probabilities"], abs=1e-5) and sum(
            probabilities.values()
        ) == pytest.approx(1)

    header, row = predictor.predict_file(TextFile(write_csv(tmp_path / "new.csv", ["text"], [texts[:1]])))[1]
    assert header == "text,prediction,probability:animal,probability:fruit,probability:tool"
    assert list(map(float, row.split(",")[2:])) == pytest.approx(list(lines[0]["probabilities"].values()), abs=1e-5)
    plain = TextFile(tmp_path / "x.txt", content=b"old fox\n\n")
    assert [len(line.split("\t")) for line in predictor.predict_file(plain)[1]] == [1, 1]
    assert [len(line.split("\t")) for line in predictor.predict_file(plain, labels=["fox", "pear"])[1]] == [3, 1]

    generated = spanloom.evaluate(run, overrides=["tasks.kinds.scoring=generate"], likelihood=True, split="test")
    assert generated["scores"] == results["scores"][-1:]
    with pytest.raises(InputError, match="List them as `labels`"):
        spanloom.run(recipe, ["tasks.kinds.scoring=likelihood"], out=tmp_path / "other")


def test_every_word_gets_a_tag_however_long_the_sentence(tiny_bert, tmp_path):
    tasks = write_tasks(tmp_path)
    train_task(tiny_bert, tasks["tags"] | {"input_length": 8}, tmp_path / "run", train={"steps": 2})
    model = spanloom.load(tmp_path / "run")
    assert len(model.predict({"words": ["apple", "\u200f", "10 000", "e" * 40, *["fox"] * 50]}).split()) == 54
    (tmp_path / "new.conll").write_text("# id = 1\nthe\nfox\n\n#\n")
    lines = list(model.predict_file(TextFile(tmp_path / "new.conll"))[1])
    assert [re.sub(r" (O|B-\w+)$", " TAG", line) for line in lines] == [
        "# id = 1",
        "the TAG",
        "fox TAG",
        "",
        "# TAG",
        "",
    ]
    forms = {"a.txt": "{word} X {tag}", "a.tsv": "{word}\t{tag}", "a": "{word}"}
    for name, line_format in forms.items():
        text = conll_text(ROWS[:3], line_format)
        lines = model.predict_file(TextFile(tmp_path / name, content=text.encode()))[1]
        assert [re.sub(r"\s\S+$", "", line) for line in lines] == text.splitlines()
    lines = model.predict_file(TextFile(tmp_path / "a.txt", content=b"the fox\na saw\n"))[1]
    assert [len(line.split()) for line in lines] == [2, 2]
