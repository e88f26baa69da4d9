"""ROUGE, BLEU and chrF. Each comes from its reference library, which is imported only when needed."""

from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import numpy as np

from spanloom.metrics.outcomes import Outcomes, Statistic, mean_of_best_reference
from spanloom.metrics.words import one_sentence_per_line, split_words


def rouge(kind: str, outcomes: Outcomes) -> Statistic:
    """Score the mean F-measure of a ROUGE variant such as "rouge1", without stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=split_words))

    def f_measure(reference: str, prediction: str) -> float:
        # rougeLsum needs one sentence per line, and T5 can't write a line break.
        return float(scorer.score(one_sentence_per_line(reference), one_sentence_per_line(prediction))[kind].fmeasure)

    return mean_of_best_reference(f_measure, outcomes)


def bleu(outcomes: Outcomes) -> Statistic:
    """Score corpus BLEU with the settings of the T5 paper."""
    from sacrebleu.metrics.bleu import BLEU

    return _corpus_statistic(BLEU(tokenize="intl", smooth_method="exp", force=True), outcomes)


def chrf(outcomes: Outcomes) -> Statistic:
    from sacrebleu.metrics.chrf import CHRF

    return _corpus_statistic(CHRF(), outcomes)


def _corpus_statistic(metric: Any, outcomes: Outcomes) -> Statistic:
    """Count n-grams once per example, and sum the counts for each resample, as sacreBLEU's own bootstrap does."""
    rows = [row for row, references in enumerate(outcomes.references) if references]
    if not rows:
        return lambda weights: 0.0
    streams = [list(stream) for stream in zip_longest(*(outcomes.references[row] for row in rows))]
    counts = np.array(metric._extract_corpus_statistics([outcomes.predictions[row] for row in rows], streams), float)
    return lambda weights: min(100.0, float(metric._compute_score_from_stats((weights[rows] @ counts).tolist()).score))
