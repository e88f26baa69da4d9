"""The tokenized data of a task that reads rows from tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from spanloom.errors import SettingError, suggest
from spanloom.evaluation.generation_options import DEFAULT_GENERATION, GenerationOptions
from spanloom.evaluation.no_answer import ALWAYS_ANSWER
from spanloom.evaluation.scoring import Evaluation
from spanloom.models.architectures import architecture_of
from spanloom.models.config import ModelConfig
from spanloom.models.released import ENGLISH_ENCODER
from spanloom.planning.data_checks import check_task
from spanloom.progress import SILENT, Progress
from spanloom.runs.provenance import TrainedTask
from spanloom.tasks.class_weights import weigh_classes, weigh_rows
from spanloom.tasks.encoder_examples import EncoderSplit, encode_encoder_split
from spanloom.tasks.examples import ExampleSource
from spanloom.tasks.loading import PriorReading
from spanloom.tasks.record_store import Split
from spanloom.tasks.seq2seq_examples import encode_seq2seq_split
from spanloom.tasks.seq2seq_lengths import default_target_length, with_tokenizer_lengths
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.split_statistics import MAX_LABELS
from spanloom.tasks.token_cache import TokenizedSplit
from spanloom.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class TaskData:
    """A task's tokenized splits. `CorpusData` is its counterpart for pre-training."""

    name: str
    settings: TaskSettings  # For an encoder-decoder, `target_length` is filled in.
    splits: Mapping[str, TokenizedSplit]
    classes: tuple[str, ...] = ()  # the labels that an encoder chooses among
    longest_input: int | None = None  # the number of positions of the model, if it has a limit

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
        """Tokenize the splits in the form that the model needs."""
        if not architecture_of(config).generates:
            inputs = {key: encode_encoder_split(rows, settings, tokenizer, progress) for key, rows in splits.items()}
            classes = tuple(settings.output.classes(settings.label_names))
            return cls(name, settings, inputs, classes, config.shape.longest_input)
        if settings.output.needs_encoder:
            problem = f"{settings.predicts} need an encoder, such as {ENGLISH_ENCODER}. Set `model` to one."
            raise SettingError(f"tasks.{name}.predicts", problem)
        if settings.long_inputs and settings.long_inputs.method != "cut":
            problem = "this is for encoders. Remove it, and raise `input_length`, which an encoder-decoder allows."
            raise SettingError(f"tasks.{name}.long_inputs", problem)
        if settings.label_thresholds is not None:
            raise SettingError(f"tasks.{name}.label_thresholds", "this is for encoders. Remove it.")
        settings = with_tokenizer_lengths(settings, tokenizer)
        encoded = {key: encode_seq2seq_split(rows, settings, tokenizer, progress) for key, rows in splits.items()}
        if settings.target_length is None:
            lengths = [max(data.statistics.targets.counts) for data in encoded.values() if data.split.labelled]
            lengths += [len(encoding) + 1 for encoding in tokenizer.encode(settings.label_names)]
            length = default_target_length(max(lengths, default=None), tokenizer)
            if settings.explains and not settings.explanation:  # No target shows how long an explanation is.
                length = max(length, default_target_length(None, tokenizer))
            settings = settings.model_copy(update={"target_length": length})
        return cls(name, settings, encoded)

    def for_head(self, head_labels: Sequence[str]) -> "TaskData":
        """Return a copy whose training labels are numbered by `head_labels`, which must include all of them."""
        train = self.splits.get("train")
        if not isinstance(train, EncoderSplit):
            return self
        classes = self.classes or tuple(sorted(train.examples.names))
        thresholds = self.settings.label_thresholds
        if isinstance(thresholds, dict) and (unknown := sorted(thresholds.keys() - {*classes})):
            problem = f"there is no label {unknown[0]!r}. {suggest(unknown[0], classes)}"
            raise SettingError(f"tasks.{self.name}.label_thresholds", problem)
        splits = {**self.splits, "train": replace(train, examples=train.examples.for_head(head_labels, {*classes}))}
        return replace(self, splits=splits, classes=classes)

    @cached_property
    def examples(self) -> ExampleSource | None:
        """The training examples, with any class weights."""
        train = self.splits.get("train")
        class_weights = self.settings.class_weights
        if not train or not class_weights:
            return train.examples if train else None
        output = self.settings.output
        try:
            if output.fixed_outputs or (self.settings.needs_numbers and not self.settings.labels):
                raise ValueError("numbers and answer spans have no classes to weight. Remove this key.")
            if isinstance(train, EncoderSplit):
                return weigh_classes(train.examples, class_weights)
            if not output.single_answer or self.settings.candidate:
                raise ValueError("an encoder-decoder takes this only for a target that is one label.")
            return weigh_rows(train.examples, train.split, class_weights)
        except ValueError as error:
            raise SettingError(f"tasks.{self.name}.class_weights", str(error)) from None

    @property
    def fingerprints(self) -> dict[str, str]:
        splits = self.splits.items()
        return {split: data.tokens_fingerprint if split == "train" else data.fingerprint for split, data in splits}

    def check(self, tokenizer: Tokenizer) -> None:
        check_task(self.name, self.settings, self.splits, tokenizer, self.longest_input)

    def evaluation(
        self, split: str, limit: int | None, beams: int, generation: GenerationOptions = DEFAULT_GENERATION
    ) -> Evaluation:
        return Evaluation(self.name, split, self.settings, self.splits[split], limit, beams, self.classes, generation)

    def as_trained_task(self, prior: PriorReading | None) -> TrainedTask:
        """Return what a saved model records about this task, so that it can predict without the recipe."""
        labels = [] if self.settings.candidate else list(self.classes) or self.settings.label_names
        train = self.splits.get("train")
        if train and self.settings.output.single_answer and not (labels or self.settings.labels):
            # A few targets that keep recurring are labels, even though the recipe doesn't list them.
            answers = train.statistics.answers
            labels = sorted(answers) if len(answers) <= min(MAX_LABELS, len(train.split) / 4) else []
        fills_gaps = any(data.statistics.has_sentinels for data in self.splits.values())
        keeps_end_token = None if prior and prior.strips_end_token else True
        prompt = self.settings.prompt
        always_answers = isinstance(train, EncoderSplit) and not train.statistics.empty_targets
        if prompt.output.may_abstain and prompt.no_answer_threshold is None and always_answers:
            prompt = prompt.model_copy(update={"no_answer_threshold": ALWAYS_ANSWER})
        return TrainedTask(prompt=prompt, labels=labels, fills_gaps=fills_gaps, keeps_end_token=keeps_end_token)
