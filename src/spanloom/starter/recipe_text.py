"""Writes the starter recipe as commented YAML."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from spanloom.errors import InputError
from spanloom.progress import SILENT, Progress
from spanloom.readers.rows import TableFormat
from spanloom.recipe.schema import LOGISTIC_REGRESSION
from spanloom.starter.model_choice import is_english, suggest_model
from spanloom.starter.survey import Survey, survey_table
from spanloom.starter.task_choice import TEXT, Choice, Task, choose_task
from spanloom.starter.task_keys import Keys, task_keys
from spanloom.storage.files import expand_user
from spanloom.tasks.columns import Column
from spanloom.tasks.few_rows import are_few
from spanloom.tasks.fold_settings import DEFAULT_FOLDS
from spanloom.tasks.folds import count_clusters
from spanloom.tasks.loading import load_splits
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.splits import MIN_HELD_OUT_ROWS

_MAX_LISTED_COLUMNS = 24
_LINE_LENGTH = 110
_HELD_OUT_SHARE = 0.1
_PLAIN_WORD = re.compile(r"(?!(true|false|null|yes|no|on|off|y|n)$)[a-z][\w/.-]*", re.ASCII | re.IGNORECASE)


class StarterRecipe(NamedTuple):
    text: str
    columns: list[dict[str, str]]  # the name, kind, reason and role of each


def starter_recipe(
    pattern: str,
    folder: Path,
    choice: Choice,
    format: TableFormat,
    has_header: bool | None = None,
    progress: Progress = SILENT,
) -> StarterRecipe:
    """Return a recipe for the files that match `pattern`, to be saved in `folder`. Its data is known to load."""
    survey = survey_table(pattern, format, has_header, progress)
    task = choose_task(survey.columns, choice)
    name = _task_name(survey.files[0].path)
    inputs = [text for column in task.inputs for text in _sample_texts(column)]
    keys = _file_keys(survey) | task_keys(survey, task, is_english(inputs))
    splits = load_splits(name, TaskSettings(**{key: value for key, (value, _) in keys.items()}), progress=progress)
    if "://" not in survey.pattern and not expand_user(survey.pattern).is_absolute():
        keys["train"] = os.path.relpath(survey.pattern, folder), ""

    columns = [_describe(column, task) for column in survey.columns]
    has_few_rows = task.predicts == "label" and are_few(len(splits["train"]), len(task.target[0].counts))
    targets = _sample_texts(task.target[0])
    model, why_model = suggest_model(task.predicts == TEXT, inputs, targets, wants_sentence_encoder=has_few_rows)
    lines = ["# A first recipe. Check how the columns were read, then: spanloom run THIS_FILE --out runs/first"]
    lines += _column_comments(columns, survey)
    if has_few_rows:
        lines += ["model:", f"  from: {model}  # {why_model}"]
        lines.append(f"  classifier_init: {LOGISTIC_REGRESSION}  # This also gives the defaults that suit few rows.")
    else:
        lines.append(f"model: {model}  # {why_model}")
    if task.predicts == TEXT:
        lines.append("tokenizer: {add: missing}  # Characters that the vocabulary lacks are added to it.")
    lines += ["tasks:", f"  {_to_yaml(name)}:"]
    for key, (value, comment) in keys.items():
        lines += _key_lines(key, value, comment)
    if "group_by" not in keys:
        lines.append("    # group_by: COLUMN  # Rows that share its value, such as one author's, stay in one split.")
    if has_few_rows:
        lines.append("train: {}  # Up to 25 epochs, in batches of 16.")
    elif survey.num_rows > 2000:
        lines.append("train: {epochs: 3, batch_size: 32}")
    else:
        lines.append("train: {epochs: 10, batch_size: 16}")
    if "validation" in splits:
        lines.append("# evaluate: {patience: 3}  # Ends training once three validations bring no better score.")
    else:
        folds = min(DEFAULT_FOLDS, count_clusters(splits["train"]))
        if folds < 2:
            raise InputError(f"{survey.files[0].path} has only one distinct input, which is too few to hold any out.")
        why_folds = f"The rows are too few for a test split, so all are cross-validated: {folds + 1} trainings."
        lines.append(f"folds: {folds}  # {why_folds}")
    return StarterRecipe("\n".join(lines) + "\n", columns)


def _task_name(path: Path) -> str:
    words = re.findall(r"[^\W_]+", path.name.partition(".")[0].lower())
    return "_".join(word for word in words if word not in ("train", "of") and not word.isdecimal())[:40] or "task"


def _file_keys(survey: Survey) -> Keys:
    keys: Keys = {"train": (survey.pattern, "")}
    if format_keys := survey.format.model_dump(exclude_defaults=True):
        keys["format"] = format_keys, "The file has no header." if survey.format.columns else ""
    if survey.num_rows * _HELD_OUT_SHARE >= MIN_HELD_OUT_ROWS:
        keys["validation"] = _HELD_OUT_SHARE, "A share of train, or a file. It selects the best checkpoint."
        keys["test"] = _HELD_OUT_SHARE, "Likewise. Only the selected checkpoint is scored on it."
    return keys


def _sample_texts(column: Column) -> list[str]:
    return [" ".join(items)[:1000] for items in column.items[:: max(1, len(column.items) // 200)]]


def _describe(column: Column, task: Task) -> dict[str, str]:
    role = "input" if column in task.inputs else "target" if column in task.target else "unused"
    reason = column.reading.reason
    if column is task.target[0]:
        reason += f". It is the target, as {task.why_target}" if len(task.target) == 1 else ""
    return {"name": column.name, "role": role, "kind": str(column.kind), "reason": reason}


def _column_comments(columns: list[dict[str, str]], survey: Survey) -> Iterator[str]:
    yield f"# {survey.num_rows:,} rows, with these columns:"
    listed = sorted(columns, key=lambda column: ["input", "target", "unused"].index(column["role"]))[
        :_MAX_LISTED_COLUMNS
    ]
    names = [_to_yaml(column["name"][:40]) for column in listed]
    for name, column in zip(names, listed, strict=True):
        yield f"#   {name:{max(map(len, names))}}  {column['role']:6}  {column['kind']}: {column['reason']}."
    if len(columns) > len(listed):
        yield f"#   and {len(columns) - len(listed):,} more"


def _key_lines(key: str, value: Any, comment: str) -> Iterator[str]:
    """Yield a task's key on one line, or a long list on several."""
    comment = f"  # {comment}" if comment else ""
    text = _to_yaml(value)
    if len(text) <= _LINE_LENGTH or not isinstance(value, list):
        yield f"    {key}: {text}{comment}"
        return
    yield f"    {key}: [{comment}"
    line = "     "
    for item in map(_to_yaml, value):
        if line.strip() and len(line) + len(item) > _LINE_LENGTH:
            yield line
            line = "     "
        line += f" {item},"
    yield from [line, "      ]"]


def _to_yaml(value: object) -> str:
    """Write a value as YAML on one line. Anything but a plain word is quoted, and has no special meaning."""
    if isinstance(value, list):
        return f"[{', '.join(map(_to_yaml, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_to_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str) and _PLAIN_WORD.fullmatch(value):
        return value
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(
        "[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ufeff]", lambda match: f"\\u{ord(match[0]):04x}", text
    )
