"""Tests of how a recipe is adapted to the model's family, or refused."""

import json

import pytest

import spanloom
from spanloom.errors import InputError
from tests.sample_runs import TRAIN, train_task, write_tasks


def test_an_encoder_gets_the_defaults_of_bert_and_the_run_records_them(tiny_bert, tmp_path):
    tasks = write_tasks(tmp_path)
    train_task(tiny_bert, tasks["label"], tmp_path / "run", train={"steps": 20})
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    expected = {"optimizer.name": "adamw", "learning_rate.peak": 3e-5, "learning_rate.warmup": 2, "clip_norm": 1}
    assert {key: settings[f"train.{key}"] for key in expected} == expected
    assert settings["tasks.task.input_length"] == 66 and settings["model.dropout_rate"] == 0.1
    assert spanloom.run(tmp_path / "run", ["train.steps=30"])["train"]["steps"] == 30


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("label", {"target": "{text}"}, "different targets"),
        ("label", {"metrics": ["rouge1"]}, "BERT writes none"),
        ("label", {"explanation": "{topics}"}, "BERT writes no text"),
        ("label", {"input_length": 67}, "positions for 66"),
        ("label", {"predicts": "number", "metrics": ["rmse"]}, r"line \d+: the task predicts a number"),
        ("label", {"where": {"kind": "tool"}}, "needs two labels"),
        ("label", {"predicts": "tags"}, r"line \d+: there are \d words and 1 tags"),
        ("tags", {"target": "{words}"}, "entities need tags such as"),
        ("tags", {"metrics": ["bleu"]}, "not for a task that predicts tags"),
    ],
)
def test_what_an_encoder_cannot_do_is_refused(kind, changes, message, tiny_bert, tmp_path):
    tasks = write_tasks(tmp_path)
    with pytest.raises(InputError, match=message):
        train_task(tiny_bert, tasks[kind] | changes, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_keys_and_objectives_of_the_other_family_are_refused(tiny_bert, tiny_model, corpus, bert_corpus, tmp_path):
    tasks = write_tasks(tmp_path)
    for model, task, message in [
        ({"from": str(tiny_bert), "d_model": 8}, tasks["label"], "BERT has no such key"),
        ({"from": str(tiny_model), "hidden_size": 8}, tasks["label"], "T5 has no such key"),
        ({"from": str(tiny_model), "dropout": 0.1}, tasks["label"], "Did you mean 'dropout_rate'"),
        (str(tiny_model), {"corpus": str(corpus), "objective": "masked_lm"}, "masked_lm is for encoders"),
        (str(tiny_bert), {"corpus": str(bert_corpus), "objective": "span_corruption"}, "needs a decoder"),
        ({"preset": "bert-tiny"}, {"corpus": str(corpus)}, "--kind wordpiece"),
    ]:
        with pytest.raises(InputError, match=message):
            spanloom.run({"model": model, "tasks": {"task": task}, "train": TRAIN}, out=tmp_path / "run")
    with pytest.raises(InputError, match="It has no classifier"):
        spanloom.evaluate(tiny_bert, recipe={"tasks": {"task": tasks["label"]}})
