"""End-to-end tests of each head: train, evaluate, predict and export."""

import json

import pytest
import transformers

import spanloom
from spanloom.errors import InputError
from spanloom.sources.model_source import find_model
from tests.helpers import WORDS, json_lines, prose, write_files
from tests.sample_runs import TRAIN, run_card_example, train_task, write_tasks


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["label", "pair", "labels", "number", "tags"])
@pytest.mark.parametrize("family", ["tiny_bert", "tiny_roberta", "tiny_distilbert"])
def test_each_head_learns_and_its_export_predicts_the_same_in_transformers(
    family, kind, request, tmp_path, monkeypatch
):
    tasks = write_tasks(tmp_path)
    out = tmp_path / "run"
    results = train_task(request.getfixturevalue(family), tasks[kind], out, train=TRAIN | {"steps": 120})
    assert results["scores"][0]["value"] > 70
    assert spanloom.evaluate(out)["scores"][0]["value"] == results["scores"][0]["value"]
    assert spanloom.run(out) == results

    lines = json_lines(out / f"eval/validation/task-{results['best_step']:06}.jsonl")[:8]
    assert spanloom.load(out / "model").predict([line["input"] for line in lines])[0][:5] == lines[0]["output"][:5]
    model_class = (
        transformers.AutoModelForTokenClassification
        if kind == "tags"
        else transformers.AutoModelForSequenceClassification
    )
    model = model_class.from_pretrained(out / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    for line in lines:
        cells = line["input"]
        texts = (f"the {cells['topics']}", cells["text"]) if kind == "pair" else (cells["inputs_pretokenized"],)
        encoded = tokenizer(*texts, return_tensors="pt")
        logits = model(**encoded).logits[0].detach()
        names = model.config.id2label
        if kind == "tags":
            first_tokens = [encoded.word_to_tokens(word).start for word in range(len(cells["words"]))]
            assert [names[index] for index in logits[first_tokens].argmax(1).tolist()] == line["output"].split()
        elif kind == "number":
            assert float(line["output"]) == pytest.approx(logits.item(), abs=1e-4)
        else:
            probabilities = logits.sigmoid() if kind == "labels" else logits.softmax(0)
            assert line["probabilities"] == pytest.approx(
                dict(zip(names.values(), probabilities.tolist(), strict=True)), abs=1e-4
            )
    assert run_card_example(out / "model", monkeypatch)


@pytest.mark.parametrize("kind", ["label", "pair", "labels", "number", "tags"])
def test_the_same_tasks_run_on_an_encoder_decoder(kind, tiny_model, tmp_path):
    tasks = write_tasks(tmp_path)
    results = train_task(tiny_model, tasks[kind] | {"allow_unknown": True}, tmp_path / "run", train={"steps": 2})
    assert results["scores"][0]["examples"] == pytest.approx(48, abs=2)


def test_a_third_party_classifier_is_scored_by_its_label_names(tiny_bert, tmp_path, log_text):
    tasks = write_tasks(tmp_path)
    expected = train_task(tiny_bert, tasks["label"], tmp_path / "run")["scores"][0]["value"]
    model = tmp_path / "run/model"
    path = tmp_path / "run/model/config.json"
    (model / "spanloom.json").unlink()

    def score(names, **keys):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"id2label": dict(enumerate(names))}))
        return spanloom.evaluate(model, recipe={"tasks": {"task": tasks["label"] | keys}})["scores"][0]["value"]

    assert score(["ANIMAL", "FRUIT", "TOOL"], labels=list(WORDS)) == expected > 60
    assert score(["LABEL_0", "LABEL_1", "LABEL_2"], labels=sorted(WORDS)) == expected and "have no names" in log_text()
    for names, keys in [(["ANIMAL", "FRUIT", "TOOL"], {}), (["a", "b", "c"], {"labels": list(WORDS)})]:
        with pytest.raises(InputError, match="`labels`"):
            score(names, **keys)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["tiny_bert", "tiny_roberta", "tiny_distilbert"])
def test_masked_lm_learns_and_fills_in_masks(family, request, tmp_path, monkeypatch):
    start = request.getfixturevalue(family)
    out = tmp_path / "run"
    write_files(tmp_path, {"text.jsonl": [{"text": text} for text in prose(500)]})
    spanloom.build_corpus(tmp_path / "text.jsonl", tokenizer=start, normalizer="english,nfkc", out=tmp_path / "corpus")
    results = train_task(start, {"corpus": str(tmp_path / "corpus"), "input_length": 32}, out, train=TRAIN)
    scores = {score["metric"]: score["value"] for score in results["scores"]}
    heads = ["masked_lm", "next_sentence"] if family == "tiny_bert" else ["masked_lm"]
    assert list(scores) == [f"{head}_{name}" for head in heads for name in ("loss", "accuracy")]
    assert scores["masked_lm_loss"] < json_lines(out / "train.jsonl")[0]["loss"] - (
        1.1 if family == "tiny_bert" else 0.4
    )
    assert spanloom.evaluate(out / "model", limit=999)["scores"][0]["value"] == pytest.approx(scores["masked_lm_loss"])
    assert find_model(out).tokenizer.rules == ["nfkc"]

    fill = transformers.pipeline("fill-mask", str(out / "model"))
    model = spanloom.load(out)
    best = fill(f"the {fill.tokenizer.mask_token} very")[0]
    assert model.predict("the [MASK] very") == best["token_str"].strip()
    assert model.probabilities(["the [MASK] very"])[0][best["token_str"].strip()] == pytest.approx(
        best["score"], abs=1e-4
    )
    assert "2:" in list(model.probabilities(["[MASK] a [MASK]"])[0])[-1]
    assert len(run_card_example(out / "model", monkeypatch)) == 5
    with pytest.raises(InputError, match="no input has one"):
        model.predict("the a very")


def test_a_corpus_is_scored_with_the_heads_that_a_model_has(tiny_bert, bert_corpus, tmp_path):
    tasks = write_tasks(tmp_path)
    recipe = {"tasks": {"text": {"corpus": bert_corpus}}}
    scores = spanloom.evaluate(tiny_bert, recipe=recipe)["scores"]
    assert [score["metric"] for score in scores] == ["masked_lm_loss", "masked_lm_accuracy"]
    train_task(tiny_bert, tasks["pair"], tmp_path / "run", train={"steps": 1})
    with pytest.raises(InputError, match="needs a masked-LM head"):
        spanloom.evaluate(tmp_path / "run", recipe=recipe)
    model = spanloom.load(tmp_path / "run")
    assert model.probabilities(["the old\tfox"], raw=True) == model.probabilities([{"topics": "old", "text": "fox"}])
