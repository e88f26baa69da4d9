"""Warns when the text for a tagger has not been split into words, so that it gets too few tags."""

import logging
from collections.abc import Iterable

import regex

from spanloom.errors import quote
from spanloom.readers.rows import word_spans

log = logging.getLogger(__name__)
_ATTACHED_PUNCTUATION = regex.compile(
    r"""
    ^\p{P}+[\p{L}\p{N}]
    | [\p{L}\p{M}\p{N}]\p{P}+$
    | [\p{L}\p{M}] (?![.:]) [\p{Terminal_Punctuation}\p{Ps}\p{Pe}] \p{L}  # Hyphens, apostrophes and dots join words.
    """,
    regex.VERBOSE,
)
# Longer than a word, in the scripts that are written without spaces.
_UNSPACED_PHRASE = regex.compile(r"[\p{Han}\p{Hiragana}]{8}|[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{24}")


def warn_of_unsplit_words(texts: Iterable[str]) -> bool:
    """Warn of the first word that should have been split, and return whether there is one."""
    for text in texts:
        for start, end in word_spans(text):
            word = text[start:end]
            if _UNSPACED_PHRASE.search(word):
                log.warning(
                    "What stands between spaces gets one tag, so put spaces between the words in %s.", quote(word)
                )
                return True
            if _ATTACHED_PUNCTUATION.search(word):
                log.warning("What stands between spaces gets one tag, so separate the punctuation in %s.", quote(word))
                return True
    return False
