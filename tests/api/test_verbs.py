"""`evaluate`, `load` and `export`."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import spanloom
from spanloom.batching.ragged import ragged_batch
from spanloom.errors import InputError
from spanloom.exporters.model_card import model_card
from spanloom.readers.files import TextFile
from spanloom.runs.provenance import Provenance
from spanloom.tasks.examples import Example
from tests.conftest import RECIPE
from tests.helpers import (
    TINY,
    json_lines,
    load_spanloom,
    load_transformers,
    padded,
    sentences,
    snapshot,
    text_logits,
    write_csv,
)


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("trained")
    write_csv(folder / "rows.csv", ["text", "kind"], sentences(100))
    (folder / "recipe.yaml").write_text(RECIPE.format(model=tiny_model))
    spanloom.run(folder / "recipe.yaml", ["train.steps=150", "checkpoints.every=50"], out=folder / "run")
    return folder / "run"


def scored(results):
    return [(s["task"], s["split"], s["step"], s["value"], s["low"], s["examples"]) for s in results["scores"]]


def saved_test(run):
    return json_lines(next(run.glob("eval/test/kinds-0*.jsonl")))


def test_eval_repeats_the_run_s_scores_from_every_form_of_its_model_and_changes_nothing(run, tmp_path):
    before, results = snapshot(run), json.loads((run / "results.json").read_text())
    validation, test = scored(results)
    assert scored(spanloom.evaluate(run, "kinds")) == [validation]
    for model in (run, run / "model", run / "checkpoints" / str(results["best_step"])):
        assert scored(spanloom.evaluate(model, split="test")) == [test]
    elsewhere = shutil.copytree(run / "model", tmp_path / "copy")
    assert scored(spanloom.evaluate(elsewhere, "kinds", recipe=run.parent / "recipe.yaml")) == [validation]
    with pytest.raises(InputError, match="never changes"):
        spanloom.evaluate(run, out=run)
    assert snapshot(run) == before


def test_eval_of_all_checkpoints_on_a_sample(run, tmp_path):
    results = spanloom.evaluate(run, "kinds", checkpoint="all", limit=6, beams=2, out=tmp_path / "out")
    assert [(score["step"], score["examples"]) for score in results["scores"]] == [(50, 6), (100, 6), (150, 6)]
    assert results == json.loads((tmp_path / "out/results.json").read_text())
    samples = [[line["input"] for line in json_lines(path)] for path in tmp_path.glob("out/eval/*/kinds-0*.jsonl")]
    assert samples == [samples[0]] * 3
    assert spanloom.evaluate(run, checkpoint=50)["best_step"] == 50


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tasks": "kind"}, "Did you mean 'kinds'"),
        ({"split": "dev"}, "no split 'dev'"),
        ({"checkpoint": 7}, "Choose from: best, last, 50, 100, 150"),
        ({"limit": 0}, "--limit"),
        ({"beams": 0}, "--beams"),
        ({"split": "test", "overrides": ["tasks.kinds.test=null"]}, "no test split"),
    ],
)
def test_eval_explains_bad_arguments(run, keys, message):
    with pytest.raises(InputError, match=message):
        spanloom.evaluate(run, **keys)


def test_predict_applies_the_template_and_agrees_with_the_test(run):
    lines, predictor = saved_test(run), spanloom.load(run)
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


def test_an_export_of_a_released_model_has_the_same_ids_and_logits_in_transformers(released, tmp_path):
    folder = spanloom.export(released, out=tmp_path / "export")
    texts, source = ["cola sentence: Ünder 5 € <extra_id_0>, then", "acceptable"], spanloom.load(released)._source
    ids = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    assert ids == [[*encoding.ids, 1] for encoding in source.tokenizer.encode(texts)]
    examples, model = [Example(*(torch.tensor(own).numpy() for own in ids))], load_spanloom(released)
    expected = text_logits(model, ragged_batch(examples))
    torch.testing.assert_close(load_transformers(folder)(**padded(examples)).logits[0], expected, atol=2e-4, rtol=1e-5)
    assert expected.shape[1] == 32128


def test_an_export_generates_the_run_s_predictions_and_its_card_runs(run, tmp_path, monkeypatch, capsys):
    folder, lines = spanloom.export(run, out=tmp_path / "export", shard_gb=5e-5), saved_test(run)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), load_transformers(folder)
    batch = tokenizer([line["input"]["inputs_pretokenized"] for line in lines], padding=True, return_tensors="pt")
    assert tokenizer.batch_decode(model.generate(**batch), skip_special_tokens=True) == [x["output"] for x in lines]
    assert tokenizer.convert_tokens_to_ids("<extra_id_0>") in model.generation_config.suppress_tokens
    assert Provenance.read(folder).tasks["kinds"].labels == ["animal", "fruit", "tool"]

    for card in ((own / "README.md").read_text() for own in (folder, run / "model")):
        assert "Data of kinds: train rows.csv" in card and "batch_size: " in card and str(run.parent) not in card
    monkeypatch.chdir(folder)
    exec(re.search("```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], {})
    assert capsys.readouterr().out.strip() in ("animal", "fruit", "tool")
    with pytest.raises(InputError, match="already holds"):
        spanloom.export(run, out=folder)


def test_export_into_the_current_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spanloom.export(run, out=".")
    assert sorted(path.name for path in Path().iterdir()) == sorted(path.name for path in (run / "model").iterdir())


def test_export_takes_any_checkpoint_but_no_damaged_one(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    folder = spanloom.export(copy, out=tmp_path / "early", checkpoint="50")
    assert torch.equal(load_spanloom(folder).embedding.weight, load_spanloom(copy / "checkpoints/50").embedding.weight)
    (copy / "checkpoints/100/config.json").write_text((copy / "checkpoints/100/config.json").read_text() + " ")
    with pytest.raises(InputError, match="is damaged"):
        spanloom.export(copy, out=tmp_path / "other", checkpoint=100)


def test_users_text_stays_text_in_the_card():
    task = {"prompt": {"input": "<script>\n```\n{x}"}, "labels": ["[a](b)", "c|d"], "fills_gaps": False}
    card = "\n".join(model_card(Provenance(tasks={"t": task}), [], TINY, "", {"tasks": {"t": task}}))
    prose, code, _ = card.split("\n```")
    assert r"\<script\>" in prose and r"\[a\](b), c\|d" in prose
    assert repr("<script>\n```\n<x>") in code
