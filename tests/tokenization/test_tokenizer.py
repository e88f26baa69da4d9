"""`Tokenizer` against `transformers` and `sentencepiece`: loading, saving, decoding and extending."""

import json

import pytest
import sentencepiece
import transformers

from spanloom.errors import InputError
from spanloom.tokenization.tokenizer import Tokenizer
from tests.helpers import train_sentencepiece

PLAIN_TEXTS = ["i<=9", "Grüße  aus\tKöln…", "مرحبا x", "ﬁne ½ １２", "a\nb", '{"n": 2}', "The end ."]
SPECIAL_TEXTS = ["<extra_id_0>, then", "a<extra_id_1>b", "a </s> b", " spaces ", ""]


def ids(tokenizer, texts):
    return [[*encoding.ids, tokenizer.end_id] for encoding in tokenizer.encode(texts)]


def test_ids_match_the_original_and_the_exported_tokenizer(released, tmp_path):
    tokenizer = Tokenizer.load(released)
    assert ids(tokenizer, PLAIN_TEXTS) == transformers.AutoTokenizer.from_pretrained(released)(PLAIN_TEXTS).input_ids
    tokenizer.save(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ids(tokenizer, PLAIN_TEXTS + SPECIAL_TEXTS) == exported(PLAIN_TEXTS + SPECIAL_TEXTS).input_ids
    assert set(exported("x")) == {"input_ids", "attention_mask"}
    assert tokenizer.decode(ids(tokenizer, PLAIN_TEXTS[-1:])) == ["The end ."]
    assert Tokenizer.load(tmp_path).fingerprint == tokenizer.fingerprint


def test_a_bare_sentencepiece_file_gives_the_same_ids(t5_small):
    converted = Tokenizer.load(t5_small / "spiece.model")
    assert ids(converted, PLAIN_TEXTS + SPECIAL_TEXTS) == ids(Tokenizer.load(t5_small), PLAIN_TEXTS + SPECIAL_TEXTS)
    assert (converted.size, converted.sentinel_ids) == (32100, list(range(32000, 32100)))
    assert ids(converted, ["<extra_id_0>"]) == [[32099, 1]]


def test_an_mt5_style_vocabulary_keeps_its_byte_fallback_and_sentinels(tmp_path):
    symbols = ["▁<extra_id_1>", "▁<extra_id_0>"]
    path = train_sentencepiece(
        tmp_path / "spiece.model", vocab_size=360, byte_fallback=True, user_defined_symbols=symbols
    )
    tokenizer = Tokenizer.load(tmp_path)
    reference = sentencepiece.SentencePieceProcessor(str(path))
    texts = ["the apple مرحبا 你好", "old <extra_id_0> fox"]
    assert ids(tokenizer, texts) == reference.encode(texts, add_eos=True)
    assert tokenizer.decode(ids(tokenizer, texts)) == texts
    assert (tokenizer.size, tokenizer.sentinel_ids) == (len(reference), [3, 4])


def test_truncation_and_padding_left_in_a_file_are_ignored(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    saved(["x"], truncation=True, padding="max_length", max_length=3)
    saved.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert json.loads((tmp_path / "tokenizer.json").read_text())["truncation"]
    texts = ["the very old apple is here today", ""]
    assert ids(Tokenizer.load(tmp_path), texts) == ids(tokenizer, texts)


def test_decoding_skips_special_and_out_of_range_ids(tokenizer):
    assert tokenizer.decode([[0, *ids(tokenizer, ["old fox"])[0], 127]]) == ["old fox"]


def test_missing_or_invalid_tokenizer_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="has no tokenizer"):
        Tokenizer.load(tmp_path)
    train_sentencepiece(tmp_path / "spiece.model", pad_id=-1, unk_id=0, bos_id=1, eos_id=2)
    with pytest.raises(InputError, match="has no <pad> token"):
        Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="not a tokenizer"):
        Tokenizer.load(tmp_path)


def test_an_extended_vocabulary_round_trips_its_new_characters_without_adding_spaces(released, tmp_path):
    original = Tokenizer.load(released)
    texts = ['{"n": {"m": 2}}', "i<=9 x < y", "a\nb\n\n\tc", "مرحبا بك", "你好"]
    missing = original.missing_characters("".join(texts) + "｛ ")
    assert {"{", "<", "\n", "م"} <= set(missing) and not {"｛", " ", "a"} & set(missing)
    tokenizer = original.extended(missing)
    assert tokenizer.decode(ids(tokenizer, texts)) == texts and tokenizer.missing_characters("".join(texts)) == []
    assert (tokenizer.size, tokenizer.sentinel_ids) == (original.size + len(missing), original.sentinel_ids)
    assert ids(tokenizer, [*SPECIAL_TEXTS, "The end ."]) == ids(original, [*SPECIAL_TEXTS, "The end ."])
    tokenizer.save(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert exported(texts).input_ids == ids(tokenizer, texts) and not (tmp_path / "spiece.model").exists()
    assert exported.batch_decode(ids(tokenizer, texts), skip_special_tokens=True) == texts


def test_a_suffix_in_capitals_is_read_like_any_other(tiny_bert, tmp_path):
    original = Tokenizer.load(tiny_bert)
    (tmp_path / "VOCAB.TXT").write_text("\n".join(original.pieces))
    (tmp_path / "TOKENIZER.JSON").write_text(json.dumps(original.pipeline()))
    for file in tmp_path.iterdir():
        loaded = Tokenizer.load(file)
        assert (loaded.pieces, loaded.sentencepiece) == (original.pieces, None)


@pytest.mark.parametrize("content", ["", "\n \n"])
def test_an_empty_list_of_pieces_is_refused(content, tmp_path):
    (tmp_path / "vocab.txt").write_text(content)
    with pytest.raises(InputError, match=r"vocab\.txt is not a tokenizer that can be read: it is empty"):
        Tokenizer.load(tmp_path)
