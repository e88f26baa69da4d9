"""Exact match and token F1 for short answers."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable

from spanloom.metrics.outcomes import Outcomes, Statistic, mean_of_best_reference
from spanloom.metrics.words import split_on_spaces

_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)


def squad_tokenize(text: str) -> list[str]:
    """Tokenize as SQuAD's official script does, for English only: lowercase, without ASCII punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_DELETE_PUNCTUATION)).split()


def multilingual_tokenize(text: str) -> list[str]:
    """Tokenize in lowercase, dropping the punctuation of every script but no words."""
    text = text.lower().translate(_DELETE_PUNCTUATION)
    return split_on_spaces("".join(char for char in text if not unicodedata.category(char).startswith("P")))


def answer_exact_match(tokenize: Callable[[str], list[str]], outcomes: Outcomes) -> Statistic:
    return mean_of_best_reference(lambda reference, prediction: tokenize(reference) == tokenize(prediction), outcomes)


def answer_f1(tokenize: Callable[[str], list[str]], outcomes: Outcomes) -> Statistic:
    def f1(reference: str, prediction: str) -> float:
        expected, predicted = Counter(tokenize(reference)), Counter(tokenize(prediction))
        overlap = (expected & predicted).total()
        return 2 * overlap / (expected.total() + predicted.total()) if overlap else 0.0

    return mean_of_best_reference(f1, outcomes)
