"""Tests of the export to a Hugging Face folder, and of its model card."""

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
from spanloom.runs.provenance import Provenance
from spanloom.tasks.examples import Example
from tests.helpers import TINY, load_spanloom, load_transformers, padded, text_logits
from tests.sample_runs import saved_test_predictions, train_kinds


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    return train_kinds(tmp_path_factory.mktemp("trained"), tiny_model)


@pytest.mark.slow
def test_an_export_of_a_released_model_has_the_same_ids_and_logits_in_transformers(released, tmp_path):
    folder = spanloom.export(released, out=tmp_path / "export")
    texts = ["cola sentence: Ünder 5 € <extra_id_0>, then", "acceptable"]
    source = spanloom.load(released)._source
    ids = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    assert ids == [[*encoding.ids, 1] for encoding in source.tokenizer.encode(texts)]
    examples = [Example(*(torch.tensor(row).numpy() for row in ids))]
    model = load_spanloom(released)
    expected = text_logits(model, ragged_batch(examples))
    torch.testing.assert_close(load_transformers(folder)(**padded(examples)).logits[0], expected, atol=2e-4, rtol=1e-5)
    assert expected.shape[1] == 32128


def test_an_export_reproduces_the_predictions_and_the_example_in_its_card_runs(run, tmp_path, monkeypatch, capsys):
    folder = spanloom.export(run, out=tmp_path / "export", shard_gb=5e-5)
    lines = saved_test_predictions(run)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = load_transformers(folder)
    batch = tokenizer([line["input"]["inputs_pretokenized"] for line in lines], padding=True, return_tensors="pt")
    outputs = tokenizer.batch_decode(model.generate(**batch), skip_special_tokens=True)
    assert outputs == [line["output"] for line in lines]
    assert tokenizer.convert_tokens_to_ids("<extra_id_0>") in model.generation_config.suppress_tokens
    assert Provenance.read(folder).tasks["kinds"].labels == ["animal", "fruit", "tool"]

    for card in ((path / "README.md").read_text() for path in (folder, run / "model")):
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


def test_export_accepts_any_checkpoint_that_is_not_damaged(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    folder = spanloom.export(copy, out=tmp_path / "early", checkpoint="50")
    assert torch.equal(load_spanloom(folder).embedding.weight, load_spanloom(copy / "checkpoints/50").embedding.weight)
    (copy / "checkpoints/100/config.json").write_text((copy / "checkpoints/100/config.json").read_text() + " ")
    with pytest.raises(InputError, match="is damaged"):
        spanloom.export(copy, out=tmp_path / "other", checkpoint=100)


def test_text_from_the_user_is_escaped_in_the_model_card():
    task = {"prompt": {"input": "<script>\n```\n{x}"}, "labels": ["[a](b)", "c|d"], "fills_gaps": False}
    card = "\n".join(model_card(Provenance(tasks={"t": task}), [], TINY, "", {"tasks": {"t": task}}))
    prose, code, _ = card.split("\n```")
    assert r"\<script\>" in prose and r"\[a\](b), c\|d" in prose
    assert repr("<script>\n```\n<x>") in code
