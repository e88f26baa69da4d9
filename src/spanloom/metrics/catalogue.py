"""The metrics that a recipe can name."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from spanloom.errors import suggest
from spanloom.metrics import (
    classification,
    count_bounds,
    entities,
    explanations,
    label_sets,
    overlap,
    regression,
    tagging,
    votes,
)
from spanloom.metrics.answers import answer_exact_match, answer_f1, multilingual_tokenize, squad_tokenize
from spanloom.metrics.bounds import Bounds
from spanloom.metrics.counts import ClassCounts, Tally
from spanloom.metrics.custom import IMPORT_PATH, CustomMetric
from spanloom.metrics.outcomes import Outcomes, Statistic

MakeTally = Callable[[Outcomes], Tally]


class Metric(NamedTuple):
    statistic: Callable[[Outcomes], Statistic]
    method: str = ""  # how it is computed; this is stored with each score, and a change makes stored scores stale
    # Closed-form bounds that the interval must reach. The function returns None where the metric is undefined.
    bounds: Callable[[Outcomes], Bounds | None] | None = None
    is_share: bool = True  # It runs from 0, for all wrong, to 100, for all right.
    needs: str = ""  # "numbers" if the targets must be numbers, or the task key that must be set
    resamples: int = 1000  # for its bootstrap interval


def _count_metric(
    make_tally: MakeTally,
    score: Callable[[ClassCounts], float],
    bounds: Callable[[Tally], Bounds | None] | None,
    method: str,
) -> Metric:
    """Make a metric, in percent, from a function of the per-class counts and one that bounds it."""

    def statistic(outcomes: Outcomes) -> Statistic:
        tally = make_tally(outcomes)
        return lambda weights: 100 * score(tally.counts(weights))

    def percent_bounds(outcomes: Outcomes) -> Bounds | None:
        shares = bounds(make_tally(outcomes)) if bounds else None
        return (100 * shares[0], 100 * shares[1]) if shares else None

    prefix = "by word; " if make_tally is tagging.word_tally else ""
    return Metric(statistic, prefix + method, percent_bounds if bounds else None)


def _class_metric(make_tally: MakeTally, measure: str, classes: list[int], method: str) -> Metric:
    """Make the mean precision, recall or F1 of some classes."""
    score = partial(ClassCounts.mean_over_classes, measure=measure, classes=classes)
    bounds = partial(count_bounds.mean_over_classes, measure=measure, classes=classes)
    return _count_metric(make_tally, score, bounds, method)


def _f1_averages(make_tally: MakeTally) -> dict[str, Metric]:
    # With one label for each example or word, the micro average is the accuracy, and needs no other bounds.
    micro_bounds = count_bounds.f1_micro if make_tally is label_sets.tally else None
    averages = {
        "f1_macro": (ClassCounts.f1_macro, count_bounds.f1_macro, "mean over the labels that occur"),
        "f1_micro": (ClassCounts.f1_micro, micro_bounds, "over all labels at once"),
        "f1_weighted": (ClassCounts.f1_weighted, count_bounds.f1_weighted, "weighted by each label's references"),
    }
    return {name: _count_metric(make_tally, *definition) for name, definition in averages.items()}


def _by_vote(metric: Metric) -> Metric:
    """Make the metric score each group of rows once, by a majority vote."""
    bounds = metric.bounds
    return Metric(
        partial(votes.voted_statistic, metric.statistic),
        f"by group, from the most common output and target of its rows; {metric.method}",
        (lambda outcomes: bounds(votes.voted(outcomes))) if bounds else None,
        needs="group_by",
    )


def _number_metric(statistic: Callable[[Outcomes], Statistic], bounds: Callable[[Outcomes], Bounds]) -> Metric:
    return Metric(statistic, "an output that is no number counts as -1", bounds, is_share=False, needs="numbers")


def _correlation(statistic: Callable[[Outcomes], Statistic]) -> Metric:
    return _number_metric(statistic, partial(regression.correlation_bounds_of, statistic))


_ROUGE = "mean F-measure, best reference, no stemming, Unicode words, sentences split at closing punctuation"
_BLEU = "sacreBLEU, all references, case:mixed|eff:no|tok:intl|smooth:exp"
_SPANS = "whole entities, by type and character offsets"
_PER_CLASS = ("precision", "recall", "f1")  # These take a label, as in `recall:spam`.
_CUSTOM_RESAMPLES = 200  # There are fewer, because a user's function redoes all its work for each.
_TALLY_BY_KIND = {"tags": tagging.word_tally, "labels": label_sets.tally, "entities": entities.tally}

_ACCURACY = Metric(classification.accuracy, "the output equals a reference")
LABEL_METRICS = {
    "accuracy": _ACCURACY,
    "exact_match": _ACCURACY,
    "group_exact_match": Metric(classification.group_exact_match, "all outputs of a group are right", needs="group_by"),
    "f1": _class_metric(
        classification.binary_tally,
        "f1",
        [1],
        "of the second label; an output that is no label counts as the wrong one",
    ),
    **_f1_averages(classification.tally),
    "f1_macro_all": _count_metric(
        classification.tally, ClassCounts.f1_macro_all, count_bounds.f1_macro, "mean over all labels"
    )._replace(needs="labels"),
    "matthews_corrcoef": _count_metric(
        classification.tally,
        ClassCounts.matthews,
        count_bounds.matthews,
        "outputs that are no label form one more class",
    )._replace(is_share=False),
}
LABEL_METRICS |= {f"vote_{name}": _by_vote(LABEL_METRICS[name]) for name in ("accuracy", "f1_macro")}
METRICS = LABEL_METRICS | {
    "pearson_corrcoef": _correlation(regression.pearson),
    "spearman_corrcoef": _correlation(regression.spearman),
    "rmse": _number_metric(regression.rmse, regression.rmse_bounds),
    "mae": _number_metric(regression.mae, regression.mae_bounds),
    "squad_em": Metric(partial(answer_exact_match, squad_tokenize), "SQuAD 2.0 rule, best reference"),
    "squad_f1": Metric(partial(answer_f1, squad_tokenize), "SQuAD 2.0 rule, best reference"),
    "qa_em": Metric(partial(answer_exact_match, multilingual_tokenize), "multilingual rule, best reference"),
    "qa_f1": Metric(partial(answer_f1, multilingual_tokenize), "multilingual rule, best reference"),
    **{name: Metric(partial(overlap.rouge, name), _ROUGE) for name in ("rouge1", "rouge2", "rougeL", "rougeLsum")},
    "bleu": Metric(overlap.bleu, _BLEU),
    "chrf": Metric(overlap.chrf, "sacreBLEU, all references, case:mixed|eff:yes|nc:6|nw:0|space:no"),
    "explanation_bleu": Metric(
        explanations.explanation_bleu, f"of the first explanation; {_BLEU}", needs="explanation"
    ),
    "explanation_length": Metric(
        explanations.explanation_length,
        "mean characters, 0 where there is none",
        explanations.explanation_length_bounds,
        is_share=False,
        needs="explains",
    ),
    "explanation_share": Metric(explanations.explanation_share, "outputs with an explanation", needs="explains"),
}
ANSWER_METRICS = {name: METRICS[name] for name in ("squad_em", "squad_f1", "qa_em", "qa_f1")}
ENTITY_METRICS = {
    f"entity_{measure}": _class_metric(tagging.entity_tally, measure, [0], "whole entities, as conlleval reads them")
    for measure in _PER_CLASS
}
_WORD_ACCURACY = Metric(tagging.word_accuracy, f"by word; {_ACCURACY.method}")
_SUBSET_ACCURACY = Metric(label_sets.subset_accuracy, "all labels of a row are right")
# A task whose target holds several labels has these in place of `METRICS`. The key is the task's `predicts`.
_METRICS_BY_KIND = {
    "tags": {"accuracy": _WORD_ACCURACY, **_f1_averages(tagging.word_tally), "exact_match": _ACCURACY} | ENTITY_METRICS,
    "labels": {"accuracy": _SUBSET_ACCURACY, "exact_match": _SUBSET_ACCURACY, **_f1_averages(label_sets.tally)},
    "entities": {
        **{f"entity_{measure}": _class_metric(entities.pooled_tally, measure, [0], _SPANS) for measure in _PER_CLASS},
        "f1_macro": _f1_averages(entities.tally)["f1_macro"],
        "exact_match": _ACCURACY,
    },
    "span": ANSWER_METRICS,
}


def class_tally(outcomes: Outcomes, kind: str | None) -> Tally:
    """Tally each label, or each entity type, of a task that predicts `kind`."""
    make_tally = _TALLY_BY_KIND.get(kind or "", classification.tally)
    return tagging.tally_by_type(outcomes) if make_tally is tagging.word_tally else make_tally(outcomes)


def lower_is_better(metric: str) -> bool:
    return metric in ("rmse", "mae", "loss", "perplexity", "masked_lm_loss", "next_sentence_loss")


def value_range(metric: str) -> tuple[float, float]:
    if lower_is_better(metric) or metric == "explanation_length":
        return 0, math.inf
    return (-100, 100) if metric.endswith("corrcoef") else (0, 100)


def is_custom_metric(name: str) -> bool:
    """Return whether `name` is the import path of a user's function."""
    return name.partition(":")[0] not in _PER_CLASS and IMPORT_PATH.fullmatch(name) is not None


def reported_name(name: str) -> str:
    """Return the name under which a score is reported. For a custom metric, it is the function's name."""
    return name.replace(":", ".").rpartition(".")[2] if is_custom_metric(name) else name


def find_metric(name: str, labels: Sequence[str], kind: str | None = None) -> Metric:
    """Return the metric `name` for a task with these `labels` that predicts `kind`, or raise ValueError."""
    if is_custom_metric(name):
        custom = CustomMetric(name)
        return Metric(custom, custom.method, is_share=False, resamples=_CUSTOM_RESAMPLES)
    measure, colon, suffix = name.partition(":")
    if colon and measure in _PER_CLASS:
        selected = [suffix] if suffix in labels else suffix.split("+")
        for label in selected:
            if label not in labels:
                hint = suggest(label, labels) or "List them."
                raise ValueError(f"{label!r} is not among the task's `labels`. {hint}")
        classes = [labels.index(label) for label in selected]
        method = "of that label against all others" if len(classes) == 1 else "the plain mean over those labels"
        return _class_metric(_TALLY_BY_KIND.get(kind or "", classification.tally), measure, classes, method)
    metrics = _METRICS_BY_KIND.get(kind or "", METRICS)
    if name not in metrics:
        known = [*metrics, *(f"{measure}:LABEL" for measure in _PER_CLASS), "MODULE:FUNCTION"]
        if name in METRICS or name in ENTITY_METRICS:
            raise ValueError(f"{name} is not for a task that predicts {kind}. Choose from: {', '.join(known)}.")
        raise ValueError(f"unknown metric {name!r}. {suggest(name, [*known, *ENTITY_METRICS], len(known))}")
    if name == "f1" and len(labels) != 2:
        raise ValueError(
            "f1 needs two `labels`, of which the second is the positive one. For more labels use f1_macro, "
            "f1_weighted or f1:LABEL, and for free text use squad_f1 or qa_f1."
        )
    return metrics[name]
