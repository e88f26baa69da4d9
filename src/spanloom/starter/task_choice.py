"""Chooses a task's target and inputs among a table's columns, or names the alternatives if several are plausible."""

import re
import shlex
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from spanloom.errors import InputError, suggest
from spanloom.readers.rows import find_columns
from spanloom.starter.input_choice import choose_inputs
from spanloom.tasks.column_kinds import Kind, Reading
from spanloom.tasks.columns import BRACES_IN_NAME, Column
from spanloom.tasks.label_spelling import fold_label

TEXT = "text"  # the value of `--predicts` for a task whose recipe has no `predicts`
PREDICTS = {
    Kind.CLASS: "label",
    Kind.CLASSES: "labels",
    Kind.NUMBER: "number",
    Kind.TAGS: "tags",
    Kind.TEXT: TEXT,
    Kind.SPANS: "entities",
    Kind.ANSWER: "span",
}
_MAX_LISTED = 12
_LABEL_NAMES = ("label", "labels", "y")
# Yes-or-no columns with such names often describe a row, or hold the answers of several people.
_PROPERTY_NAME = re.compile(r"^(is|has|was)[ _]|ed([ _]|$)|rater|annotator|coder", re.IGNORECASE)
Target = tuple[Column, ...]  # one column, or several that hold a label or its flag each


class _Evidence(IntEnum):
    """How strongly a column's name and kind mark it as the target. Only the columns with the most are considered."""

    INPUT_TEXT = 0  # text with a name such as `question`
    WEAK = 1  # other text, metadata such as `language`, or a column that is mostly empty
    PLAUSIBLE = 2  # classes under any name, and a number or a text that no named column rules out
    NAMED_TARGET = 3  # such as `target` or `answer`, or many columns of flags
    NAMED_LABEL = 4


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
    if any(column in inputs for column in target):
        raise InputError("--input and --target name the same column, which would give the answer away.")
    predicts = choice.predicts or _choose_output(target)
    if (target[0].kind is Kind.SPANS) != (predicts == "entities"):
        raise InputError(f"The target {target[0].name!r} holds {target[0].kind}, so --predicts can't be {predicts}.")
    if (len(target) > 1 or (target[0].is_list and target[0].kind not in (Kind.TEXT, Kind.ANSWER))) and predicts not in (
        "labels",
        "tags",
    ):
        raise InputError(
            f"The target holds several values in each row, so --predicts can be labels or tags, not {predicts}."
        )
    others = [column for column in columns if column not in target]
    inputs = inputs or choose_inputs(others, target[0], per_word=predicts == "tags")
    if predicts in ("tags", "entities") and (len(inputs) > 1 or len(target) > 1):
        raise InputError(f"{predicts.title()} belong to the words of one column, so give one --input and one --target.")
    if predicts == "span":  # The answer is looked for in the last input.
        inputs.sort(key=lambda column: column.name == target[0].partner)
    return Task(inputs, target, predicts, why)


def _find_column(flag: str, name: str, columns: Sequence[Column]) -> Column:
    names = [column.name for column in columns]
    nested = [index for index, other in enumerate(names) if other in (f"{name}.text", f"{name}.0")]
    first_answer = [index for index, other in enumerate(names) if name == f"{other}.0"]
    if not (indices := find_columns(name, names) or nested or first_answer):
        raise InputError(f"{flag}: there is no column {name!r} with anything in it. {suggest(name, names)}")
    column = columns[indices[0]]
    if column.reading.reason == BRACES_IN_NAME:
        raise InputError(f"{flag} {name}: {BRACES_IN_NAME}.")
    return column


def _choose_target(columns: list[Column], inputs: list[Column], predicts: str | None) -> tuple[Target, str]:
    """Return the only plausible target, and the reason."""
    candidates = _candidates(columns, has_inputs=bool(inputs))
    if predicts:
        candidates = [target for target in candidates if _can_predict(target, predicts)] or candidates
    if not candidates:
        names = suggest("", (column.name for column in columns))
        raise InputError(f"No column looks like a target. Name one with --target. {names}")
    if len(candidates) == 1:
        return candidates[0], "no other column could be"
    named = frozenset().union(*(target[0].meanings for target in candidates if _is_named_and_filled(target)))
    texts = [column for column in columns if column.kind is Kind.TEXT]
    longest = max((column.mean_words for column in texts), default=0) if len(texts) == 2 else 0
    evidence = [_evidence(target, named, longest) for target in candidates]
    most = max(evidence)
    best = _without_equivalents([target for target, found in zip(candidates, evidence, strict=True) if found == most])
    if most is _Evidence.WEAK and all(target[0].kind is Kind.TEXT for target in best):
        best = [target for target in candidates if target[0].kind is Kind.TEXT]
    if len(best) > 1:
        best.sort(key=lambda target: not _is_named_and_filled(target))
        raise _ambiguity("Several columns could be the target", [_target_option(target) for target in best])
    return best[0], "its name says so" if most >= _Evidence.NAMED_TARGET else "the other columns are unlikely to be"


def _candidates(columns: list[Column], has_inputs: bool) -> list[Target]:
    """List all that could be the target. The columns of a multi-label task count as one."""
    usable = [column for column in columns if column.kind not in (Kind.IDENTIFIER, Kind.WORDS)]
    # Label Studio exports its drafts and a model's predictions beside the annotations.
    if spans := [c for c in usable if c.kind is Kind.SPANS and c.name not in ("drafts", "predictions")]:
        classes = [column for column in usable if column.kind is Kind.CLASS and _base_name(column) in _LABEL_NAMES]
        return [(column,) for column in spans + classes]
    if tags := [column for column in usable if column.kind is Kind.TAGS and len(column.counts) > 1]:
        classes = [column for column in usable if column.kind is Kind.CLASS and column.meanings & {"label", "class"}]
        return [(column,) for column in tags + classes]
    groups = [tuple(group) for group in (*_flag_groups(usable), _numbered_labels(usable)) if len(group) > 1]
    grouped = {column.name for group in groups if not _may_be_properties(group) for column in group}
    texts = [column for column in columns if column.kind in (Kind.TEXT, Kind.WORDS)]
    the_input = texts if len(texts) == 1 and not has_inputs else []
    singles = [column for column in usable if column.name not in grouped and column not in the_input]
    varying = [column for column in singles if len(column.counts) != 1]
    return [*groups, *((column,) for column in varying)] or [(c,) for c in singles if _base_name(c) in _LABEL_NAMES]


def _flag_groups(columns: list[Column]) -> list[list[Column]]:
    """Group the yes-or-no columns by how they spell that. A label that no row has still belongs to its group."""
    groups: dict[str, list[Column]] = {}
    for column in columns:
        if column.is_flag and _base_name(column) not in (*_LABEL_NAMES, "target"):
            is_numeric = fold_label(column.counts.most_common(1)[0][0]).isdecimal()
            groups.setdefault("numbers" if is_numeric else "words", []).append(column)
    return [group for group in groups.values() if sum(len(set(column.cells)) > 1 for column in group) > 1]


def _may_be_properties(group: Target) -> bool:
    return len(group) <= 8 and any(_PROPERTY_NAME.search(column.name) for column in group)


def _numbered_labels(columns: list[Column]) -> list[Column]:
    """Return the columns such as label1, label2 and label3 that list a row's labels, and are empty past its last."""
    numbered = [column for column in columns if column.name[-1].isdigit() and column.meanings & {"label", "class"}]
    numbered = [column for column in numbered if column.kind is Kind.CLASS and not column.is_flag]
    numbered = [column for column in numbered if column.counts.keys() & numbered[0].counts.keys()]
    # Columns that are always filled, or that repeat a label within a row, hold the answers of several annotators.
    rows = [list(filter(None, cells)) for cells in zip(*(column.cells for column in numbered), strict=True)]
    is_list = len(set(map(len, rows))) > 1 and all(len(set(row)) == len(row) for row in rows)
    return numbered if is_list else []


def _is_named_and_filled(target: Target) -> bool:
    meanings = target[0].meanings & ({"output"} if target[0].kind is Kind.TEXT else {"class", "number", "output"})
    return len(target) == 1 and bool(meanings) and target[0].filled_share > 0.5 and _base_name(target[0]) != "target"


def _evidence(target: Target, named: frozenset[str], longest_text: float) -> _Evidence:
    """`named` is what the likely targets' names mean. `longest_text` is in words, if there are two texts."""
    column = target[0]
    name = _base_name(column)
    meanings = column.meanings
    if len(target) > 1 and "metadata" not in meanings:
        is_clear = (len(target) > 2 or "label" in meanings) and not named and not _may_be_properties(target)
        return _Evidence.NAMED_TARGET if is_clear else _Evidence.PLAUSIBLE
    if column.kind is Kind.SPANS:
        return _Evidence.NAMED_LABEL
    if column.kind is Kind.TAGS:
        # In a CoNLL file, the last column is always called `tags`. That is likely only if the words come first.
        is_named = name in ("tag", "tags", *_LABEL_NAMES) and not re.fullmatch(r"column\d", column.partner or "")
        return _Evidence.NAMED_LABEL if is_named else _Evidence.PLAUSIBLE
    if name in (*_LABEL_NAMES, "gold_label") or (name == "answers" and column.kind is Kind.ANSWER):
        return _Evidence.NAMED_LABEL
    if column.filled_share < 0.5 and column.kind in (Kind.CLASS, Kind.NUMBER, Kind.TEXT) and not column.is_flag:
        return _Evidence.WEAK
    if column.kind is Kind.ANSWER or ("label" in meanings and "class" not in named - meanings):
        return _Evidence.NAMED_TARGET
    # In data on stance or abuse, a `target` of words says whom a text is about.
    is_subject = column.kind is Kind.CLASS and not all(map(str.isdecimal, column.counts)) and not column.is_flag
    if name in ("target", "output") and not named - meanings and not is_subject:
        return _Evidence.NAMED_TARGET
    if "output" in meanings or (column.kind is not Kind.TEXT and meanings & {"label", "class", "number"}):
        return _Evidence.PLAUSIBLE
    if column.kind is Kind.TEXT:
        if meanings & {"text", "explanation", "metadata"}:
            return _Evidence.INPUT_TEXT
        is_summary = longest_text > 20 and 4 <= column.mean_words < longest_text / 3 and "class" not in named
        return _Evidence.PLAUSIBLE if is_summary else _Evidence.WEAK
    if "metadata" in meanings or (column.kind is Kind.NUMBER and "class" in named):
        return _Evidence.WEAK
    return _Evidence.PLAUSIBLE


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
    if target[0].kind is Kind.ANSWER and not target[0].partner:  # No passage holds it.
        return [TEXT]
    return [PREDICTS[kind] for kind in (target[0].kind, target[0].reading.alternative) if kind in PREDICTS]


def _can_predict(target: Target, predicts: str) -> bool:
    return predicts in _outputs_of(target) or (predicts == TEXT and target[0].kind is Kind.ANSWER)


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


def _target_option(target: Target) -> tuple[str, str]:
    flags = " ".join(f"--target {shlex.quote(column.name)}" for column in target)
    reading = target[0].reading if len(target) == 1 else Reading(Kind.CLASSES, "a column for each")
    return flags, f"{reading.kind}: {reading.reason}"


def _ambiguity(problem: str, options: list[tuple[str, str]]) -> InputError:
    lines = [f"\n  {flags}  # {meaning}" for flags, meaning in options[:_MAX_LISTED]]
    more = f"\n  and {len(options) - _MAX_LISTED:,} more" if len(options) > _MAX_LISTED else ""
    return InputError(f"{problem}. Add one of:{''.join(lines)}{more}")
