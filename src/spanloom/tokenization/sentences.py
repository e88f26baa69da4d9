"""Rule-based sentence splitting for Arabic and English."""

import re
from collections.abc import Iterable
from itertools import pairwise

_MAX_WORDS = 100  # CAMeLBERT splits a longer sentence once more.
_DIACRITICS = "\u064b-\u0652\u0670\u0640"  # The Arabic diacritics, and the tatweel.
_LETTERS_AND_UNITS = (  # The Arabic spellings of the Latin letters, and then of units of measure.
    "ايه|إيه|اي|إي|آي|أي|بي|سي|دي|اف|إف|جي|اتش|إتش|جيه|كي|كيه|ال|إل|ام|إم|أم|ان|إن|أو|كيو|ار|آر|اس|إس|تي|يو|في|"
    "دبليو|اكس|إكس|واي|زد|كم|سم|مم|ملم|كغ|كجم|كغم|ملغ|مل|غم|جم"
)
_AMBIGUOUS = "أي|ان|إن|أم|أو|في|كي|كم"  # These are also words, so they are abbreviations only before another one.
_URL_OR_EMAIL = r"(?:https?://|www\.)\S*[^\s.?!؟،,;:\"'”’»)]|(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"
_ABBREVIATION = rf"(?:[\u0621-\u064a][{_DIACRITICS}]*|[A-Za-z]|{_LETTERS_AND_UNITS})"
_ARABIC_SCANNER = re.compile(  # The first alternatives consume the full stops that don't end a sentence.
    rf"{_URL_OR_EMAIL}|\d\.(?=\d)"
    rf"|(?<![^\W\d])(?<![{_DIACRITICS}])(?!(?:{_AMBIGUOUS})\.(?! ?{_ABBREVIATION}\b))"
    rf"(?:{_ABBREVIATION}\.(?!\.) ?)+"
    r"|(?P<end>[.?!؟]+[\"'”’»]?)"
)
_CLAUSE_END = re.compile("[,;:،؛]")

_ENGLISH_ABBREVIATION = re.compile(
    "mr|mrs|ms|dr|prof|sr|jr|st|mt|ft|gen|col|lt|sgt|capt|gov|sen|rep|rev|hon|vs|cf|al|approx|figs?|eq|vols?|pp|ch|"
    "sec|dept|inc|ltd|co|corp|bros|ave|blvd|jan|feb|apr|aug|sept?|oct|nov|dec"
)
_ENGLISH_END = re.compile(r"(?<![.?!])(?P<marks>[.?!]+)[\"'”’»)\]]*(?=\s+[\"'“‘«(\[]*(?P<next>\w))")
_LAST_WORD = re.compile(r"[\w.]*$")
_INITIALS = re.compile(r"(?:[^\W\d]{1,2}\.)+[^\W\d]|[A-Z]")


def split_arabic(line: str) -> list[str]:
    """Split after final punctuation, even with no space after it. Keep addresses, decimals and abbreviations intact."""
    sentences = _split_at(line, (match.end() for match in _ARABIC_SCANNER.finditer(line) if match["end"]))
    return [part for sentence in sentences for part in _split_if_long(sentence)]


def split_english(line: str) -> list[str]:
    """Split after final punctuation that precedes a capital or a digit, unless it ends an abbreviation or initial."""

    def ends_sentence(match: re.Match[str]) -> bool:
        word = _LAST_WORD.findall(line[max(0, match.start() - 16) : match.start()])[0]
        is_abbreviation = _ENGLISH_ABBREVIATION.fullmatch(word.lower()) or _INITIALS.fullmatch(word)
        precedes_number = word.lower() in ("no", "nos", "p") and match["next"].isdigit()
        return not match["next"].islower() and not (match["marks"] == "." and (is_abbreviation or precedes_number))

    return _split_at(line, (match.end() for match in _ENGLISH_END.finditer(line) if ends_sentence(match)))


def _split_if_long(sentence: str) -> list[str]:
    """Split a sentence of more than `_MAX_WORDS` words in two, at the last end of a clause within that limit."""
    words = sentence.split(maxsplit=_MAX_WORDS)
    if len(words) <= _MAX_WORDS:
        return [sentence]
    clause_ends = [match.end() for match in _CLAUSE_END.finditer(sentence, 0, len(sentence) - len(words[-1]))]
    return _split_at(sentence, clause_ends[-1:])


def _split_at(line: str, offsets: Iterable[int]) -> list[str]:
    return list(filter(None, (line[start:end].strip() for start, end in pairwise([0, *offsets, len(line)]))))
