"""Reads and writes the predictions and scores in a run's eval/ folder, with t5x's file names and keys."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from spanloom.errors import InputError
from spanloom.runs.folder import RunFolder
from spanloom.runs.rescoring import METRICS_VERSION, rescored
from spanloom.storage.files import json_line, read_json, write_json, write_lines

_REPORTED_SETTINGS: tuple[str, ...] = ("input", "input_length", "target_length", "scoring", "beams", "limit")
_REPORTED_SETTINGS += ("folds", "objective", "documents", "noise_density", "mean_span_length")
_REPORTED_SETTINGS += ("next_sentence", "whole_word", "masked_lm_prob", "max_predictions", "short_seq_prob")
_REPORTED_SETTINGS += ("generation", "template", "label_words")
_STEP_FILE = re.compile(r".+-(\d{6,})\.jsonl?")
MAX_CLASSES_SAVED = 100  # With more, a saved prediction has only the probabilities of the likeliest few.
# The keys that t5x gives each prediction, besides the columns of its row.
T5X_FEATURES = ("inputs", "targets", "inputs_pretokenized", "targets_pretokenized")


@dataclass(frozen=True)
class Score:
    """One model's result on one split of one task."""

    task: str
    split: str
    step: int
    checkpoint: str  # the hash of the weights
    settings: dict[str, Any]  # everything else that affects the result, including the data's hash
    examples: int
    seconds: float
    counts: dict[str, float]  # how many outputs were truncated or could not be parsed, and any no-answer threshold
    metrics: dict[str, dict[str, Any]]  # the fields of each metric's `Estimate`; empty for a split without labels
    note: str  # a reason to doubt the score, or empty
    version: int = METRICS_VERSION  # A score of an earlier version is computed again when it is read.
    label_thresholds: dict[str, float] | None = None  # those that were tuned, for a multi-label task
    precision: str | None = None  # of the arithmetic. Version 0.1.0 did not record it.

    def entries(self) -> list[dict[str, Any]]:
        """Return the score's entries for results.json, one for each metric."""
        ids = {"task": self.task, "split": self.split, "step": self.step}
        size = {"examples": self.examples, "seconds": self.seconds} | self.counts
        settings = {key: self.settings[key] for key in _REPORTED_SETTINGS if key in self.settings}
        settings |= {"version": self.version} | ({"precision": self.precision} if self.precision else {})
        optional = {"note": self.note, "label_thresholds": self.label_thresholds}
        extras = {key: value for key, value in optional.items() if value}
        return [
            ids | {"metric": name} | self.metrics[name] | size | {"settings": {"method": method} | settings} | extras
            for name, _, method in self.settings["metrics"]
        ]


class ScoreFiles:
    """A run's eval/ folder, where SPLIT/TASK-STEP.jsonl holds predictions and SPLIT/TASK-STEP.json their score."""

    def __init__(self, folder: Path) -> None:
        self._folder = RunFolder(folder).scores

    def predictions_path(self, task: str, split: str, step: int) -> Path:
        return self._folder / split / f"{file_stem(task)}-{step:06}.jsonl"

    def write_predictions(self, task: str, split: str, step: int, lines: Iterable[dict[str, Any]]) -> None:
        path = self.predictions_path(task, split, step)
        path.with_suffix(".json").unlink(missing_ok=True)  # The old score does not describe the new predictions.
        write_lines(path, map(json_line, lines))

    def read_predictions(self, task: str, split: str, step: int) -> Iterator[dict[str, Any]]:
        return _read_lines(self.predictions_path(task, split, step))

    def write_score(self, score: Score) -> None:
        write_json(self.predictions_path(score.task, score.split, score.step).with_suffix(".json"), asdict(score))

    def read_score(self, task: str, split: str, step: int) -> Score | None:
        path = self.predictions_path(task, split, step)
        return _read_score(path.with_suffix(".json")) if path.is_file() else None

    def all(self) -> Iterator[Score]:
        return filter(None, map(_read_score, self._folder.glob("*/*.json")))

    def find_score(self, task: str, split: str, step: int, weights_hash: str, settings: dict[str, Any]) -> Score | None:
        """Return the stored score if it was computed with the same weights (by hash) and the same settings."""
        score = self.read_score(task, split, step)
        return score if score and score.settings == settings and score.checkpoint == weights_hash else None

    def history(self, task: str, split: str, settings: dict[str, Any]) -> list[Score]:
        """Return the scores computed with `settings`, in step order. Scores are kept when checkpoints are pruned."""
        scores = filter(None, map(_read_score, (self._folder / split).glob(f"{file_stem(task)}-*.json")))
        matching = [score for score in scores if score.task == task and score.settings == settings]
        return sorted(matching, key=lambda score: score.step)

    def copy_to(self, other: "ScoreFiles", score: Score) -> None:
        predictions = self.read_predictions(score.task, score.split, score.step)
        other.write_predictions(score.task, score.split, score.step, predictions)
        other.write_score(score)
        other.write_summary(score.task, score.split, score.settings)

    def write_summary(self, task: str, split: str, settings: dict[str, Any]) -> None:
        """Rewrite TASK-metrics.jsonl with a line for each step scored with `settings`, so that all are comparable."""
        history = self.history(task, split, settings)
        for score in history:  # Store what was computed again for an earlier version, so that it is done only once.
            if _is_outdated(read_json(self.predictions_path(task, split, score.step).with_suffix(".json"))):
                self.write_score(score)
        lines = [
            {"step": score.step} | {metric: estimate["value"] for metric, estimate in score.metrics.items()}
            for score in history
            if score.metrics
        ]
        path = self._folder / split / f"{file_stem(task)}-metrics.jsonl"
        if lines:
            write_lines(path, map(json_line, lines))
        else:
            path.unlink(missing_ok=True)

    def files_after(self, step: int) -> list[Path]:
        """List the prediction and score files of the steps after `step`."""
        matches = {path: _STEP_FILE.fullmatch(path.name) for path in sorted(self._folder.glob("*/*"))}
        return [path for path, match in matches.items() if match and int(match[1]) > step]

    def truncate_summaries(self, step: int) -> None:
        for path in self._folder.glob("*/*-metrics.jsonl"):
            with suppress(ValueError, KeyError):  # A damaged summary is rewritten when the run next starts.
                lines = [json.loads(line) for line in path.read_bytes().splitlines()]
                write_lines(path, [json_line(line) for line in lines if line["step"] <= step])

    def drop_after(self, step: int) -> None:
        for path in self.files_after(step):
            path.unlink()


def file_stem(task: str) -> str:
    return task.replace("/", "_")


def _read_lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


def _is_outdated(document: dict[str, Any]) -> bool:
    return bool(document.get("version", 1) < METRICS_VERSION)


def _read_score(path: Path) -> Score | None:
    try:
        document = read_json(path)
        if _is_outdated(document):
            document = _rescored_once(path.absolute(), json.dumps(document))
        return Score(**document)
    except (InputError, OSError, ValueError, LookupError, TypeError):
        return None  # A file is missing or damaged, so the score will be computed again.


@lru_cache(maxsize=4096)
def _rescored_once(path: Path, text: str) -> dict[str, Any]:
    """A run reads its scores after each validation. The file's `text` is in the key, in case it is replaced."""
    return rescored(json.loads(text), _read_lines(path.with_suffix(".jsonl")))
