import random
import re
import unicodedata

import pytest
import transformers

import spanloom
from spanloom.corpus.folder import Corpus
from spanloom.errors import InputError
from spanloom.tokenization import sentences
from spanloom.tokenization.normalizers import Normalizer
from spanloom.tokenization.tokenizer import Tokenizer

WORDS = ["سأل", "سال", "مسؤول", "كَتَبَ", "كتـــاب", "إلى", "مدرسة", "ﻻ", "في\u200f", "الـمدينة", "año", "Ano", "में", "٣"]


def plainly(line):
    """The cleaning, a character at a time."""
    spaced = "".join(" " if c in "\t\r\n" or unicodedata.category(c) == "Zs" else c for c in line)
    kept = "".join(c for c in spaced if c != "\ufffd" and unicodedata.category(c) not in ("Cc", "Cf"))
    return re.sub("[\u064b-\u0652\u0670\u0640]", "", unicodedata.normalize("NFKC", kept))


def lines(count):
    generator = random.Random(0)
    return [" ".join(generator.choices(WORDS, k=6)) + " كتاب." for _ in range(count)]


def test_the_character_rules_equal_a_plain_form():
    generator, arabic = random.Random(0), Normalizer.named("arabic")
    alphabet = "ab \t\x00\x7f\xa0\u2003\u200d\u200f\ufeff\ufffdاأبةىـَّٰﻻﷲﬁ２"
    for line in ("".join(generator.choices(alphabet, k=generator.randint(0, 9))) for _ in range(2000)):
        assert arabic.characters(line) == plainly(line)
    assert arabic.characters("﷼") == "ريال"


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
def test_each_step_is_a_switch(steps, expected):
    assert Normalizer.named(steps).document("أَبـي. لا\nEnglish\nﻻ\nـ") == expected


def test_an_unknown_step_is_refused():
    with pytest.raises(InputError, match="Did you mean 'diacritics'"):
        Normalizer.named("arabic,no-diacritic")


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        (sentences.arabic, ["هل جاء؟!", 'قال "نعم."', "ثم ذهب...", "انتهى"]),
        (
            sentences.arabic,
            ["قال د. أحمد إن النمو 2.5 أو ٣.٥ في المئة.", "انظر www.a.com/b.html أو a.b@c.org.", "شكرا"],
        ),
        (sentences.arabic, ["نقلت بي. بي. سي. الخبر.", "سأل عن كم.", "ثم سكت"]),
        (
            sentences.arabic,
            [" ".join(["كلمة"] * 60) + "، " + " ".join(["كلمة"] * 30) + "؛", " ".join(["كلمة"] * 30) + "، نعم."],
        ),
        (
            sentences.english,
            ["Dr. J. K. Lee of the U.S. Navy paid $3.50, i.e. too much.", '"Why?" she asked.', "No.", "See No. 5!"],
        ),
        (sentences.english, ['He said "stop."', "(They did.)", "3 left."]),
    ],
)
def test_sentences(split, expected):
    assert split(" ".join(expected)) == expected


def test_arabic_sentences_need_no_space():
    assert sentences.arabic("جاء الرجل.ثم ذهب") == ["جاء الرجل.", "ثم ذهب"]


@pytest.mark.parametrize(("kind", "size"), [("wordpiece", 120), ("unigram", 295)])
@pytest.mark.parametrize("given_to", ["tokenizer", "corpus"])
def test_the_rules_travel_with_the_tokenizer(tmp_path, kind, size, given_to):
    (text := tmp_path / "text.txt").write_text("\n".join([*lines(300), "only English here"]), encoding="utf-8")
    normalizer = "arabic" if given_to == "tokenizer" else None
    spanloom.train_tokenizer(text, kind=kind, size=size, normalizer=normalizer, out=tmp_path / "v")
    counts = spanloom.build_corpus(text, tokenizer=tmp_path / "v", normalizer="arabic", out=tmp_path / "c")["counts"]
    assert counts["dropped"] == 1 and counts["sentences"] == counts["documents"]

    corpus, exported = Corpus(tmp_path / "c"), transformers.AutoTokenizer.from_pretrained(tmp_path / "c/tokenizer")
    assert not (tmp_path / "c/tokenizer/spiece.model").exists()
    assert exported("\u200fكَتَـبَ ﻻ").input_ids == exported("كتب لا").input_ids != exported("كتب لأ").input_ids
    ends = [0, *corpus.document_ends(0).tolist()]
    stored = {tuple(corpus.tokens(0)[ends[at] : ends[at + 1]].tolist()) for at in range(len(ends) - 1)}
    assert stored == {tuple(exported(line, add_special_tokens=False).input_ids) for line in lines(300)}
    if given_to == "tokenizer":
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
@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_googles_vocabulary_file(tmp_path, pieces, settings, expected, start, end):
    listed = ["[PAD]", "[unused0]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "\u2028", *pieces]
    (tmp_path / "vocab.txt").write_bytes((start + end.join(listed) + end * 2).encode())
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(settings)
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.size == len(listed) and tokenizer.pad_id == 0
    assert tokenizer.encode(["Año [MASK]"])[0].ids == [listed.index(expected), 5]
