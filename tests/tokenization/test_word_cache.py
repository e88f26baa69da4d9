"""The cache of words, and the shortcuts for long texts, against the plain tokenizer."""

import random

import pytest

from spanloom.sources.lookup import find_tokenizer
from spanloom.tasks import truncation
from spanloom.tasks.encoder_inputs import encode_for_encoder
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.seq2seq_inputs import encode_seq2seq_inputs
from spanloom.tasks.template import Template
from spanloom.tokenization.word_cache import WordCache
from tests.helpers import FILLER

PIECES = [
    "the",
    "Fox",
    "'s",
    "12",
    ",",
    ".",
    "é",
    "e\u0301",
    "\u0301",
    "´",
    "¨",
    "½",
    "…",
    "ß",
    "Σ",
    "中",
    "文",
    "سَأل",
    "ـ",
    "ً",
]
PIECES += [
    "ำ",
    "ﾞ",
    "🙂",
    "🏽",
    "▁",
    "Ġ",
    "##",
    "{",
    "\ufffd",
    "<mask>",
    "[MASK]",
    "</s>",
    "<unk>",
    "[UNK]",
    "<extra_id_0>",
]
SPACES = [" "] * 30 + ["  ", "\n", "\t", "\xa0", "\u200b", "\0"]
RELEASED = [
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
]


def assert_same_ids(tokenizer):
    rng = random.Random(0)
    words = ["".join(rng.choices(PIECES, k=rng.randint(1, 3))) for _ in range(400)] + FILLER * 40 + PIECES + [""]
    texts = ["".join(rng.choice(SPACES) + rng.choice(words) for _ in range(rng.randint(0, 5)))[1:] for _ in range(3000)]
    expected = tokenizer.plain_ids(texts)
    cache = WordCache(tokenizer)
    assert cache.ids(texts).as_lists() == expected
    calls = []
    tokenizer.plain_ids = lambda texts, plain=tokenizer.plain_ids: calls.extend(texts) or plain(texts)
    assert cache.ids(texts).as_lists() == expected and len(calls) < 0.7 * len(texts)


def test_tiny_tokenizers_give_the_same_ids(tiny_model, tiny_bert, tiny_roberta):
    for model in (tiny_model, tiny_bert, tiny_roberta):
        assert_same_ids(find_tokenizer(model))
    assert_same_ids(find_tokenizer(tiny_model).extended(["{", "\n"]).with_rules(["no-diacritics", "alef"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED)
def test_released_tokenizers_give_the_same_ids(name):
    assert_same_ids(find_tokenizer(name))


@pytest.mark.parametrize("truncate", [None, "b"])
def test_only_what_can_be_kept_of_a_huge_cell_is_tokenized(tiny_model, tiny_bert, monkeypatch, truncate):
    prompt = Prompt(input=["say {a} and", "{b} now"], input_length=24, truncate=truncate, predicts="label")
    long, short = " ".join(FILLER * 500), "the old fox"
    texts = [
        Template(prompt.input).render({"a": a, "b": b})
        for a in (long, short, f"a{' ' * 5000}{short}")
        for b in (long, short)
    ]

    def encode():
        encoder_inputs = encode_for_encoder(texts, prompt, find_tokenizer(tiny_bert))
        return [row[:3] for (row,) in encoder_inputs], encode_seq2seq_inputs(
            texts, prompt, find_tokenizer(tiny_model)
        ).ids.ids.tolist()

    assert (
        max(len(truncation.drop_unreachable(text, 24, find_tokenizer(tiny_bert)).string) for text in texts[:4])
        < len(long) / 2
    )
    shortened = encode()
    monkeypatch.setattr(truncation, "MAX_CHARACTERS_PER_TOKEN", 10**6)
    assert shortened == encode()


def test_only_the_start_of_a_huge_word_is_tokenized_for_tagging(tiny_bert, monkeypatch):
    tokenizer = find_tokenizer(tiny_bert)
    prompt = Prompt(input="{a}", input_length=16, predicts="tags")
    expected = encode_for_encoder([Template("{a}").render({"a": f"the {'a-' * 20} fox"})], prompt, tokenizer)
    lengths = []
    monkeypatch.setattr(
        tokenizer, "encode", lambda texts, encode=tokenizer.encode: lengths.extend(map(len, texts)) or encode(texts)
    )
    windows = encode_for_encoder([Template("{a}").render({"a": f"the {'a-' * 50_000} fox"})], prompt, tokenizer)
    assert [window.ids for window in windows[0]] == [window.ids for window in expected[0]] and max(lengths) < 2000
