"""An export names no private address, and a user's text can't change how its card reads."""

import json

import pytest
import regex
import yaml

import spanloom
from spanloom.exporters.formats import Export
from spanloom.exporters.model_card import model_card
from spanloom.runs.provenance import Provenance
from spanloom.sources.initial_model import InitialModel
from spanloom.sources.model_source import find_model
from tests.helpers import TINY, TINY_BERT

SCORE = {"task": "t", "split": "test", "metric": "rmse", "examples": 9, "value": 3.1e-5, "low": 2e-5, "high": 4e-5}


@pytest.mark.parametrize(
    ("source", "name", "base_model"),
    [
        ("google-t5/t5-small@abc123", "google-t5/t5-small@abc123", "google-t5/t5-small"),
        ("gs://t5-data/pretrained_models/small", "google-t5/t5-small", "google-t5/t5-small"),
        ("s3://private/runs/a/", "a", None),
        ("https://private.example/runs/a?user=private", "a", None),
        ("gs://private", "a remote folder", None),
        ("/private/a", "a", None),
    ],
)
def test_only_a_hub_model_is_named_in_full(source, name, base_model, tiny_model, tmp_path):
    model = find_model(tiny_model)
    provenance = Provenance(base_model=source, step=1)
    Export(InitialModel(model, model.config, model.tokenizer), provenance, [], {"model": {"from": source}}).write(
        tmp_path
    )
    card = (tmp_path / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1]).get("base_model") == base_model
    assert json.loads((tmp_path / "spanloom.json").read_text())["base_model"] == name
    assert "private" not in card


def test_a_run_from_a_url_exports_without_its_address(tiny_bert, recipe, tmp_path):
    spanloom.run(recipe, [f"model=file://{tiny_bert}", "train.steps=1"], out=tmp_path / "run")
    for name in ("README.md", "spanloom.json", "config.json"):
        assert str(tiny_bert.parent) not in (tmp_path / "run/model" / name).read_text()


@pytest.mark.parametrize("control", "\u202a\u202b\u202d\u202e\u2066\u2067\u2068\u200f\u061c\x1b\x00")
@pytest.mark.parametrize("config", [TINY, TINY_BERT.changed(heads={"classifier": {"kind": "label", "labels": ["a"]}})])
def test_control_characters_are_spelled_out_wherever_the_users_text_goes(control, config):
    text = f"x{control}y"
    task = {"prompt": {"input": text + " {text}"}, "labels": [text, "می\u200cروم"], "fills_gaps": False}
    provenance = Provenance(base_model=f"/{text}", step=1, tasks={text: task})
    score = SCORE | {"task": text, "metric": f"f1:{text}", "note": text}
    recipe = {"tasks": {text: {"train": f"/{text}.csv", "labels": [text]}}}
    card = " ".join(model_card(provenance, [score], config, "[MASK]", recipe))
    assert not regex.search(r"[\p{Cc}\p{Bidi_Control}]", card)
    assert f"Labels: x\\u{ord(control):04x}y, می\u200cروم." in card


def test_a_small_score_keeps_its_digits_and_an_interval_may_be_missing():
    scores = [SCORE, SCORE | {"value": 0.0, "low": None, "high": None}]
    card = "\n".join(model_card(Provenance(), scores, TINY, "", {}))
    assert "| 0.000031 | 0.000020 to 0.000040 |" in card and "| 0.00 |  | 9 |" in card
