"""The metrics that a recipe can name."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from spanloom.errors import suggest
from spanloom.metrics import classification, explanations, label_sets, overlap, regression, tagging
from spanloom.metrics.answers import answer_exact_match, answer_f1, multilingual_tokenize, squad_tokenize
from spanloom.metrics.classification import ClassCounts, statistic_from_counts
from spanloom.metrics.custom import IMPORT_PATH, CustomMetric
from spanloom.metrics.outcomes import Outcomes, Statistic


class Metric(NamedTuple):
    statistic: Callable[[Outcomes], Statistic]
    method: str = ""  # what a reader must know to compare the score with another's; stored with it
    is_proportion: bool = False
    extremes: tuple[int, ...] = (0, 100)  # the values that mean all wrong and all right
    needs: str = ""  # "numbers" as targets, or a key of the task
    resamples: int = 1000


_ROUGE = "mean F-measure, best reference, no stemming, Unicode words, sentences split at closing punctuation"
_BLEU = "sacreBLEU, all references, case:mixed|eff:no|tok:intl|smooth:exp"
_NUMBERS = "an output that is no number counts as -1"
_OWN_RESAMPLES = 200  # A user's function does all its work anew for each.

METRICS = {
    "accuracy": Metric(classification.accuracy, "the output equals a reference", is_proportion=True),
    "exact_match": Metric(classification.accuracy, "the output equals a reference", is_proportion=True),
    "group_exact_match": Metric(
        classification.group_exact_match, "all outputs of a group are right", is_proportion=True, needs="group_by"
    ),
    "f1": Metric(classification.f1_binary, "of the second label; an output that is no label counts as the wrong one"),
    "f1_macro": Metric(partial(statistic_from_counts, ClassCounts.f1_macro), "mean over the labels that occur"),
    "f1_macro_all": Metric(classification.f1_macro_all, "mean over all labels", needs="labels"),
    "f1_weighted": Metric(
        partial(statistic_from_counts, ClassCounts.f1_weighted), "weighted by each label's references"
    ),
    "f1_micro": Metric(partial(statistic_from_counts, ClassCounts.f1_micro), "over all labels at once"),
    "matthews_corrcoef": Metric(
        classification.matthews, "outputs that are no label form one more class", extremes=(100,)
    ),
    "pearson_corrcoef": Metric(regression.pearson, _NUMBERS, extremes=(100,), needs="numbers"),
    "spearman_corrcoef": Metric(regression.spearman, _NUMBERS, extremes=(100,), needs="numbers"),
    "rmse": Metric(regression.rmse, _NUMBERS, extremes=(), needs="numbers"),
    "mae": Metric(regression.mae, _NUMBERS, extremes=(), needs="numbers"),
    "squad_em": Metric(
        partial(answer_exact_match, squad_tokenize), "SQuAD 1.1 rule, best reference", is_proportion=True
    ),
    "squad_f1": Metric(partial(answer_f1, squad_tokenize), "SQuAD 1.1 rule, best reference"),
    "qa_em": Metric(
        partial(answer_exact_match, multilingual_tokenize), "multilingual rule, best reference", is_proportion=True
    ),
    "qa_f1": Metric(partial(answer_f1, multilingual_tokenize), "multilingual rule, best reference"),
    **{kind: Metric(partial(overlap.rouge, kind), _ROUGE) for kind in ("rouge1", "rouge2", "rougeL", "rougeLsum")},
    "bleu": Metric(overlap.bleu, _BLEU),
    "chrf": Metric(overlap.chrf, "sacreBLEU, all references, case:mixed|eff:yes|nc:6|nw:0|space:no"),
    "explanation_bleu": Metric(
        explanations.explanation_bleu, f"of the first explanation; {_BLEU}", needs="explanation"
    ),
    "explanation_length": Metric(
        explanations.explanation_length, "mean characters, 0 where there is none", extremes=(), needs="explains"
    ),
    "explanation_share": Metric(
        explanations.explanation_share, "outputs with an explanation", is_proportion=True, needs="explains"
    ),
}
_PER_CLASS = ("precision", "recall", "f1")
_AVERAGED = ("f1_macro", "f1_micro", "f1_weighted")
LABEL_METRICS = ("accuracy", "exact_match", "group_exact_match", "f1", "f1_macro_all", "matthews_corrcoef", *_AVERAGED)
ENTITY_METRICS = {
    f"entity_{measure}": Metric(partial(tagging.entity_statistic, measure), "whole entities, as conlleval reads them")
    for measure in _PER_CLASS
}


def _by_word(metric: Metric) -> Metric:
    return Metric(
        partial(tagging.word_statistic, metric.statistic), f"by word; {metric.method}", extremes=metric.extremes
    )


class _Variant(NamedTuple):
    """What the metrics' names mean for a task whose target holds several labels."""

    metrics: dict[str, Metric]
    from_counts: Callable[[Callable[..., Any], str], Metric]  # makes a metric from a function of the confusion counts


def _from_counts(value: Callable[..., Any], method: str) -> Metric:
    return Metric(partial(statistic_from_counts, value), method)


def _from_label_sets(value: Callable[..., Any], method: str) -> Metric:
    return Metric(partial(label_sets.statistic_from_counts, value), method)


_SAME_LABELS = Metric(label_sets.subset_accuracy, "all labels of a row are right", is_proportion=True)
_VARIANTS = {  # by the task's `predicts`
    "tags": _Variant(
        {name: _by_word(METRICS[name]) for name in ("accuracy", *_AVERAGED)}
        | {"exact_match": METRICS["exact_match"], **ENTITY_METRICS},
        lambda value, method: _by_word(_from_counts(value, method)),
    ),
    "labels": _Variant(
        {"accuracy": _SAME_LABELS, "exact_match": _SAME_LABELS}
        | {name: _from_label_sets(getattr(ClassCounts, name), METRICS[name].method) for name in _AVERAGED},
        _from_label_sets,
    ),
}


def is_better_low(metric: str) -> bool:
    return metric in ("rmse", "mae", "loss", "perplexity", "masked_lm_loss", "next_sentence_loss")


def value_range(metric: str) -> tuple[float, float]:
    if is_better_low(metric) or metric == "explanation_length":
        return 0, math.inf
    return -100 if metric.endswith("corrcoef") else 0, 100


def is_custom_metric(name: str) -> bool:
    """Whether `name` is the import path of a user's function."""
    return name.partition(":")[0] not in _PER_CLASS and IMPORT_PATH.fullmatch(name) is not None


def reported_name(name: str) -> str:
    return name.replace(":", ".").rpartition(".")[2] if is_custom_metric(name) else name


def find_metric(name: str, labels: Sequence[str], kind: str | None = None) -> Metric:
    """Raises ValueError if a task with these `labels`, which predicts `kind`, can't have the metric."""
    if is_custom_metric(name):
        own = CustomMetric(name)
        return Metric(own, own.method, extremes=(), resamples=_OWN_RESAMPLES)
    metrics, make_metric = _VARIANTS.get(kind or "", _Variant(METRICS, _from_counts))
    measure, colon, label = name.partition(":")
    if colon and measure in _PER_CLASS:
        classes = [label] if label in labels else label.split("+")
        for one in (one for one in classes if one not in labels):
            raise ValueError(f"{one!r} is not among the task's `labels`. {suggest(one, labels) or 'List them.'}")
        value = partial(
            ClassCounts.mean_over_classes, measure=measure, classes=[list(labels).index(one) for one in classes]
        )
        method = "of that label against all others" if len(classes) == 1 else "the plain mean over those labels"
        return make_metric(value, method)
    if name not in metrics:
        known = [*metrics, *(f"{measure}:LABEL" for measure in _PER_CLASS), "MODULE:FUNCTION"]
        if name in METRICS or name in ENTITY_METRICS:
            raise ValueError(f"{name} is not for a task that predicts {kind}. Choose from: {', '.join(known)}.")
        raise ValueError(f"unknown metric {name!r}. {suggest(name, [*known, *ENTITY_METRICS], len(known))}")
    if name == "f1" and len(labels) != 2:
        raise ValueError(
            "f1 needs two `labels`, of which the second is the positive one. For more there are f1_macro, "
            "f1_weighted and f1:LABEL, and for free text squad_f1 and qa_f1."
        )
    return metrics[name]
