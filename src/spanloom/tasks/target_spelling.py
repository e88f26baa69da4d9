"""Works out how each of a task's files spells its targets, so that a target means the same in all of them."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from spanloom.errors import InputError, quote
from spanloom.metrics.regression import parse_number
from spanloom.readers.numbers import DecimalMark, describe_readings, find_decimal_mark, read_number
from spanloom.tasks.column_kinds import Kind, describe_values
from spanloom.tasks.label_spelling import LabelMatcher, find_respellings, find_weak_separator, split_at
from spanloom.tasks.labels import Spelling
from spanloom.tasks.settings import TaskSettings

log = logging.getLogger(__name__)
_MAX_LISTED = 5


class FileTargets(NamedTuple):
    path: Path
    counts: Counter[str]  # how often each label or number occurs, as the file spells it


def find_spellings(
    name: str, task: TaskSettings, files: Sequence[FileTargets], known: Collection[str]
) -> list[Spelling]:
    """Return the spelling of each of `files`, of which the training files come first.

    `known` are the labels of a model that has been trained on the task. They keep their spelling.
    """
    if task.needs_numbers:
        marks = {find_decimal_mark(file.counts).mark for file in files} - {None}
        return [_number_spelling(name, task, file, marks.copy().pop() if len(marks) == 1 else None) for file in files]
    values = files[0].counts + Counter(known)
    are_known = all(map(LabelMatcher({label: label for label in known}).find, files[0].counts))
    if task.predicts is None and not are_known and describe_values("", files[0].counts).kind is not Kind.CLASS:
        return [Spelling()] * len(files)  # Case matters in free text.
    found = find_weak_separator(values) if task.output.target_is_list else None
    separator = found.text if found and not any(found.text in label for label in known) else None
    if separator:
        log.info("%s: the labels in a cell are separated by %r. List the `labels` if that is wrong.", name, separator)
    respellings = find_respellings((_split_counts(file.counts, separator) for file in files), known)
    changes = [f"{quote(value)} as {quote(label)}" for changed in respellings for value, label in changed.items()]
    if changes := list(dict.fromkeys(changes)):
        listed = ", ".join(changes[:_MAX_LISTED])
        listed += f" and {len(changes) - _MAX_LISTED:,} more" if len(changes) > _MAX_LISTED else ""
        log.warning(
            "%s: a label has several spellings. Reading %s. To keep them apart, list the `labels`.", name, listed
        )
    return [Spelling(changed, separator) for changed in respellings]


def _split_counts(counts: Counter[str], separator: str | None) -> Counter[str]:
    parts: Counter[str] = Counter()
    for value, count in counts.items():
        for part in split_at(value, separator):
            parts[part] += count
    return parts


def _number_spelling(name: str, task: TaskSettings, file: FileTargets, usual_mark: DecimalMark | None) -> Spelling:
    evidence = find_decimal_mark(file.counts)
    mark = task.format.decimal or evidence.mark or usual_mark
    if mark is None and evidence.ambiguous:
        cell = min(evidence.ambiguous, key=lambda cell: "," not in cell)
        readings = describe_readings(cell, f"tasks.{name}.format.decimal=")
        if "," in cell:
            raise InputError(f"{file.path}: {readings} Set one of them.")
        log.warning("%s: %s It is read with the point.", file.path, readings)
    is_plain = mark != "comma" and all(parse_number(cell) is not None or not read_number(cell) for cell in file.counts)
    return Spelling() if is_plain else Spelling(decimal=mark or "point")
