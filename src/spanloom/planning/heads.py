"""The heads that an encoder needs for a run's tasks."""

import logging
from collections.abc import Mapping

from spanloom.errors import SettingError, quote
from spanloom.models.config import Classifier, Heads
from spanloom.planning.corpus_data import CorpusData
from spanloom.planning.task_data import TaskData
from spanloom.tasks.corpus_settings import MaskedLmSettings
from spanloom.tasks.encoder_examples import EncoderSplit
from spanloom.tasks.outputs.table import OUTPUT_TYPES

log = logging.getLogger(__name__)
_FEWEST_FOR_FREE_TEXT = 20


def heads_for(tasks: Mapping[str, TaskData | CorpusData], stored: Heads, is_resumed: bool) -> Heads:
    """`stored` are those of the model that the run starts from, or of its own checkpoint."""
    masked = [task.settings for task in tasks.values() if isinstance(task.settings, MaskedLmSettings)]
    classifier = _classifier({name: own for name, own in tasks.items() if isinstance(own, TaskData)}, stored.classifier)
    if is_resumed and classifier and stored.classifier not in (None, classifier):
        raise SettingError(
            "tasks", "this run's classifier has other labels, and can't be exchanged. Start another run from it."
        )
    kept = stored if is_resumed else Heads()
    heads = Heads(
        masked_lm=kept.masked_lm or bool(masked),
        next_sentence=kept.next_sentence or any(own.next_sentence for own in masked),
        classifier=kept.classifier or classifier,
    )
    if heads.classifier:
        fixed = OUTPUT_TYPES[heads.classifier.kind].fixed_outputs
        what = f"a {heads.classifier.kind}" if fixed else f"{len(heads.classifier.labels):,} labels"
        origin = "is the model's own" if heads.classifier == stored.classifier else "starts from fresh weights"
        log.info("The classifier, for %s, %s.", what, origin)
    return heads


def _classifier(tasks: Mapping[str, TaskData], stored: Classifier | None) -> Classifier | None:
    """One serves all tasks, as transformers can load no more. It has the labels of them all."""
    if not tasks:
        return None
    (first, kind), labels = next((name, task.settings.predicts) for name, task in tasks.items()), dict[str, None]()
    assert kind is not None
    for name, task in tasks.items():
        if task.settings.predicts != kind:
            raise SettingError(
                f"tasks.{name}.predicts",
                f"an encoder has one classifier, and {first} predicts {kind} where {name} predicts "
                f"{task.settings.predicts}. Give each a run of its own.",
            )
        labels |= dict.fromkeys(task.classes or _found(name, task))
    output = OUTPUT_TYPES[kind]
    if output.fixed_outputs:
        return stored if stored and stored.kind == kind else Classifier(kind=kind, labels=output.fixed_outputs)
    if stored and stored.kind == kind and (labels.keys() == {*stored.labels} or not labels):
        return stored
    if len(labels) < output.min_labels:
        raise SettingError(
            f"tasks.{first}.target", f"a classifier needs two labels, and the training rows have {list(labels)}."
        )
    return Classifier(kind=kind, labels=tuple(labels))


def _found(name: str, task: TaskData) -> list[str]:
    """The labels of the training rows."""
    splits = {split: own for split, own in task.splits.items() if isinstance(own, EncoderSplit)}
    if "train" not in splits:
        return []
    found, train = sorted(splits["train"].examples.names), splits["train"]
    if task.settings.output.single_answer and len(found) > max(_FEWEST_FOR_FREE_TEXT, len(train.split) / 2):
        advice = (
            "Set `predicts: number`"
            if train.statistics.first_not_a_number is None
            else "For free text use an encoder-decoder"
        )
        raise SettingError(
            f"tasks.{name}.target",
            f"{len(train.split):,} rows have {len(found):,} different targets, and an encoder chooses among labels. "
            f"{advice}; for several to a row set `predicts: labels`, or `tags`; or list them all as `labels`.",
        )
    if task.settings.output.single_answer and train.statistics.first_not_a_number is None and len(found) > 10:
        log.warning("%s: its %d numbers are taken as labels. For regression, set `predicts: number`.", name, len(found))
    for split, own in splits.items():
        if unseen := sorted({*own.examples.names} - {*found}):
            log.warning(
                "%s, %s: no training row has %s, so that is never predicted.",
                name,
                split,
                " or ".join(map(quote, unseen[:5])),
            )
    return found
