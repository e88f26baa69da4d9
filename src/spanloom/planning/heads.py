"""Chooses the heads that an encoder needs for a run's tasks."""

import logging
from dataclasses import replace

from spanloom.errors import SettingError, quote
from spanloom.models.config import Classifier, Heads
from spanloom.models.heads.table import CLASSIFIER_HEADS
from spanloom.planning.corpus_data import CorpusData
from spanloom.planning.target_scale import with_target_scale
from spanloom.planning.task_data import TaskData
from spanloom.sources.initial_model import InitialModel
from spanloom.tasks.corpus_settings import MaskedLmSettings
from spanloom.tasks.encoder_examples import EncoderSplit
from spanloom.tasks.outputs.table import OUTPUT_TYPES

log = logging.getLogger(__name__)
_MIN_FREE_TEXT_TARGETS = 20  # This many distinct targets, or fewer, are never taken for free text.
Tasks = dict[str, TaskData | CorpusData]


def add_heads(model: InitialModel, tasks: Tasks, is_resumed: bool) -> tuple[InitialModel, Tasks]:
    """Return the model with the heads that the tasks need, and the tasks with their labels numbered to match."""
    stored = model.config.heads
    labelled_tasks = {name: task for name, task in tasks.items() if isinstance(task, TaskData)}
    masked_lm_tasks = [task.settings for task in tasks.values() if isinstance(task.settings, MaskedLmSettings)]
    stored_classifier = stored.classifier.unfolded() if stored.classifier else None
    classifier = _shared_classifier(labelled_tasks, stored_classifier) if labelled_tasks else None
    if classifier and CLASSIFIER_HEADS[classifier.kind].standardizes_targets:
        classifier = with_target_scale(classifier, labelled_tasks, is_resumed and classifier == stored_classifier)
    if is_resumed and classifier and stored.classifier not in (None, classifier):
        problem = "this run's classifier has other labels, and can't be replaced. Start a new run from this one."
        raise SettingError("tasks", problem)
    kept = stored if is_resumed else Heads()
    heads = Heads(
        masked_lm=kept.masked_lm or bool(masked_lm_tasks),
        next_sentence=kept.next_sentence or any(task.next_sentence for task in masked_lm_tasks),
        classifier=kept.classifier or classifier,
    )
    if head := heads.classifier:
        outputs = f"a {head.kind}" if OUTPUT_TYPES[head.kind].fixed_outputs else f"{len(head.labels):,} labels"
        origin = "is the model's own" if head == stored_classifier else "is new"
        log.info("The classifier, for %s, %s.", outputs, origin)
        tasks = tasks | {name: task.for_head(head.labels) for name, task in labelled_tasks.items()}
    config = model.config.changed(heads=heads)
    if config.heads_warning:
        log.warning("%s", config.heads_warning)
    return replace(model, config=config), tasks


def _shared_classifier(tasks: dict[str, TaskData], stored: Classifier | None) -> Classifier:
    """Return one classifier with the labels of all tasks, since transformers loads only one. Reuse `stored` if able."""
    first = next(iter(tasks))
    kind = tasks[first].settings.head
    assert kind is not None
    labels: list[str] = []
    for name, task in tasks.items():
        if task.settings.head != kind:
            conflict = (
                f"{first} predicts {tasks[first].settings.predicts} where {name} predicts {task.settings.predicts}"
            )
            problem = f"an encoder has one classifier, and {conflict}. Train them in separate runs."
            raise SettingError(f"tasks.{name}.predicts", problem)
        labels = list(dict.fromkeys([*labels, *(task.classes or _training_labels(name, task))]))
    output = OUTPUT_TYPES[kind]
    if stored and stored.kind == kind and (output.fixed_outputs or not labels or {*labels} == {*stored.labels}):
        return stored
    if not output.fixed_outputs and len(labels) < output.min_labels:
        problem = f"a classifier needs two labels, and the training rows have {labels}."
        raise SettingError(f"tasks.{first}.target", problem)
    return Classifier(kind=kind, labels=output.fixed_outputs or tuple(labels))


def _training_labels(name: str, task: TaskData) -> list[str]:
    """Return the distinct targets of the training rows, after checking that they look like labels."""
    splits = {split: data for split, data in task.splits.items() if isinstance(data, EncoderSplit)}
    if "train" not in splits:
        return []
    labels = sorted(splits["train"].examples.names)
    rows = len(splits["train"].split)
    is_numeric = splits["train"].statistics.first_not_a_number is None
    if task.settings.output.single_answer and len(labels) > max(_MIN_FREE_TEXT_TARGETS, rows / 2):
        advice = "Set `predicts: number`" if is_numeric else "For free text use an encoder-decoder"
        raise SettingError(
            f"tasks.{name}.target",
            f"{rows:,} rows have {len(labels):,} different targets, and an encoder chooses among labels. "
            f"{advice}; for several labels per row set `predicts: labels` or `tags`; or list them all as `labels`.",
        )
    if task.settings.output.single_answer and is_numeric and len(labels) > 10:
        log.warning("%s: %d numbers are taken as labels. For regression, set `predicts: number`.", name, len(labels))
    for split, data in splits.items():
        if unseen := " or ".join(map(quote, sorted({*data.examples.names} - {*labels})[:5])):
            log.warning("%s, %s: no training row has %s, so that is never predicted.", name, split, unseen)
    return labels
