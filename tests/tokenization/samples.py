"""Texts and tokenizers on which two ways to tokenize are compared."""

import random

from spanloom.sources.model_source import find_model

PLAIN_TEXT = "The old fox, naïve as ever, saw 12 hammers."
_PARTS = [
    *["a", "Hello", "wörld", "fox", " ", " ", " ", "  ", "\t", "\n", "\xa0", "\u3000", ".", ",", '"', "0", "12"],
    *["中文", "ภาษาไทย", "हिन्दी", "한국어", "مَرْحَبًا", "جميـــل", "ΑΣ", "İ", "ß", "ﬁ", "²", "…", "ＡＢ", "ﷺ"],
    *["☃", "🙂", "👨‍👩‍👧", "\x00", "\ufffd", "▁", "##", "</s>", "<unk>", "[UNK]", "[MASK]", "<mask>", "<extra_id_0>"],
]
_generator = random.Random(0)
ODD_TEXTS = ["".join(_generator.choices(_PARTS, k=_generator.randint(0, 8))) for _ in range(400)]
_RELEASED = [
    "google-t5/t5-small",
    "google/flan-t5-small",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "albert/albert-base-v2",
    "answerdotai/ModernBERT-base",
]


def released_tokenizers():
    return {name: find_model(name).folder for name in _RELEASED}
