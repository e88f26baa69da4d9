"""`init`: a first recipe, guessed from a table's columns."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from spanloom.errors import InputError, quote, suggest
from spanloom.metrics.regression import parse_number
from spanloom.metrics.tagging import is_entity_tag
from spanloom.readers.files import TextFile, find_files
from spanloom.readers.objects import object_row
from spanloom.readers.rows import ColumnSpec, Row, TableFormat, find_columns, fold_name
from spanloom.readers.tables import read_table
from spanloom.readers.xlsx import split_sheet
from spanloom.storage.files import expand_user

log = logging.getLogger(__name__)
_ERROR_CELL = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE)!)")
_ROWS_LOOKED_AT = 20_000
_MOST_LABELS = 50
_TARGET_NAMES = re.compile(
    r"\b(labels?|targets?|class|category|gold\w*|outputs?|answers?|summary|sentiment|queue|intent|score|y)\b"
)
_ID_NAMES = re.compile(r"(.*\b)?(id|idx|index|key|url|date|time|timestamp|answer start 0)")


@dataclass(frozen=True)
class _Column:
    name: str
    values: list[str]  # those that are not empty

    @property
    def words(self) -> float:
        """The mean, for scripts with and without spaces."""
        return fmean(
            max(len(value.split()), len(value) / 8 if value.isascii() else len(value) / 4) for value in self.values
        )

    @property
    def labels(self) -> list[str]:
        """Its values, if they are few and recur."""
        # Labels match in any case, so the commonest spelling stands for all. Among words, -1 marks a missing one.
        spellings = {
            " ".join(value.casefold().split()): value for value, _ in reversed(Counter(self.values).most_common())
        }
        labels = [value for value in spellings.values() if value not in ("-", "-1") or self.is_numbers]
        return sorted(labels) if 2 <= len(labels) <= min(_MOST_LABELS, len(self.values) / 2) else []

    @property
    def is_numbers(self) -> bool:
        return all(parse_number(value) is not None for value in self.values)


def starter_recipe(pattern: str, folder: Path, target: str | None, format: TableFormat) -> str:
    """The text of a recipe that is to lie in `folder`."""
    pattern, format = split_sheet(pattern, format)
    files = [TextFile(path, format.encoding) for path in find_files(pattern)]
    rows = list(
        islice((row for file in files for row in read_table(file, ColumnSpec([]), format).rows), _ROWS_LOOKED_AT)
    )
    place = pattern if "://" in pattern or expand_user(pattern).is_absolute() else os.path.relpath(pattern, folder)
    if rows and rows[0].word_lines:
        return "\n".join(_tagging_lines(place, format, target or "tags", rows)) + "\n"
    columns = _columns(rows)
    if len(columns) < 2:
        raise InputError(f"{files[0].path} needs a header, rows, and two columns at least: an input and a target.")
    if odd := [c.name for c in columns if len(c.name.split()) > 6 or c.name in c.labels]:
        raise InputError(
            f"{files[0].path} seems to have no header: {quote(odd[0])} looks like data. Add a line of names."
        )
    answer = _named(target, columns) if target else _likely_target(columns)
    others = [column for column in columns if column is not answer]
    texts = [c for c in others if not (c.is_numbers or _ID_NAMES.fullmatch(fold_name(c.name.replace(".", " "))))]
    inputs = [column for column in texts if column.words >= 2 and not column.labels] or texts[:1] or others[:1]
    words = re.findall(r"[^\W_]+", files[0].path.name.partition(".")[0].lower())
    _warn_of_spreadsheet_habits(answer)
    name = "_".join(word for word in words if word not in ("train", "of") and not word.isdecimal())[:40] or "task"
    return "\n".join(_lines(name, place, format, inputs, answer, columns, len(rows))) + "\n"


def _warn_of_spreadsheet_habits(answer: _Column) -> None:
    if errors := sorted({value for value in answer.values if _ERROR_CELL.fullmatch(value)}):
        log.warning(
            "%r has error cells, which would be learnt as answers: %s. Clear them.", answer.name, " ".join(errors)
        )
    elif not answer.is_numbers and all(parse_number(value.replace(",", ".")) is not None for value in answer.values):
        log.warning(
            "%r is read as text. If it holds numbers, save them with a decimal point and no comma.", answer.name
        )


def _columns(rows: list[Row]) -> list[_Column]:
    names = dict.fromkeys(name for row in rows[:100] for name in _leaves(row.cells, ""))
    usable = [name for name in names if name and not {"{", "}"} & set(name)]
    fields = [object_row(row.cells, ColumnSpec([], usable), row.path, row.line, row.unit).fields for row in rows]
    columns = (_Column(name, [own[name] for own in fields if own.get(name)]) for name in usable)
    return [column for column in columns if column.values]


def _leaves(value: Any, name: str) -> Iterator[str]:
    """The name of each text inside a JSON value; of a list, that of its first item."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value[:1]):
            yield from _leaves(inner, f"{name}.{key}" if name else str(key).strip())
    else:
        yield name


def _named(target: str, columns: list[_Column]) -> _Column:
    names = [column.name for column in columns]
    if not (found := find_columns(target, names)):
        raise InputError(f"--target: there is no column {target!r} with anything in it. {suggest(target, names)}")
    return columns[found[0]]


def _likely_target(columns: list[_Column]) -> _Column:
    def merit(column: _Column) -> tuple[bool, ...]:
        name = fold_name(column.name.replace(".", " "))
        is_named = _TARGET_NAMES.search(name)
        signs = (
            not _ID_NAMES.fullmatch(name),
            is_named and column.labels,
            _TARGET_NAMES.fullmatch(name),
            is_named,
            column.labels,
        )
        return tuple(map(bool, signs))

    return max(reversed(columns), key=merit)


def _lines(
    name: str,
    place: str,
    format: TableFormat,
    inputs: list[_Column],
    answer: _Column,
    columns: list[_Column],
    rows: int,
) -> Iterator[str]:
    fields = [f"{fold_name(column.name)}: {{{column.name}}}" for column in inputs]
    template = " ".join(fields) if len(inputs) > 1 else f"{name.replace('_', ' ')}: {{{inputs[0].name}}}"
    letters = [c for column in (*inputs, answer) for value in column.values[:200] for c in value if c.isalpha()]
    is_latin = sum(c < "\u0250" for c in letters) >= 0.9 * len(letters)
    if answer.is_numbers and any(not value.lstrip("-").removesuffix(".0").isdecimal() for value in answer.values):
        labels, metrics = [], "[pearson_corrcoef, spearman_corrcoef]"
    elif labels := answer.labels:
        metrics = "[accuracy, f1_macro]"
    else:
        metrics = "[qa_f1, qa_em]" if answer.words < 6 else "[rougeLsum, rouge2, chrf]"

    yield "# A first recipe. The input and the target are guesses: check them, then run"
    yield "#   spanloom run THIS_FILE --out runs/first"
    yield f"# The columns are {_text([column.name for column in columns])}."
    if is_latin:
        yield "model: google-t5/t5-small  # Stronger: google/flan-t5-base. Multilingual: google/mt5-small."
    else:
        yield "model: google/mt5-small  # The text is in a script that T5's English vocabulary lacks."
    yield "tokenizer: {add: missing}  # Characters that the vocabulary lacks are added to it."
    yield from ["tasks:", f"  {_text(name)}:", f"    train: {_text(place)}"]
    if given := format.model_dump(exclude_defaults=True):
        yield f"    format: {_text(given)}"
    yield "    validation: 0.1  # A share of train, or a file. It selects the best checkpoint."
    yield "    test: 0.1  # Likewise. Only the selected checkpoint is scored on it."
    yield f"    input: {_text(template)}  # {{name}} stands for a row's cell in that column."
    yield f"    target: {_text(f'{{{answer.name}}}')}"
    if labels:
        seen = f" They are those of the first {rows:,} rows." if rows == _ROWS_LOOKED_AT else ""
        yield f"    labels: {_text(labels)}  # Any other value is an error.{seen}"
    yield f"    metrics: {metrics}  # The first selects."
    yield "    # group_by: COLUMN  # Rows that share its value, such as one author's, stay in one split."
    yield from ["train:", f"  epochs: {3 if rows > 2000 else 10}", f"  batch_size: {32 if rows > 2000 else 16}"]
    yield "# evaluate: {patience: 3}  # Ends training once three validations bring no better score."


def _tagging_lines(place: str, format: TableFormat, target: str, rows: list[Row]) -> Iterator[str]:
    if not (tags := {tag for row in rows for tag in row.cells.get(target, ())}):
        raise InputError(f"There is no column {target!r} with anything in it. {suggest(target, rows[0].cells)}")
    has_entities = all(tag == "O" or (is_entity_tag(tag) and len(tag) > 1) for tag in tags)
    yield from ["# A first recipe. Check it, then run", "#   spanloom run THIS_FILE --out runs/first"]
    yield f"# The columns are {_text(list(rows[0].cells))}."
    yield "model: google-bert/bert-base-multilingual-cased  # For English: google-bert/bert-base-cased."
    yield from ["tasks:", "  tags:", f"    train: {_text(place)}"]
    if given := format.model_dump(exclude_defaults=True):
        yield f"    format: {_text(given)}"
    yield from ["    validation: 0.1  # A share of train, or a file.", "    test: 0.1", '    input: "{words}"']
    yield from [f"    target: {_text(f'{{{target}}}')}", "    predicts: tags"]
    yield f"    metrics: [{'entity_f1' if has_entities else 'accuracy'}, f1_macro]  # The first selects."
    yield "train: {epochs: 3}"


def _text(value: object) -> str:
    """JSON is YAML, and leaves no character of the user's with a meaning."""
    return re.sub(
        "[\x7f-\x9f\u2028\u2029\ufeff]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False)
    )
