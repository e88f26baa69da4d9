"""What a column's name says about its content. The values decide wherever they can; names settle the rest."""

import re
from functools import lru_cache

from spanloom.readers.rows import fold_name

# Each pattern is matched against the words of a name, in lower case, without digits, and separated by spaces.
_PATTERNS = {
    "label": r"(\w+ ){0,2}(labels?|gold|goldstandard)( (text|name|id|ids|str|standard))?|ground truth|class|classes|y"
    r"|etiquet+[ae]|étiquette|метка|标签|標籤|ラベル|레이블",
    "output": r"(.* )?(targets?|tgt|outputs?|answers?|summary|highlights|response|completion|translation)( text| key)?",
    "class": r".*\b(class|categor(y|ies)|sentiment|polarity|intents?|topics?|queue|emotions?|stance|tags?)\b.*"
    r"|[ck]at[eé]gor[ií][ae]|klasse|clase|thema|категория|класс|тема|тональность"
    r"|类别|分类|カテゴリー?|(ال)?(فئة|تصنيف)",
    "code": r".*\bcodes?",
    "number": r".*\b(score|rating|stars|price|similarity|relatedness|amount|age|grade|value|salary)\b.*",
    "text": r"(.* )?(text|sentence|sent|tweet|review|comment|content|body|message|description|title|subject|headline"
    r"|question|query|context|passage|paragraph|premise|hypothesis|article|document|abstract|input|prompt|src"
    r"|instruction|utterance|string)s?( [abxy])?",
    "words": r"words?|tokens?|form",
    "identifier": r"(.* )?(id|ids|idx|index|uuid|guid|url|link|date|time|timestamp|start|end|offset|hash|utc)"
    r"|key|no|unnamed|from|to",
    "metadata": r"(.* )?(split|subset|fold|source|lang|language|domain|genre|author|user|username|annotator|rater"
    r"|version|year|file|filename|dataset|confidence|probability|count|length|likes|by)"
    r"|(pred|predicted|prediction|annotator|rater)( .*)?",
    "explanation": r".*\b(explanations?|rationale|reason|justification|notes?)\b.*",
}


@lru_cache(4096)
def name_meanings(name: str) -> frozenset[str]:
    """Return the keys of `_PATTERNS` that a column's name suggests, such as {"label", "identifier"} for `labelId`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200])
    words = re.findall(r"[^\W\d_]+", fold_name(spaced))
    if len(words) > 4:  # It is a sentence, such as a survey's question.
        return frozenset()
    meanings = {meaning for meaning, pattern in _PATTERNS.items() if re.fullmatch(pattern, " ".join(words))}
    # A column such as `predicted_label` or `sentiment_confidence` is about a target, and is not one.
    return frozenset(meanings - {"label", "class"} if "metadata" in meanings else meanings)
