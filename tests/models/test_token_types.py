"""A pair's second text has the same token type in Spanloom as in `transformers`."""

import json
import shutil

import pytest
import transformers

import spanloom
from spanloom.models.bert.config import BertConfig
from spanloom.models.weights import fresh_model
from spanloom.sources.model_source import find_model
from spanloom.tokenization.tokenizer import Tokenizer
from tests.helpers import CPU, TINY_ENCODERS, load_spanloom, prose, save_model, write_files
from tests.sample_runs import TRAIN, train_task, write_tasks

SHORT = TRAIN | {"steps": 2}
HEADS = {"classifier": {"kind": "label", "labels": ["a", "b"]}}


def write_model(folder, family, tokenizer_folder):
    tokenizer = Tokenizer.load(tokenizer_folder)
    folder.mkdir()
    tokenizer.save(folder)
    save_model(fresh_model(TINY_ENCODERS[family].changed(vocab_size=tokenizer.size, heads=HEADS), 0, CPU), folder)
    return folder


@pytest.fixture
def mixed(tiny_roberta, tmp_path):
    """A BERT with two token types, whose tokenizer gives none."""
    return write_model(tmp_path / "mixed", "bert", tiny_roberta)


def in_spanloom(model):
    return list(spanloom.load(model).probabilities("the old\tquick fox", raw=True).values())


def in_transformers(folder):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("the old", "quick fox", return_tensors="pt")
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits
    return pytest.approx(logits[0].softmax(0).tolist(), abs=1e-5)


def train_pairs(model, folder):
    task = write_tasks(folder)["pair"] | {"labels": ["animal", "fruit", "tool"]}
    train_task(model, task, folder / "run", train=SHORT)
    return folder / "run"


def test_a_model_from_elsewhere_gets_the_types_that_its_tokenizer_gives(mixed):
    assert in_spanloom(mixed) == in_transformers(mixed)


def test_checkpoints_and_exports_agree_with_transformers(mixed, tmp_path):
    run = train_pairs(mixed, tmp_path)
    assert in_spanloom(run) == in_spanloom(run / "model") == in_transformers(run / "model")
    assert "token_type_ids" not in transformers.AutoTokenizer.from_pretrained(run / "model")("a", "b")


def test_an_export_of_a_model_with_one_type_gives_none_even_with_wordpieces(tiny_bert, tmp_path):
    run = train_pairs(write_model(tmp_path / "model", "roberta", tiny_bert), tmp_path)
    assert in_spanloom(run) == in_transformers(run / "model")


def test_pretraining_on_pairs_never_reads_the_second_type(mixed, tmp_path):
    write_files(tmp_path, {"text.jsonl": [{"text": text} for text in prose(100)]})
    spanloom.build_corpus(tmp_path / "text.jsonl", tokenizer=mixed, out=tmp_path / "corpus", workers=1)
    task = {"corpus": str(tmp_path / "corpus"), "input_length": 32}
    train_task(mixed, task, tmp_path / "run", train=SHORT | {"optimizer": {"name": "adamw", "weight_decay": 0}})
    before, after = (load_spanloom(folder).encoder.types.weight for folder in (mixed, tmp_path / "run/model"))
    assert find_model(tmp_path / "run").config.heads.next_sentence
    assert (before == after).all(1).tolist() == [False, True]


def test_a_run_that_began_with_the_second_type_keeps_it_and_its_export_gives_it(mixed, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # This is how release 0.1.0 trained, and what it stored.
        patch.setattr(BertConfig, "with_token_types_of", lambda config, tokenizer: config)
        run = train_pairs(mixed, tmp_path)
    assert "spanloom" not in json.loads((run / "checkpoints/2/config.json").read_text())
    spanloom.run(run, ["train.steps=3", "evaluate.select=last"])
    export = spanloom.export(run, out=tmp_path / "export")
    assert transformers.AutoTokenizer.from_pretrained(export)("a", "b").token_type_ids[-2:] == [1, 1]
    assert in_spanloom(run) == in_spanloom(export) == in_transformers(export)

    copy = shutil.copytree(export, tmp_path / "copy", ignore=shutil.ignore_patterns("spanloom.json"))
    assert in_spanloom(copy) == in_spanloom(export)
