"""Chooses the input template and the candidate labels for a prediction, from what the model was trained on."""

from collections.abc import Sequence
from functools import cached_property

from spanloom.errors import InputError, suggest
from spanloom.exporters.huggingface import DEFAULT_OUTPUT_TOKENS
from spanloom.models.architectures import architecture_of
from spanloom.readers.rows import clean_cell
from spanloom.runs.temperature import with_run_temperature
from spanloom.runs.thresholds import with_run_thresholds
from spanloom.settings import MAX_TOKENS
from spanloom.sources.model_source import ModelSource
from spanloom.tasks.long_inputs import LongInputs
from spanloom.tasks.outputs.table import OUTPUT_TYPES
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.settings import SPAN_INPUT_LENGTH


class PromptChooser:
    def __init__(self, source: ModelSource, task: str | None, long_inputs: str | None = None) -> None:
        """Consider only `task`, or with None every task that the model was trained on."""
        trained = with_run_thresholds(source.provenance, source.run).tasks
        if task is not None and task not in trained:
            raise InputError(f"The model was not trained on {task!r}. {suggest(task, trained)}".strip())
        self._source = source
        self._long_inputs = long_inputs
        self._tasks = list(trained.values()) if task is None else [trained[task]]
        self.generates = architecture_of(source.config).generates
        self.trained_labels = list(dict.fromkeys(label for chosen in self._tasks for label in chosen.labels))
        # A checkpoint from before the phase that trains the classifier has one too, but with random weights.
        is_untrained = source.provenance.step >= 0 and not trained
        self.classifier = None if is_untrained else source.config.heads.classifier

    def prompt(self, raw: bool, max_tokens: int | None, entities: bool = False) -> Prompt:
        """Return the training prompt. With `raw`, or if there is none, return one that passes the text unchanged."""
        if max_tokens is not None and not 1 <= max_tokens <= MAX_TOKENS:
            raise InputError(f"--max-tokens must be between 1 and {MAX_TOKENS:,}.")
        prompts = [task.prompt for task in self._tasks]
        default_output = self._source.generation.max_tokens or DEFAULT_OUTPUT_TOKENS
        longest_output = max((prompt.target_length or 0 for prompt in prompts), default=default_output)
        if entities and not (self.classifier and self.classifier.kind == OUTPUT_TYPES["entities"].head):
            raise InputError("--entities needs an encoder that tags words, and this model is none.")
        if raw or not prompts:
            prompts = [self._raw_prompt(prompts, entities)]
        labels_differ = self.classifier and any({*task.labels} != {*self.trained_labels} for task in self._tasks)
        if (labels_differ and not raw) or any(prompt.input != prompts[0].input for prompt in prompts):
            names = ", ".join(self._source.provenance.tasks)
            raise InputError(f"The model was trained on several tasks. Choose with --task from: {names}; or use --raw.")
        prompt = prompts[0].model_copy(update={"target_length": max_tokens or longest_output})
        return self._with_long_inputs(prompt.model_copy(update={"predicts": "entities"}) if entities else prompt)

    def _raw_prompt(self, trained: Sequence[Prompt], entities: bool) -> Prompt:
        """Return a prompt without a template. It keeps the other settings of the `trained` ones."""
        kind = self.classifier.kind if self.classifier else None
        first = trained[0] if trained and kind else Prompt(input="{input}", predicts=kind)
        output = OUTPUT_TYPES["entities" if entities else first.predicts]
        positions = min(
            self._source.config.shape.longest_input or self._source.tokenizer.spec.default_length, MAX_TOKENS
        )
        default_length = min(positions, SPAN_INPUT_LENGTH) if output.may_abstain else positions
        input_length = max((prompt.input_length for prompt in trained), default=default_length)
        template = output.raw_input if isinstance(output.raw_input, str) else list(output.raw_input)
        return first.model_copy(update={"input": template, "input_length": input_length, "truncate": None})

    def _with_long_inputs(self, prompt: Prompt) -> Prompt:
        if self._long_inputs is None or self._long_inputs == prompt.limits.method:
            return prompt
        if not self.classifier:
            raise InputError("--long-inputs is for an encoder that has been fine-tuned, and this model is none.")
        if self._long_inputs not in (methods := prompt.output.long_input_methods):
            raise InputError(
                f"--long-inputs can be {' or '.join(methods)} for a model that predicts {prompt.predicts}."
            )
        return prompt.model_copy(update={"long_inputs": LongInputs.model_validate(self._long_inputs)})

    @cached_property
    def temperature(self) -> float | None:
        """What calibrates the model's probabilities, if its run has fitted that."""
        return with_run_temperature(self._source.provenance, self._source.run).temperature

    def gives_spans(self, prompt: Prompt) -> bool:
        """Return whether predictions have offsets. An encoder-decoder writes an answer as text."""
        return prompt.has_spans and not self.generates

    def compares_labels(self, prompt: Prompt) -> bool:
        """Return whether the model predicts by comparing labels, even when no probabilities are asked for."""
        return prompt.scoring == "likelihood" if self.generates else prompt.output.has_probabilities

    def labels(self, requested: Sequence[str] | None, prompt: Prompt) -> list[str]:
        """Return the labels to compute probabilities for. A masked language model has none."""
        labels = list(dict.fromkeys(map(clean_cell, requested or self.trained_labels)))
        if self.generates:
            if len(labels) < 2 or not all(labels):
                raise InputError("Probabilities need two or more labels. Name them, as in --label yes --label no.")
            return labels
        if self.classifier and self.compares_labels(prompt):
            return labels or list(self.classifier.labels)
        if self.classifier or requested:
            raise InputError(f"This model predicts {prompt.predicts or 'masked words'}, and has no labels to compare.")
        return []
