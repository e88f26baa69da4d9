"""Writes the starter recipe of `spanloom init`, by guessing a task from a table's columns."""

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
from spanloom.models import released
from spanloom.readers.files import TextFile, find_files
from spanloom.readers.objects import object_row
from spanloom.readers.rows import ColumnSpec, Row, TableFormat, find_columns, fold_name
from spanloom.readers.tables import read_table
from spanloom.readers.xlsx import split_sheet
from spanloom.storage.files import expand_user

log = logging.getLogger(__name__)
_SAMPLE_ROWS = 20_000
_MAX_LABELS = 50
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE)!)")
_TARGET_NAMES = re.compile(
    r"\b(labels?|targets?|class|category|gold\w*|outputs?|answers?|summary|sentiment|queue|intent|score|y)\b"
)
_ID_NAMES = re.compile(r"(.*\b)?(id|idx|index|key|url|date|time|timestamp|answer start 0)")


@dataclass(frozen=True)
class _Column:
    name: str
    values: list[str]  # the cells that are not empty

    @property
    def folded_name(self) -> str:
        return fold_name(self.name.replace(".", " "))

    @property
    def mean_words(self) -> float:
        """The mean number of words in a cell. For scripts without spaces, it is estimated from the length."""
        return fmean(max(len(value.split()), len(value) / (8 if value.isascii() else 4)) for value in self.values)

    @property
    def labels(self) -> list[str]:
        """The distinct values if they are few and recur, or else an empty list."""
        # Labels match in any case, so the most common spelling stands for all. Among words, -1 marks a missing label.
        rarest_first = reversed(Counter(self.values).most_common())
        spellings = {" ".join(value.casefold().split()): value for value, _ in rarest_first}
        labels = [value for value in spellings.values() if value not in ("-", "-1") or self.is_numeric]
        return sorted(labels) if 2 <= len(labels) <= min(_MAX_LABELS, len(self.values) / 2) else []

    @property
    def is_numeric(self) -> bool:
        return all(parse_number(value) is not None for value in self.values)


def starter_recipe(pattern: str, folder: Path, target: str | None, format: TableFormat) -> str:
    """Return a recipe for the files that match `pattern`, as YAML text to be saved in `folder`."""
    pattern, format = split_sheet(pattern, format)
    files = [TextFile(path, format.encoding) for path in find_files(pattern)]
    all_rows = (row for file in files for row in read_table(file, ColumnSpec([]), format).rows)
    rows = list(islice(all_rows, _SAMPLE_ROWS))
    location = pattern if "://" in pattern or expand_user(pattern).is_absolute() else os.path.relpath(pattern, folder)
    data_lines = list(_data_lines(location, format))
    if rows and rows[0].word_lines:
        lines = _tagging_recipe(rows, target or "tags", data_lines)
    else:
        lines = _table_recipe(files[0].path, rows, target, data_lines)
    header = "# A first recipe. The input and the target are guesses: check them, then run"
    return "\n".join([header, "#   spanloom run THIS_FILE --out runs/first", *lines]) + "\n"


def _data_lines(location: str, format: TableFormat) -> Iterator[str]:
    yield f"    train: {_to_yaml(location)}"
    if format_keys := format.model_dump(exclude_defaults=True):
        yield f"    format: {_to_yaml(format_keys)}"
    yield "    validation: 0.1  # A share of train, or a file. It selects the best checkpoint."
    yield "    test: 0.1  # Likewise. Only the selected checkpoint is scored on it."


def _table_recipe(path: Path, rows: list[Row], target_name: str | None, data_lines: list[str]) -> Iterator[str]:
    columns = _read_columns(path, rows)
    target = _find_column(target_name, columns) if target_name else max(reversed(columns), key=_target_likelihood)
    _warn_of_spreadsheet_artifacts(target)
    others = [column for column in columns if column is not target]
    texts = [column for column in others if not (column.is_numeric or _ID_NAMES.fullmatch(column.folded_name))]
    inputs = [column for column in texts if column.mean_words >= 2 and not column.labels] or texts[:1] or others[:1]
    words = re.findall(r"[^\W_]+", path.name.partition(".")[0].lower())
    task = "_".join(word for word in words if word not in ("train", "of") and not word.isdecimal())[:40] or "task"
    fields = [f"{fold_name(column.name)}: {{{column.name}}}" for column in inputs]
    template = " ".join(fields) if len(inputs) > 1 else f"{task.replace('_', ' ')}: {{{inputs[0].name}}}"
    labels, metrics = _guess_labels_and_metrics(target)
    letters = [c for column in (*inputs, target) for value in column.values[:200] for c in value if c.isalpha()]

    yield f"# The columns are {_to_yaml([column.name for column in columns])}."
    if sum(letter < "\u0250" for letter in letters) >= 0.9 * len(letters):  # The text is in the Latin script.
        alternatives = f"Stronger: {released.STRONGER_MODEL}. Multilingual: {released.MULTILINGUAL_MODEL}."
        yield f"model: {released.STARTER_MODEL}  # {alternatives}"
    else:
        yield f"model: {released.MULTILINGUAL_MODEL}  # The text is in a script that an English vocabulary lacks."
    yield "tokenizer: {add: missing}  # Characters that the vocabulary lacks are added to it."
    yield from ["tasks:", f"  {_to_yaml(task)}:", *data_lines]
    yield f"    input: {_to_yaml(template)}  # {{name}} stands for a row's cell in that column."
    yield f"    target: {_to_yaml(f'{{{target.name}}}')}"
    if labels:
        caveat = f" They are those of the first {len(rows):,} rows." if len(rows) == _SAMPLE_ROWS else ""
        yield f"    labels: {_to_yaml(labels)}  # Any other value is an error.{caveat}"
    yield f"    metrics: {metrics}  # The first one selects the best checkpoint."
    yield "    # group_by: COLUMN  # Rows that share its value, such as one author's, stay in one split."
    yield "train:\n  epochs: 3\n  batch_size: 32" if len(rows) > 2000 else "train:\n  epochs: 10\n  batch_size: 16"
    yield "# evaluate: {patience: 3}  # Ends training once three validations bring no better score."


def _tagging_recipe(rows: list[Row], target: str, data_lines: list[str]) -> Iterator[str]:
    if not (tags := {tag for row in rows for tag in row.cells.get(target, ())}):
        raise InputError(f"There is no column {target!r} with anything in it. {suggest(target, rows[0].cells)}")
    has_entities = all(tag == "O" or (is_entity_tag(tag) and len(tag) > 1) for tag in tags)
    metric = "entity_f1" if has_entities else "accuracy"
    yield f"# The columns are {_to_yaml(list(rows[0].cells))}."
    yield f"model: {released.MULTILINGUAL_ENCODER}  # For English: {released.ENGLISH_ENCODER}."
    yield from ["tasks:", "  tags:", *data_lines]
    yield from ['    input: "{words}"', f"    target: {_to_yaml(f'{{{target}}}')}", "    predicts: tags"]
    yield f"    metrics: [{metric}, f1_macro]  # The first one selects the best checkpoint."
    yield "train: {epochs: 3}"


def _read_columns(path: Path, rows: list[Row]) -> list[_Column]:
    """Return the columns that have values, and whose names a template can refer to."""
    all_names = dict.fromkeys(name for row in rows[:100] for name in _leaf_names(row.cells, ""))
    names = [name for name in all_names if name and not {"{", "}"} & set(name)]
    records = [object_row(row.cells, ColumnSpec([], names), row.path, row.line, row.unit).fields for row in rows]
    columns = [_Column(name, [record[name] for record in records if record.get(name)]) for name in names]
    columns = [column for column in columns if column.values]
    if len(columns) < 2:
        raise InputError(f"{path} needs a header, rows, and two columns at least: an input and a target.")
    for column in columns:
        if len(column.name.split()) > 6 or column.name in column.labels:
            raise InputError(f"{path} seems to have no header: {quote(column.name)} looks like data. Add column names.")
    return columns


def _leaf_names(value: Any, prefix: str) -> Iterator[str]:
    """Yield the dotted name of each scalar in a JSON value. Only the first item of a list is followed."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value[:1]):
            yield from _leaf_names(item, f"{prefix}.{key}" if prefix else str(key).strip())
    else:
        yield prefix


def _find_column(name: str, columns: list[_Column]) -> _Column:
    names = [column.name for column in columns]
    if not (indices := find_columns(name, names)):
        raise InputError(f"--target: there is no column {name!r} with anything in it. {suggest(name, names)}")
    return columns[indices[0]]


def _target_likelihood(column: _Column) -> tuple[bool, ...]:
    """Return a sort key: the signs that a column is the target, from the strongest to the weakest."""
    is_id = bool(_ID_NAMES.fullmatch(column.folded_name))
    is_target_name = bool(_TARGET_NAMES.fullmatch(column.folded_name))
    has_target_word = bool(_TARGET_NAMES.search(column.folded_name))
    has_labels = bool(column.labels)
    return not is_id, has_target_word and has_labels, is_target_name, has_target_word, has_labels


def _guess_labels_and_metrics(target: _Column) -> tuple[list[str], str]:
    if target.is_numeric and any(not value.lstrip("-").removesuffix(".0").isdecimal() for value in target.values):
        return [], "[pearson_corrcoef, spearman_corrcoef]"
    if labels := target.labels:
        return labels, "[accuracy, f1_macro]"
    return [], "[qa_f1, qa_em]" if target.mean_words < 6 else "[rougeLsum, rouge2, chrf]"


def _warn_of_spreadsheet_artifacts(target: _Column) -> None:
    if errors := " ".join(sorted({value for value in target.values if _SPREADSHEET_ERROR.fullmatch(value)})):
        log.warning("%r has error cells, which would be learned as answers: %s. Clear them.", target.name, errors)
    elif not target.is_numeric and all(parse_number(value.replace(",", ".")) is not None for value in target.values):
        log.warning("%r is read as text. If it holds numbers, use a decimal point and no comma.", target.name)


def _to_yaml(value: object) -> str:
    """Write a value as JSON, which is valid YAML, so that no character in the user's data has a special meaning."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff]", lambda match: f"\\u{ord(match[0]):04x}", text)
