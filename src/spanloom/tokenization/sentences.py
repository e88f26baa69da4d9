"""Cuts a line into sentences, by rules."""

import re
from collections.abc import Iterable
from itertools import pairwise

_LONGEST = 100  # words, past which CAMeLBERT cuts a sentence once more
_ARABIC_MARKS = "\u064b-\u0652\u0670\u0640"
_ARABIC_SHORT = (  # the names of the Latin letters, and then units
    "ايه|إيه|اي|إي|آي|أي|بي|سي|دي|اف|إف|جي|اتش|إتش|جيه|كي|كيه|ال|إل|ام|إم|أم|ان|إن|أو|كيو|ار|آر|اس|إس|تي|يو|في|"
    "دبليو|اكس|إكس|واي|زد|كم|سم|مم|ملم|كغ|كجم|كغم|ملغ|مل|غم|جم"
)
_IN_RUNS_ONLY = "أي|ان|إن|أم|أو|في|كي|كم"  # These are words too.
_ADDRESS = r"(?:https?://|www\.)\S*[^\s.?!؟،,;:\"'”’»)]|(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"
_SHORT = rf"(?:[\u0621-\u064a][{_ARABIC_MARKS}]*|[A-Za-z]|{_ARABIC_SHORT})"
_ARABIC = re.compile(
    rf"{_ADDRESS}|\d\.(?=\d)"
    rf"|(?<![^\W\d])(?<![{_ARABIC_MARKS}])(?!(?:{_IN_RUNS_ONLY})\.(?! ?{_SHORT}\b))"
    rf"(?:{_SHORT}\.(?!\.) ?)+"
    r"|(?P<end>[.?!؟]+[\"'”’»]?)"
)
_CLAUSE_END = re.compile("[,;:،؛]")

_ENGLISH_SHORT = re.compile(
    "mr|mrs|ms|dr|prof|sr|jr|st|mt|ft|gen|col|lt|sgt|capt|gov|sen|rep|rev|hon|vs|cf|al|approx|figs?|eq|vols?|pp|ch|"
    "sec|dept|inc|ltd|co|corp|bros|ave|blvd|jan|feb|apr|aug|sept?|oct|nov|dec"
)
_ENGLISH_END = re.compile(r"(?<![.?!])(?P<marks>[.?!]+)[\"'”’»)\]]*(?=\s+[\"'“‘«(\[]*(?P<next>\w))")
_LAST_WORD = re.compile(r"[\w.]*$")
_INITIALS = re.compile(r"(?:[^\W\d]{1,2}\.)+[^\W\d]|[A-Z]")


def arabic(line: str) -> list[str]:
    """After a run of closing marks, with or without a space. Addresses, decimals and abbreviations stay whole."""
    sentences = _cut(line, (found.end() for found in _ARABIC.finditer(line) if found["end"]))
    return [part for sentence in sentences for part in _shortened(sentence)]


def english(line: str) -> list[str]:
    """After closing marks, if a capital or a digit follows and they don't end a title or an initial."""

    def ends(found: re.Match[str]) -> bool:
        word = _LAST_WORD.findall(line[max(0, found.start() - 16) : found.start()])[0]
        is_short = _ENGLISH_SHORT.fullmatch(word.lower()) or _INITIALS.fullmatch(word)
        is_number = word.lower() in ("no", "nos", "p") and found["next"].isdigit()
        return not found["next"].islower() and not (found["marks"] == "." and (is_short or is_number))

    return _cut(line, (found.end() for found in _ENGLISH_END.finditer(line) if ends(found)))


def _shortened(sentence: str) -> list[str]:
    words = sentence.split(maxsplit=_LONGEST)
    if len(words) <= _LONGEST:
        return [sentence]
    commas = [found.end() for found in _CLAUSE_END.finditer(sentence, 0, len(sentence) - len(words[-1]))]
    return _cut(sentence, commas[-1:])


def _cut(line: str, ends: Iterable[int]) -> list[str]:
    return list(filter(None, (line[start:end].strip() for start, end in pairwise([0, *ends, len(line)]))))
