"""Turns the chosen columns into the keys of a recipe's task, each with a comment for the user."""

import logging
from collections import Counter
from typing import Any

from spanloom.errors import InputError, quote
from spanloom.metrics.label_sets import split_labels
from spanloom.planning.column_checks import warn_of_odd_labels
from spanloom.readers.numbers import describe_readings, find_decimal_mark, read_number
from spanloom.readers.rows import ColumnSpec
from spanloom.starter.survey import Survey
from spanloom.starter.task_choice import TEXT, Task
from spanloom.tasks.column_kinds import MISSING_NUMBERS, Kind
from spanloom.tasks.columns import Column, has_entity_tags
from spanloom.tasks.label_spelling import find_respellings, find_weak_separator, fold_label, split_at, split_cell
from spanloom.tasks.labels import FLAGS, MISSING_VALUES, NO_LABEL

log = logging.getLogger(__name__)
_MAX_LISTED_LABELS = 200
_MIN_GROUPS = 10
_SELECTS = "The first one selects the best checkpoint."
_SKIP = (True, "Rows without a target are left out.")

Keys = dict[str, tuple[Any, str]]  # each key's value and comment


def task_keys(survey: Survey, task: Task, is_english: bool) -> Keys:
    """Return the keys that say what the task reads, predicts and scores."""
    keys = _input_keys(task)
    keys["target"] = ",".join(f"{{{column.name}}}" for column in task.target), ""
    if task.predicts != TEXT:
        keys["predicts"] = task.predicts, ""
    if task.predicts == "label":
        return keys | _class_keys(_count_targets(survey, task))
    if task.predicts == "labels":
        return keys | _multi_label_keys(survey, task)
    if task.predicts == "number":
        return keys | _number_keys(_count_targets(survey, task), has_mark=survey.format.decimal is not None)
    if task.predicts == "tags":
        return keys | _tag_keys(task.target[0])
    if task.predicts == "entities":
        return keys | _entity_keys(survey)
    if task.predicts == "span":
        keys["target"] = (
            f"{{{task.target[0].name.removesuffix('.text')}}}",
            "The model trains on the first answer, and is scored against all.",
        )
        return keys | {"metrics": (_answer_metrics(is_english), _SELECTS)}
    return keys | _text_keys(task, has_empty="" in _count_targets(survey, task), is_english=is_english)


def _input_keys(task: Task) -> Keys:
    names = [name for column in task.inputs for name in _field_names(column)]
    fields = [f"{{{name}}}" for name in names]
    keys: Keys = {"input": (fields[0], "{name} stands for a row's cell in that column.")}
    if len(fields) == 1:
        return keys
    if task.predicts != TEXT:
        keys["input"] = fields, "An encoder reads these as a pair of texts."
    elif task.target[0].partner == task.inputs[-1].name:
        keys["input"] = f"question: {' '.join(fields[:-1])} context: {fields[-1]}", keys["input"][1]
        keys["truncate"] = task.inputs[-1].name, "This column is cut if the input is too long."
    else:
        keys["input"] = " ".join(f"{name}: {{{name}}}" for name in names), keys["input"][1]
    if shared := [column for column in task.inputs if _forms_groups(column)]:
        name = max(shared, key=lambda column: column.mean_words).name
        keys["group_by"] = name, "Rows that share this text stay in one split."
    return keys


def _field_names(column: Column) -> list[str]:
    """Return the column's name or, if each row lists as many texts, such as choices, a name for each position."""
    sizes = {len(items) for items in column.items}
    is_choices = column.is_list and column.kind is Kind.TEXT and len(sizes) == 1
    return [f"{column.name}.{index}" for index in range(max(sizes))] if is_choices else [column.name]


def _forms_groups(column: Column) -> bool:
    """Return whether many rows share a text, such as a paragraph, and there are enough such texts to split them."""
    counts = column.counts
    is_shared = _MIN_GROUPS <= len(counts) <= 0.8 * counts.total() and max(counts.values()) <= counts.total() / 8
    return is_shared and column.mean_words >= 3 and not column.is_list


def _count_targets(survey: Survey, task: Task) -> Counter[str]:
    """Count the target's cells in all rows, as a sample can miss a rare label. Of free text, only empty ones count."""
    names = [column.name for column in task.target]
    counts: Counter[str] = Counter()
    inputs = [column.name for column in task.inputs]
    for row in survey.rows(ColumnSpec(inputs, names, lists=names, texts=inputs)):
        for name in names:
            cells = row.lists.get(name) or [row.fields.get(name, "")]
            if task.predicts != TEXT or not cells[0]:
                counts.update(cells)
    return counts


def _merged_labels(counts: Counter[str]) -> Counter[str]:
    """Count the labels in their commonest spelling, and warn of those that look like mistakes."""
    values = set(map(fold_label, counts)) - set(NO_LABEL)
    no_label = set(NO_LABEL)
    if values <= {"0", "1"} or "-2" in values:  # Otherwise -1 marks a row without a label.
        no_label.remove("-1")
    if "+" in values:
        no_label.remove("-")
    if not all(map(read_number, values)):  # Among words, NA may be a label.
        no_label -= MISSING_VALUES
    counts = Counter({value: count for value, count in counts.items() if fold_label(value) not in no_label})
    (respelled,) = find_respellings([counts])
    if respelled:
        value, label = next(iter(respelled.items()))
        log.warning("Some labels have several spellings, such as %r and %r. Each counts as one label.", label, value)
    merged: Counter[str] = Counter()
    for value, count in counts.items():
        merged[respelled.get(value, value)] += count
    warn_of_odd_labels("The target", merged)
    return merged


def _class_keys(counts: Counter[str]) -> Keys:
    labels = _merged_labels(counts)
    if len(labels) < 2:
        raise InputError(
            f"A classifier needs two labels, and the target has {list(labels)}. Name another with --target."
        )
    keys: Keys = {}
    # Without the list, an empty cell is an error, and very many labels are taken for free text.
    if len(labels) <= _MAX_LISTED_LABELS or labels.total() < counts.total() or len(labels) > labels.total() / 3:
        keys["labels"] = _sorted_labels(labels), "Any other value is an error. A row without one is left out."
    if max(labels.values()) > 1.5 * min(labels.values()):
        return keys | {
            "metrics": (["f1_macro", "accuracy"], f"{_SELECTS} The classes are unequal, so it is not accuracy.")
        }
    return keys | {"metrics": (["accuracy", "f1_macro"], _SELECTS)}


def _multi_label_keys(survey: Survey, task: Task) -> Keys:
    metrics: Keys = {"metrics": (["f1_micro", "f1_macro"], _SELECTS)}
    column = task.target[0]
    if len(task.target) > 1 and all(column.is_flag for column in task.target):
        names = [" ".join(split_labels(column.name)) or "label" for column in task.target]
        return {"labels": (names, "One for each column of the target, in its order.")} | metrics
    rows = [items if column.is_list else split_cell(" ".join(items), " ") for items in column.items if items]
    is_vector = len({len(items) for items in rows}) == 1 and any(len(set(items)) < len(items) for items in rows)
    if is_vector and all(fold_label(item) in FLAGS for items in rows for item in items):
        names = [f"label{number}" for number in range(1, len(rows[0]) + 1)]
        return {"labels": (names, "One for each 0 or 1 of the target, in its order. Give them their names.")} | metrics
    items = Counter(item for cell, count in _count_targets(survey, task).items() for item in split_cell(cell) * count)
    if separator := find_weak_separator(items):
        items = Counter(part for item, count in items.items() for part in split_at(item, separator.text) * count)
    labels = _merged_labels(items)
    if len(task.target) > 1 and len(labels) <= 2:
        raise InputError(
            f"The target's columns hold {list(labels)}. Write 1 where a row has the label, and 0 elsewhere."
        )
    if len(labels) > _MAX_LISTED_LABELS:
        return metrics
    return {"labels": (_sorted_labels(labels), "Any other value is an error.")} | metrics


def _number_keys(counts: Counter[str], has_mark: bool) -> Keys:
    mark, ambiguous = find_decimal_mark(counts)
    if others := [cell for cell in counts if not read_number(cell) and cell.lower() not in MISSING_NUMBERS]:
        listed = ", ".join(map(quote, others[:5]))
        rows = sum(counts[cell] for cell in others)
        raise InputError(f"The target is no number in {rows:,} rows, such as {listed}. Correct or empty those cells.")
    if ambiguous and not (has_mark or mark):
        raise InputError(
            f"The target can be read in two ways: {describe_readings(ambiguous[0], '--decimal ')} Add one."
        )
    keys: Keys = {"skip_unlabelled": _SKIP} if any(cell.lower() in MISSING_NUMBERS for cell in counts) else {}
    return keys | {"metrics": (["pearson_corrcoef", "spearman_corrcoef", "rmse"], _SELECTS)}


def _tag_keys(column: Column) -> Keys:
    keys: Keys = {} if all(column.items) else {"skip_unlabelled": _SKIP}
    if has_entity_tags(column):
        return keys | {"metrics": (["entity_f1", "f1_macro"], _SELECTS)}
    if all(map(str.isdecimal, column.counts)):
        advice = "If the tags mark entities, name them in their order with `labels: [O, B-PER, …]`, and add entity_f1."
        return keys | {"metrics": (["f1_macro", "accuracy"], advice)}
    return keys | {"metrics": (["accuracy", "f1_macro"], _SELECTS)}


def _entity_keys(survey: Survey) -> Keys:
    keys: Keys = {}
    verdicts = next((set(column.counts) for column in survey.columns if column.name == "answer"), set())
    if "accept" in verdicts and verdicts <= {"accept", "reject", "ignore"}:  # as Prodigy records them
        keys["where"] = {"answer": "accept"}, "Rows that were rejected or ignored are left out."
    return keys | {"metrics": (["entity_f1", "entity_precision", "entity_recall"], _SELECTS)}


def _answer_metrics(is_english: bool) -> list[str]:
    return ["squad_f1", "squad_em"] if is_english else ["qa_f1", "qa_em"]


def _text_keys(task: Task, has_empty: bool, is_english: bool) -> Keys:
    column = task.target[0]
    keys: Keys = {}
    if column.is_list:
        keys["target"] = f"{{{column.name}.0}}", "The model trains on the first answer."
        keys["references"] = f"{{{column.name}}}", "It is scored against all of them."
    if has_empty and column.kind is Kind.ANSWER:
        keys["default_target"] = "unanswerable", "The model learns to write this for a question with no answer."
    elif has_empty:
        keys["skip_unlabelled"] = _SKIP
    if column.kind is Kind.ANSWER:
        metrics = _answer_metrics(is_english)
    else:
        metrics = ["qa_f1", "qa_em"] if column.mean_words < 6 else ["rougeLsum", "rouge2", "chrf"]
    return keys | {"metrics": (metrics, _SELECTS)}


def _sorted_labels(labels: Counter[str]) -> list[str]:
    return sorted(labels, key=lambda label: (len(label), label) if label.isdecimal() else (0, label))
