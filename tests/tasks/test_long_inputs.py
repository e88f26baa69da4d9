"""Texts that are longer than `input_length`."""

import random

import numpy as np
import pytest
from pydantic import ValidationError

import spanloom
from spanloom.errors import InputError
from spanloom.recipe.loading import load_recipe
from spanloom.sources.lookup import find_tokenizer
from spanloom.tasks.encoder_inputs import encode_for_encoder
from spanloom.tasks.encodings import WHOLE_TEXT
from spanloom.tasks.outputs.base import Decoding
from spanloom.tasks.outputs.table import OUTPUT_TYPES
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.template import Template
from tests.helpers import FILLER, write_csv
from tests.sample_runs import train_task

LONG = " ".join(random.Random(0).choices(FILLER, k=60))


def encode(tokenizer, cells, **keys):
    prompt = Prompt(**{"input": "{a}", "input_length": 24, "predicts": "label"} | keys)
    return encode_for_encoder([Template(prompt.input).render(row) for row in cells], prompt, tokenizer)


@pytest.mark.parametrize("predicts", ["label", "span"])
@pytest.mark.parametrize("model", ["tiny_bert", "tiny_roberta"])
def test_the_windows_of_a_pair_repeat_the_short_text_and_cover_the_long_one(model, predicts, request):
    tokenizer = find_tokenizer(request.getfixturevalue(model))
    cells = [{"a": "fox", "b": text} for text in ("old", LONG, "new")]
    keys = {"input": ["{a}", "{b}"], "predicts": predicts}
    before, windows, after = encode(tokenizer, cells, long_inputs={"windows": {"overlap": 5}}, **keys)
    first, second = tokenizer.encode(["fox", LONG])
    prefix = [tokenizer.start_id, *first.ids, *tokenizer.separator_ids]
    second.truncate(24 - len(prefix) - 1, stride=5)
    parts = [second, *second.overflowing]
    assert [row.ids for row in windows] == [[*prefix, *part.ids, tokenizer.end_id] for part in parts]
    assert [row.second_length for row in windows] == [len(part) + 1 for part in parts]
    assert [before, after] == encode(tokenizer, cells[::2], long_inputs="cut", **keys)


def test_head_and_tail_keeps_a_quarter_from_the_start(tiny_bert):
    tokenizer = find_tokenizer(tiny_bert)
    ((row,),) = encode(tokenizer, [{"a": LONG}], input_length=22, long_inputs="head_and_tail")
    ids = tokenizer.encode([LONG])[0].ids
    assert row.ids[1:-1] == ids[:5] + ids[-15:]


@pytest.mark.parametrize("predicts", ["tags", "entities"])
def test_each_word_is_read_once_and_away_from_the_edge_of_its_window(predicts, tiny_bert):
    tokenizer = find_tokenizer(tiny_bert)
    (windows,) = encode(tokenizer, [{"a": LONG}], predicts=predicts, long_inputs={"windows": {"overlap": 8}})
    read = [row.ids[position] for row in windows for position in row.positions]
    assert read == [word.ids[0] for word in tokenizer.encode(LONG.split())]
    assert all(row.positions[0] > 4 and row.positions[-1] < 19 and len(row.ids) == 24 for row in windows[1:-1])


@pytest.mark.parametrize(
    ("predicts", "logits", "mean", "largest"),
    [
        ("labels", [[3, -1], [-5, 2]], "b", "a, b"),
        ("label", [[4, 2], [-4, 2]], "b", "a"),
        ("number", [[1], [4]], "2.5", "4"),
    ],
)
def test_the_logits_of_windows_are_combined(predicts, logits, mean, largest):
    for combine, expected in (("mean", mean), ("max", largest)):
        decoding = Decoding(["a", "b"], combine=combine)
        assert OUTPUT_TYPES[predicts].decode(np.array(logits, float), WHOLE_TEXT, decoding).output == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"predicts": "tags", "long_inputs": "cut"}, "takes windows"),
        ({"long_inputs": {"windows": {"overlap": 512}}}, "less than `input_length`"),
        ({"predicts": "entities", "long_inputs": {"windows": {"combine": "max"}}}, "for classes and numbers"),
    ],
)
def test_settings_without_a_meaning_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        Prompt(input="{a}", **keys)


def test_an_override_reaches_into_the_short_form():
    task = {"train": "a.csv", "input": "{a}", "target": "{b}", "long_inputs": "windows"}
    recipe, _ = load_recipe({"tasks": {"t": task}}, ["tasks.t.long_inputs.windows.overlap=7"])
    assert recipe.tasks["t"].limits[2:] == ("windows", 7)


@pytest.mark.slow
def test_windows_find_evidence_that_cutting_loses(tiny_bert, tiny_model, tmp_path, log_text):
    generator = random.Random(0)
    words = generator.choices(["fox", "saw"], k=200)
    rows = [(" ".join([*generator.choices(FILLER, k=14), word, "here"]), word) for word in words]
    task = {"train": str(write_csv(tmp_path / "a.csv", ["text", "kind"], rows)), "validation": 0.25}
    task |= {"input": "{text}", "target": "{kind}", "input_length": 16}
    (cut,) = train_task(tiny_bert, task, tmp_path / "cut", checkpoints={"every": 60})["scores"]
    assert "tasks.task.long_inputs=windows would read all" in log_text()
    task["long_inputs"] = {"windows": {"overlap": 4}}
    (windows,) = train_task(tiny_bert, task, tmp_path / "windows", checkpoints={"every": 60})["scores"]
    assert cut["value"] < 70 and windows["value"] > 95
    assert cut["examples"] == windows["examples"] == 50

    texts = [text for text, _ in rows[:20]]
    assert spanloom.load(tmp_path / "windows/model").predict(texts) == words[:20]
    assert spanloom.load(tmp_path / "windows/model", long_inputs="cut").predict(texts) != words[:20]
    assert "With --long-inputs windows" in log_text()
    with pytest.raises(InputError, match="this is for encoders"):
        train_task(tiny_model, task, tmp_path / "other")
