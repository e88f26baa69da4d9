"""Chooses a task's target and inputs among a table's columns, or names the alternatives if several are plausible."""

import re
import shlex
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from spanloom.errors import InputError, suggest
from spanloom.readers.objects import NO_SPANS
from spanloom.readers.rows import find_columns
from spanloom.tasks.columns import Column, Kind, Reading

TEXT = "text"  # the value of `--predicts` for a task whose recipe has no `predicts`
PREDICTS = {
    Kind.CLASS: "label",
    Kind.CLASSES: "labels",
    Kind.NUMBER: "number",
    Kind.TAGS: "tags",
    Kind.TEXT: TEXT,
    Kind.ANSWER: TEXT,
}
_MAX_LISTED = 8
_LABEL_NAMES = ("label", "labels", "y")
Target = tuple[Column, ...]  # one column, or several that hold a label or its flag each


class _Evidence(IntEnum):
    """How strongly a column's name and kind mark it as the target. Only the columns with the most are considered."""

    INPUT_TEXT = 0  # text with a name such as `question`
    WEAK = 1  # other text, or metadata such as `language`
    UNNAMED_NUMBER = 2
    PLAUSIBLE = 3  # classes under any name, and a number or a text with a name such as `score` or `summary`
    NAMED_TARGET = 4  # such as `target` or `answers`, or many columns of flags
    LABEL_IN_NAME = 5
    NAMED_LABEL = 6


class Choice(NamedTuple):
    """What the user has already decided with flags."""

    inputs: Sequence[str] = ()
    targets: Sequence[str] = ()
    predicts: str | None = None


class Task(NamedTuple):
    inputs: list[Column]
    target: Target
    predicts: str
    why_target: str


def choose_task(columns: Sequence[Column], choice: Choice) -> Task:
    if choice.predicts and choice.predicts not in PREDICTS.values():
        raise InputError(f"--predicts: there is no {choice.predicts!r}. {suggest(choice.predicts, PREDICTS.values())}")
    inputs = [_find_column("--input", name, columns) for name in choice.inputs]
    if choice.targets:
        target = tuple(_find_column("--target", name, columns) for name in choice.targets)
        why = "--target names it"
    else:
        target, why = _choose_target([column for column in columns if column not in inputs], inputs, choice.predicts)
    if target[0].kind is Kind.SPANS:
        raise InputError(f"The column {target[0].name!r} holds character spans, as of entities. {NO_SPANS}")
    if any(column in inputs for column in target):
        raise InputError("--input and --target name the same column, which would give the answer away.")
    predicts = choice.predicts or _choose_output(target)
    others = [column for column in columns if column not in target]
    return Task(inputs or _choose_inputs(others, target[0], predicts), target, predicts, why)


def _find_column(flag: str, name: str, columns: Sequence[Column]) -> Column:
    names = [column.name for column in columns]
    nested = [index for index, other in enumerate(names) if other in (f"{name}.text", f"{name}.0")]
    first_answer = [index for index, other in enumerate(names) if name == f"{other}.0"]
    if not (indices := find_columns(name, names) or nested or first_answer):
        raise InputError(f"{flag}: there is no column {name!r} with anything in it. {suggest(name, names)}")
    return columns[indices[0]]


def _choose_target(columns: list[Column], inputs: list[Column], predicts: str | None) -> tuple[Target, str]:
    """Return the only plausible target, and the reason."""
    candidates = _candidates(columns, has_inputs=bool(inputs))
    if predicts:
        candidates = [target for target in candidates if predicts in _outputs_of(target)] or candidates
    if not candidates:
        names = suggest("", (column.name for column in columns))
        raise InputError(f"No column looks like a target. Name one with --target. {names}")
    if len(candidates) == 1:
        return candidates[0], "no other column could be"
    has_named_class = any("class" in target[0].meanings for target in candidates)
    evidence = [_evidence(target, has_named_class) for target in candidates]
    most = max(evidence)
    best = _without_equivalents([target for target, found in zip(candidates, evidence, strict=True) if found == most])
    if most is _Evidence.WEAK and all(target[0].kind is Kind.TEXT for target in best):
        texts = sorted((target for target in candidates if target[0].kind is Kind.TEXT), key=lambda t: t[0].mean_words)
        if len(texts) == 2 and texts[0] in best and 3 * texts[0][0].mean_words < texts[1][0].mean_words:
            return texts[0], "it is much shorter than the other text"
        best = texts
    if len(best) > 1:
        raise _ambiguity("Several columns could be the target", [_target_option(target) for target in best])
    return best[0], "its name says so" if most >= _Evidence.NAMED_TARGET else "the other columns are unlikely to be"


def _candidates(columns: list[Column], has_inputs: bool) -> list[Target]:
    """List all that could be the target. The columns of a multi-label task count as one."""
    usable = [column for column in columns if column.kind not in (Kind.IDENTIFIER, Kind.WORDS)]
    if tags := [column for column in usable if column.kind is Kind.TAGS and len(column.counts) > 1]:
        return [(column,) for column in tags]
    flags = [column for column in usable if column.is_flag and _base_name(column) not in (*_LABEL_NAMES, "target")]
    groups = [tuple(group) for group in (flags, _numbered_labels(usable)) if len(group) > 1]
    grouped = {column.name for group in groups for column in group}
    singles = [column for column in usable if column.name not in grouped]
    singles = [column for column in singles if len(column.counts) != 1 or _base_name(column) in _LABEL_NAMES]
    texts = [column for column in columns if column.kind in (Kind.TEXT, Kind.WORDS)]
    the_input = texts if len(texts) == 1 and not has_inputs else []
    return [*groups, *((column,) for column in singles if column not in the_input)]


def _numbered_labels(columns: list[Column]) -> list[Column]:
    """Return the columns such as label1, label2 and label3 that list a row's labels, and are empty past its last."""
    numbered = [column for column in columns if column.name[-1].isdigit() and column.meanings & {"label", "class"}]
    numbered = [column for column in numbered if column.kind is Kind.CLASS and not column.is_flag]
    numbered = [column for column in numbered if column.counts.keys() & numbered[0].counts.keys()]
    # Columns that are always filled, or that repeat a label within a row, hold the answers of several annotators.
    rows = [list(filter(None, cells)) for cells in zip(*(column.cells for column in numbered), strict=True)]
    is_list = len(set(map(len, rows))) > 1 and all(len(set(row)) == len(row) for row in rows)
    return numbered if is_list else []


def _evidence(target: Target, has_named_class: bool) -> _Evidence:
    column = target[0]
    name = _base_name(column)
    meanings = column.meanings
    if len(target) > 1:
        return _Evidence.NAMED_TARGET if len(target) > 2 or "label" in meanings else _Evidence.PLAUSIBLE
    # In a CoNLL file, the last column is always called `tags`. That is likely only if the words come first.
    if name in _LABEL_NAMES or (
        column.kind is Kind.TAGS and name in ("tag", "tags") and not re.fullmatch(r"column\d", column.partner or "")
    ):
        return _Evidence.NAMED_LABEL
    if "label" in meanings:
        return _Evidence.LABEL_IN_NAME
    # In data for stance detection, `target` is what the stance is about.
    if column.kind is Kind.ANSWER or (name in ("target", "output") and not has_named_class):
        return _Evidence.LABEL_IN_NAME if name == "answers" else _Evidence.NAMED_TARGET
    if "output" in meanings or (column.kind is not Kind.TEXT and meanings & {"class", "number"}):
        return _Evidence.PLAUSIBLE
    if column.kind is Kind.TEXT:
        return _Evidence.INPUT_TEXT if meanings & {"text", "explanation", "metadata"} else _Evidence.WEAK
    if "metadata" in meanings:
        return _Evidence.WEAK
    return _Evidence.UNNAMED_NUMBER if column.kind in (Kind.NUMBER, Kind.SPANS) else _Evidence.PLAUSIBLE


def _base_name(column: Column) -> str:
    return column.name.casefold().removesuffix(".0").removesuffix(".text")


def _without_equivalents(targets: list[Target]) -> list[Target]:
    """Of columns that hold the same classes under other names, such as ids and words, keep the one with words."""
    kept: list[Target] = []
    for target in sorted(targets, key=lambda target: all(map(str.isdecimal, target[0].counts))):
        if len(kept) > _MAX_LISTED or not any(_are_equivalent(target[0], other[0]) for other in kept):
            kept.append(target)
    return kept


def _are_equivalent(first: Column, second: Column) -> bool:
    if first.kind is not Kind.CLASS or second.kind is not Kind.CLASS:
        return False
    return len(set(zip(first.cells, second.cells, strict=True))) == len(set(first.cells)) == len(set(second.cells))


def _outputs_of(target: Target) -> list[str]:
    if len(target) > 1:
        return ["labels"]
    return [PREDICTS[kind] for kind in (target[0].kind, target[0].reading.alternative) if kind in PREDICTS]


def _choose_output(target: Target) -> str:
    column = target[0]
    outputs = _outputs_of(target)
    if len(outputs) == 1:
        return outputs[0]
    if not outputs:
        problem = f"The target {column.name!r} looks like {column.kind}: {column.reading.reason}"
        raise InputError(
            f"{problem}. To predict it all the same, add --predicts with one of: label, labels, number, tags, text."
        )
    kinds = [column.kind, column.reading.alternative]
    options = [(f"--predicts {output}", str(kind)) for output, kind in zip(outputs, kinds, strict=True)]
    raise _ambiguity(f"The target {column.name!r} can be read in two ways ({column.reading.reason})", options)


def _choose_inputs(columns: list[Column], target: Column, predicts: str) -> list[Column]:
    if predicts == "tags":
        words = [column for column in columns if column.name == target.partner or column.kind is Kind.WORDS]
        if words:
            return words[:1]
    texts = [column for column in columns if column.kind in (Kind.TEXT, Kind.WORDS) and len(column.counts) > 1]
    # An explanation or another answer would give the target away, and is not there when the model is used.
    unwanted = {"explanation", "label"} | ({"output"} if target.kind is Kind.ANSWER else set())
    texts = [column for column in texts if not column.meanings & unwanted] or texts
    texts = [column for column in texts if column.mean_words >= 2 or "text" in column.meanings] or texts
    if target.kind is Kind.ANSWER and (passages := [column for column in texts if column.name == target.partner]):
        questions = [column for column in texts if column not in passages and "title" not in column.name.lower()]
        return questions + passages
    if not texts:  # Short texts that keep recurring look like classes, and product names may look like codes.
        usable = (column for column in columns if column.kind is not Kind.SPANS and "identifier" not in column.meanings)
        texts = sorted(usable, key=lambda column: -column.mean_words)[:1]
    if not texts:
        raise InputError("No column looks like an input. Name one with --input.")
    return texts[:1] if predicts == "tags" else texts


def _target_option(target: Target) -> tuple[str, str]:
    flags = " ".join(f"--target {shlex.quote(column.name)}" for column in target)
    reading = target[0].reading if len(target) == 1 else Reading(Kind.CLASSES, "a column for each")
    return flags, f"{reading.kind}: {reading.reason}"


def _ambiguity(problem: str, options: list[tuple[str, str]]) -> InputError:
    lines = [f"\n  {flags}  # {meaning}" for flags, meaning in options[:_MAX_LISTED]]
    more = f"\n  and {len(options) - _MAX_LISTED:,} more" if len(options) > _MAX_LISTED else ""
    return InputError(f"{problem}. Add one of:{''.join(lines)}{more}")
