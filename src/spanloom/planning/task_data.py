"""A task made ready for one tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from spanloom.evaluation.scoring import Evaluation
from spanloom.models.architectures import architecture_of
from spanloom.models.config import ModelConfig
from spanloom.planning.data_checks import Tokenized, check_task
from spanloom.progress import SILENT, Progress
from spanloom.runs.provenance import TrainedTask
from spanloom.tasks.encoder_examples import EncoderSplit, encode_encoder_split
from spanloom.tasks.encoding import default_target_length, encode_split
from spanloom.tasks.examples import ExampleSource
from spanloom.tasks.record_store import Split
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.split_statistics import MAX_LABELS
from spanloom.tokenization.tokenizer import Tokenizer

_UNKNOWN_TARGET = 128  # tokens, where no target shows how long an output may be


@dataclass(frozen=True)
class TaskData:
    name: str
    settings: TaskSettings  # with its target length settled
    splits: Mapping[str, Tokenized]
    classes: tuple[str, ...] = ()  # those that an encoder chooses among

    @classmethod
    def encode(
        cls,
        name: str,
        settings: TaskSettings,
        splits: Mapping[str, Split],
        config: ModelConfig,
        tokenizer: Tokenizer,
        progress: Progress = SILENT,
    ) -> "TaskData":
        if not architecture_of(config).generates:
            labelled = {
                split: encode_encoder_split(own, settings, tokenizer, progress) for split, own in splits.items()
            }
            return cls(name, settings, labelled, tuple(settings.label_names))
        encoded = {split: encode_split(records, settings, tokenizer, progress) for split, records in splits.items()}
        if settings.target_length is None:
            known = [max(data.statistics.targets.counts) for data in encoded.values() if data.split.labelled]
            known += [len(encoding) + 1 for encoding in tokenizer.encode(settings.label_names)]
            length = default_target_length(max(known, default=_UNKNOWN_TARGET))
            if settings.explains and not settings.explanation:  # The targets say nothing of the explanations' length.
                length = max(length, default_target_length(_UNKNOWN_TARGET))
            settings = settings.model_copy(update={"target_length": length})
        return cls(name, settings, encoded)

    def for_head(self, labels: Sequence[str]) -> "TaskData":
        """Ready to train a classifier with these `labels`, which hold its own."""
        train = self.splits.get("train")
        if not isinstance(train, EncoderSplit):
            return self
        own = self.classes or tuple(sorted(train.examples.names))
        splits = {**self.splits, "train": replace(train, examples=train.examples.for_head(labels, {*own}))}
        return replace(self, splits=splits, classes=own)

    @property
    def examples(self) -> ExampleSource | None:
        return self.splits["train"].examples if "train" in self.splits else None

    @property
    def fingerprints(self) -> dict[str, str]:
        return {
            split: own.tokens_fingerprint if split == "train" else own.fingerprint for split, own in self.splits.items()
        }

    def check(self, tokenizer: Tokenizer) -> None:
        check_task(self.name, self.settings, self.splits, tokenizer)

    def evaluation(self, split: str, limit: int | None, beams: int) -> Evaluation:
        return Evaluation(self.name, split, self.settings, self.splits[split], limit, beams, self.classes)

    def as_trained(self) -> TrainedTask:
        labels = [] if self.settings.candidate else list(self.classes) or self.settings.label_names
        if (
            not (labels or self.settings.labels)
            and self.settings.output.single_answer
            and (train := self.splits.get("train"))
        ):
            # A few targets that keep recurring are labels, even though the recipe doesn't list them.
            answers = train.statistics.answers
            labels = sorted(answers) if len(answers) <= min(MAX_LABELS, len(train.split) / 4) else []
        fills_gaps = any(data.statistics.has_gaps for data in self.splits.values())
        return TrainedTask(prompt=self.settings.prompt, labels=labels, fills_gaps=fills_gaps)
