"""Writes report.html for a run or an evaluation. It takes no lock, so it also works while the run trains."""

from pathlib import Path
from typing import Any

from spanloom.diagnostics.scored_split import ScoredSplit
from spanloom.metrics.pretraining import HIDDEN_TOKEN_LOSS, UNIGRAM_ENTROPY
from spanloom.reports import diagnostics
from spanloom.reports.charts import Chart, Series, make_chart
from spanloom.reports.curves import training_charts
from spanloom.reports.label_errors import audit_tasks
from spanloom.reports.pages import render_page
from spanloom.reports.samples import sample_predictions
from spanloom.reports.tables import Table, score_cells, score_notes
from spanloom.runs.corrections import corrected_results
from spanloom.runs.folder import RunFolder, RunRecord
from spanloom.runs.scores import Score, ScoreFiles
from spanloom.storage.files import write_lines
from spanloom.units import format_count, format_duration

_MAX_PREDICTION_ROWS = 4000  # for all tasks together
_MAX_CLASSES = 1000
_MAX_NOTEBOOK_CLASSES = 20


def write_report(folder: RunFolder, path: Path | None = None) -> None:
    record = folder.read_record() if folder.exists else None  # An evaluation has no record.
    results = folder.read_results()
    score_files = ScoreFiles(folder.path)
    scores = sorted(score_files.all(), key=lambda score: (score.task, score.step))
    if results:
        selected_step = results["best_step"]
        entries = corrected_results(folder, results)["scores"]
    else:  # The run is unfinished, so show its best checkpoint so far.
        selected_step = record.best_step if record else None
        entries = [entry for score in scores if score.step == selected_step for entry in score.entries()]
    # Show each task's predictions on the last split that was scored. A corpus, which has an objective, has none.
    last_scored = {(*key, rows[0]["step"]) for key, rows in diagnostics.of_last_splits(entries).items()}
    task_scores = [score for score in scores if "objective" not in score.settings]
    shown = [score for score in task_scores if (score.task, score.split, score.step) in last_scored]
    html = render_page(
        "run.html",
        title=folder.name,
        overview=_overview(record, results),
        table=_score_table(entries),
        training=training_charts(folder.path / "train.jsonl"),
        validation=_validation_charts(scores, selected_step),
        samples=[sample_predictions(score, score_files, _MAX_PREDICTION_ROWS // max(2, len(shown))) for score in shown],
        baselines=diagnostics.baseline_table(results.get("baselines", []) if results else []),
        classes=_class_sections(results.get("classes", []) if results else [], shown, score_files),
        confidence=_confidence_section(results.get("calibration") if results else None),
        audits=audit_tasks(folder, entries),
        checks=record.checks if record else [],
        recipe=folder.recipe.read_text(encoding="utf-8") if folder.recipe.is_file() else "",
    )
    write_lines(path or folder.report, [html])


def results_as_html(results: dict[str, Any]) -> str:
    """Return the tables of results.json as a piece of a page, for a notebook."""
    tables = {"Scores": _score_table(results["scores"])}
    for (task, split), classes in diagnostics.of_last_splits(results.get("classes", [])).items():
        tables[f"Classes: {task}, {split}"] = diagnostics.class_table(classes, _MAX_NOTEBOOK_CLASSES)
    tables["Baselines"] = diagnostics.baseline_table(results.get("baselines", []))
    return render_page("results.html", tables=tables)


def _overview(record: RunRecord | None, results: dict[str, Any] | None) -> dict[str, str]:
    """Return the labelled figures at the top of the page."""
    overview: dict[str, str] = {}
    if record:
        overview |= {"state": record.state, "step": f"{record.step:,}"}
        if record.best_step:
            overview["selected"] = f"{record.best_step:,}"
    if results:
        overview["parameters"] = format_count(results["parameters"])
        overview["total time"] = format_duration(results["wall_seconds"])
        if results["train"]["steps"]:
            overview["training"] = format_duration(results["train"]["seconds"])
            overview["tokens"] = format_count(results["train"]["tokens"])
        if results["cost"] is not None:
            overview["cost"] = f"{results['cost']:,.2f}"
    if record and record.hardware:
        overview["hardware"] = "{processes} × {processor}, {precision}".format(**record.hardware)
    return overview


def _score_table(entries: list[dict[str, Any]]) -> Table:
    header = ["task", "split", "metric", "step", "score", "95% interval", "examples", "time"]
    rows = []
    for entry in entries:
        step = f"{entry['step']:,}" if entry["step"] >= 0 else ""
        cells = score_cells(entry) | {"step": step, "time": format_duration(entry["seconds"])}
        rows.append([cells[column] for column in header])
    return Table(header, rows, "<<<>>>>>", score_notes(entries))


def _class_sections(classes: list[dict[str, Any]], shown: list[Score], files: ScoreFiles) -> list[tuple[Any, ...]]:
    """Return the arguments of the `classes` macro in templates/diagnostics.html, for each task that has classes."""
    scores = {(score.task, score.split): ScoredSplit(score, files) for score in shown}
    return [
        (*key, diagnostics.class_table(rows, _MAX_CLASSES), diagnostics.confused_pairs(scores[key]))
        for key, rows in diagnostics.of_last_splits(classes).items()
        if key in scores
    ]


def _confidence_section(calibration: dict[str, Any] | None) -> list[Any]:
    """Return the arguments of the `confidence` macro in templates/diagnostics.html."""
    parts = diagnostics.calibration_summary, diagnostics.calibration_charts, diagnostics.coverage_table
    return [part(calibration) for part in parts] if calibration else []


def _unigram_chart(task: str, scores: list[Score], selected_step: int | None) -> Chart:
    """Plot a corpus's loss on hidden tokens against the level of a model that ignores the context."""
    steps = [score.step for score in scores]
    series = [
        Series(key.replace("_", " "), steps, [score.counts[key] for score in scores], has_dots=len(scores) <= 50)
        for key in (HIDDEN_TOKEN_LOSS, UNIGRAM_ENTROPY)
    ]
    return make_chart(
        f"{task}: loss on hidden tokens", "step", series, selected_step if selected_step in steps else None
    )


def _validation_charts(scores: list[Score], selected_step: int | None) -> list[Chart]:
    """Plot each metric by checkpoint. Scores whose settings differ from the newest are not comparable, so omit them."""
    charts = []
    scores = [score for score in scores if score.split == "validation" and score.step >= 0]
    for task, newest in {score.task: score for score in scores}.items():
        history = [score for score in scores if score.task == task and score.settings == newest.settings]
        steps = [score.step for score in history]
        marked_step = selected_step if selected_step in steps else None
        for metric in newest.metrics:
            estimates = [score.metrics[metric] for score in history]
            values = [estimate["value"] for estimate in estimates]
            # A score without an interval gets no error bar.
            low, high = ([e["value"] if e[key] is None else e[key] for e in estimates] for key in ("low", "high"))
            series = Series(metric, steps, values, low, high, has_dots=len(history) <= 50)
            charts.append(make_chart(f"{task}: {metric}", "step", [series], marked_step))
        if compared := [score for score in history if HIDDEN_TOKEN_LOSS in score.counts]:
            charts.append(_unigram_chart(task, compared, marked_step))
    return charts
