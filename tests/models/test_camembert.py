"""CamemBERT is a RoBERTa that keeps its own name."""

import json

import pytest
import transformers

import spanloom
from spanloom.tokenization.tokenizer import Tokenizer
from tests.sample_runs import TRAIN, train_task, write_tasks


def test_a_camembert_of_transformers_is_trained_and_exported_as_one(tiny_roberta, tmp_path):
    tokenizer = Tokenizer.load(tiny_roberta)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.CamembertConfig(vocab_size=tokenizer.size, type_vocab_size=1, initializer_range=0.2, **sizes)
    transformers.CamembertForMaskedLM(config).save_pretrained(tmp_path / "start")
    tokenizer.save(tmp_path / "start")
    train_task(tmp_path / "start", write_tasks(tmp_path)["label"], tmp_path / "run", train=TRAIN | {"steps": 2})

    export = tmp_path / "run/model"
    stored = json.loads((export / "config.json").read_text())
    assert (stored["model_type"], stored["architectures"]) == ("camembert", ["CamembertForSequenceClassification"])
    scores = transformers.pipeline("text-classification", str(export), top_k=None)("kind: old fox")[0]
    expected = {score["label"]: score["score"] for score in scores}
    assert spanloom.load(export).probabilities("old fox") == pytest.approx(expected, abs=1e-5)
