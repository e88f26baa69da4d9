"""Formats results and prints them on standard output."""

import json
import re
from collections.abc import Sequence
from typing import Any

from spanloom.reports.tables import Table, score_cells, score_notes
from spanloom.units import format_duration

_MAX_CLASSES = 10


def escape_controls(text: str) -> str:
    """Escape the control characters in a user's text, so that it can't send commands to the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, ensure_ascii=False))


def print_json_or_text(as_json: bool, document: object, text: str, end: str = "\n") -> None:
    if as_json:
        print_json(document)
    else:
        print(text, end=end)


def format_table(rows: Sequence[Sequence[str]], alignments: str = "") -> str:
    """Pad the cells into columns. `alignments` has `<` (left, the default) or `>` (right) for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{alignment}{width}" for alignment, width in zip(alignments.ljust(len(widths), "<"), widths, strict=True)]
    return escape_controls("\n".join("  ".join(map(format, row, specs)).rstrip() for row in rows))


def print_results(as_json: bool, results: dict[str, Any], model_folder: str | None = None) -> None:
    """Print the scores of a run or an evaluation, and a training summary if a model was saved to `model_folder`."""
    if as_json:
        return print_json(results)
    header = ["task", "split", "step", "metric", "score", "95% interval", "examples", "seconds"]
    rows = []
    for score in results["scores"]:
        step = str(score["step"]) if score["step"] >= 0 else "-"
        cells = score_cells(score) | {"step": step, "seconds": f"{score['seconds']:.1f}"}
        rows.append([cells[column] for column in header])
    print(format_table([header, *rows], "<<><>>>>") if rows else "No scores: there was no labelled split to evaluate.")
    for note in score_notes(results["scores"]):
        print(note)
    _print_diagnostics(results)
    if model_folder:
        train = results["train"]
        steps = "1 step" if train["steps"] == 1 else f"{train['steps']:,} steps"
        speed = train["tokens"] / max(train["seconds"], 1e-3)
        cost = "" if results["cost"] is None else f", at a cost of {results['cost']:.2f}"
        print(f"\nTrained {steps} at {speed:,.0f} tokens/s; {format_duration(results['wall_seconds'])} in total{cost}.")
        print(f"The model from step {results['best_step']} is in {model_folder}")


def _print_diagnostics(results: dict[str, Any]) -> None:
    # This imports NumPy, which `--help` should not wait for.
    from spanloom.reports.diagnostics import baseline_table, calibration_summary, class_table, of_last_splits

    for (task, split), classes in of_last_splits(results.get("classes", [])).items():
        print(escape_controls(f"\n{task}, {split}, worst class first:"))
        print_table(class_table(classes, _MAX_CLASSES))
    if (baselines := baseline_table(results.get("baselines", []))).rows:
        print()
        print_table(baselines)
    if calibration := results.get("calibration"):
        print(f"\n{calibration_summary(calibration)}")


def print_table(table: Table) -> None:
    print(format_table([table.header, *table.rows], table.alignments), *map(escape_controls, table.notes), sep="\n")
