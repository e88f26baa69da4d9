"""The metrics that a recipe can name."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from spanloom.errors import suggest
from spanloom.metrics import classification, label_sets, overlap, regression, tagging
from spanloom.metrics.answers import answer_exact_match, answer_f1, multilingual_tokenize, squad_tokenize
from spanloom.metrics.classification import ClassCounts
from spanloom.metrics.custom import IMPORT_PATH, CustomMetric
from spanloom.metrics.explanations import explanation_bleu, explanation_length, explanation_share
from spanloom.metrics.outcomes import Outcomes, Statistic


class Metric(NamedTuple):
    statistic: Callable[[Outcomes], Statistic]
    method: str = ""  # how it is computed; this is stored with each score, and a change makes stored scores stale
    is_proportion: bool = False  # It is the percentage of examples that pass some test.
    extremes: tuple[int, ...] = (0, 100)  # the scores that mean all wrong and all right
    needs: str = ""  # "numbers" if the targets must be numbers, or the task key that must be set
    resamples: int = 1000  # for its bootstrap interval


def _proportion(statistic: Callable[[Outcomes], Statistic], method: str, needs: str = "") -> Metric:
    return Metric(statistic, method, is_proportion=True, needs=needs)


def _count_metric(score: Callable[[ClassCounts], float], method: str, kind: str | None = None) -> Metric:
    """Make a metric from a function of the per-class counts, for a task that predicts `kind`."""
    statistic = label_sets.statistic_from_counts if kind == "labels" else classification.statistic_from_counts
    metric = Metric(partial(statistic, score), method)
    return _per_word(metric) if kind == "tags" else metric


def _per_word(metric: Metric) -> Metric:
    return Metric(partial(tagging.word_statistic, metric.statistic), f"by word; {metric.method}")


def _f1_averages(kind: str | None = None) -> dict[str, Metric]:
    return {
        "f1_macro": _count_metric(ClassCounts.f1_macro, "mean over the labels that occur", kind),
        "f1_micro": _count_metric(ClassCounts.f1_micro, "over all labels at once", kind),
        "f1_weighted": _count_metric(ClassCounts.f1_weighted, "weighted by each label's references", kind),
    }


_ROUGE = "mean F-measure, best reference, no stemming, Unicode words, sentences split at closing punctuation"
_BLEU = "sacreBLEU, all references, case:mixed|eff:no|tok:intl|smooth:exp"
_NUMBERS = "an output that is no number counts as -1"
_PER_CLASS = ("precision", "recall", "f1")  # These take a label, as in `recall:spam`.
_CUSTOM_RESAMPLES = 200  # There are fewer, because a user's function redoes all its work for each.

_ACCURACY = _proportion(classification.accuracy, "the output equals a reference")
LABEL_METRICS = {
    "accuracy": _ACCURACY,
    "exact_match": _ACCURACY,
    "group_exact_match": _proportion(classification.group_exact_match, "all outputs of a group are right", "group_by"),
    "f1": Metric(classification.f1_binary, "of the second label; an output that is no label counts as the wrong one"),
    **_f1_averages(),
    "f1_macro_all": Metric(classification.f1_macro_all, "mean over all labels", needs="labels"),
    "matthews_corrcoef": Metric(
        classification.matthews, "outputs that are no label form one more class", extremes=(100,)
    ),
}
METRICS = LABEL_METRICS | {
    "pearson_corrcoef": Metric(regression.pearson, _NUMBERS, extremes=(100,), needs="numbers"),
    "spearman_corrcoef": Metric(regression.spearman, _NUMBERS, extremes=(100,), needs="numbers"),
    "rmse": Metric(regression.rmse, _NUMBERS, extremes=(), needs="numbers"),
    "mae": Metric(regression.mae, _NUMBERS, extremes=(), needs="numbers"),
    "squad_em": _proportion(partial(answer_exact_match, squad_tokenize), "SQuAD 1.1 rule, best reference"),
    "squad_f1": Metric(partial(answer_f1, squad_tokenize), "SQuAD 1.1 rule, best reference"),
    "qa_em": _proportion(partial(answer_exact_match, multilingual_tokenize), "multilingual rule, best reference"),
    "qa_f1": Metric(partial(answer_f1, multilingual_tokenize), "multilingual rule, best reference"),
    **{name: Metric(partial(overlap.rouge, name), _ROUGE) for name in ("rouge1", "rouge2", "rougeL", "rougeLsum")},
    "bleu": Metric(overlap.bleu, _BLEU),
    "chrf": Metric(overlap.chrf, "sacreBLEU, all references, case:mixed|eff:yes|nc:6|nw:0|space:no"),
    "explanation_bleu": Metric(explanation_bleu, f"of the first explanation; {_BLEU}", needs="explanation"),
    "explanation_length": Metric(
        explanation_length, "mean characters, 0 where there is none", extremes=(), needs="explains"
    ),
    "explanation_share": _proportion(explanation_share, "outputs with an explanation", needs="explains"),
}
ENTITY_METRICS = {
    f"entity_{measure}": Metric(partial(tagging.entity_statistic, measure), "whole entities, as conlleval reads them")
    for measure in _PER_CLASS
}
_SUBSET_ACCURACY = _proportion(label_sets.subset_accuracy, "all labels of a row are right")
# A task whose target holds several labels has these in place of `METRICS`. The key is the task's `predicts`.
_METRICS_BY_KIND = {
    "tags": {"accuracy": _per_word(_ACCURACY), **_f1_averages("tags"), "exact_match": _ACCURACY, **ENTITY_METRICS},
    "labels": {"accuracy": _SUBSET_ACCURACY, "exact_match": _SUBSET_ACCURACY, **_f1_averages("labels")},
}


def is_better_low(metric: str) -> bool:
    return metric in ("rmse", "mae", "loss", "perplexity", "masked_lm_loss", "next_sentence_loss")


def value_range(metric: str) -> tuple[float, float]:
    if is_better_low(metric) or metric == "explanation_length":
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
        return Metric(custom, custom.method, extremes=(), resamples=_CUSTOM_RESAMPLES)
    measure, colon, suffix = name.partition(":")
    if colon and measure in _PER_CLASS:
        selected = [suffix] if suffix in labels else suffix.split("+")
        for label in selected:
            if label not in labels:
                hint = suggest(label, labels) or "List them."
                raise ValueError(f"{label!r} is not among the task's `labels`. {hint}")
        classes = [labels.index(label) for label in selected]
        method = "of that label against all others" if len(classes) == 1 else "the plain mean over those labels"
        return _count_metric(partial(ClassCounts.mean_over_classes, measure=measure, classes=classes), method, kind)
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
