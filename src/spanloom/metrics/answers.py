"""Exact match and token F1 for short answers, by the rules of SQuAD 2.0's official script."""

import operator
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

from spanloom.metrics.outcomes import Outcomes, Statistic, weighted_mean
from spanloom.metrics.words import split_on_spaces

_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)
NO_ANSWER = "unanswerable"  # T5 writes this where SQuAD 2.0 has an empty answer.
Tokenize = Callable[[str], list[str]]


def squad_tokenize(text: str) -> list[str]:
    """Tokenize as SQuAD's official script does, for English only: lowercase, without ASCII punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_DELETE_PUNCTUATION)).split()


def multilingual_tokenize(text: str) -> list[str]:
    """Tokenize in lowercase, dropping the punctuation of every script but no words."""
    text = text.lower().translate(_DELETE_PUNCTUATION)
    return split_on_spaces("".join(char for char in text if not unicodedata.category(char).startswith("P")))


def answer_exact_match(tokenize: Tokenize, outcomes: Outcomes) -> Statistic:
    return weighted_mean(_best_score(operator.eq, tokenize, *pair) for pair in outcomes.pairs())


def answer_f1(tokenize: Tokenize, outcomes: Outcomes) -> Statistic:
    return weighted_mean(best_f1(tokenize, *pair) for pair in outcomes.pairs())


def best_f1(tokenize: Tokenize, references: Sequence[str], prediction: str) -> float:
    return _best_score(_token_f1, tokenize, references, prediction)


def _token_f1(expected: list[str], predicted: list[str]) -> float:
    if not expected or not predicted:
        return expected == predicted
    overlap = (Counter(expected) & Counter(predicted)).total()
    return 2 * overlap / (len(expected) + len(predicted))


def _best_score(
    score: Callable[[list[str], list[str]], float], tokenize: Tokenize, references: Sequence[str], prediction: str
) -> float:
    """Return one example's best `score`. A reference without tokens counts only if the example has no other."""

    def answer(tokens: list[str]) -> list[str]:
        return [] if tokens == [NO_ANSWER] else tokens

    expected = list(filter(None, map(tokenize, references))) or [[]]
    predicted = answer(tokenize(prediction))
    return max(score(answer(tokens), predicted) for tokens in expected)
