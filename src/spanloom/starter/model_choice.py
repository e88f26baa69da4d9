"""Suggests a released model for a task, by the kind of output and by the language and script of the text."""

from collections.abc import Iterable

import regex

from spanloom.models import released

_ENGLISH_WORDS = frozenset(
    [
        "the",
        "of",
        "and",
        "to",
        "is",
        "are",
        "was",
        "were",
        "it",
        "that",
        "this",
        "with",
        "for",
        "on",
        "not",
        "you",
        "my",
        "your",
        "have",
        "has",
        "be",
        "from",
        "at",
        "what",
        "how",
        "why",
        "which",
    ]
)
_OTHER_WORDS = frozenset(
    [
        "de",
        "la",
        "le",
        "el",
        "en",
        "der",
        "und",
        "ist",
        "das",
        "que",
        "di",
        "il",
        "het",
        "een",
        "och",
        "og",
        "jest",
        "nie",
        "bir",
        "ve",
        "yang",
        "và",
    ]
)
_SCRIPTS_ONLY_IN_WIDEST = regex.compile(r"[\p{Ethiopic}\p{Khmer}\p{Lao}\p{Sinhala}\p{Oriya}]")


def is_english(texts: Iterable[str]) -> bool:
    """Return whether the texts are in ASCII letters, with English function words and few of other languages."""
    words = regex.findall(r"\p{L}+", " ".join(texts).lower())
    english = sum(word in _ENGLISH_WORDS for word in words)
    foreign = sum(word in _OTHER_WORDS or not word.isascii() for word in words)
    has_few_words = len(set(words)) < 50  # Labels and keywords show no language.
    return english > max(0.04 * len(words), 5 * foreign) or (has_few_words and not foreign)


def suggest_model(
    generates: bool, texts: list[str], targets: list[str], wants_sentence_encoder: bool
) -> tuple[str, str]:
    """Return a model's name, and a comment on the choice. `targets` matter only if the model `generates` them."""
    if generates and is_english(texts) and is_english(texts[:20] + targets):
        return released.STARTER_MODEL, f"It writes English text. Stronger: {released.STRONGER_MODEL}."
    if generates:
        return (
            released.MULTILINGUAL_MODEL,
            "It writes text in 101 languages, and needs thousands of rows to learn a task.",
        )
    if is_english(texts) and wants_sentence_encoder:
        return released.ENGLISH_SENTENCE_ENCODER, "A sentence encoder for English. It suits few rows."
    if is_english(texts):
        return released.ENGLISH_ENCODER, f"An encoder for English. Twice as fast: {released.FAST_ENGLISH_ENCODER}."
    text = " ".join(texts)
    if len(_SCRIPTS_ONLY_IN_WIDEST.findall(text)) > len(text) / 20:
        return released.WIDEST_ENCODER, "An encoder whose vocabulary has the script of this text."
    if wants_sentence_encoder:
        return released.MULTILINGUAL_SENTENCE_ENCODER, "A sentence encoder for 50 languages. It suits few rows."
    return released.MULTILINGUAL_ENCODER, f"An encoder for 104 languages. For English: {released.ENGLISH_ENCODER}."
