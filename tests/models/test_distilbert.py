"""DistilBERT through the public API. `test_encoders.py` compares its logits and gradients with transformers."""

import json

import pytest
import torch
import transformers

import spanloom
from tests.helpers import sentences, weights_bytes, write_csv

REVIEWS = ["A warm, funny and moving film.", "Dull, and far too long.", "It's not bad at all!", "naïve, 日本, and ok"]


@pytest.mark.slow
def test_the_released_sentiment_model_predicts_as_in_transformers():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = transformers.pipeline("text-classification", name)(REVIEWS, top_k=None)
    predictor = spanloom.load(name)
    assert predictor.predict(REVIEWS) == [scores[0]["label"] for scores in expected]
    for probabilities, scores in zip(predictor.probabilities(REVIEWS), expected, strict=True):
        assert probabilities == pytest.approx({score["label"]: score["score"] for score in scores}, abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("model", ["tiny", pytest.param("distilbert/distilbert-base-cased", marks=pytest.mark.slow)])
def test_it_plans_trains_resumes_predicts_and_exports(model, tiny_distilbert, tmp_path):
    rows = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(40))
    recipe = {
        "model": str(tiny_distilbert) if model == "tiny" else model,
        "tasks": {"kinds": {"train": rows, "validation": 0.2, "input": ["a {text}", "{text}"], "target": "{kind}"}},
        "train": {"steps": 4, "batch_size": 4, "learning_rate": 1e-4},
        "checkpoints": {"every": 2},
        "hardware": {"device": "cpu", "precision": "fp32"},
    }
    results = spanloom.run(recipe, out=tmp_path / "uninterrupted")
    assert spanloom.plan(recipe, measure=False)["parameters"] == results["parameters"]
    spanloom.run(recipe, ["train.steps=2"], out=tmp_path / "resumed")
    spanloom.run(recipe, out=tmp_path / "resumed")
    assert weights_bytes(tmp_path / "resumed", 4) == weights_bytes(tmp_path / "uninterrupted", 4)

    export = spanloom.export(tmp_path / "resumed", out=tmp_path / "export")
    assert json.loads((export / "config.json").read_text())["architectures"] == ["DistilBertForSequenceClassification"]
    inputs = transformers.AutoTokenizer.from_pretrained(export)("a red fox", "red fox", return_tensors="pt")
    assert "token_type_ids" not in inputs
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(export)
    with torch.no_grad():
        expected = reference(**inputs).logits[0].softmax(0)
    assert list(spanloom.load(export).probabilities("red fox").values()) == pytest.approx(expected.tolist(), abs=1e-5)


def test_it_pretrains_from_its_preset_without_next_sentence_prediction(bert_corpus, tmp_path):
    model = {"preset": "distilbert-base", "dim": 16, "n_heads": 2, "n_layers": 1, "hidden_dim": 16}
    recipe = {"model": model, "tasks": {"text": {"corpus": bert_corpus}}, "train": {"steps": 2, "batch_size": 4}}
    scores = spanloom.run(recipe, out=tmp_path / "run")["scores"]
    assert [score["metric"] for score in scores] == ["masked_lm_loss", "masked_lm_accuracy"]
    with pytest.raises(spanloom.InputError, match="DistilBERT has no such head"):
        spanloom.plan(recipe, ["tasks.text.next_sentence=true"])
