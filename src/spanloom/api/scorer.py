"""Scores one model, or every checkpoint of a run, for `eval`. Scores that exist already are reused."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from spanloom.diagnostics.classes import class_entries
from spanloom.diagnostics.scored_split import ScoredSplit
from spanloom.distributed.worker_group import WorkerGroup, open_worker_group
from spanloom.errors import InputError
from spanloom.evaluation.averages import score_entries
from spanloom.evaluation.encoder_runner import Runner, label_classes
from spanloom.evaluation.generation_options import DEFAULT_GENERATION, GenerationOptions
from spanloom.evaluation.held_out import CorpusEvaluation
from spanloom.evaluation.scoring import Evaluation, log_score, warn_of_invalid_labels
from spanloom.inference.precisions import find_loader
from spanloom.metrics.tagging import is_entity_tag
from spanloom.models.architectures import architecture_of
from spanloom.models.weights import parameter_count
from spanloom.planning.corpus_data import CorpusData
from spanloom.planning.task_data import TaskData
from spanloom.processes import machine_share
from spanloom.progress import Progress
from spanloom.recipe.schema import Recipe
from spanloom.runs.checkpoints import Checkpoint, Checkpoints
from spanloom.runs.folder import RunFolder
from spanloom.runs.position import Position
from spanloom.runs.results import ResourceUsage, Results, build_results
from spanloom.runs.scores import Score, ScoreFiles
from spanloom.runs.thresholds import with_run_thresholds
from spanloom.runs.trained_rows import TrainedRows, note_overlap
from spanloom.sources.initial_model import InitialModel
from spanloom.sources.lookup import ModelName
from spanloom.sources.model_source import ModelSource, check_vocabulary, find_model
from spanloom.storage.lock import is_locked, lock_folder
from spanloom.tasks.corpus_settings import CorpusSettings, MaskedLmSettings
from spanloom.tasks.encoder_examples import EncoderSplit
from spanloom.tasks.record_store import Split
from spanloom.tasks.split_names import split_role

log = logging.getLogger(__name__)
POLL_SECONDS = 2.0
_MAX_WEIGHTS_SHARE = 0.7  # Weights that would take more of a device's memory are sharded.
TaskSplits = dict[tuple[str, str], Split | None]  # the records of each (split, task); None for a corpus


class Request(NamedTuple):
    """What to score. The fields are the arguments of `spanloom.evaluate`."""

    model: ModelName
    tasks: list[str]
    limits: dict[str, int | None]  # the splits to score, each with its maximum number of rows
    out: str | os.PathLike[str] | None = None
    generation: GenerationOptions = DEFAULT_GENERATION
    likelihood: bool = False
    checkpoint: str | int | None = None
    follow: bool = False
    precision: str | None = None


@dataclass
class Scorer:
    """Scores one model, or each checkpoint of a run, on the requested splits."""

    request: Request
    recipe: Recipe
    splits: TaskSplits
    run: RunFolder | None  # the run that the model belongs to, if any
    folder: Path  # where the predictions and scores are written
    resources: ExitStack  # holds the folder's lock and the workers
    progress: Progress
    _scores_by_step: dict[int, list[Score]] = field(default_factory=dict)
    _evaluations: list[Evaluation | CorpusEvaluation] = field(default_factory=list)
    _trained_labels: dict[str, list[str]] = field(default_factory=dict)  # by task
    _parameter_count: int = 0
    _has_computed: bool = False  # as opposed to reusing every score
    _workers: WorkerGroup | None = None  # started only when a score has to be computed

    def score_model(self, source: ModelSource, verify_files: bool = False) -> None:
        """Score one model on every task and split. It is loaded, and its files verified, only if a score is missing."""
        if not self._evaluations:
            self._evaluations = [self._prepare(task, split, source) for split, task in self.splits]
        self._parameter_count = parameter_count(source.config)
        self._trained_labels = {name: task.labels for name, task in source.provenance.tasks.items()}
        step = source.provenance.step
        earlier_scores = self._files.all() if self.request.out is not None else ()
        if any(score.step == step and score.checkpoint != source.fingerprint for score in earlier_scores):
            raise InputError("--out holds the scores of another model. Choose another folder.")
        runner = None
        scores = []
        for evaluation in self._evaluations:
            evaluation = replace(_with_stored_threshold(evaluation, source), precision=self.request.precision)
            if score := self._reuse_score(evaluation, source):
                log.info("%s, %s: these weights have been scored already.", evaluation.task, evaluation.split)
            else:
                runner = runner or self._load(find_model(source.folder) if verify_files else source)
                with self.progress.bar(f"{evaluation.split} {evaluation.task}", len(evaluation.rows)) as bar:
                    score = evaluation.run(runner, step, source.fingerprint, self._files, bar)
            log_score(score)
            if architecture_of(source.config).generates and evaluation.task not in source.provenance.tasks:
                warn_of_invalid_labels(score)
            scores.append(score)
        self._scores_by_step[step] = scores

    def score_checkpoints(self, run: RunFolder) -> None:
        """Score each checkpoint of a run. Skip those that are damaged, or that the run deletes in the meantime."""
        for checkpoint in _poll_checkpoints(run, self.request.follow):
            try:
                self.score_model(ModelSource(checkpoint.path), verify_files=True)
            except (InputError, OSError):
                if not (damage := checkpoint.find_damage()):
                    raise
                reason = damage if checkpoint.path.exists() else "the run has deleted it"
                log.warning("Skipping checkpoint %d: %s.", checkpoint.step, reason)
        if not self._scores_by_step:
            raise InputError(f"{run.path} has no intact checkpoint.")

    def results(self, step: int | None, elapsed_seconds: float) -> Results:
        """Return the content of results.json. The time of a reused score still counts toward the cost."""
        scores = [score for _, step_scores in sorted(self._scores_by_step.items()) for score in step_scores]
        entries = score_entries(scores, self.recipe.mixtures)
        earlier = RunFolder(self.folder).read_results()
        if earlier and not self._has_computed and earlier["scores"] == entries:
            usage = ResourceUsage(earlier["wall_seconds"], earlier["machine_seconds"])
            devices = earlier["devices"]
        else:
            seconds = max(elapsed_seconds, sum(score.seconds for score in scores))
            usage = ResourceUsage(seconds, seconds * machine_share())
            devices = self._workers.hardware.group.size if self._workers else 1
        price = self.recipe.hardware.price_per_hour
        results = build_results(step, self._parameter_count, usage, price, entries, Position(), devices)
        labelled = [score for score in scores if score.metrics and "objective" not in score.settings]
        splits = [ScoredSplit(score, self._files, self._trained_labels.get(score.task, ())) for score in labelled]
        return results | {"classes": [entry for scored in splits for entry in class_entries(scored)]}

    @cached_property
    def _files(self) -> ScoreFiles:
        """Create and lock the folder on first use, so that a refused command leaves nothing behind."""
        self.resources.enter_context(lock_folder(self.folder))
        return ScoreFiles(self.folder)

    def _reuse_score(self, evaluation: Evaluation | CorpusEvaluation, source: ModelSource) -> Score | None:
        """Return a matching score from the folder, or else one from the run, which is then copied to the folder."""
        key = evaluation.task, evaluation.split, source.provenance.step
        if score := self._files.find_score(*key, source.fingerprint, evaluation.settings):
            self._files.write_summary(evaluation.task, evaluation.split, evaluation.settings)
            return score
        if self.request.out is not None and self._files.read_score(*key):
            log.warning("%s, %s: replacing --out's score, which has other settings.", evaluation.task, evaluation.split)
        if self.run and (score := ScoreFiles(self.run.path).find_score(*key, source.fingerprint, evaluation.settings)):
            ScoreFiles(self.run.path).copy_to(self._files, score)
        return score

    def _load(self, source: ModelSource) -> Runner:
        check_vocabulary(source.config, source.tokenizer, str(source.folder))
        self._has_computed = True
        if self.request.precision:
            if self.recipe.hardware.devices > 1:
                log.warning("With --precision, one process computes all scores.")
            return find_loader(self.request.precision)(source, self.recipe.hardware)
        self._workers = self._workers or self.resources.enter_context(open_worker_group(self.recipe.hardware))
        hardware = self._workers.hardware
        is_large = 4 * self._parameter_count > _MAX_WEIGHTS_SHARE * hardware.total_memory  # 4 bytes for each weight
        shard = is_large if self.recipe.hardware.shard is None else self.recipe.hardware.shard
        model = InitialModel(source, source.config, source.tokenizer)
        return self._workers.load_for_scoring(model, shard and hardware.group.size > 1)

    def _prepare(self, task: str, split: str, source: ModelSource) -> Evaluation | CorpusEvaluation:
        """Tokenize and check one split of a task."""
        settings = self.recipe.tasks[task]
        data: TaskData | CorpusData
        if isinstance(settings, CorpusSettings):
            data = _open_corpus(task, settings, split, source)
        else:
            records = self.splits[split, task]
            assert records is not None
            if records and self.run and split != "train":
                records = note_overlap(records, [TrainedRows(self.run.path)])
            # Targets with characters that the vocabulary lacks are an error in training, but only a warning here.
            settings = settings.model_copy(update={"allow_unknown": True})
            if settings.target_length is None and (trained := source.provenance.tasks.get(task)):
                settings = settings.model_copy(update={"target_length": trained.prompt.target_length})
            data = TaskData.encode(task, settings, {split: records}, source.config, source.tokenizer, self.progress)
        data.check(source.tokenizer)
        if isinstance(data, TaskData) and not architecture_of(source.config).generates:
            data = replace(data, classes=_encoder_classes(data, source))
        if not (architecture_of(source.config).generates or self.request.generation.is_plain):
            log.warning("%s: the options of generation have no effect, since the model is an encoder.", task)
        options = source.generation.resolve(self.request.generation)
        limits = self.request.limits
        return data.evaluation(split, limits.get(split, limits.get(split_role(split))), options.width, options)


def _with_stored_threshold(
    evaluation: Evaluation | CorpusEvaluation, source: ModelSource
) -> Evaluation | CorpusEvaluation:
    """Apply the model's tuned thresholds, unless the task sets its own, or the split is one to tune them on."""
    if not isinstance(evaluation, Evaluation) or (evaluation.split == "validation" and evaluation.data.split.labelled):
        return evaluation
    settings = evaluation.task_settings
    if not (key := settings.tuned_key):
        return evaluation
    tasks = with_run_thresholds(source.provenance, source.run).tasks
    trained = tasks.get(evaluation.task) or next(iter(tasks.values()), None)
    threshold = getattr(trained.prompt, key) if trained else None
    return replace(evaluation, task_settings=settings.model_copy(update={key: threshold}))


def _open_corpus(task: str, settings: CorpusSettings, split: str, source: ModelSource) -> CorpusData:
    if isinstance(settings, MaskedLmSettings):
        if not source.config.heads.masked_lm:
            raise InputError(f"{task} needs a masked-LM head, which this model lacks.")
        if settings.next_sentence and not source.config.heads.next_sentence:
            log.info("%s: the model has no next-sentence head, so it is scored on single texts.", task)
            settings = settings.model_copy(update={"next_sentence": False})
    corpus = CorpusData.open(task, settings, [split], source.tokenizer)
    if split not in corpus.splits:
        raise InputError(f"{settings.corpus} has no held-out part to score.")
    return corpus


def _encoder_classes(data: TaskData, source: ModelSource) -> tuple[str, ...]:
    """Return the labels that an encoder chooses among: the task's, or else those that it was trained with."""
    classifier = source.config.heads.classifier
    trained = source.provenance.tasks.get(data.name)
    classes = data.classes or tuple(trained.labels if trained else ())
    if classifier is None or classifier.kind != data.settings.head or data.settings.output.fixed_outputs:
        return classes
    if data.settings.has_spans and not classifier.is_unnamed:  # A tagger may mark entities with any scheme of prefixes.
        return _check_entity_types(data, tuple(trained.labels if trained else ()) or classifier.labels)
    known = label_classes(classifier, classes)
    if classifier.is_unnamed and classes:
        log.warning("%s: the model's labels have no names, so they are read as: %s.", data.name, ", ".join(classes))
    present = {name for rows in data.splits.values() if isinstance(rows, EncoderSplit) for name in rows.examples.names}
    if unknown := sorted(present - known.keys()):
        problem = f"{data.name} has the label {unknown[0]!r}, and the model has {', '.join(list(known)[:12])}."
        if len(unknown) == len(present) or {*map(str.casefold, unknown)} & {*map(str.casefold, known)}:
            raise InputError(f"{problem} Map one to the other with the task's `labels`.")
        log.warning("%s Its rows count as wrong.", problem)
    return classes


def _check_entity_types(data: TaskData, tags: tuple[str, ...]) -> tuple[str, ...]:
    """Return the model's `tags`, after comparing their types with those of the task."""
    present = {tag for rows in data.splits.values() if isinstance(rows, EncoderSplit) for tag in rows.examples.names}
    types, known = ({tag[2:] if is_entity_tag(tag) else tag for tag in side} - {"O"} for side in (present, tags))
    if unknown := sorted(types - known):
        problem = f"{data.name} has the type {unknown[0]!r}, and the model has {', '.join(sorted(known)[:12])}."
        if len(unknown) == len(types):
            raise InputError(f"{problem} Map one to the other with the task's `labels`.")
        log.warning("%s Its entities count as missed.", problem)
    return tags


def _poll_checkpoints(run: RunFolder, follow: bool) -> Iterator[Checkpoint]:
    """Yield each checkpoint once, oldest first. With `follow`, wait for more while a process is training the run."""
    seen: set[tuple[int, str]] = set()
    is_waiting = False
    while True:
        # This is read before the listing, so that a checkpoint which is saved just as the run ends is not missed.
        is_live = follow and run.read_record().state == "running" and is_locked(run.path)
        for checkpoint in Checkpoints(run.checkpoints).all():
            try:
                identity = checkpoint.step, checkpoint.fingerprint
            except (InputError, LookupError, TypeError):
                identity = checkpoint.step, "unreadable"
            if identity not in seen:
                seen.add(identity)
                is_waiting = False
                yield checkpoint
        if not is_live:
            break
        if not is_waiting:
            log.info("Waiting for the next checkpoint of %s.", run.path)
        is_waiting = True
        time.sleep(POLL_SECONDS)
    if not seen:
        raise InputError(f"{run.path} has no checkpoint.")
    if follow and run.read_record().state != "finished":
        log.warning("%s is not finished, and no process is training it.", run.path)
