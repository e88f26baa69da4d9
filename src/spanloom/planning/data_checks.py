"""What is worth knowing about a task's data before any time is spent on it."""

import logging
from collections.abc import Mapping

from spanloom.errors import SettingError, quote
from spanloom.metrics.catalogue import ENTITY_METRICS, find_metric
from spanloom.metrics.tagging import is_entity_tag
from spanloom.readers.rows import clean_cell
from spanloom.tasks.encoder_examples import EncoderSplit
from spanloom.tasks.encoding import EncodedSplit
from spanloom.tasks.record_store import Split
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.split_statistics import MAX_LABELS, Lengths, Tally
from spanloom.tasks.template import Template
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)
TOLERATED_LOSS = 0.02  # the share of training targets that may hold characters which the model can't write
_MOST_NAMED = 12

Tokenized = EncodedSplit | EncoderSplit


def check_task(name: str, settings: TaskSettings, splits: Mapping[str, Tokenized], tokenizer: Tokenizer) -> None:
    """Report on the data, and refuse to train on targets that the model could never write."""
    for split, data in splits.items():
        where = f"{name}, {split}"
        log.info("%s: %s", where, _summary(data))
        if data.split.note:
            log.warning("%s: %s.", where, data.split.note)
        _check_lengths(where, name, settings, data)
        _check_inputs(where, data, tokenizer.special_tokens["unk_token"])
        if data.split.labelled:
            _check_targets(name, split, settings, data, tokenizer)
            _check_numbers(name, settings, data)
            _check_labels(name, split, settings, data)
    if set(Template(settings.target).fields) <= set(Template(settings.input).fields):
        log.warning("%s: the input holds the target's column, and so gives the answer away.", name)


def check_overlap(training: Mapping[str, Split], scored: Mapping[tuple[str, str], Split]) -> None:
    """Report the inputs of each (task, split) that are trained on, in that task or in any other."""
    for (name, split), own in scored.items():
        for trained, other in training.items():
            if (seen := own.contains_keys(other.keys())).any():
                share, first = _share(int(seen.sum()), own, "inputs"), own[int(seen.argmax())].location
                place = "train" if trained == name else f"the train split of {trained}"
                log.warning("%s, %s: %s occur in %s too (the first is %s).", name, split, share, place, first)


def _summary(data: Tokenized) -> str:
    def lengths(own: Lengths) -> str:
        return "/".join(map(str, own.percentiles(50, 95, 100)))

    split = data.split
    rows = [f"{len(split):,} rows" + (f" of {split.read:,} read" if split.read not in (None, len(split)) else "")]
    rows += [f"{count:,} dropped {reason}" for reason, count in split.dropped.items()]
    targets = f", targets {lengths(data.statistics.targets)}" if data.statistics.targets.counts else ""
    targets = targets if split.labelled else ", no labels"
    return f"{', '.join(rows)}; tokens (median/95%/most): inputs {lengths(data.statistics.inputs)}{targets}"


def _check_lengths(where: str, name: str, settings: TaskSettings, data: Tokenized) -> None:
    for side, lengths, limit in (
        ("input", data.statistics.inputs, settings.input_length),
        ("target", data.statistics.targets, settings.target_length),
    ):
        if lengths.cut.count:
            is_parted = isinstance(data, EncoderSplit) and settings.output.per_word
            fault = f"are tagged in parts of {limit} tokens" if is_parted else f"are cut to {limit} tokens"
            cut = _found(lengths.cut, data.split, f"{side}s", fault)
            log.warning(
                "%s: %s tasks.%s.%s_length=%d would keep them whole.", where, cut, name, side, max(lengths.counts)
            )
    if data.statistics.answers_lost.count and not settings.labels:
        log.warning(
            "%s: %s", where, _found(data.statistics.answers_lost, data.split, "inputs", "lose their answer by it")
        )


def _check_inputs(where: str, data: Tokenized, unknown: str) -> None:
    survey = data.statistics
    for field, tally in survey.empty.items():
        first = data.split[tally.first].location
        log.info(
            "%s: %r is empty in %s (the first is %s).", where, field, _share(tally.count, data.split, "rows"), first
        )
    if survey.unreadable.count:
        share, lost = (
            _share(survey.unreadable.count, data.split, "inputs"),
            _named(survey.lacking_in_inputs, data.split),
        )
        log.warning(
            "%s: %s hold characters that the vocabulary lacks, which become %s: %s.",
            where,
            share,
            unknown,
            lost or "they are in words that can't be cut into its pieces",
        )


def _check_targets(name: str, split: str, settings: TaskSettings, data: Tokenized, tokenizer: Tokenizer) -> None:
    def written(text: str) -> str:
        return clean_cell(tokenizer.decode([tokenizer.encode([text])[0].ids])[0])

    survey = data.statistics
    if not survey.changed.count:
        return
    record = data.split[survey.changed.first]
    # The place where the two part says more than the beginning of a long target.
    back = written(record.target)
    start = max(
        0, next((at for at, pair in enumerate(zip(record.target, back, strict=False)) if len(set(pair)) > 1), 0) - 30
    )
    problem = (
        f"{_share(survey.changed.count, data.split, 'targets')} can't be written exactly with this vocabulary: "
        f"{quote(record.target[start:])} comes back as {quote(back[start:])}. "
        f"At fault: {_named(survey.lacking_in_targets, data.split) or record.location}."
    )
    too_many = survey.unwritable.count > TOLERATED_LOSS * len(data.split)
    lost_label = not settings.candidate and any(written(label) != label for label in settings.label_names)
    if split == "train" and (too_many or lost_label) and not settings.allow_unknown:
        raise SettingError(
            f"tasks.{name}.target",
            f"{problem} Extend the vocabulary with tokenizer.add=missing, choose a model whose vocabulary has them "
            "(such as google/mt5-small), map labels to other words with `labels`, or go on all the same with "
            f"tasks.{name}.allow_unknown=true.",
        )
    log.warning("%s, %s: %s", name, split, problem)


def _check_labels(name: str, split: str, settings: TaskSettings, data: Tokenized) -> None:
    if settings.explanation and not data.statistics.has_explanations:
        raise SettingError(f"tasks.{name}.explanation", f"no row of {split} has one. Is the column right?")
    found = _labels_found(settings, data)
    if any(metric in ENTITY_METRICS for metric in settings.named_metrics.values()):
        for tag in (tag for tag in found if tag != "O" and not is_entity_tag(tag)):
            raise SettingError(
                f"tasks.{name}.metrics", f"entities need tags such as B-PER, I-PER and O, and {split} has {quote(tag)}."
            )
    absent = [label for label in settings.label_names if label not in found]
    if split == "train" and absent and not settings.candidate and len(data.statistics.answers) <= MAX_LABELS:
        advice = " If -1 is a label in this file, map the values, as in {-1: bad, 0: fair, 1: good}."
        advice *= "without a label" in data.split.dropped
        log.warning("%s, train: no row has the label %s.%s", name, " or ".join(map(quote, absent[:5])), advice)


def _labels_found(settings: TaskSettings, data: Tokenized) -> list[str]:
    if isinstance(data, EncoderSplit):
        return data.examples.names
    return list(
        dict.fromkeys(label for answer in data.statistics.answers for label in settings.output.labels_in(answer))
    )


def _check_numbers(name: str, settings: TaskSettings, data: Tokenized) -> None:
    row = data.statistics.first_not_a_number
    for metric in settings.named_metrics.values():
        if row is not None and find_metric(metric, settings.label_names, settings.predicts).needs == "numbers":
            record = data.split[row]
            raise SettingError(
                f"tasks.{name}.metrics",
                f"{metric} needs targets that are numbers, such as 3.8, and {record.location} has "
                f"{quote(record.references[0])}.",
            )


def _named(rows: Mapping[str, int], split: Split) -> str:
    by_place: dict[str, list[str]] = {}
    for part, row in list(rows.items())[:_MOST_NAMED]:
        by_place.setdefault(split[row].location.rpartition("/")[2], []).append(repr(part))
    more = f"; and {len(rows) - _MOST_NAMED} more" if len(rows) > _MOST_NAMED else ""
    return "; ".join(f"{' '.join(names)} ({place})" for place, names in by_place.items()) + more


def _found(tally: Tally, split: Split, what: str, fault: str) -> str:
    return f"{_share(tally.count, split, what)} {fault} (the first is {split[tally.first].location})."


def _share(count: int, split: Split, what: str) -> str:
    return f"{count:,} of {len(split):,} {what} ({100 * count / len(split):.3g}%)"
