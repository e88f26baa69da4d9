"""The steps of `--normalizer`, sentence splitting, and reading a vocab.txt."""

import random
import re
import unicodedata
from itertools import pairwise

import pytest
import transformers

import spanloom
from spanloom.corpus.folder import Corpus
from spanloom.errors import InputError
from spanloom.tokenization import sentences
from spanloom.tokenization.normalizers import Normalizer
from spanloom.tokenization.tokenizer import Tokenizer

WORDS = ["سأل", "سال", "مسؤول", "كَتَبَ", "كتـــاب", "إلى", "مدرسة", "ﻻ", "في\u200f", "الـمدينة", "año", "Ano", "में", "٣"]


def reference_normalize(line):
    """Apply the Arabic character rules in plain Python, one character at a time."""
    spaced = "".join(" " if c in "\t\r\n" or unicodedata.category(c) == "Zs" else c for c in line)
    kept = "".join(c for c in spaced if c != "\ufffd" and unicodedata.category(c) not in ("Cc", "Cf"))
    return re.sub("[\u064b-\u0652\u0670\u0640]", "", unicodedata.normalize("NFKC", kept))


def arabic_lines(count):
    generator = random.Random(0)
    return [" ".join(generator.choices(WORDS, k=6)) + " كتاب." for _ in range(count)]


def test_the_character_rules_equal_a_reference_implementation():
    generator = random.Random(0)
    arabic = Normalizer.parse("arabic")
    alphabet = "ab \t\x00\x7f\xa0\u2003\u200d\u200f\ufeff\ufffdاأبةىـَّٰﻻﷲﬁ２"
    for line in ("".join(generator.choices(alphabet, k=generator.randint(0, 9))) for _ in range(2000)):
        assert arabic.normalize_characters(line) == reference_normalize(line)
    assert arabic.normalize_characters("﷼") == "ريال"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (None, "أَبـي. لا\nEnglish\nﻻ\nـ"),
        ("arabic", "أبي.\nلا"),
        ("arabic,no-diacritics", "أَبي.\nلا"),
        ("arabic, no-tatweel, alef", "ابـي.\nلا\nـ"),
        ("arabic,no-arabic-lines,line-sentences", "أبي. لا\nEnglish\nلا"),
    ],
)
def test_each_step_can_be_switched_on_and_off(steps, expected):
    assert Normalizer.parse(steps).normalize("أَبـي. لا\nEnglish\nﻻ\nـ") == expected


def test_an_unknown_step_is_refused():
    with pytest.raises(InputError, match="Did you mean 'diacritics'"):
        Normalizer.parse("arabic,no-diacritic")


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        (sentences.split_arabic, ["هل جاء؟!", 'قال "نعم."', "ثم ذهب...", "انتهى"]),
        (
            sentences.split_arabic,
            ["قال د. أحمد إن النمو 2.5 أو ٣.٥ في المئة.", "انظر www.a.com/b.html أو a.b@c.org.", "شكرا"],
        ),
        (sentences.split_arabic, ["نقلت بي. بي. سي. الخبر.", "سأل عن كم.", "ثم سكت"]),
        (
            sentences.split_arabic,
            [" ".join(["كلمة"] * 60) + "، " + " ".join(["كلمة"] * 30) + "؛", " ".join(["كلمة"] * 30) + "، نعم."],
        ),
        (
            sentences.split_english,
            ["Dr. J. K. Lee of the U.S. Navy paid $3.50, i.e. too much.", '"Why?" she asked.', "No.", "See No. 5!"],
        ),
        (sentences.split_english, ['He log_text "stop."', "(They did.)", "3 left."]),
    ],
)
def test_sentence_splitting(split, expected):
    assert split(" ".join(expected)) == expected


def test_arabic_sentences_need_no_space():
    assert sentences.split_arabic("جاء الرجل.ثم ذهب") == ["جاء الرجل.", "ثم ذهب"]


@pytest.mark.parametrize(("kind", "size"), [("wordpiece", 120), ("unigram", 295)])
@pytest.mark.parametrize("first_applied_to", ["tokenizer", "corpus"])
def test_the_rules_travel_with_the_tokenizer(tmp_path, kind, size, first_applied_to):
    text = tmp_path / "text.txt"
    text.write_text("\n".join([*arabic_lines(300), "only English here"]), encoding="utf-8")
    normalizer = "arabic" if first_applied_to == "tokenizer" else None
    spanloom.train_tokenizer(text, kind=kind, size=size, normalizer=normalizer, out=tmp_path / "v")
    counts = spanloom.build_corpus(text, tokenizer=tmp_path / "v", normalizer="arabic", out=tmp_path / "c")["counts"]
    assert counts["dropped"] == 1 and counts["sentences"] == counts["documents"]

    corpus = Corpus(tmp_path / "c")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "c/tokenizer")
    assert not (tmp_path / "c/tokenizer/spiece.model").exists()
    assert exported("\u200fكَتَـبَ ﻻ").input_ids == exported("كتب لا").input_ids != exported("كتب لأ").input_ids
    ends = [0, *corpus.document_ends(0).tolist()]
    stored = {tuple(corpus.tokens(0)[start:end].tolist()) for start, end in pairwise(ends)}
    assert stored == {tuple(exported(line, add_special_tokens=False).input_ids) for line in arabic_lines(300)}
    if first_applied_to == "tokenizer":
        with pytest.raises(InputError, match="itself has the step diacritics"):
            spanloom.build_corpus(text, tokenizer=tmp_path / "v", normalizer="arabic,no-diacritics", out=tmp_path / "d")
    assert corpus.tokenizer.with_rules(["alef"]).rules == ["controls", "nfkc", "diacritics", "tatweel", "alef"]


@pytest.mark.parametrize(
    ("pieces", "settings", "expected"),
    [
        (["ano", "año", "Año"], None, "Año"),
        (["ano", "año"], None, "año"),
        (["ano"], None, "ano"),
        (["ano", "año", "Año"], '{"do_lower_case": true}', "ano"),
        (["ano", "año", "Año"], '{"do_lower_case": true, "strip_accents": false}', "año"),
    ],
)
@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_vocab_txt_takes_its_casing_from_its_config_or_its_tokens(tmp_path, pieces, settings, expected, bom, newline):
    tokens = ["[PAD]", "[unused0]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "\u2028", *pieces]
    (tmp_path / "vocab.txt").write_bytes((bom + newline.join(tokens) + newline * 2).encode())
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(settings)
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.size == len(tokens) and tokenizer.pad_id == 0
    assert tokenizer.encode(["Año [MASK]"])[0].ids == [tokens.index(expected), 5]
