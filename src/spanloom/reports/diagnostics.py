"""Lays out the baselines, classes and calibration of results.json, for the terminal and for the report."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from spanloom.diagnostics.scored_split import ScoredSplit
from spanloom.reports.charts import Chart, Series, make_chart
from spanloom.reports.tables import Table, format_interval
from spanloom.tasks.split_names import split_role
from spanloom.units import format_score

Entries = list[dict[str, Any]]
_MAX_PAIRS = 15
_EXAMPLES_PER_PAIR = 3
_MAX_EXAMPLE_CHARS = 300
_MAX_LABEL_CHARS = 60
_BASELINE_NAMES = {
    "majority": "always giving the commonest answer",
    "mean": "always giving the mean",
    "tfidf": "TF-IDF with logistic regression",
    "ridge": "TF-IDF with ridge regression",
}


class ConfusedPair(NamedTuple):
    target: str
    prediction: str
    rows: int
    examples: list[str]


def of_last_splits(entries: Entries) -> dict[tuple[str, str], Entries]:
    """Group the entries by task and split, and keep each task's last split, or all of its test sets, and last step."""
    last = {entry["task"]: (split_role(entry["split"]), entry["step"]) for entry in entries}
    groups = defaultdict(list)
    for entry in entries:
        if last[entry["task"]] == (split_role(entry["split"]), entry["step"]):
            groups[entry["task"], entry["split"]].append(entry)
    return dict(groups)


def baseline_table(baselines: Entries) -> Table:
    """Return the first metric of each baseline, with notes on those that the model is not shown to beat."""
    rows = []
    notes = []
    for (task, split), entries in of_last_splits([entry for entry in baselines if "difference" in entry]).items():
        scored = task if split == split_role(split) else f"{task}, {split}"  # A task may have several test sets.
        for entry in entries:
            difference = entry["difference"]
            value, low, high = (format_score(difference[key], sign="+") for key in ("value", "low", "high"))
            score = format_score(entry["value"]), format_interval(entry)
            rows.append([task, split, entry["metric"], entry["name"], *score, f"{value} ({low} to {high})"])
            name = _BASELINE_NAMES[entry["name"]]
            if difference["verdict"] == "undecided":
                notes.append(
                    f"{scored}: on {entry['examples']:,} rows, a paired test can't tell the model from {name}."
                )
            elif difference["verdict"] == "worse":
                notes.append(f"{scored}: the model is worse than {name}.")
            used, available = entry["settings"]["train_rows"], entry["settings"]["available_rows"]
            if used < available:
                notes.append(f"{task}: {entry['name']} learned from a sample of {used:,} of the {available:,} rows.")
    header = ["task", "split", "metric", "baseline", "score", "95% interval", "the model's difference"]
    return Table(header, rows, "<<<<>>>", list(dict.fromkeys(notes)))


def class_table(classes: Entries, max_rows: int) -> Table:
    """Return one task's classes, worst first. Of equals, the one with more rows comes first."""
    ordered = sorted(classes, key=lambda entry: (entry["f1"], -entry["count"]))
    rows = [
        [
            _shorten(" ".join(entry["label"].split()), _MAX_LABEL_CHARS),
            format_score(entry["precision"]) if entry["predicted"] else "-",
            format_score(entry["recall"]) if entry["count"] else "-",
            format_score(entry["f1"]),
            f"{entry['count']:,}",
            f"{entry['predicted']:,}",
        ]
        for entry in ordered[:max_rows]
    ]
    is_cut = len(classes) > max_rows
    notes = [f"These are the worst {max_rows:,} of {len(classes):,} classes. results.json has all."] * is_cut
    return Table(["class", "precision", "recall", "f1", "count", "predicted"], rows, "<>>>>>", notes)


def confused_pairs(scored: ScoredSplit) -> list[ConfusedPair]:
    """Return the commonest mistakes, each with the inputs of its first few rows."""
    counts = Counter[tuple[str, str]]()
    examples = defaultdict(list)
    for line in scored.lines():
        if not scored.output.error(line.get("references") or [line["target"]], line["prediction"]):
            continue
        for pair in dict.fromkeys(scored.output.mistaken_labels(line["target"], line["prediction"])):
            counts[pair] += 1
            if counts[pair] <= _EXAMPLES_PER_PAIR:
                examples[pair].append(_shorten(line["input"]["inputs_pretokenized"], _MAX_EXAMPLE_CHARS))
    return [
        ConfusedPair(pair[0], _shorten(pair[1], _MAX_LABEL_CHARS), count, examples[pair])
        for pair, count in counts.most_common(_MAX_PAIRS)
    ]


def calibration_summary(calibration: dict[str, Any]) -> str:
    return (
        "The calibration error (ECE) on {split} is {ece_before:.3f}. "
        "With `predict --calibrated`, at a temperature of {temperature:.2f}, it is {ece_after:.3f}."
    ).format(**calibration)


def calibration_charts(calibration: dict[str, Any]) -> list[Chart]:
    def series(name: str, points: Entries, x: str) -> Series:
        return Series(name, [100 * row[x] for row in points], [100 * row["accuracy"] for row in points], has_dots=True)

    before = series("as it is", calibration["reliability_before"], "confidence")
    after = series("calibrated", calibration["reliability_after"], "confidence")
    diagonal = [min(*before.x, *after.x, 50), 100]
    return [
        make_chart("accuracy by confidence", "confidence, %", [before, after, Series("ideal", diagonal, diagonal)]),
        make_chart("accuracy by coverage", "coverage, %", [series("accuracy", calibration["coverage"], "coverage")]),
    ]


def coverage_table(calibration: dict[str, Any]) -> Table:
    rows = [
        [f"{row['confidence']:.3f}", f"{row['coverage']:.1%}", f"{row['accuracy']:.1%}"]
        for row in calibration["coverage"]
    ]
    return Table(["confidence from", "coverage", "accuracy"], rows, ">>>", [])


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
