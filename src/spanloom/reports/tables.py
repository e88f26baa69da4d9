"""Lays out scores and comparisons as tables. Users' text is escaped, so that it can't be markup or a formula."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from spanloom.reports.curve_notes import curve_notes
from spanloom.units import format_count, format_duration, format_score

Comparison = dict[str, Any]  # what `spanloom compare --json` prints
_SPREADSHEET_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$#!@:]|(?<=www)\.")
_LATEX_ESCAPES = str.maketrans(
    {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {character: f"\\{character}" for character in "&%$#_{}"}
)


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    alignments: str  # `<` (left) or `>` (right) for each column
    notes: list[str]


def score_cells(score: dict[str, Any]) -> dict[str, str]:
    """Format the cells that all tables of scores have, by column name. A `*` refers to one of `score_notes`."""
    return {
        "task": f"{score['task']} *" if score.get("note") else score["task"],
        "split": score["split"],
        "metric": score["metric"],
        "score": format_score(score["value"]),
        "95% interval": format_interval(score),
        "examples": f"{score['examples']:,}",
    }


def format_interval(score: dict[str, Any]) -> str:
    if score["low"] is None:
        return "none" if _is_undefined(score) else ""
    return f"{format_score(score['low'])} to {format_score(score['high'])}"


def _is_undefined(score: dict[str, Any]) -> bool:
    """A row of a comparison says so itself, since it also lacks an interval if it averages a custom metric."""
    return bool(score.get("undefined", score["low"] is None))


def score_notes(scores: list[dict[str, Any]]) -> list[str]:
    notes = [f"* {score['task']}, {score['split']}: {score['note']}." for score in scores if score.get("note")]
    if instructed := dict.fromkeys(score["task"] for score in scores if "template" in score.get("settings", ())):
        notes.append(f"Scored with instruction templates: {', '.join(instructed)}.")
    if any(score.get("settings", {}).get("precision") == "int8" for score in scores):
        notes.append("Computed in int8.")
    if undefined := dict.fromkeys(score["metric"] for score in scores if _is_undefined(score)):
        reason = "the score is 0/0, as for a label that is never predicted, or the rows show no spread"
        notes.append(f"{', '.join(undefined)}: there is no interval where {reason}.")
    return list(dict.fromkeys(notes))


def comparison_table(comparison: Comparison) -> Table:
    """Return the table for people to read: numbers are rounded, and empty columns are dropped."""
    runs = {run["name"]: run for run in comparison["runs"]}
    has_several_seeds = any(run["seeds"] > 1 for run in runs.values())
    rows = []
    for score in comparison["scores"]:
        run = runs[score["run"]]
        row = score_cells(score) | {
            "run": run["name"],
            "seeds": str(run["seeds"]) if has_several_seeds else "",
            "sd": "" if score["sd"] is None else format_score(score["sd"]),
            "difference": "baseline" if run["name"] in comparison["baselines"] else "",
            "p": "",
            "parameters": format_count(run["parameters"]),
            "training": format_duration(run["train_seconds"]) if run["train_seconds"] else "",
            "evaluation": format_duration(score["seconds"]),
            "run's cost": "" if run["cost"] is None else f"{run['cost']:,.2f}",
        }
        if difference := score["difference"]:
            value, low, high = (format_score(difference[key], sign="+") for key in ("value", "low", "high"))
            row["difference"] = f"{value} ({low} to {high})"
            row["p"] = "<0.001" if difference["p"] < 0.001 else f"{difference['p']:.3f}"
        rows.append(row)
    columns = ["task", "split", "metric", "run", "seeds", "score", "95% interval", "sd", "difference", "p"]
    columns += ["parameters", "training", "evaluation", "run's cost"]
    header = [column for column in columns if any(row[column] for row in rows)]
    cells = [[row[column] for column in header] for row in rows]
    return Table(header, cells, "<<<<".ljust(len(header), ">"), _footnotes(comparison))


def model_table(comparison: Comparison) -> Table | None:
    """Return the table of models by tasks, if the comparison has one."""
    if not (matrix := comparison.get("by_model")):
        return None
    tasks = [column["task"] for column in matrix["columns"]]
    header = ["model"]
    for column in matrix["columns"]:
        task, split = column["task"], column["split"]
        header.append(task if split == "test" and tasks.count(task) == 1 else f"{task}, {split}")
    rows = []
    for row in matrix["rows"]:
        values = ["" if value is None else format_score(value) for value in row["values"]]
        mean = [format_score(row["mean"]["value"]), format_interval(row["mean"])] if row["mean"] else ["", ""]
        rows.append([row["model"], *values, *mean])
    header += ["mean", "95% interval"]
    metrics = dict.fromkeys(f"{column['metric']} for {column['task']}" for column in matrix["columns"])
    notes = [f"The scores are {', '.join(metrics)}. Each column counts once in the mean."]
    notes += [] if all(row["mean"] for row in matrix["rows"]) else ["A model that lacks a score has no mean."]
    return Table(header, rows, "<".ljust(len(header), ">"), notes)


def _all_tables(comparison: Comparison) -> list[Table]:
    return list(filter(None, [comparison_table(comparison), model_table(comparison)]))


def _footnotes(comparison: Comparison) -> list[str]:
    notes = score_notes(comparison["scores"])
    sizes_by_split = defaultdict(set)
    off_label_tasks = defaultdict(list)  # by run
    undefined_metrics = {score["metric"] for score in comparison["scores"] if _is_undefined(score)}
    for score in comparison["scores"]:
        is_unsampled = score["low"] is None or (score["baseline"] and not score["difference"])
        if is_unsampled and score["metric"] not in undefined_metrics:
            notes.append(f"{score['metric']} is a custom metric, whose code is not run here, so it is not resampled.")
        sizes_by_split[f"{score['task']}, {score['split']}"].add(score["examples"])
        if score["outputs_not_labels"] > score["examples"] / 2:
            off_label_tasks[score["run"]].append(score["task"])
    for split, sizes in sizes_by_split.items():
        if len(sizes) > 1:
            notes.append(f"{split}: the runs were scored on different examples, from {min(sizes):,} to {max(sizes):,}.")
    if quantized := dict.fromkeys(score["run"] for score in comparison["scores"] if score.get("precision") == "int8"):
        notes.append(f"Computed in int8: {', '.join(quantized)}.")
    if instructed := dict.fromkeys(score["run"] for score in comparison["scores"] if score.get("template")):
        notes.append(f"Scored with instruction templates: {', '.join(instructed)}.")
    for run, tasks in off_label_tasks.items():
        notes.append(f"{run}: most outputs are not valid labels, in {', '.join(dict.fromkeys(tasks))}.")
    for choice in comparison["choices"]:
        candidates = ", ".join(f"{name} {format_score(value)}" for name, value in choice["validation"].items())
        split = choice.get("split", "validation")
        notes.append(f"{choice['chosen']} is the best on {split}, by {choice['by']}: {candidates}.")
    if any(score["split"] == "folds" and score["difference"] for score in comparison["scores"]):
        notes.append("On folds, a difference is the mean over the folds, and p is from the corrected resampled t-test.")
    return list(dict.fromkeys(notes + curve_notes(comparison.get("learning_curves", []))))


def to_markdown(comparison: Comparison) -> str:
    return "\n\n".join(map(_markdown_table, _all_tables(comparison)))


def _markdown_table(table: Table) -> str:
    table = _escape_table(table, lambda text: _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text))
    rule = ["---" if alignment == "<" else "---:" for alignment in table.alignments]
    lines = [f"| {' | '.join(row)} |" for row in (table.header, rule, *table.rows)]
    return "\n\n".join(["\n".join(lines), *table.notes])


def to_latex(comparison: Comparison) -> str:
    """Return `tabular` environments that need the booktabs package."""
    return "\n\n".join(map(_latex_table, _all_tables(comparison)))


def _latex_table(table: Table) -> str:
    table = _escape_table(table, lambda text: text.translate(_LATEX_ESCAPES))
    header, *rows = (" & ".join(row) + r" \\" for row in (table.header, *table.rows))
    begin = rf"\begin{{tabular}}{{{table.alignments.replace('<', 'l').replace('>', 'r')}}}"
    notes = [rf"\par {note}" for note in table.notes]
    return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", *notes])


def _escape_table(table: Table, escape: Callable[[str], str]) -> Table:
    """Escape each cell and note, and collapse its whitespace so that it fits on one line."""
    all_rows = [table.header, *table.rows, table.notes]
    header, *rows, notes = ([escape(" ".join(cell.split())) for cell in row] for row in all_rows)
    return Table(header, rows, table.alignments, notes)


def to_csv(comparison: Comparison) -> str:
    """Return the unrounded numbers, with a column for each swept key."""
    runs = {run["name"]: run for run in comparison["runs"]}
    swept_columns = dict.fromkeys(key for run in runs.values() for key in run["values"])
    score_columns = ("task", "split", "metric", "value", "low", "high", "sd", "examples", "baseline")
    difference_columns = {"difference": "value", "difference_low": "low", "difference_high": "high", "p": "p"}
    rows = []
    for score in comparison["scores"]:
        run = runs[score["run"]]
        row = {"run": run["name"]} | swept_columns | run["values"] | {"seeds": run["seeds"]}
        row |= {column: score[column] for column in score_columns}
        row |= {column: (score["difference"] or {}).get(key) for column, key in difference_columns.items()}
        row |= {"parameters": run["parameters"], "train_seconds": run["train_seconds"]}
        rows.append(row | {"evaluation_seconds": score["seconds"], "run_cost": run["cost"], "note": score["note"]})
    file = io.StringIO()
    # A leading apostrophe makes a spreadsheet read a cell as text. Numbers need none.
    csv.writer(file, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and _SPREADSHEET_FORMULA.match(cell) else cell for cell in row]
        for row in (rows[0].keys(), *(row.values() for row in rows))
    )
    return file.getvalue().rstrip("\n")
