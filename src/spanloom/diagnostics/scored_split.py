"""A score together with the saved predictions behind it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from spanloom.metrics.outcomes import Outcomes, parse_outcomes
from spanloom.runs.scores import Score, ScoreFiles
from spanloom.tasks.outputs.base import OutputType
from spanloom.tasks.outputs.table import OUTPUT_TYPES


@dataclass(frozen=True)
class ScoredSplit:
    score: Score
    files: ScoreFiles
    trained_labels: Sequence[str] = ()  # the labels of the training rows, for a task that lists none

    @property
    def ids(self) -> dict[str, Any]:
        """The keys with which each row of results.json about this split begins."""
        return {"task": self.score.task, "split": self.score.split, "step": self.score.step}

    @property
    def output(self) -> OutputType:
        return OUTPUT_TYPES[self.score.settings["predicts"]]

    @property
    def labels(self) -> Sequence[str]:
        """The labels that the model may predict. It is empty for free text and for numbers."""
        return self.score.settings["labels"] or self.score.settings["classes"] or self.trained_labels

    def lines(self) -> Iterator[dict[str, Any]]:
        """Return a line for each row. Of repeated folds, that is the first repeat."""
        lines = self.files.read_predictions(self.score.task, self.score.split, self.score.step)
        return islice(lines, self.score.examples)

    @cached_property
    def outcomes(self) -> Outcomes:
        return parse_outcomes(self.lines(), self.score.settings)
