"""The pre-training metrics, which are computed on the held-out part of a corpus."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from spanloom.metrics.outcomes import Statistic

# Keys of a score's `counts`. A hidden token is one that the input does not show, so it can't be copied.
HIDDEN_TOKEN_LOSS = "hidden_token_loss"
UNIGRAM_ENTROPY = "unigram_entropy"


class _Ratio(NamedTuple):
    """A metric that divides the sums of two columns of the saved per-example results."""

    numerator: str
    denominator: str
    method: str  # A description, which is stored with the score.
    transform: Callable[[float], float] = float

    @property
    def is_share(self) -> bool:
        return self.transform is _percent

    def statistic(self, lines: Sequence[dict[str, Any]]) -> Statistic:
        numerators = np.array([line[self.numerator] for line in lines], float)
        denominators = np.array([line[self.denominator] for line in lines], float)
        return lambda weights: self.transform(weights @ numerators / (weights @ denominators))


def _percent(fraction: float) -> float:
    return float(100 * fraction)


# The columns "right" and "pair_right" count correct predictions.
PRETRAINING_METRICS = {
    "loss": _Ratio("loss", "tokens", "cross-entropy in nats for each target token, sentinels and end token included"),
    "perplexity": _Ratio("loss", "tokens", "e to the loss", lambda loss: float(np.exp(min(700, loss)))),
    "token_accuracy": _Ratio(
        "right", "tokens", "target tokens that are the likeliest, given the true ones before them", _percent
    ),
    "masked_lm_loss": _Ratio("loss", "tokens", "cross-entropy in nats for each chosen token"),
    "masked_lm_accuracy": _Ratio("right", "tokens", "chosen tokens that are the likeliest", _percent),
    "next_sentence_loss": _Ratio("pair_loss", "pairs", "cross-entropy in nats for each pair"),
    "next_sentence_accuracy": _Ratio("pair_right", "pairs", "pairs that are judged rightly", _percent),
}
