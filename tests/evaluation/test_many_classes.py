"""With very many classes, only the likeliest are saved."""

import numpy as np
import pytest

import spanloom
from spanloom.tasks.encodings import WHOLE_TEXT
from spanloom.tasks.outputs.base import Decoding
from spanloom.tasks.outputs.table import OUTPUT_TYPES
from tests.helpers import json_lines, sentences, write_csv


@pytest.mark.parametrize("kind", ["label", "labels"])
def test_the_likeliest_probabilities_are_those_of_the_whole_distribution(kind):
    labels = [f"c{index}" for index in range(50)]
    logits = np.random.default_rng(0).normal(size=(1, 50)).round(1)  # Some are equal.
    whole = OUTPUT_TYPES[kind].decode(logits, WHOLE_TEXT, Decoding(labels))
    short = OUTPUT_TYPES[kind].decode(logits, WHOLE_TEXT, Decoding(labels, top=5))
    assert list(whole.probabilities) == labels and short.output == whole.output
    assert list(short.probabilities.items()) == sorted(whole.probabilities.items(), key=lambda item: -item[1])[:5]


@pytest.mark.parametrize(("model", "keys"), [("tiny_bert", {}), ("tiny_model", {"scoring": "likelihood"})])
def test_a_run_saves_ten_probabilities_and_predict_still_gives_all(model, keys, request, tmp_path):
    labels = [str(number) for number in range(100, 220)]
    rows = [(text, label) for (text, _), label in zip(sentences(120), labels, strict=True)]
    task = {"train": write_csv(tmp_path / "rows.csv", ["text", "kind"], rows), "test": 0.05, "labels": labels}
    task |= {"input": "{text}", "target": "{kind}"} | keys
    recipe = {"model": request.getfixturevalue(model), "tasks": {"kinds": task}, "train": {"steps": 1}}
    spanloom.run(recipe, out=tmp_path / "run")
    line = json_lines(tmp_path / "run/eval/test/kinds-000001.jsonl")[0]
    whole = spanloom.load(tmp_path / "run").probabilities(line["input"]["text"])
    assert list(whole) == labels
    assert next(iter(line["probabilities"])) == line["prediction"]
    assert list(line["probabilities"].values()) == pytest.approx(sorted(whole.values(), reverse=True)[:10], rel=1e-3)
