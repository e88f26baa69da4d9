"""Pre-training compares its loss on hidden tokens with the unigram entropy."""

from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch
import transformers

import spanloom
from spanloom.planning.corpus_data import CorpusData
from spanloom.recipe.loading import load_recipe


def pretrain(model, corpus, out, objective, **train):
    recipe = {
        "model": str(model),
        "tasks": {"text": {"corpus": str(corpus), "objective": objective, "input_length": 32}},
    }
    recipe["tasks"]["text"] |= {"next_sentence": False} if objective == "masked_lm" else {}
    recipe |= {"train": {"batch_size": 8} | train, "evaluate": {"limit": 10**4, "every": 2}}
    return spanloom.run(recipe | {"hardware": {"precision": "fp32"}}, out=out)["scores"][0]


def hidden_losses(model, example, tokenizer):
    ids = torch.tensor(example.input)[None]
    if example.head_targets:
        positions, labels, _ = example.head_targets["masked_lm"]
        logits = model(ids).logits[0, positions]
        is_hidden = example.input[positions] == tokenizer.mask_id
    else:
        labels = example.target
        logits = model(ids, labels=torch.tensor(labels)[None]).logits[0]
        is_hidden = np.array([id_ != tokenizer.end_id and id_ not in tokenizer.sentinel_ids for id_ in labels])
    return torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="none")[is_hidden].tolist()


@pytest.mark.parametrize(
    ("fixtures", "objective", "model_class"),
    [
        (("tiny_bert", "bert_corpus"), "masked_lm", "AutoModelForMaskedLM"),
        (("tiny_model", "corpus"), "span_corruption", "AutoModelForSeq2SeqLM"),
    ],
)
def test_both_figures_match_a_plain_computation_and_a_late_plateau_warns(
    fixtures, objective, model_class, request, tmp_path, log_text
):
    model, folder = map(request.getfixturevalue, fixtures)
    score = pretrain(model, folder, tmp_path / "run", objective, steps=4)
    assert "plateau at step 4" in log_text() and "plateau at step 2" not in log_text()
    assert f"the unigram entropy {score['unigram_entropy']:.2f}" in log_text()
    assert "unigram entropy" in (tmp_path / "run/report.html").read_text()

    settings = load_recipe(tmp_path / "run")[0].tasks["text"]
    corpus = settings.open()
    counts = Counter(int(corpus.tokens(part.shard)[index]) for part in corpus.ranges("train") for index in part.tokens)
    assert score["unigram_entropy"] == pytest.approx(scipy.stats.entropy(list(counts.values())))
    held_out = CorpusData.open("text", settings, ["validation"], corpus.tokenizer).splits["validation"]
    reference = getattr(transformers, model_class).from_pretrained(tmp_path / "run/model")
    with torch.no_grad():
        examples = (held_out.example(row, 0) for row in range(len(held_out)))
        losses = [loss for example in examples for loss in hidden_losses(reference, example, corpus.tokenizer)]
    assert score["hidden_token_loss"] == pytest.approx(np.mean(losses), abs=1e-4)


def test_a_loss_well_below_the_entropy_gets_no_warning(tiny_bert, bert_corpus, tmp_path, log_text, monkeypatch):
    monkeypatch.setattr("spanloom.tasks.corpus_windows.CorpusExamples.unigram_entropy", 20.0)
    assert pretrain(tiny_bert, bert_corpus, tmp_path / "run", "masked_lm", steps=2)["unigram_entropy"] == 20
    assert "plateau" not in log_text()
