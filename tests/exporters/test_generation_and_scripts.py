"""What an export must carry over for its outputs to be the model's: settings of generation, and the rule for words."""

import json
import re

import pytest

import spanloom
from spanloom.errors import InputError
from tests.helpers import TINY_1_1, write_tiny_model
from tests.serving.servers import TAGS, write_model


def test_a_models_own_settings_of_generation_are_exported(tmp_path):
    model = write_tiny_model(tmp_path / "model", TINY_1_1)
    (model / "generation_config.json").write_text(json.dumps({"no_repeat_ngram_size": 1, "max_length": 7}))
    exported = spanloom.export(model, out=tmp_path / "export")
    keys = json.loads((exported / "generation_config.json").read_text())
    assert (keys["no_repeat_ngram_size"], keys["max_new_tokens"]) == (1, 6) and "max_length" not in keys
    assert spanloom.load(exported).predict("the old fox") == spanloom.load(model).predict("the old fox")


def test_the_cards_code_finds_the_entities_of_predict_in_any_script(tiny_bert, tmp_path, monkeypatch):
    model = write_model(tmp_path / "model", tiny_bert, "entities", TAGS, "{text}")
    exported = spanloom.export(model, out=tmp_path / "export", format="ctranslate2")
    card = {"print": lambda _: None}
    monkeypatch.chdir(exported)
    exec(re.search(r"```python\n(.*?)```", (exported / "README.md").read_text(), re.S)[1], card)
    for text in ("the old fox, here", "我住在北京市", "दिल्ली में", "مُحَمَّد هُنا"):
        expected = [{key: item[key] for key in item if key != "score"} for item in spanloom.load(model).predict(text)]
        assert card["predict"]({"text": text}) == expected
    with pytest.raises(InputError, match="is for CTranslate2"):
        spanloom.load(exported)
