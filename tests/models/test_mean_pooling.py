"""A BERT with mean pooling reads the mean of its tokens, and its export is a plain BERT with the same logits."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers

import spanloom
from spanloom.models.huggingface import read_config
from tests.exporters.runtime_models import read_check
from tests.helpers import json_lines
from tests.sample_runs import TRAIN, train_task, write_tasks


def train_pooled(model, kind, folder, **train):
    model = {"from": str(model), "classifier_pooling": "mean"}
    results = train_task(None, write_tasks(folder)[kind], folder / "run", model=model, train=TRAIN | train)
    return json_lines(folder / f"run/eval/validation/task-{results['best_step']:06}.jsonl")


def padded_inputs(lines, folder):
    texts = [line["input"]["inputs_pretokenized"] for line in lines]
    return transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")


@pytest.mark.parametrize(("family", "kind"), [("tiny_bert", "label"), ("tiny_roberta", "number")])
def test_the_export_is_a_plain_classifier_whose_last_layer_averages(family, kind, request, tmp_path):
    base = request.getfixturevalue(family)
    lines = train_pooled(base, kind, tmp_path, steps=30)
    folder = tmp_path / "run/model"
    assert "classifier_pooling" not in (folder / "config.json").read_text()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    assert model.config.num_hidden_layers == read_config(base).num_hidden_layers + 1
    inputs = padded_inputs(lines, folder)
    with torch.no_grad():
        output = model(**inputs, output_hidden_states=True)

    mask = inputs["attention_mask"][..., None]
    means = (output.hidden_states[-2] * mask).sum(1) / mask.sum(1)
    torch.testing.assert_close(output.hidden_states[-1][:, 0], F.layer_norm(means, means.shape[1:]), atol=0.05, rtol=0)
    if kind == "label":
        expected = torch.tensor([list(line["probabilities"].values()) for line in lines])
        torch.testing.assert_close(output.logits.softmax(1), expected, atol=1e-4, rtol=0)
    else:
        expected = torch.tensor([float(line["output"]) for line in lines])
        torch.testing.assert_close(output.logits[:, 0], expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "ctranslate2"])
def test_other_runtimes_agree(format, tiny_bert, tmp_path):
    train_pooled(tiny_bert, "label", tmp_path, steps=30)
    check = read_check(spanloom.export(tmp_path / "run", out=tmp_path / "out", format=format))
    assert check["tasks"][0]["agreement"] == 1 and check["difference"] < 1e-4


def test_a_tagger_is_exported_without_the_layer(tiny_bert, tmp_path):
    train_pooled(tiny_bert, "tags", tmp_path, steps=1)
    assert read_config(tmp_path / "run/model").num_hidden_layers == read_config(tiny_bert).num_hidden_layers


def test_a_tagger_on_top_of_the_averaging_layer_gets_a_warning(tiny_bert, tmp_path, log_text):
    train_pooled(tiny_bert, "label", tmp_path, steps=1)
    for kind in ("label", "tags"):
        train_task(tmp_path / "run/model", write_tasks(tmp_path)[kind], tmp_path / kind, train={"steps": 1})
        assert ("Start from its run" in log_text()) == (kind == "tags")


def test_the_key_in_a_config_json_is_ignored_as_transformers_ignores_it(tiny_bert, tmp_path):
    config = read_config(tiny_bert)
    raw = json.loads((tiny_bert / "config.json").read_text()) | {"classifier_pooling": "mean"}
    assert type(config).from_json(raw).classifier_pooling == "cls"
