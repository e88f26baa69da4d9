"""Scores one split of a task: predict, save the predictions, then compare the saved ones with the references."""

import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from spanloom.evaluation.batch_runner import OnProgress
from spanloom.evaluation.encoder_runner import EncoderRunner, Runner
from spanloom.evaluation.generation import Seq2SeqRunner
from spanloom.evaluation.generation_options import DEFAULT_GENERATION, GenerationOptions
from spanloom.evaluation.label_thresholds import tune_label_thresholds
from spanloom.evaluation.no_answer import ALWAYS_ANSWER, apply_threshold, tune_threshold
from spanloom.metrics.answers import multilingual_tokenize, squad_tokenize
from spanloom.metrics.catalogue import Metric, find_metric, is_custom_metric
from spanloom.metrics.intervals import Estimate, estimate_metric
from spanloom.metrics.label_sets import split_labels
from spanloom.metrics.outcomes import parse_outcomes
from spanloom.metrics.pretraining import HIDDEN_TOKEN_LOSS, UNIGRAM_ENTROPY
from spanloom.metrics.regression import parse_number
from spanloom.readers.rows import clean_cell
from spanloom.runs.scores import MAX_CLASSES_SAVED, T5X_FEATURES, Score, ScoreFiles
from spanloom.runs.thresholds import THRESHOLD
from spanloom.tasks.encodings import WHOLE_TEXT
from spanloom.tasks.examples import Ids
from spanloom.tasks.explanations import matches_referent, split_explanations
from spanloom.tasks.outputs.base import Decoding, Logits, Prediction, most_probable
from spanloom.tasks.outputs.labels import sigmoid, threshold_array
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.seq2seq_examples import Seq2SeqSplit
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.splits import sample_groups
from spanloom.tasks.token_cache import TokenizedSplit
from spanloom.units import format_score

log = logging.getLogger(__name__)
_LIKELIEST_SAVED = 10
_MOSTLY_INVALID = 0.9  # a share of the outputs
_MANY_ROWS = 5000  # Scoring more takes long enough to be announced.


class Generated(NamedTuple):
    texts: tuple[str, ...]  # an input's one output, or its `n_best`
    at_limit: bool  # whether the first was cut off


class Measurement(NamedTuple):
    """The fields of a `Score` that each kind of evaluation computes for itself."""

    examples: int
    metrics: dict[str, Estimate]
    counts: dict[str, float]
    note: str = ""
    label_thresholds: dict[str, float] | None = None


@dataclass(frozen=True)
class BaseEvaluation(ABC):
    """A split of a task or a corpus, and how it is to be scored."""

    task: str
    split: str
    precision: str | None = field(default=None, kw_only=True)  # if one was asked for

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What a score depends on besides the weights. It is stored, and only scores with equal settings compare."""
        return self._task_settings() | ({"precision": self.precision} if self.precision else {})

    @abstractmethod
    def _task_settings(self) -> dict[str, Any]:
        """Return the part of `settings` that describes the task and its data."""

    @abstractmethod
    def _measure(self, runner: Runner, step: int, files: ScoreFiles, on_progress: OnProgress) -> Measurement:
        """Run the model, save its predictions, and compute the metrics."""

    def run(
        self, runner: Runner, step: int, weights_hash: str, files: ScoreFiles, on_progress: OnProgress = lambda _: None
    ) -> Score:
        """Score the model whose weights have that hash, and write its predictions and score to `files`."""
        start_time = time.perf_counter()
        examples, estimates, counts, note, thresholds = self._measure(runner, step, files, on_progress)
        seconds = round(time.perf_counter() - start_time, 3)
        metrics = {name: estimate._asdict() for name, estimate in estimates.items()}
        score = Score(
            self.task, self.split, step, weights_hash, self.settings, examples, seconds, counts, metrics, note
        )
        score = replace(score, label_thresholds=thresholds, precision=runner.hardware.inference_precision)
        files.write_score(score)
        files.write_summary(self.task, self.split, self.settings)
        return score


@dataclass(frozen=True)
class Evaluation(BaseEvaluation):
    """Scores the predictions for a task's rows against their references."""

    task_settings: TaskSettings
    data: TokenizedSplit
    limit: int | None = None
    beams: int = 1
    classes: Sequence[str] = ()  # the labels that an encoder chooses among; by default, all of its classifier's
    generation: GenerationOptions = DEFAULT_GENERATION  # Its number of beams is replaced by `beams`.
    saves_all_probabilities: bool = False  # even of very many labels
    is_trial: bool = False  # Its scores are thrown away, so two resamples do for an interval.

    @cached_property
    def rows(self) -> Ids:
        return sample_groups(self.data.split.groups(), self.limit)

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        task = self.task_settings
        names = task.named_metrics if self.data.split.labelled else {}
        metrics = {name: find_metric(metric, task.label_names, task.predicts) for name, metric in names.items()}
        return {name: metric._replace(resamples=2) for name, metric in metrics.items()} if self.is_trial else metrics

    def _task_settings(self) -> dict[str, Any]:
        task = self.task_settings
        # A user's metric is stored as "own", so that it is identified by its source code and not by its file's path.
        kinds = {name: "own" if is_custom_metric(metric) else metric for name, metric in task.named_metrics.items()}
        generates = task.scoring == "generate" and isinstance(self.data, Seq2SeqSplit)
        settings = task.prompt.score_settings() | {
            "data": self.data.fingerprint,
            "limit": self.limit if len(self.rows) < len(self.data.split) else None,
            "beams": self.beams if generates else None,
            "classes": list(self.classes),
            "labels": task.label_names,
            "candidate": task.candidate,
            "metrics": [[name, kinds[name], metric.method] for name, metric in self.metrics.items()],
        }
        # These keys are absent unless they are set, so that the scores of earlier versions still match.
        settings |= {"template": task.template} if task.template == "instruction" else {}
        settings |= {"label_words": task.label_words} if task.label_words else {}
        options = replace(self.generation, beams=None).given() if generates else {}
        return settings | ({"generation": json.loads(json.dumps(options))} if options else {})

    def trial(self) -> "Evaluation":
        """Return a quick version of this evaluation, on two rows and with short outputs."""
        task_settings = self.task_settings.model_copy(update={"target_length": 4})
        return replace(self, limit=2, task_settings=task_settings, is_trial=True)

    def _measure(self, runner: Runner, step: int, files: ScoreFiles, on_progress: OnProgress) -> Measurement:
        task = self.task_settings
        generated: list[Generated] = []
        thresholds = None
        if isinstance(runner, EncoderRunner):
            texts = [self.data.split[row].input for row in self.rows.tolist()]
            classifier = runner.model.config.heads.classifier
            labels = self.classes or (classifier.labels if classifier else ())
            top = self._probabilities_to_save(labels)
            if task.label_thresholds == "tuned":
                classified = runner.classify_each(texts, task, self.classes, on_progress, top=1)
                logits = np.array([row_logits for _, row_logits, _ in classified])
                thresholds = self._label_thresholds(logits, labels, step, files)
                decoding = Decoding(labels, top, thresholds=threshold_array(thresholds, labels))
                predictions = [task.output.decode(row[None], WHOLE_TEXT, decoding) for row in logits]
            else:
                predictions, _ = runner.classify(texts, task, self.classes, on_progress, top)
        else:
            assert isinstance(self.data, Seq2SeqSplit)
            inputs = [self.data.examples.inputs[row] for row in self.rows.tolist()]
            if task.scoring == "likelihood":
                top = self._probabilities_to_save(task.label_names)
                predictions = compare_labels(runner, inputs, task, task.words_of_labels, on_progress, top)
            else:
                generated = generate_texts(
                    runner, inputs, task, replace(self.generation, beams=self.beams), on_progress
                )
                predictions = [Prediction(output.texts[0]) for output in generated]
            if task.label_words:
                labels_by_word = dict(zip(task.words_of_labels, task.label_names, strict=True))
                predictions = [_with_labels(prediction, labels_by_word) for prediction in predictions]
        counts: dict[str, float] = {"outputs_at_limit": sum(output.at_limit for output in generated)}
        if task.output.may_abstain and isinstance(runner, EncoderRunner):
            counts[THRESHOLD] = self._threshold(predictions, step, files)
            predictions = [apply_threshold(prediction, counts[THRESHOLD]) for prediction in predictions]
        if len(predictions) > _MANY_ROWS:
            log.info("%s, %s: saving and scoring %s predictions.", self.task, self.split, f"{len(predictions):,}")
        lines = self._prediction_lines(predictions)
        if generated and self.generation.n_best:
            lines = (line | {"n_best": output.texts} for line, output in zip(lines, generated, strict=True))
        files.write_predictions(self.task, self.split, step, lines)

        outcomes = parse_outcomes(files.read_predictions(self.task, self.split, step), self.settings)
        estimates = {name: estimate_metric(metric, outcomes) for name, metric in self.metrics.items()}
        if task.labels and task.output.single_answer:
            valid = set(outcomes.labels)
            counts["outputs_not_labels"] = sum(text not in valid for text in outcomes.predictions)
        if any(metric.needs == "numbers" for metric in self.metrics.values()):
            counts["outputs_not_numbers"] = sum(parse_number(text) is None for text in outcomes.predictions)
        if task.explanation and outcomes.explanations and task.scoring == "generate":
            counts["outputs_without_explanation"] = outcomes.explanations.predictions.count("")
        return Measurement(len(predictions), estimates, counts, self.data.split.note, thresholds)

    def _probabilities_to_save(self, labels: Sequence[str]) -> int | None:
        return _LIKELIEST_SAVED if len(labels) > MAX_CLASSES_SAVED and not self.saves_all_probabilities else None

    def _label_thresholds(
        self, logits: Logits, labels: Sequence[str], step: int, files: ScoreFiles
    ) -> dict[str, float] | None:
        """Return the thresholds that are best on the validation split, if that has been scored."""
        if self.split == "validation" and self.data.split.labelled:
            targets = [{*split_labels(self.data.split[row].target)} for row in self.rows.tolist()]
            is_true = np.array([[label in target for label in labels] for target in targets])
            return tune_label_thresholds(sigmoid(logits), is_true, labels)
        validation = files.read_score(self.task, "validation", step)
        return validation.label_thresholds if validation else None

    def _threshold(self, predictions: Sequence[Prediction], step: int, files: ScoreFiles) -> float:
        """Return the task's own no-answer threshold, or else the one that is best on the validation split."""
        task = self.task_settings
        if task.no_answer_threshold is not None:
            return task.no_answer_threshold
        if self.split == "validation" and self.data.split.labelled:
            references = [self.data.split[row].references for row in self.rows.tolist()]
            is_english = next(iter(task.named_metrics.values())).startswith("squad")
            return tune_threshold(predictions, references, squad_tokenize if is_english else multilingual_tokenize)
        validation = files.read_score(self.task, "validation", step)
        if validation and THRESHOLD in validation.counts:
            return validation.counts[THRESHOLD]
        return ALWAYS_ANSWER if self.data.split.labelled and not self.data.statistics.empty_targets else 0.0

    def _prediction_lines(self, predictions: Sequence[Prediction]) -> Iterator[dict[str, Any]]:
        """Yield the lines of the predictions file, with t5x's keys. "prediction" is the answer parsed from "output"."""
        task = self.task_settings
        groups = np.unique(self.data.split.groups()[self.rows], return_inverse=True)[1].tolist()
        for row, group, prediction in zip(self.rows.tolist(), groups, predictions, strict=True):
            record = self.data.split[row]
            cells = {f"{name}_column" if name in T5X_FEATURES else name: cell for name, cell in record.cells.items()}
            features: dict[str, Any] = {"inputs_pretokenized": record.input.string}
            features["targets_pretokenized"] = record.target or None
            if isinstance(self.data, Seq2SeqSplit):
                example = self.data.examples[row]
                features["inputs"] = _format_ids(example.input)
                features["targets"] = _format_ids(example.target) if record.target else None
            line: dict[str, Any] = {"input": cells | features, "target": next(iter(record.references), None)}
            line |= {key: value for key, value in prediction._asdict().items() if value is not None and key != "spans"}
            line |= {"prediction": clean_cell(prediction.output), "group": group}
            if task.references or len(record.references) > 1:
                line["references"] = record.references
            if task.explains:
                line["prediction"], line["explanations"] = split_explanations(line["prediction"])
                line["target_explanations"] = record.explanations
            if task.candidate:
                is_match = matches_referent(line["prediction"], record.target)
                line["prediction"] = "" if is_match is None else task.label_names[is_match]
            yield line


def compare_labels(
    generator: Seq2SeqRunner,
    inputs: list[Ids],
    prompt: Prompt,
    labels: Sequence[str],
    on_progress: OnProgress,
    top: int | None = None,
) -> list[Prediction]:
    """Pick the most likely of `labels`. With `top`, keep only that many probabilities of each input."""
    distributions = generator.probabilities(inputs, labels, prompt.explains, on_progress, top)
    return [Prediction(most_probable(distribution), distribution) for distribution in distributions]


def _with_labels(prediction: Prediction, labels_by_word: dict[str, str]) -> Prediction:
    """Replace the words that the model writes with the labels that they stand for."""
    by_word = prediction.probabilities
    by_label = {labels_by_word[word]: probability for word, probability in by_word.items()} if by_word else None
    return Prediction(labels_by_word.get(prediction.output, prediction.output), by_label)


def generate_texts(
    generator: Seq2SeqRunner, inputs: list[Ids], prompt: Prompt, options: GenerationOptions, on_progress: OnProgress
) -> list[Generated]:
    assert prompt.target_length is not None
    outputs = generator.search(inputs, prompt.target_length, options, on_progress)
    texts = iter(generator.tokenizer.decode([ids for n_best in outputs for ids in n_best]))
    end_id = generator.tokenizer.end_id
    return [Generated(tuple(islice(texts, len(n_best))), n_best[0][-1] != end_id) for n_best in outputs]


def log_score(score: Score) -> None:
    """Log each metric, and the counts of outputs that cast doubt on it."""
    at_step = f" at step {score.step}" if score.step >= 0 else ""
    for metric, estimate in score.metrics.items():
        log.info("%s/%s%s: %s (%s)", score.task, metric, at_step, format_score(estimate["value"]), score.split)
    prefix = f"{score.task}, {score.split}{at_step}"
    if not score.metrics:
        log.info("%s: %s predictions and no score, as the split has no labels.", prefix, f"{score.examples:,}")
    if HIDDEN_TOKEN_LOSS in score.counts:
        losses = score.counts[HIDDEN_TOKEN_LOSS], score.counts[UNIGRAM_ENTROPY]
        log.info("%s: the loss on hidden tokens is %.2f, and the unigram entropy %.2f.", prefix, *losses)
    if (threshold := score.counts.get(THRESHOLD, ALWAYS_ANSWER)) != ALWAYS_ANSWER:
        is_tuned = score.split == "validation" and score.metrics and THRESHOLD not in score.settings
        log.info(
            "%s: the no-answer threshold is %.3g%s.", prefix, threshold, ", tuned on these rows" if is_tuned else ""
        )
    for key, problem in (
        ("outputs_at_limit", f"reached the limit of {score.settings.get('target_length')} tokens"),
        ("outputs_not_labels", "are none of the labels"),
        ("outputs_not_numbers", "are not numbers, and count as -1"),
        ("outputs_without_explanation", "have no explanation"),
    ):
        if count := score.counts.get(key):
            level = logging.WARNING if key == "outputs_not_numbers" else logging.INFO
            log.log(level, "%s: %s of %s outputs %s.", prefix, f"{count:,}", f"{score.examples:,}", problem)


def warn_of_invalid_labels(score: Score) -> None:
    """Warn if a model that has not learned the task almost never writes one of its labels."""
    if score.counts.get("outputs_not_labels", 0) >= _MOSTLY_INVALID * score.examples:
        log.warning(
            "%s: almost no output is a valid label, so the score says little about the model. Pass --likelihood to "
            "choose among the labels, or fine-tune the model. If it follows instructions, a built-in task takes "
            "tasks.%s.template=instruction.",
            *(score.task, score.task),
        )


def _format_ids(ids: Ids) -> list[int] | str:
    """Return token ids as t5x writes them: a list of up to 32, or else a summary."""
    if len(ids) <= 32:
        return [int(id_) for id_ in ids]
    return f"ndarray(shape=({len(ids)},), dtype=int32); summary: {', '.join(map(str, ids[:5]))} ..."
