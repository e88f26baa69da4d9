"""Tiny models with a task of each kind, and a way to run the code in an export's card."""

import contextlib
import io
import json
import re
from itertools import pairwise

import pytest

import spanloom
from spanloom.models.config import Heads
from spanloom.models.huggingface import read_config
from spanloom.models.weights import fresh_model
from spanloom.runs.provenance import Provenance, TrainedTask
from spanloom.tasks.prompt import Prompt
from spanloom.tokenization.tokenizer import Tokenizer
from tests.helpers import CPU, prose, save_model, write_tiny_bert

_TAGS = ["O", "B-X", "I-X", "B-Y", "I-Y"]
_CLASSES = ["a", "b", "c"]
# By `predicts`: the input template, the task's labels, and the classifier.
TASKS = {
    "label": (["kind: {first}", "and {second}"], _CLASSES, {"kind": "label", "labels": _CLASSES}),
    "labels": ("{first} {{x}} {second}", _CLASSES, {"kind": "labels", "labels": _CLASSES}),
    "number": ("{first}", [], {"kind": "number", "labels": ["number"], "target_scale": {"mean": 50, "std": 20}}),
    "tags": ("{first}", _TAGS, {"kind": "tags", "labels": _TAGS}),
    "entities": ("{first}", _TAGS, {"kind": "tags", "labels": _TAGS}),
    "span": (["{first}", "{second}"], [], {"kind": "span", "labels": ["start", "end"]}),
}
_PHRASES = [" ".join(text.split()[:4]) for text in prose(13, seed=1)]
ROWS = [{"first": first, "second": second} for first, second in pairwise(_PHRASES)]


def write_encoder(folder, family, output, **keys):
    """Write a model with random weights, as if trained. `output` is a key of `TASKS`, "masked_lm" or None."""
    write_tiny_bert(folder, family)
    heads = Heads(classifier=TASKS[output][2]) if output in TASKS else Heads(masked_lm=output is not None)
    config = read_config(folder).with_token_types_of(Tokenizer.load(folder))
    save_model(fresh_model(config.changed(heads=heads, initializer_range=0.3, **keys), 0, CPU), folder)
    if output in TASKS:
        template, labels, _ = TASKS[output]
        _write_provenance(folder, Prompt(input=template, predicts=output, input_length=64), labels)
    return folder


def write_seq2seq(folder, config, tokenizer):
    folder.mkdir()
    tokenizer.save(folder)
    model = fresh_model(config, 0, CPU)
    model.embedding.weight.data *= 0.1  # Otherwise a tied model only repeats its start token.
    save_model(model, folder)
    _write_provenance(folder, Prompt(input=["kind: {first}", "{second}"], target_length=8), [])
    return folder


def _write_provenance(folder, prompt, labels):
    Provenance(step=1, tasks={"t": TrainedTask(prompt=prompt, labels=labels, fills_gaps=False)}).write(folder)


def read_check(folder):
    return json.loads((folder / "check.json").read_text())


def run_card(folder):
    """Run the card's code as it stands, in its folder. Return the `predict` that it defines, and what it prints."""
    (code,) = re.findall(r"^```python\n(.*?)^```$", (folder / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    assert not re.search("import (spanloom|torch|transformers)|from (spanloom|torch|transformers)", code)
    variables = {}
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, variables)
    return variables["predict"], printed.getvalue()


def assert_card_predicts_as_spanloom(folder, model, output="text", rows=ROWS):
    predict, printed = run_card(folder)
    assert printed.endswith("\n")
    predictor = spanloom.load(model)
    if output is None:
        assert predict({"input": rows[0]["first"]}).shape[1] == 32
        return
    if output == "masked_lm":
        mask = Tokenizer.load(model).special_tokens["mask_token"]
        rows = [{"input": f"{row['first']} {mask} {row['second']}"} for row in rows]
    actual = list(map(predict, rows))
    expected = predictor.predict(rows)
    if output == "number":
        expected = pytest.approx(list(map(float, expected)), rel=1e-4)
    elif output == "labels":
        expected = [[label for label, p in row.items() if p > 0.5] for row in predictor.probabilities(rows)]
    elif output == "span":
        expected = [answer["answer"] for answer in expected]
    elif output == "entities":
        expected = [[{key: entity[key] for key in entity if key != "score"} for entity in row] for row in expected]
    assert any(actual)
    assert actual == expected
