"""Reports problems in a task's tokenized data before any time is spent on training."""

import logging
from collections.abc import Mapping
from itertools import product

from spanloom.errors import SettingError, quote
from spanloom.metrics.catalogue import ENTITY_METRICS, find_metric
from spanloom.metrics.tagging import is_entity_tag
from spanloom.models.released import MULTILINGUAL_MODEL
from spanloom.planning.column_checks import check_columns
from spanloom.readers.rows import clean_cell
from spanloom.settings import MAX_TOKENS
from spanloom.tasks.encoder_examples import EncoderSplit
from spanloom.tasks.outputs.base import SpanOutputType
from spanloom.tasks.record_store import Split
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.split_statistics import MAX_LABELS, Lengths, Tally
from spanloom.tasks.template import Template
from spanloom.tasks.token_cache import TokenizedSplit
from spanloom.tokenization.tokenizer import BYTES, Tokenizer

log = logging.getLogger(__name__)
_MAX_LOSSY_SHARE = 0.02  # of training targets, which may contain characters that the model can't generate
_MAX_LISTED_CHARACTERS = 12
_MAX_QUOTED_LENGTH = 2**15
_LONG_INPUT_ACTIONS = {
    None: "tagged in parts of",
    "cut": "cut to",
    "head_and_tail": "cut in the middle to",
    "windows": "read in windows of",
}


def check_task(
    name: str,
    settings: TaskSettings,
    splits: Mapping[str, TokenizedSplit],
    tokenizer: Tokenizer,
    positions: int | None = None,
) -> None:
    """Log statistics and warnings for each split. Raise SettingError for targets that can't be learned or scored.

    `positions` is the longest input that the model can read, if it has a limit.
    """
    if tokenizer.spec == BYTES:
        log.info("%s: each token is a byte of UTF-8, so a character outside ASCII takes two to four.", name)
    for split, data in splits.items():
        log.info("%s, %s: %s", name, split, _summarize(data))
        if data.split.note:
            log.warning("%s, %s: %s.", name, split, data.split.note)
        _check_lengths(name, split, settings, data, positions or MAX_TOKENS)
        _check_inputs(name, split, data, tokenizer.special_tokens["unk_token"])
        if data.split.labelled:
            _check_targets(name, split, settings, data, tokenizer)
            _check_numbers(name, settings, data)
            _check_labels(name, split, settings, data)
            _check_spans(name, split, settings, data)
    if "train" in splits:
        check_columns(name, settings, splits["train"].split)
    if set(Template(settings.target).fields) <= set(Template(settings.input).fields):
        log.warning("%s: the input contains the target's column, and so gives the answer away.", name)


def check_overlap(tasks: Mapping[str, Mapping[str, TokenizedSplit]]) -> None:
    """Warn of validation and test inputs that are also in the training data of any task."""
    training = {name: splits["train"].split for name, splits in tasks.items() if "train" in splits}
    for name, splits in tasks.items():
        held_out = {split: data.split for split, data in splits.items() if split != "train"}
        for (split, rows), (other_name, train_rows) in product(held_out.items(), training.items()):
            is_trained_on = rows.contains_keys(train_rows.keys())
            if is_trained_on.any():
                tally = Tally(count=int(is_trained_on.sum()), first=int(is_trained_on.argmax()))
                source = "train" if other_name == name else f"the train split of {other_name}"
                log.warning("%s, %s: %s", name, split, _describe(tally, rows, "inputs", f"occur in {source} too"))


def _summarize(data: TokenizedSplit) -> str:
    def percentiles(lengths: Lengths) -> str:
        return "/".join(map(str, lengths.percentiles(50, 95, 100)))

    rows = data.split
    counts = [f"{len(rows):,} rows" + (f" of {rows.read:,} read" if rows.read not in (None, len(rows)) else "")]
    counts += [f"{count:,} dropped {reason}" for reason, count in rows.dropped.items()]
    summary = f"{', '.join(counts)}; tokens (median/95%/max): inputs {percentiles(data.statistics.inputs)}"
    if not rows.labelled:
        return f"{summary}, no labels"
    return f"{summary}, targets {percentiles(data.statistics.targets)}" if data.statistics.targets.counts else summary


def _check_lengths(name: str, split: str, settings: TaskSettings, data: TokenizedSplit, longest_input: int) -> None:
    stats = data.statistics
    method = settings.limits.method if isinstance(data, EncoderSplit) else "cut"
    sides = [
        ("input", stats.inputs, settings.input_length, min(longest_input, MAX_TOKENS)),
        ("target", stats.targets, settings.target_length or 0, MAX_TOKENS),
    ]
    for side, lengths, limit, highest_limit in sides:
        if lengths.cut.count:
            problem = _describe(
                lengths.cut, data.split, f"{side}s", f"are {_LONG_INPUT_ACTIONS[method]} {limit} tokens"
            )
            if method == "windows":
                log.info("%s, %s: %s That makes %s inputs in all.", name, split, problem, f"{len(data.examples):,}")
                continue
            if max(lengths.counts) <= highest_limit:
                advice = f"tasks.{name}.{side}_length={max(lengths.counts)} would keep them whole."
            elif limit < highest_limit:
                advice = f"tasks.{name}.{side}_length={highest_limit} would keep as much as this model can take."
            else:
                advice = "This model can take no more."
            if isinstance(data, EncoderSplit):
                advice += f" tasks.{name}.long_inputs=windows would read all of them, in overlapping windows."
            log.warning("%s, %s: %s %s", name, split, problem, advice)
    if stats.answers_lost.count and not settings.labels:
        problem = _describe(stats.answers_lost, data.split, "inputs", "lose their answer in the cut")
        log.warning("%s, %s: %s", name, split, problem)


def _check_inputs(name: str, split: str, data: TokenizedSplit, unknown_token: str) -> None:
    stats = data.statistics
    for field, tally in stats.empty.items():
        share = _format_share(tally, data.split, "rows")
        first = data.split[tally.first].location
        log.info("%s, %s: %r is empty in %s (the first is %s).", name, split, field, share, first)
    if stats.with_unknown_token.count:
        share = _format_share(stats.with_unknown_token, data.split, "inputs")
        problem = f"{share} contain characters that the vocabulary lacks, which become {unknown_token}"
        characters = _list_characters(stats.unknown_in_inputs, data.split)
        log.warning("%s, %s: %s: %s.", name, split, problem, characters or "they are in words that can't be tokenized")
    if stats.with_special_token.count:
        share = _format_share(stats.with_special_token, data.split, "inputs")
        tokens = _list_characters(stats.special_in_inputs, data.split)
        log.warning("%s, %s: %s hold text that the model reads as a special token: %s.", name, split, share, tokens)


def _check_targets(name: str, split: str, settings: TaskSettings, data: TokenizedSplit, tokenizer: Tokenizer) -> None:
    """Report targets that change when they are tokenized and decoded again, since the model can't generate them."""

    def round_trip(text: str) -> str:
        return clean_cell(tokenizer.decode([tokenizer.encode([text])[0].ids])[0])

    stats = data.statistics
    if not stats.changed.count:
        return
    record = data.split[stats.changed.first]
    decoded = round_trip(record.target[:_MAX_QUOTED_LENGTH])
    # Quote from shortly before the first difference, which tells more than the beginning of a long target.
    differences = (i for i, (old, new) in enumerate(zip(record.target, decoded, strict=False)) if old != new)
    start = max(0, next(differences, len(decoded)) - 30)
    share = _format_share(stats.changed, data.split, "targets")
    example = f"{quote(record.target[start:])} comes back as {quote(decoded[start:])}"
    causes = _explain_lost_parts(stats.lost_from_targets, data.split, tokenizer) or [f"See {record.location}."]
    problem = f"{share} can't be written exactly by this model: {example}. {' '.join(causes)}"
    is_frequent = stats.losing_characters.count > _MAX_LOSSY_SHARE * len(data.split)
    affects_label = not settings.candidate and any(round_trip(label) != label for label in settings.label_names)
    if split == "train" and (is_frequent or affects_label) and not settings.allow_unknown:
        mapping = "Map the labels to other words with `labels`, or continue" if settings.labels else "Or continue"
        raise SettingError(f"tasks.{name}.target", f"{problem} {mapping} anyway with tasks.{name}.allow_unknown=true.")
    log.warning("%s, %s: %s", name, split, problem)


def _explain_lost_parts(first_rows: Mapping[str, int], split: Split, tokenizer: Tokenizer) -> list[str]:
    """Say why a model can't write each of these characters and strings, and what would help."""
    special = {part: row for part, row in first_rows.items() if part in tokenizer.special_tokens.values()}
    characters = {part: row for part, row in first_rows.items() if part not in special}
    missing = {part: row for part, row in characters.items() if tokenizer.missing_characters(part)}
    rewritten = {
        part: row
        for part, row in characters.items()
        if part not in missing or (part.strip() and tokenizer.normalize(part).strip() != part)
    }
    sentences = []
    if special:
        sentences.append(
            f"These are special tokens, as in another tool's raw output: {_list_characters(special, split)}. "
            "No output will match a target that has them, so remove them from the file. "
            "For a </s> at the end, `format: {strip_end_token: true}` does that."
        )
    if missing:
        sentences.append(
            f"The vocabulary lacks {_list_characters(missing, split)}. Add them with tokenizer.add=missing, "
            f"or choose a model whose vocabulary has them, such as {MULTILINGUAL_MODEL}."
        )
    if rewritten:
        sentences.append(
            f"The tokenizer rewrites {_list_characters(rewritten, split)}, whatever its vocabulary holds. Outputs are "
            "scored against the targets as the file has them, so these count as errors unless you rewrite them there."
        )
    return sentences


def _check_numbers(name: str, settings: TaskSettings, data: TokenizedSplit) -> None:
    row = data.statistics.first_not_a_number
    for metric in settings.named_metrics.values():
        if row is not None and find_metric(metric, settings.label_names, settings.predicts).needs == "numbers":
            found = f"{data.split[row].location} has {quote(data.split[row].references[0])}"
            raise SettingError(f"tasks.{name}.metrics", f"{metric} needs numbers as targets, such as 3.8, and {found}.")


def _check_labels(name: str, split: str, settings: TaskSettings, data: TokenizedSplit) -> None:
    if settings.explanation and not data.statistics.has_explanations:
        raise SettingError(f"tasks.{name}.explanation", f"no row of {split} has one. Is the column right?")
    if isinstance(data, EncoderSplit):
        labels = data.examples.names
    else:
        labels = [label for answer in data.statistics.answers for label in settings.output.labels_in(answer)]
    bad_tags = [tag for tag in labels if tag != "O" and not is_entity_tag(tag)]
    if bad_tags and any(metric in ENTITY_METRICS for metric in settings.named_metrics.values()):
        problem = f"entities need tags such as B-PER, I-PER and O, and {split} has {quote(bad_tags[0])}."
        raise SettingError(f"tasks.{name}.metrics", problem)
    present = set(labels)
    absent = [quote(label) for label in settings.label_names if not present >= {*settings.output.classes([label])}]
    if split == "train" and absent and not settings.candidate and len(data.statistics.answers) <= MAX_LABELS:
        message = "%s, train: no row has the label %s."
        if "without a label" in data.split.dropped:
            message += " If -1 is a label in this file, map the values, as in {-1: bad, 0: fair, 1: good}."
        log.warning(message, name, " or ".join(absent[:5]))


def _check_spans(name: str, split: str, settings: TaskSettings, data: TokenizedSplit) -> None:
    output = settings.output
    if not isinstance(output, SpanOutputType):
        return
    if empty := data.statistics.empty_targets:
        log.info(
            "%s, %s: %s of %s rows have no %s.", name, split, f"{empty:,}", f"{len(data.split):,}", output.span_noun
        )
    for note, tally in data.statistics.span_notes.items():
        first = data.split[tally.first].location
        log.warning(
            "%s, %s: %s of the %s %s. The first is in %s.",
            name,
            split,
            f"{tally.count:,}",
            output.span_noun,
            note,
            first,
        )


def _list_characters(first_rows: Mapping[str, int], split: Split) -> str:
    """List characters by the row in which each first occurs, as in "'{' '}' (rows.csv, line 2)"."""
    by_location: dict[str, list[str]] = {}
    for character, row in list(first_rows.items())[:_MAX_LISTED_CHARACTERS]:
        by_location.setdefault(split[row].location.rpartition("/")[2], []).append(repr(character))
    text = "; ".join(f"{' '.join(characters)} ({location})" for location, characters in by_location.items())
    omitted = len(first_rows) - _MAX_LISTED_CHARACTERS
    return f"{text}; and {omitted} more" if omitted > 0 else text


def _describe(tally: Tally, split: Split, noun: str, problem: str) -> str:
    return f"{_format_share(tally, split, noun)} {problem} (the first is {split[tally.first].location})."


def _format_share(tally: Tally, split: Split, noun: str) -> str:
    return f"{tally.count:,} of {len(split):,} {noun} ({100 * tally.count / len(split):.3g}%)"
