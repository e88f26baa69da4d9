"""Pre-training T5 on a corpus with span corruption."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
import transformers

import spanloom
from spanloom.batching.ragged import ragged_batch
from spanloom.corpus.folder import Corpus
from spanloom.errors import InputError
from spanloom.models.layers import LayerNorm
from spanloom.recipe.loading import load_recipe
from spanloom.sources.lookup import find_tokenizer
from spanloom.tasks.corpus_settings import SpanCorruptionSettings
from spanloom.tasks.span_corruption import SpanCorruptionExamples
from tests.helpers import (
    json_lines,
    load_spanloom,
    load_transformers,
    mixed_examples,
    padded,
    prose,
    weights_bytes,
    write_files,
)

SIZES = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 3, "num_layers": 2}


@pytest.fixture
def pretraining(corpus):
    return {
        "model": {"preset": "t5-1.1-small"} | SIZES,
        "tasks": {"text": {"corpus": corpus, "objective": "span_corruption", "input_length": 24}},
        "train": {"steps": 6, "batch_size": 16},
        "checkpoints": {"every": 300},
        "hardware": {"device": "cpu", "precision": "fp32"},
    }


def metric_values(results):
    return {score["metric"]: score["value"] for score in results["scores"]}


@pytest.mark.slow
def test_a_fresh_model_starts_near_chance_learns_and_is_scored_as_transformers_would(
    pretraining, corpus, tmp_path, log_text
):
    run = tmp_path / "run"
    overrides = ["train.steps=300", "train.batch_size=32", "log.every=1", "train.optimizer=adamw_scaled"]
    overrides.append("train.learning_rate={schedule: linear, peak: 3e-2, warmup: 20}")
    results = spanloom.run(pretraining, overrides, out=run)
    assert json_lines(run / "train.jsonl")[0]["loss"] == pytest.approx(math.log(128), abs=1)
    assert "passes over the corpus of text" in log_text() and "by heart" in log_text()

    data = SpanCorruptionExamples(Corpus(corpus), "validation", SpanCorruptionSettings(corpus="", input_length=24))
    examples = [data.example(row, 0) for row in range(len(data))]
    batch = padded(examples)
    with torch.no_grad():
        output = load_transformers(run / "model")(**batch)
    accuracy = (output.logits.argmax(2) == batch["labels"])[batch["labels"] >= 0].float().mean()
    expected = {
        "loss": output.loss.item(),
        "perplexity": output.loss.exp().item(),
        "token_accuracy": 100 * accuracy.item(),
    }
    assert metric_values(results) == pytest.approx(expected, rel=1e-4)
    assert metric_values(spanloom.evaluate(run)) == metric_values(results)
    _, counts = np.unique(np.concatenate([example.target for example in examples]), return_counts=True)
    unigram_entropy = -(counts / counts.sum() * np.log(counts / counts.sum())).sum()
    assert expected["loss"] < 0.7 * unigram_entropy
    assert spanloom.load(run).predict("the a <extra_id_0>").startswith("<extra_id_0>")


def test_pretraining_has_its_own_defaults_which_a_later_fine_tune_does_not_inherit(pretraining, recipe, tmp_path):
    spanloom.run(pretraining, out=tmp_path / "first")
    spanloom.run(recipe, {"model": tmp_path / "first", "train.steps": 1}, out=tmp_path / "second")
    first, second = (load_recipe(tmp_path / name)[0].as_written() for name in ("first", "second"))
    assert (first["model"]["dropout_rate"], second["model"]["dropout_rate"]) == (0, 0.1)
    assert first["evaluate"]["select"] == "last"
    assert first["train"]["optimizer"]["scale_parameter"] is True
    assert second["train"]["optimizer"]["scale_parameter"] is False
    assert first["train"]["learning_rate"] == {
        "schedule": "inverse_sqrt",
        "peak": 0.01,
        "warmup": 10_000,
        "start": 0.01,
        "end": 0,
    }
    assert json.loads((tmp_path / "first/model/config.json").read_text())["vocab_size"] == 128


@pytest.mark.slow
@pytest.mark.parametrize("documents", ["joined", "apart"])
def test_a_resume_is_exact_and_identifies_its_corpus_by_content(pretraining, corpus, tiny_model, tmp_path, documents):
    overrides = [f"tasks.text.documents={documents}", "train.batch_tokens=200"]
    spanloom.run(pretraining, overrides, out=tmp_path / "uninterrupted")
    spanloom.run(pretraining, [*overrides, "train.steps=3"], out=tmp_path / "resumed")
    write_files(tmp_path, {"other.txt": "\n".join(prose(99, seed=1))})
    spanloom.build_corpus(tmp_path / "other.txt", tokenizer=corpus, out=tmp_path / "other")
    with pytest.raises(InputError, match="holds other rows"):
        spanloom.run(tmp_path / "resumed", ["train.steps=6", f"tasks.text.corpus={tmp_path}/other"])
    spanloom.run(
        tmp_path / "resumed", ["train.steps=6", f"tasks.text.corpus={shutil.copytree(corpus, tmp_path / 'moved')}"]
    )
    assert weights_bytes(tmp_path / "resumed", 6) == weights_bytes(tmp_path / "uninterrupted", 6)


def test_a_corpus_mixes_with_a_labelled_task_and_the_lowest_loss_is_selected(recipe, corpus, tmp_path):
    overrides = {
        "tasks.text": {"corpus": corpus, "input_length": 24},
        "tokenizer.add": "é",
        "evaluate.select": "text/loss",
    }
    results = spanloom.run(
        recipe, overrides | {"mixtures.both": {"tasks": ["kinds", "text"], "rates": "equal"}}, out=tmp_path / "run"
    )
    losses = {line["step"]: line["loss"] for line in json_lines(tmp_path / "run/eval/validation/text-metrics.jsonl")}
    assert results["best_step"] == min(losses, key=losses.get) != max(losses, key=losses.get)
    assert {(score["task"], score["split"]) for score in results["scores"]} == {
        ("kinds", "validation"),
        ("kinds", "test"),
        ("text", "validation"),
    }


def test_layer_norm_trains_and_its_export_says_that_transformers_cannot_load_it(pretraining, tmp_path, log_text):
    overrides = ["model.norm=layer", "model.feed_forward_proj=gelu", "model.tie_word_embeddings=true"]
    spanloom.run(pretraining, overrides, out=tmp_path / "run")
    folder = tmp_path / "run/model"
    batch = ragged_batch(mixed_examples(3))
    assert "can't represent" in log_text() and "can't represent" in (folder / "README.md").read_text()
    with pytest.raises(ValueError, match="spanloom-t5-layer-norm"):
        transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    model = load_spanloom(folder)
    assert torch.equal(
        model.features(batch)["text"], load_spanloom(tmp_path / "run/checkpoints/6").features(batch)["text"]
    )
    norms = [module for module in model.modules() if isinstance(module, LayerNorm)]
    x = torch.randn(5, 32) + 1
    assert all(norm.bias.abs().max() > 0 for norm in norms)
    normalized = (x - x.mean(1, keepdim=True)) / (x.var(1, correction=0, keepdim=True) + 1e-6).sqrt()
    torch.testing.assert_close(norms[0](x), normalized * norms[0].weight + norms[0].bias)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.tokenizer=google-t5/t5-small", "made with another tokenizer"),
        ("tasks.text.input_length=512", "28 spans, and the vocabulary has 10 sentinels"),
        ("tasks.text.target_length=4", "these settings need 6"),
        ("tasks.text.corpus=nowhere", "is not a corpus"),
        ("tasks.text.corpus=null", "name the folder"),
        ("tasks.text.objective=masked", "tasks.text.objective"),
        ("tasks.text.input={x}", "unknown key"),
        ("train.steps=null", "how long to pre-train"),
    ],
)
def test_invalid_settings_are_refused_before_step_1(pretraining, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        spanloom.run(pretraining, [override], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["c4-small", "c4-base"])
def test_the_c4_recipes_have_the_released_settings(name):
    recipe = load_recipe(name, ["tasks.c4.corpus=somewhere"])[0]
    task = recipe.tasks["c4"]
    (train,) = recipe.train
    assert train.batch_size * task.spans.lengths(task.spans.raw_length(task.input_length))[1] == 233_472


def test_training_a_model_again_on_the_same_corpus_and_seed_warns(tiny_model, corpus, tmp_path, log_text):
    recipe = {
        "tasks": {"text": {"corpus": corpus, "input_length": 16}},
        "train": {"steps": 1},
        "evaluate": {"limit": 2},
    }
    spanloom.run(recipe | {"model": tiny_model}, out=tmp_path / "first")
    spanloom.run(tmp_path / "first", ["train.steps=2"])
    spanloom.run(recipe | {"model": tmp_path / "first", "seed": 1}, out=tmp_path / "other")
    assert "same examples and noise" not in log_text()
    spanloom.run(recipe | {"model": tmp_path / "first"}, out=tmp_path / "same")
    assert "same examples and noise" in log_text()


def test_a_corpus_that_treats_case_differently_is_usable_with_the_hinted_tokenizer(tiny_bert, bert_corpus, tmp_path):
    model = shutil.copytree(tiny_bert, tmp_path / "model")
    document = json.loads((model / "tokenizer.json").read_text())
    document["normalizer"] = None if find_tokenizer(model).folds_case else {"type": "Lowercase"}
    (model / "tokenizer.json").write_text(json.dumps(document))
    (model / "tokenizer_config.json").unlink(missing_ok=True)
    recipe = {"model": model, "tasks": {"t": {"corpus": bert_corpus, "input_length": 32}}, "train": {"steps": 1}}
    with pytest.raises(InputError, match="another tokenizer") as error:
        spanloom.run(recipe, out=tmp_path / "run")
    hint = re.search(r"model\.tokenizer=\S+", str(error.value))[0]
    assert spanloom.run(recipe, [hint], out=tmp_path / "run")["train"]["steps"] == 1
