"""tokenizer_config.json decides as it does in `transformers`, or the tokenizer is refused."""

import json
import shutil

import pytest
import tokenizers
import transformers

import spanloom
from spanloom.errors import InputError
from spanloom.sources.lookup import find_tokenizer
from spanloom.tokenization.pipelines import added_token, wordpiece_normalizer
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.vocabulary_files import wordpiece_pipeline

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "Café", "café", "Cafe", "cafe", "東", "京", "東京", "a", "b"]
TEXT = "Café 東京"


def write_tokenizer(folder, settings, lowercase=False):
    """Write a vocab.txt, and a tokenizer.json unless `lowercase` is None."""
    (folder / "vocab.txt").write_text("\n".join(PIECES), encoding="utf-8")
    (folder / "config.json").write_text('{"model_type": "bert"}')
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if lowercase is not None:
        ids = {piece: id_ for id_, piece in enumerate(PIECES)}
        (folder / "tokenizer.json").write_text(
            json.dumps(wordpiece_pipeline(ids, wordpiece_normalizer(lowercase, lowercase)))
        )


def reference_ids(folder, text=TEXT):
    return transformers.AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False).input_ids


@pytest.mark.parametrize("lowercase", [False, True, None])
@pytest.mark.parametrize(
    "settings",
    [
        {"do_lower_case": True},
        {"do_lower_case": False, "tokenizer_class": "BertTokenizerFast"},
        {"do_lower_case": True, "strip_accents": False},
        {"do_lower_case": False, "strip_accents": True},
        {"do_lower_case": False, "tokenize_chinese_chars": False},
    ],
)
def test_case_accents_and_chinese_characters_follow_the_config(settings, lowercase, tmp_path):
    write_tokenizer(tmp_path, settings, lowercase)
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.plain_ids([TEXT]) == [reference_ids(tmp_path)]
    (tmp_path / "saved").mkdir()
    tokenizer.save(tmp_path / "saved")
    assert reference_ids(tmp_path / "saved") == reference_ids(tmp_path)
    assert Tokenizer.load(tmp_path / "saved").fingerprint == tokenizer.fingerprint


def test_only_a_conflict_changes_the_tokenizer_and_is_reported(tmp_path, log_text):
    write_tokenizer(tmp_path, {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": False}, lowercase=True)
    as_stored = Tokenizer.load(tmp_path)
    assert as_stored.plain_ids([TEXT]) == [reference_ids(tmp_path)] and as_stored.folds_case
    write_tokenizer(tmp_path, {"do_lower_case": True}, lowercase=True)
    assert Tokenizer.load(tmp_path).fingerprint == as_stored.fingerprint and not log_text()
    write_tokenizer(tmp_path, {"do_lower_case": False}, lowercase=True)
    assert not Tokenizer.load(tmp_path).folds_case and "disagree" in log_text()


def test_capitals_are_kept_with_a_warning_until_the_config_decides(tmp_path, log_text):
    write_tokenizer(tmp_path, {"model_max_length": 512})
    assert not Tokenizer.load(tmp_path).folds_case
    write_tokenizer(tmp_path, {"model_max_length": 512, "do_lower_case": False})
    assert Tokenizer.load(tmp_path).plain_ids([TEXT]) == [reference_ids(tmp_path)]
    assert log_text().count("does not set do_lower_case") == 1


def test_a_byte_level_tokenizer_adds_the_space_that_the_config_asks_for(tiny_roberta, tmp_path):
    folder = shutil.copytree(tiny_roberta, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "RobertaTokenizer", "add_prefix_space": true}')
    ids = Tokenizer.load(folder).plain_ids(["old fox"])
    assert ids == [reference_ids(folder, "old fox")] != Tokenizer.load(tiny_roberta).plain_ids(["old fox"])


@pytest.mark.parametrize("lowercase", [False, None])
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "mecab"}, "mecab"),
        ({"word_tokenizer_type": "sudachi"}, "sudachi"),
        ({"subword_tokenizer_type": "character"}, "character"),
        ({"tokenizer_class": "PhobertTokenizer"}, "PhobertTokenizer"),
        ({"tokenizer_class": "RoFormerTokenizerFast"}, "RoFormerTokenizerFast"),
        ({"auto_map": {"AutoTokenizer": ["tokenizer.Custom", None]}}, "auto_map"),
    ],
)
def test_a_tokenizer_that_needs_other_code_is_refused(settings, named, lowercase, tmp_path):
    write_tokenizer(tmp_path, settings, lowercase)
    with pytest.raises(InputError, match=f"{named}.*can't reproduce"):
        Tokenizer.load(tmp_path)


def test_an_unknown_class_in_the_models_config_is_refused_for_a_bare_vocabulary(tmp_path):
    write_tokenizer(tmp_path, {}, lowercase=None)
    (tmp_path / "config.json").write_text('{"model_type": "bert", "tokenizer_class": "MorphemeTokenizer"}')
    with pytest.raises(InputError, match="MorphemeTokenizer"):
        Tokenizer.load(tmp_path)


def test_the_basic_japanese_splitter_keeps_kanji_together(tmp_path):
    write_tokenizer(tmp_path, {"tokenizer_class": "BertJapaneseTokenizer"}, lowercase=None)
    assert Tokenizer.load(tmp_path).plain_ids([TEXT]) == [reference_ids(tmp_path)] == [[5, 11]]


def test_another_way_to_join_two_texts_is_reported(tiny_roberta, tmp_path, log_text):
    Tokenizer.load(tiny_roberta)
    assert not log_text()
    backend = tokenizers.Tokenizer.from_file(str(tiny_roberta / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.BertProcessing(("</s>", 2), ("<s>", 0))
    backend.save(str(tmp_path / "tokenizer.json"))
    Tokenizer.load(tmp_path)
    assert "joins two texts as `<s> a </s> b </s>`" in log_text()


def test_a_run_keeps_its_tokenizer_when_the_first_models_config_comes_to_say_otherwise(tiny_bert, recipe, tmp_path):
    model = shutil.copytree(tiny_bert, tmp_path / "model")
    spanloom.run(recipe, [f"model={model}", "train.steps=2"], out=tmp_path / "run")
    (model / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    spanloom.run(tmp_path / "run", ["train.steps=3"])
    assert Tokenizer.load(model).folds_case and not Tokenizer.load(tmp_path / "run/model").folds_case


def test_a_file_in_the_format_of_tokenizers_1_is_refused_by_name(tiny_bert, tmp_path):
    pipeline = Tokenizer.load(tiny_bert).pipeline()
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline | {"version": "2.0"}))
    with pytest.raises(InputError, match=r"it is in format 2\.0"):
        Tokenizer.load(tmp_path)


def test_added_tokens_get_the_ids_that_the_library_gives_them(tiny_bert, tmp_path):
    original = Tokenizer.load(tiny_bert)
    pipeline = original.pipeline()
    pipeline["added_tokens"] += [added_token("[new]") | {"id": 900}, added_token("a") | {"id": 901}]
    del pipeline["normalizer"]["type"], pipeline["model"]["type"]  # as in early files
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline))
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.pieces == [*original.pieces, "[new]"]
    assert tokenizer.plain_ids(["[new]"]) == [[original.size]]


@pytest.mark.slow
def test_a_released_tokenizer_is_equivalent_to_the_librarys_copy_of_it(tmp_path):
    for name in ("google-t5/t5-small", "FacebookAI/roberta-base", "google-bert/bert-base-uncased"):
        tokenizer = find_tokenizer(name)
        tokenizer.save(tmp_path)
        tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).save(str(tmp_path / "tokenizer.json"))
        copy = Tokenizer.load(tmp_path)
        assert copy.is_equivalent_to(tokenizer) and not copy.is_equivalent_to(tokenizer.with_rules(["alef"]))
