"""Scores models on the splits that `eval` has loaded, and skips what has been scored before."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from spanloom.errors import InputError
from spanloom.evaluation.encoder_runner import Runner, label_classes
from spanloom.evaluation.held_out import CorpusEvaluation
from spanloom.evaluation.scoring import Evaluation, log_score
from spanloom.models.architectures import architecture_of
from spanloom.models.weights import parameter_count
from spanloom.planning.corpus_data import CorpusData
from spanloom.planning.task_data import TaskData
from spanloom.progress import Progress
from spanloom.recipe.schema import Recipe
from spanloom.runs.folder import RunFolder
from spanloom.runs.scores import Score, ScoreFiles
from spanloom.sources.model_source import ModelSource
from spanloom.tasks.corpus_settings import CorpusSettings, MaskedLmSettings
from spanloom.tasks.encoder_examples import EncoderSplit
from spanloom.tasks.record_store import Split

log = logging.getLogger(__name__)


@dataclass
class Scorer:
    recipe: Recipe
    splits: dict[str, Split | None]  # by task; None for a corpus
    split: str
    limit: int | None
    beams: int
    files: Callable[[], ScoreFiles]  # Opened last, so that a refused command leaves nothing behind.
    runner_of: Callable[[ModelSource], Runner]
    run: RunFolder | None
    keeps_one_model: bool
    progress: Progress
    scores: dict[int, list[Score]] = field(default_factory=dict)  # by step
    parameters: int = 0
    _evaluations: list[Evaluation | CorpusEvaluation] = field(default_factory=list)

    def score(self, source: ModelSource, verify: Callable[[], None] = lambda: None) -> None:
        """A score that this folder or the run has already is taken as it is."""
        self._evaluations = self._evaluations or [self._evaluation(name, source) for name in self.splits]
        self.parameters, step, files, scores = parameter_count(source.config), source.provenance.step, self.files(), []
        fingerprint, generator = source.fingerprint, None
        if self.keeps_one_model and any(own.step == step and own.checkpoint != fingerprint for own in files.all()):
            raise InputError("--out holds the scores of another model. Choose another folder.")
        for evaluation in self._evaluations:
            which = evaluation.task, self.split, step, fingerprint, evaluation.settings
            score = files.find_score(*which)
            if not score and self.keeps_one_model and files.read_score(evaluation.task, self.split, step):
                log.warning(
                    "%s, %s: --out has a score with other settings, which is replaced.", evaluation.task, self.split
                )
            if not score and self.run and (score := ScoreFiles(self.run.path).find_score(*which)):
                ScoreFiles(self.run.path).copy_to(files, score)
            if score:
                log.info("%s, %s: these weights have been scored already.", evaluation.task, self.split)
            else:
                if generator is None:
                    verify()
                    generator = self.runner_of(source)
                with self.progress.bar(f"{self.split} {evaluation.task}", len(evaluation.rows)) as bar:
                    score = evaluation.run(generator, step, fingerprint, files, bar)
            log_score(score)
            scores.append(score)
        self.scores[step] = scores

    def _evaluation(self, name: str, source: ModelSource) -> Evaluation | CorpusEvaluation:
        settings, split = self.recipe.tasks[name], self.splits[name]
        if isinstance(settings, CorpusSettings):
            if isinstance(settings, MaskedLmSettings):
                if not source.config.heads.masked_lm:
                    raise InputError(f"{name} needs a masked-LM head, which this model lacks.")
                if settings.next_sentence and not source.config.heads.next_sentence:
                    log.info("%s: the model has no next-sentence head, so it is scored on single texts.", name)
                    settings = settings.model_copy(update={"next_sentence": False})
            corpus = CorpusData.open(name, settings, [self.split], source.tokenizer)
            if self.split not in corpus.splits:
                raise InputError(f"{settings.corpus} has no held-out part to score.")
            corpus.check(source.tokenizer)
            return corpus.evaluation(self.split, self.limit, self.beams)
        assert split is not None
        # Scoring wastes nothing on targets that can't be written, so they only earn their warning.
        settings = settings.model_copy(update={"allow_unknown": True})
        if settings.target_length is None and (trained := source.provenance.tasks.get(name)):
            settings = settings.model_copy(update={"target_length": trained.prompt.target_length})
        data = TaskData.encode(name, settings, {self.split: split}, source.config, source.tokenizer, self.progress)
        data.check(source.tokenizer)
        if not architecture_of(source.config).generates:
            data = replace(data, classes=_classes(data, source))
        return data.evaluation(self.split, self.limit, self.beams)


def _classes(data: TaskData, source: ModelSource) -> tuple[str, ...]:
    """Those that an encoder chooses among: the task's own, or else those that it was trained with."""
    classifier = source.config.heads.classifier
    trained = source.provenance.tasks.get(data.name)
    classes = data.classes or tuple(trained.labels if trained else ())
    if classifier is None or classifier.kind != data.settings.predicts or data.settings.output.fixed_outputs:
        return classes
    numbered = label_classes(classifier, classes)
    if classifier.is_unnamed and classes:
        log.warning(
            "%s: the model's labels have no names, and are taken to be, in order: %s.", data.name, ", ".join(classes)
        )
    found = {name for own in data.splits.values() if isinstance(own, EncoderSplit) for name in own.examples.names}
    if unknown := sorted(found - numbered.keys()):
        problem = f"{data.name} has the label {unknown[0]!r}, and the model has {', '.join(list(numbered)[:12])}."
        if len(unknown) == len(found) or any(name.casefold() in map(str.casefold, numbered) for name in unknown):
            raise InputError(f"{problem} Map one to the other with the task's `labels`.")
        log.warning("%s Its rows count as wrong.", problem)
    return classes
