"""The check of an export: what it runs on, what it reports, and what it refuses. CTranslate2 is the quick runtime."""

import shutil
import sys

import pytest
import torch
from typer.testing import CliRunner

import spanloom
from spanloom import InputError, SpanloomError
from spanloom.cli.app import app
from spanloom.exporters.ctranslate2 import runtime
from spanloom.models.bert import ctranslate2 as bert_spec
from spanloom.models.t5 import ctranslate2 as t5_spec
from spanloom.runs.provenance import Provenance
from tests.conftest import RECIPE
from tests.exporters.runtime_models import read_check, run_card, write_encoder, write_seq2seq
from tests.helpers import TINY_1_1, load_spanloom, prose, save_model, sentences, write_csv, write_files


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("trained")
    write_csv(folder / "rows.csv", ["text", "kind"], sentences(100))
    (folder / "recipe.yaml").write_text(RECIPE.format(model=tiny_model))
    spanloom.run(folder / "recipe.yaml", ["train.steps=40", "checkpoints.every=40"], out=folder / "run")
    return folder / "run"


def export(model, tmp_path, **options):
    return spanloom.export(model, out=tmp_path / "out", format="ctranslate2", **options)


def change_spec(monkeypatch, module, change):
    """Make the exporter write a model that `change` has altered."""
    make_spec = module.spec

    def changed_spec(model):
        spec = make_spec(model)
        change(spec)
        return spec

    monkeypatch.setattr(module, "spec", changed_spec)


def test_the_command_prints_the_agreement_and_the_change_in_score(run, tmp_path):
    out = tmp_path / "out"
    result = CliRunner().invoke(app, ["export", str(run), "--format", "ctranslate2", "--out", str(out)])
    header, row, summary, _, folder = result.stdout.splitlines()
    score = spanloom.evaluate(run)["scores"][0]
    value = f"{score['value']:.2f}"
    assert score["value"] > 0
    assert header.split() == ["task", "data", "rows", "agreement", "metric", "original", "exported", "change"]
    assert row.split() == ["kinds", "validation", "15", "100.0%", score["metric"], value, value, "+0.00"]
    assert folder == str(out)
    card = (out / "README.md").read_text()
    assert summary in card and "| kinds | validation | 15 | 100.0% |" in card
    assert "'kind: ' + row['text']" in card and "library_name: ctranslate2" in card


def test_int8_that_loses_its_score_is_written_with_a_warning(run, tmp_path, monkeypatch, log_text):
    change_spec(monkeypatch, t5_spec, lambda spec: spec.decoder.layer_norm.gamma.neg_())
    (task,) = read_check(export(run, tmp_path, precision="int8", check_rows=10))["tasks"]
    (score,) = task["scores"]
    assert (task["rows"], task["agreement"], score["exported"]) == (10, 0, 0)
    assert score["change"] == -score["original"] < 0
    assert "In int8, only 0% of the predictions stay the same." in log_text()


def test_a_wrong_scale_is_an_error_although_greedy_outputs_are_the_same(tokenizer, tmp_path, monkeypatch):
    model = write_seq2seq(tmp_path / "model", TINY_1_1, tokenizer)
    change_spec(monkeypatch, t5_spec, lambda spec: setattr(spec.decoder, "scale_outputs", 0.9))
    with pytest.raises(SpanloomError, match=r"In ctranslate2, the export disagrees .* Nothing was written"):
        export(model, tmp_path)
    assert list(tmp_path.iterdir()) == [model]


def test_a_search_that_takes_worse_tokens_is_an_error(run, tmp_path, monkeypatch):
    generate = runtime.Translator.generate

    def generate_without_ending(self, inputs, limit, banned):
        return generate(self, inputs, limit, [*banned, 1])

    monkeypatch.setattr(runtime.Translator, "generate", generate_without_ending)
    with pytest.raises(SpanloomError, match="disagrees"):
        export(run, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("shift", "precision", "error"), [(0.05, "fp32", "disagrees"), (torch.nan, "int8", "finite")])
def test_a_wrong_encoder_leaves_an_existing_folder_empty(shift, precision, error, tmp_path, monkeypatch):
    model = write_encoder(tmp_path / "model", "bert", "tags")
    change_spec(monkeypatch, bert_spec, lambda spec: spec.encoder.layer[-1].ffn.layer_norm.beta.add_(shift))
    (tmp_path / "out").mkdir()
    with pytest.raises(SpanloomError, match=error):
        export(model, tmp_path, precision=precision)
    assert not list((tmp_path / "out").iterdir())


def test_ties_between_classes_are_no_error(tmp_path, monkeypatch):
    model = load_spanloom(write_encoder(tmp_path / "model", "bert", "label"))
    output = model.head("classifier").output
    output.weight.data[:] = output.weight.data[0].clone()
    save_model(model, tmp_path / "model")
    run_encoder = runtime.Encoder.run
    rounding = torch.tensor([0, 0, 1e-5]).numpy()
    monkeypatch.setattr(runtime.Encoder, "run", lambda self, *arrays: run_encoder(self, *arrays) + rounding)
    folder = export(tmp_path / "model", tmp_path)
    assert read_check(folder)["tasks"][0]["agreement"] < 0.9
    assert "the predictions that differ were ties" in (folder / "README.md").read_text()


def test_ties_between_tokens_are_no_error_although_the_outputs_part_ways(tokenizer, tmp_path, monkeypatch):
    model = load_spanloom(write_seq2seq(tmp_path / "model", TINY_1_1, tokenizer))
    weight = model.head("text").output.weight.data
    weight[1::2] = weight[::2]
    save_model(model, tmp_path / "model")
    change_spec(monkeypatch, t5_spec, lambda spec: spec.decoder.projection.weight[1::2].mul_(1 + 1e-5))
    assert read_check(export(tmp_path / "model", tmp_path))["tasks"][0]["agreement"] < 0.5


def test_a_run_whose_data_is_gone_is_checked_on_sample_texts(run, tmp_path, log_text):
    rows = run.parent / "rows.csv"
    moved = rows.rename(tmp_path / "rows.csv")
    try:
        folder = export(run, tmp_path)
    finally:
        moved.rename(rows)
    expected = {"task": "kinds", "data": "sample texts", "rows": 64, "agreement": 1, "scores": []}
    assert read_check(folder)["tasks"] == [expected]
    assert "kinds: its rows can't be read, so the export is checked on sample texts." in log_text()
    assert str(run.parent) not in (folder / "README.md").read_text()


def test_a_model_without_a_run_is_checked_on_sample_texts(run, tiny_model, tmp_path):
    shutil.copytree(run / "model", tmp_path / "copy")
    for model, task in ((tmp_path / "copy", "kinds"), (tiny_model, None)):
        folder = export(model, tmp_path / str(task), check_rows=5)
        expected = {"task": task, "data": "sample texts", "rows": 5, "agreement": 1, "scores": []}
        assert read_check(folder)["tasks"] == [expected]
        assert run_card(folder)[1]


def test_a_run_without_validation_rows_is_checked_on_its_training_rows(recipe, tiny_bert, tmp_path):
    overrides = [f"model={tiny_bert}", "train.steps=1", "tasks.kinds.validation=null"]
    spanloom.run(recipe, overrides, out=tmp_path / "run")
    (task,) = read_check(export(tmp_path / "run", tmp_path, check_rows=20))["tasks"]
    assert (task["data"], task["rows"], task["scores"][0]["change"]) == ("train", 20, 0)


@pytest.mark.parametrize("output", ["number", "tags", "span"])
def test_each_kind_of_head_is_scored_as_its_run_was(output, tiny_bert, tmp_path):
    rows = []
    for text in prose(30):
        words = text.split()
        target = {"number": len(words), "tags": " ".join("XY"[len(word) % 2] for word in words), "span": words[-1]}
        rows.append({"text": " ".join(words), "target": target[output]})
    write_files(tmp_path, {"rows.jsonl": rows})
    task = {"train": str(tmp_path / "rows.jsonl"), "validation": 0.3, "target": "{target}", "predicts": output}
    task |= {
        "input": ["what", "{text}"] if output == "span" else "{text}",
        "input_length": 24,
        "long_inputs": "windows",
    }
    recipe = {"model": str(tiny_bert), "tasks": {"t": task}, "train": {"steps": 2, "batch_size": 4}}
    results = spanloom.run(recipe, out=tmp_path / "run")
    (check,) = read_check(export(tmp_path / "run", tmp_path))["tasks"]
    assert (check["data"], check["agreement"]) == ("validation", 1)
    scores = {score["metric"]: score["exported"] for score in check["scores"]}
    assert scores == pytest.approx({score["metric"]: score["value"] for score in results["scores"]}, rel=1e-3)


def test_a_model_that_answers_with_nothing_passes(tokenizer, tmp_path):
    model = load_spanloom(write_seq2seq(tmp_path / "model", TINY_1_1.changed(norm="layer"), tokenizer))
    model.decoder.norm.bias.data += 100 * model.head("text").output.weight.data[tokenizer.end_id]
    save_model(model, tmp_path / "model")
    folder = export(tmp_path / "model", tmp_path, check_rows=4)
    assert read_check(folder)["tasks"][0]["agreement"] == 1
    assert run_card(folder)[1] == "\n"


def test_a_users_text_stays_text_in_the_cards_code(tmp_path):
    model = write_encoder(tmp_path / "model", "bert", "label")
    document = Provenance.read(model).model_dump()
    field = "a.b'\"] + 1"
    document["tasks"]["t"]["prompt"]["input"] = f"\\ '''\n```\n\u202e{{{field}}} {{{{x}}}}"
    document["tasks"] = {"x|\n<y>": document["tasks"]["t"]}
    Provenance(**document).write(model)
    folder = export(model, tmp_path, check_rows=2)
    predict, _ = run_card(folder)
    assert predict({field: "old pear"}) == spanloom.load(model).predict({field: "old pear"})
    assert "| x\\| \\<y\\> | sample texts |" in (folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "--precision int8 needs --format onnx or ctranslate2"),
        ({"format": "onnx", "precision": "bf16"}, "is fp32 or int8, and can't be 'bf16'"),
        ({"format": "onnx", "check_rows": 0}, "--check-rows must be 1 or more"),
        ({"out": None}, "--out DIR, --to hf://OWNER/NAME, or both"),
        ({"public": True}, "--public is for an upload"),
        ({"format": "onnx"}, r"pip install 'spanloom\[onnx\]'"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_read(options, message, tmp_path, monkeypatch):
    if options == {"format": "onnx"}:
        monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=message):
        spanloom.export(tmp_path / "missing", **{"out": tmp_path / "out"} | options)
    assert not list(tmp_path.iterdir())
