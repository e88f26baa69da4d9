"""Tests of how a task's inputs and labels are read and encoded for an encoder."""

import pytest
import torch
import transformers

from spanloom.errors import InputError
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import find_model
from spanloom.tasks.encoder_inputs import encode_for_encoder
from spanloom.tasks.loading import load_splits
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.template import Template
from tests.helpers import write_csv, write_files
from tests.sample_runs import train_task, write_tasks


def test_a_pair_is_truncated_in_its_longer_field_and_keeps_its_special_tokens(tiny_bert):
    prompt = Prompt(input=["{a}", "the {b}"], input_length=20, predicts="label")
    tokenizer = find_model(tiny_bert).tokenizer
    ((framed,),) = encode_for_encoder([Template(prompt.input).render({"a": "a " * 50, "b": "fox"})], prompt, tokenizer)
    second = [*tokenizer.encode(["the fox"])[0].ids, tokenizer.end_id]
    assert len(framed.ids) == 20 and framed.ids[-framed.second_length - 1 :] == [tokenizer.end_id, *second]


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
)
def test_released_tokenizers_give_the_ids_of_transformers_before_and_after_saving(name, tmp_path):
    tokenizer = find_tokenizer(name)
    pair = {"a": "Hello, wörld!  سَأل المسؤول", "b": "It's 中文 (3.5)."}
    tokenizer.save(tmp_path)
    prompt = Prompt(input=["{a}", "{b}"], predicts="label")
    ((framed,),) = encode_for_encoder([Template(prompt.input).render(pair)], prompt, tokenizer)
    for source in (name, tmp_path):
        expected = transformers.AutoTokenizer.from_pretrained(source)(*pair.values())
        assert framed.ids == expected.input_ids
        assert sum(expected.get("token_type_ids", [])) == (framed.second_length if tokenizer.spec.token_types else 0)
    pieces = torch.tensor(tokenizer.begins_word)[tokenizer.encode([" an unbelievablish thing, yes"])[0].ids]
    assert pieces.sum() == 5 < len(pieces)


@pytest.mark.parametrize(
    ("cell", "labels", "expected"),
    [
        ([0, 1, 0], ["a", "b", "c"], "b"),
        ("[1.0, 0.0, 1.0]", ["a", "b", "c"], "a, c"),
        ([0, 1], ["a", "b", "c"], "a, b"),
        ([0, 1], {"0": "a", "1": "b"}, "a, b"),
        ("['b', 'a']", None, "a, b"),
        ("b|a; b", None, "a, b"),
        (["x, y"], {"x, y": "a"}, "a"),
        ([0, 1, 0], None, InputError),
        (["x, y"], None, InputError),
    ],
)
def test_multiple_labels_are_read_in_the_common_notations(cell, labels, expected, tmp_path):
    write_files(tmp_path, {"a.jsonl": [{"x": "text", "y": cell}]})
    keys = {"train": str(tmp_path / "a.jsonl"), "input": "{x}", "target": "{y}", "predicts": "labels", "labels": labels}
    if expected is InputError:
        with pytest.raises(InputError, match=r"line 1: .*`labels`"):
            load_splits("task", TaskSettings(**keys))
    else:
        assert load_splits("task", TaskSettings(**keys))["train"][0].target == expected


def test_a_column_without_any_label_gives_no_score(tiny_bert, tmp_path):
    tasks = write_tasks(tmp_path)
    blank = write_csv(tmp_path / "new.csv", ["text", "topics"], [("old fox", ""), ("a saw", "")])
    results = train_task(tiny_bert, tasks["labels"] | {"test": str(blank)}, tmp_path / "run", train={"steps": 1})
    assert {score["split"] for score in results["scores"]} == {"validation"}
