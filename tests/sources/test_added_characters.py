"""Tests of `tokenizer.add`, which extends a model's vocabulary."""

import json

import pytest
import transformers

import spanloom
from spanloom.errors import InputError
from tests.helpers import json_lines, load_transformers, sentences, write_csv


@pytest.mark.slow
def test_added_characters_are_learned_resumed_and_exported(recipe, tmp_path):
    words = {"animal": "{حيوان}", "fruit": "水果<", "tool": "инструмент"}
    write_csv(tmp_path / "rows.csv", ["text", "kind"], [(text, words[kind]) for text, kind in sentences(100)])
    with pytest.raises(InputError, match=r"tokenizer\.add=missing"):
        spanloom.run(recipe, out=tmp_path / "run")
    keys = ["tokenizer.add=missing", "checkpoints.every=100", "train.batch_size=16"]
    spanloom.run(recipe, [*keys, "train.steps=100"], out=tmp_path / "run")
    assert spanloom.run(tmp_path / "run", ["train.steps=300"])["scores"][-1]["value"] > 70
    with pytest.raises(InputError, match=r"can't be replaced: tokenizer\.add"):
        spanloom.run(tmp_path / "run", ["tokenizer.add=é"])

    folder = tmp_path / "run/model"
    lines = json_lines(next(tmp_path.glob("run/eval/test/kinds-000[23]00.jsonl")))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = load_transformers(folder)
    batch = tokenizer([line["input"]["inputs_pretokenized"] for line in lines], padding=True, return_tensors="pt")
    outputs = tokenizer.batch_decode(model.generate(**batch), skip_special_tokens=True)
    assert outputs == [line["output"] for line in lines]


def test_many_added_characters_grow_the_embedding_and_keep_the_old_rows(recipe, tiny_model, tokenizer, tmp_path):
    characters = "".join(map(chr, range(0x4E00, 0x4E40)))
    spanloom.run(
        recipe, [f"tokenizer.add={characters}", "train.steps=1", "train.learning_rate=1e-12"], out=tmp_path / "run"
    )
    old, new = (load_transformers(folder).shared.weight for folder in (tiny_model, tmp_path / "run/model"))
    assert (len(old), len(new)) == (128, 256) and new[: tokenizer.size].allclose(old[: tokenizer.size])
    assert json.loads((tmp_path / "run/model/config.json").read_text())["vocab_size"] == 256
