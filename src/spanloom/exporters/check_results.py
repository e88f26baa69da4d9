"""What checking an export found, as it is printed, shown in the card and saved in check.json."""

from dataclasses import dataclass

from spanloom.units import format_score

CHECK_FILE = "check.json"
DEFAULT_CHECK_ROWS = 256  # of each task
SAMPLE_TEXTS = "sample texts"  # the `data` of a task whose own rows are not at hand


@dataclass(frozen=True)
class ScoreChange:
    metric: str
    original: float
    exported: float
    change: float


@dataclass(frozen=True)
class TaskCheck:
    task: str | None  # None for a model that was trained on no task
    data: str  # a split, or `SAMPLE_TEXTS`
    rows: int
    agreement: float  # the share of the rows, from 0 to 1, that get the original's prediction
    scores: list[ScoreChange]


@dataclass(frozen=True)
class ExportCheck:
    runtime: str  # its name and version
    precision: str
    difference: float  # the largest between the two models' outputs, as a share of the largest output
    tasks: list[TaskCheck]

    def table(self) -> list[list[str]]:
        """Return a header, and a row for each score. A task without scores has one row."""
        rows = [["task", "data", "rows", "agreement", "metric", "original", "exported", "change"]]
        for task in self.tasks:
            start = [task.task or "-", task.data, f"{task.rows:,}", f"{task.agreement:.1%}"]
            for score in task.scores:
                values = format_score(score.original), format_score(score.exported), format_score(score.change, "+")
                rows.append([*start, score.metric, *values])
            if not task.scores:
                rows.append([*start, *"----"])
        return rows

    def summary(self) -> str:
        text = f"In {self.runtime}, the {self.precision} outputs differ from the original's by at most "
        text += f"{self.difference:.2g} of the largest."
        if self.precision == "fp32" and any(task.agreement < 1 for task in self.tasks):
            text += " That is rounding, so the predictions that differ were ties."
        if any(task.data == SAMPLE_TEXTS for task in self.tasks):
            text += " The sample texts are Spanloom's own short English ones, and give no score."
        return text
