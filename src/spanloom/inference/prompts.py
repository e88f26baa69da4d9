"""How `predict` puts a text to a model: with which template, and among which labels."""

from collections.abc import Sequence
from dataclasses import dataclass

from spanloom.errors import InputError, suggest
from spanloom.exporters.huggingface import DEFAULT_OUTPUT_TOKENS
from spanloom.models.architectures import architecture_of
from spanloom.models.config import Classifier
from spanloom.readers.rows import clean_cell
from spanloom.runs.provenance import TrainedTask
from spanloom.sources.model_source import ModelSource
from spanloom.tasks.outputs.table import OUTPUT_TYPES
from spanloom.tasks.settings import MAX_TOKENS, Prompt


@dataclass(frozen=True)
class Prompting:
    source: ModelSource
    task: str | None  # chooses among those that the model was trained on

    def __post_init__(self) -> None:
        known = self.source.provenance.tasks
        if self.task is not None and self.task not in known:
            raise InputError(f"The model was not trained on {self.task!r}. {suggest(self.task, known)}".strip())

    @property
    def classifier(self) -> Classifier | None:
        """A checkpoint from before the phase that trains it has one too, but that knows nothing."""
        config, provenance = self.source.config, self.source.provenance
        is_untrained = provenance.step >= 0 and not provenance.tasks
        return None if is_untrained else config.heads.classifier

    @property
    def own_labels(self) -> list[str]:
        return list(dict.fromkeys(label for task in self._tasks for label in task.labels))

    def prompt(self, raw: bool, max_tokens: int | None) -> Prompt:
        if max_tokens is not None and not 1 <= max_tokens <= MAX_TOKENS:
            raise InputError(f"--max-tokens must be between 1 and {MAX_TOKENS:,}.")
        config, prompts = self.source.config, [task.prompt for task in self._tasks]
        longest = max((prompt.target_length or 0 for prompt in prompts), default=DEFAULT_OUTPUT_TOKENS)
        if raw or not prompts:
            usual = config.shape.longest_input or 512
            length, kind = (
                max((own.input_length for own in prompts), default=usual),
                self.classifier.kind if self.classifier else None,
            )
            prompts = [
                Prompt(
                    input="{words}" if OUTPUT_TYPES[kind].per_word else "{input}", input_length=length, predicts=kind
                )
            ]
        has_other_labels = (
            self.classifier and not raw and any({*own.labels} != {*self.own_labels} for own in self._tasks)
        )
        if has_other_labels or any(prompt.input != prompts[0].input for prompt in prompts):
            names = ", ".join(self.source.provenance.tasks)
            raise InputError(f"The model knows several tasks. Choose with --task from: {names}; or use --raw.")
        return prompts[0].model_copy(update={"target_length": max_tokens or longest})

    def compares_labels(self, prompt: Prompt) -> bool:
        """Even if it is not asked to."""
        if not architecture_of(self.source.config).generates:
            return prompt.output.has_probabilities
        return prompt.scoring == "likelihood"

    def labels(self, given: Sequence[str] | None, prompt: Prompt) -> list[str]:
        labels = list(dict.fromkeys(map(clean_cell, given or self.own_labels)))
        if architecture_of(self.source.config).generates:
            if len(labels) < 2 or not all(labels):
                raise InputError("Probabilities need two or more labels. Name them, as in --label yes --label no.")
            return labels
        if self.classifier and self.compares_labels(prompt):
            return labels or list(self.classifier.labels)
        if self.classifier or given:
            raise InputError(f"This model predicts {prompt.predicts or 'masked words'}, and has no labels to compare.")
        return []

    @property
    def _tasks(self) -> list[TrainedTask]:
        return [task for name, task in self.source.provenance.tasks.items() if self.task in (None, name)]
