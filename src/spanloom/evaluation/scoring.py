"""Scores one split: decode, save the predictions, then measure what was saved against the original references."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from spanloom.evaluation.encoder_runner import EncoderRunner, Runner
from spanloom.metrics.catalogue import Metric, find_metric, is_custom_metric
from spanloom.metrics.intervals import estimate_metrics
from spanloom.metrics.outcomes import parse_outcomes
from spanloom.metrics.regression import parse_number
from spanloom.readers.rows import clean_cell
from spanloom.runs.scores import T5X_FEATURES, Score, ScoreFiles
from spanloom.tasks.encoder_examples import EncoderSplit
from spanloom.tasks.encoding import EncodedSplit
from spanloom.tasks.examples import Ids
from spanloom.tasks.explanations import matches_referent, split_explanations
from spanloom.tasks.outputs.base import Prediction, most_probable
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.splits import sample_groups

log = logging.getLogger(__name__)
_LONGEST_LISTED = 32  # t5x writes a longer array as a summary


@dataclass(frozen=True)
class Evaluation:
    """A split of a task, and how it is to be scored."""

    task: str
    split: str
    task_settings: TaskSettings
    data: EncodedSplit | EncoderSplit
    limit: int | None = None
    beams: int = 1
    classes: Sequence[str] = ()  # those that an encoder chooses among; by default all of its own

    @cached_property
    def rows(self) -> Ids:
        return sample_groups(self.data.split.groups(), self.limit)

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        task = self.task_settings
        names = task.named_metrics if self.data.split.labelled else {}
        return {name: find_metric(metric, task.label_names, task.predicts) for name, metric in names.items()}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Two scores can be compared if these are equal."""
        task = self.task_settings
        return task.prompt.model_dump() | {
            "data": self.data.fingerprint,
            "limit": self.limit if len(self.rows) < len(self.data.split) else None,
            "beams": self.beams if task.scoring == "generate" and isinstance(self.data, EncodedSplit) else None,
            "classes": list(self.classes),
            "labels": task.label_names,
            "candidate": task.candidate,
            "metrics": [
                [name, _kind(task.named_metrics[name]), metric.method] for name, metric in self.metrics.items()
            ],
        }

    def trial(self) -> "Evaluation":
        """The same on two rows, with short outputs."""
        return replace(self, limit=2, task_settings=self.task_settings.model_copy(update={"target_length": 4}))

    def run(
        self,
        generator: Runner,
        step: int,
        checkpoint: str,
        files: ScoreFiles,
        on_progress: Callable[[int], None] = lambda done: None,
    ) -> Score:
        began, task = time.perf_counter(), self.task_settings
        outputs, at_limit = self._outputs(generator, on_progress)
        files.write_predictions(self.task, self.split, step, self._lines(outputs))

        outcomes = parse_outcomes(files.read_predictions(self.task, self.split, step), self.settings)
        metrics, mean_error = estimate_metrics(self.metrics, outcomes)
        counts = {"outputs_at_limit": at_limit}
        if task.labels and task.output.single_answer:
            counts["outputs_not_labels"] = sum(text not in outcomes.labels for text in outcomes.predictions)
        if any(metric.needs == "numbers" for metric in self.metrics.values()):
            counts["outputs_not_numbers"] = sum(parse_number(text) is None for text in outcomes.predictions)
        if task.explanation and outcomes.explanations and task.scoring == "generate":
            counts["outputs_without_explanation"] = outcomes.explanations.predictions.count("")
        score = Score(
            self.task,
            self.split,
            step,
            checkpoint,
            self.settings,
            examples=len(outputs),
            seconds=round(time.perf_counter() - began, 3),
            counts=counts,
            metrics={name: estimate._asdict() for name, estimate in metrics.items()},
            mean_error=mean_error,
            note=self.data.split.note,
        )
        files.write_score(score)
        files.write_summary(self.task, self.split, self.settings)
        return score

    def _outputs(self, generator: Runner, on_progress: Callable[[int], None]) -> tuple[list[Prediction], int]:
        """What the model says for each row, and how often it was cut short."""
        task = self.task_settings
        if isinstance(generator, EncoderRunner):
            texts = [self.data.split[row].input for row in self.rows.tolist()]
            return generator.classify(texts, task, self.classes, on_progress)[0], 0
        inputs = [self.data.examples.inputs[row] for row in self.rows.tolist()]
        if task.scoring == "likelihood":
            shares = generator.probabilities(inputs, task.label_names, task.explains, on_progress)
            return [Prediction(most_probable(own), own) for own in shares], 0
        assert task.target_length is not None
        ids = generator.generate(inputs, task.target_length, self.beams, on_progress)
        at_limit = sum(own[-1] != generator.tokenizer.end_id for own in ids)
        return [Prediction(text) for text in generator.tokenizer.decode(ids)], at_limit

    def _lines(self, outputs: Sequence[Prediction]) -> Iterator[dict[str, Any]]:
        task = self.task_settings
        groups = np.unique(self.data.split.groups()[self.rows], return_inverse=True)[1].tolist()
        for row, group, output in zip(self.rows.tolist(), groups, outputs, strict=True):
            record, prediction = self.data.split[row], clean_cell(output.output)
            cells = {f"{name}_column" if name in T5X_FEATURES else name: own for name, own in record.cells.items()}
            features = cells | {
                "inputs_pretokenized": record.input.string,
                "targets_pretokenized": record.target or None,
            }
            if isinstance(self.data, EncodedSplit):
                example = self.data.examples[row]
                features |= {
                    "inputs": _listed(example.input),
                    "targets": _listed(example.target) if record.target else None,
                }
            more: dict[str, Any] = {"references": record.references} if task.references else {}
            if task.explains:
                prediction, explanations = split_explanations(prediction)
                more |= {"explanations": explanations, "target_explanations": record.explanations}
            if task.candidate:
                named = matches_referent(prediction, record.target)
                prediction = "" if named is None else task.label_names[named]
            target = next(iter(record.references), None)
            raw = {key: value for key, value in output._asdict().items() if value is not None}
            yield {"input": features, "target": target} | raw | {"prediction": prediction, "group": group} | more


def log_score(score: Score) -> None:
    """Say the score, and anything that casts doubt on it."""
    at_step = f" at step {score.step}" if score.step >= 0 else ""
    for metric, value in score.metrics.items():
        log.info("%s/%s%s: %.3f (%s)", score.task, metric, at_step, value["value"], score.split)
    where, total = f"{score.task}, {score.split}{at_step}", f"{score.examples:,}"
    if not score.metrics:
        log.info("%s: %s predictions and no score, as the split has no labels.", where, total)
    for key, fault in (
        ("outputs_at_limit", f"reached the limit of {score.settings.get('target_length')} tokens"),
        ("outputs_not_labels", "are none of the labels"),
        ("outputs_not_numbers", "are not numbers"),
        ("outputs_without_explanation", "have no explanation"),
    ):
        if score.counts.get(key):
            log.info("%s: %s of %s outputs %s.", where, f"{score.counts[key]:,}", total, fault)


def _kind(metric: str) -> str:
    """A user's function is known by its source, not by where that lies."""
    return "own" if is_custom_metric(metric) else metric


def _listed(ids: Ids) -> list[int] | str:
    if len(ids) <= _LONGEST_LISTED:
        return [int(id_) for id_ in ids]
    return f"ndarray(shape=({len(ids)},), dtype=int32); summary: {', '.join(map(str, ids[:5]))} ..."
