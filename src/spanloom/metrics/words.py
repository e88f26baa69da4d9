"""Splits text in any script into words and sentences, for the metrics that compare them."""

import regex

# Scripts that put no spaces between words are compared one character at a time.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[[{_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+", regex.V1)
_NON_SPACE = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+")
_SENTENCE_BREAK = regex.compile(r"\n|(?<=[.!?؟۔।][\"'”’»)]?)\s+|(?<=[。！？])")


def split_words(text: str) -> list[str]:
    """Return the lowercased runs of letters, marks and digits. On ASCII these equal the tokens of `rouge_score`."""
    return list(_WORD.findall(text.lower()))


def split_on_spaces(text: str) -> list[str]:
    """Split at whitespace, and around each character of a script that has no spaces."""
    return list(_NON_SPACE.findall(text))


def one_sentence_per_line(text: str) -> str:
    return "\n".join(sentence for sentence in _SENTENCE_BREAK.split(text) if sentence.strip())
