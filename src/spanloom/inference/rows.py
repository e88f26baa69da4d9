"""Runs a model on rows. Files, Python objects and requests to the server all come down to this."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from spanloom.devices.settings import HardwareSettings
from spanloom.errors import InputError
from spanloom.evaluation.batch_runner import OnProgress
from spanloom.evaluation.encoder_runner import EncoderRunner, Runner
from spanloom.evaluation.generation import Seq2SeqRunner
from spanloom.evaluation.generation_options import DEFAULT_GENERATION, GenerationOptions, flag
from spanloom.evaluation.no_answer import apply_threshold
from spanloom.evaluation.scoring import compare_labels, generate_texts
from spanloom.inference.precisions import find_loader
from spanloom.inference.prompts import PromptChooser
from spanloom.metrics.calibration import apply_temperature
from spanloom.progress import SILENT, Progress
from spanloom.readers.offsets import CellOffsets
from spanloom.readers.rows import clean_cell, find_columns, join_words, missing_column_error
from spanloom.sources.model_source import ModelSource
from spanloom.tasks.outputs.base import Logits, Prediction, SpanOutputType
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.seq2seq_inputs import encode_seq2seq_inputs
from spanloom.tasks.template import Template, Text

Input = str | Mapping[str, Any]
Fields = Mapping[str, str]  # the text for each field of the input template


@dataclass(frozen=True)
class RowRequest:
    """What to compute for rows. Rows with equal requests can share a batch."""

    prompt: Prompt
    labels: tuple[str, ...] = ()  # those to compare; without any, an encoder-decoder generates
    generation: GenerationOptions = DEFAULT_GENERATION
    calibration: float | None = None  # the temperature to apply to the labels' probabilities

    def __hash__(self) -> int:
        return hash((str(self.prompt.input), self.prompt.target_length, self.labels, self.generation))

    @cached_property
    def template(self) -> Template:
        return Template(self.prompt.input)


class RowResult(NamedTuple):
    """One row's prediction, and the facts that may cast doubt on it."""

    output: Any  # a text; or, for spans, what JSON can hold
    probabilities: dict[str, float] | None = None
    logits: Logits | None = None  # [labels], from an encoder that classifies whole texts
    n_best: tuple[str, ...] = ()  # the outputs that the option `n_best` asks for, of which `output` is the first
    is_empty: bool = False  # The row has no text, so the model did not see it.
    is_truncated: bool = False
    has_unknown: bool = False  # An encoder-decoder's vocabulary lacks some of the row's characters.
    at_limit: bool = False  # The output was cut off at the prompt's `target_length`.
    lacks_mask: bool = False  # A masked language model found nothing to fill in.


class RowPredictor:
    """A model that predicts for rows, and logs nothing about them. Its weights are loaded on first use.

    Args:
        source: The model's files.
        task: The task whose template and labels to use, for a model that was trained on several.
        progress: Draws a bar during each call of `predict`.
        long_inputs: How an encoder reads long texts. By default, as trained.
        precision: A key of `PRECISIONS`. By default fp32, or bf16 on an accelerator that has it.
    """

    def __init__(
        self,
        source: ModelSource,
        task: str | None = None,
        progress: Progress = SILENT,
        long_inputs: str | None = None,
        precision: str | None = None,
    ) -> None:
        self.source = source
        self.progress = progress
        self.precision = precision
        self._load = find_loader(precision)
        self.chooser = PromptChooser(source, task, long_inputs)

    @cached_property
    def runner(self) -> Runner:
        return self._load(self.source, HardwareSettings())

    def request(
        self,
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        entities: bool = False,
        probabilities: bool = False,
        labels: Sequence[str] | None = None,
        calibrated: bool = False,
        generation: GenerationOptions | None = None,
    ) -> RowRequest:
        """Return the request for the options of `Predictor.predict_file`. Raise InputError if the model can't do it."""
        prompt = self.chooser.prompt(raw, max_tokens, entities)
        compares = probabilities or labels or calibrated or self.chooser.compares_labels(prompt)
        compared = tuple(self.chooser.labels(labels, prompt)) if compares else ()
        if calibrated and self.chooser.temperature is None:
            raise InputError(
                "The model has no temperature to calibrate with. A run fits one for its selected checkpoint, if it has "
                "`validation` or `folds` and predicts labels: with an encoder, or with `scoring: likelihood`."
            )
        generation = generation or DEFAULT_GENERATION
        if self.chooser.generates and not compared:
            if (generation.min_tokens or 0) > (prompt.target_length or 0):
                raise InputError(f"--min-tokens is above the limit of {prompt.target_length} tokens (--max-tokens).")
            return RowRequest(prompt, (), self.source.generation.resolve(generation))
        if not generation.is_plain:
            name = next(name for name in generation.given() if name not in ("beams", "seed"))
            reason = "labels are being compared" if self.chooser.generates else "this model is an encoder"
            raise InputError(f"{flag(name)} is for generating text, and {reason}.")
        return RowRequest(prompt, compared, calibration=self.chooser.temperature if calibrated else None)

    def predict(
        self, rows: Sequence[Fields], request: RowRequest, on_progress: OnProgress | None = None
    ) -> list[RowResult]:
        """Return a result for each row.

        Args:
            rows: What `parse_inputs` returns: cleaned cells, or for a model of spans the user's own texts.
            request: What to compute.
            on_progress: Is told how many rows are done, in place of a bar.
        """
        prompt = request.prompt
        cleaned = [_cleaned(row) for row in rows] if prompt.has_spans else rows
        indices = [index for index, row in enumerate(cleaned) if any(row.values())]
        texts = [request.template.render(cleaned[index]) for index in indices]
        runner = self.runner
        with nullcontext(on_progress) if on_progress else self.progress.bar("predict", len(texts)) as report:
            if isinstance(runner, Seq2SeqRunner):
                options = self.source.generation.resolve(request.generation)
                results = _run_generator(runner, texts, request, options, report)
            elif prompt.predicts:
                originals = [rows[index][request.template.last_field] for index in indices]
                results = self._classify(runner, texts, originals, request, report)
            else:
                results = _fill_masks(runner, texts, prompt, report)
        if request.calibration:
            results = [_calibrated(result, request.calibration, prompt) for result in results]
        if len(results) == len(rows):
            return results
        by_index = dict(zip(indices, results, strict=True))
        return [by_index.get(index) or self._empty_result(request) for index in range(len(rows))]

    def _empty_result(self, request: RowRequest) -> RowResult:
        output = self._output(Prediction(""), "", request.prompt)
        return RowResult(output, n_best=("",) * (request.generation.n_best or 0), is_empty=True)

    def _output(self, prediction: Prediction, original: str, prompt: Prompt) -> Any:
        if not (isinstance(prompt.output, SpanOutputType) and self.chooser.gives_spans(prompt)):
            return prediction.output
        prediction = apply_threshold(prediction, prompt.no_answer_threshold or 0)
        return prompt.output.as_json(prediction, CellOffsets(original))

    def _classify(
        self, runner: EncoderRunner, texts: list[Text], originals: list[str], request: RowRequest, report: OnProgress
    ) -> list[RowResult]:
        prompt = request.prompt
        if prompt.input == "{input}" and not (prompt.output.per_word or prompt.has_spans):
            # With no template, a tab separates the texts of a pair.
            texts = [text._replace(second_start=text.string.find("\t") + 1) for text in texts]
        classified = runner.classify_each(texts, prompt, request.labels or self.chooser.trained_labels, report)
        gives_spans = self.chooser.gives_spans(prompt)
        return [
            RowResult(self._output(prediction, original, prompt), is_truncated=is_truncated)
            if gives_spans
            else RowResult(prediction.output, prediction.probabilities, logits, is_truncated=is_truncated)
            for (prediction, logits, is_truncated), original in zip(classified, originals, strict=True)
        ]


def _calibrated(result: RowResult, temperature: float, prompt: Prompt) -> RowResult:
    probabilities = apply_temperature(result.probabilities or {}, temperature, prompt.output.target_is_list)
    return result._replace(probabilities=probabilities)


def _fill_masks(runner: EncoderRunner, texts: list[Text], prompt: Prompt, report: OnProgress) -> list[RowResult]:
    predictions, truncated = runner.fill_masks([text.string for text in texts], prompt, report)
    return [
        RowResult(output, probabilities, is_truncated=is_truncated, lacks_mask=not probabilities)
        for (output, probabilities, *_), is_truncated in zip(predictions, truncated, strict=True)
    ]


def _run_generator(
    generator: Seq2SeqRunner, texts: list[Text], request: RowRequest, options: GenerationOptions, report: OnProgress
) -> list[RowResult]:
    encoded, _, truncated = encode_seq2seq_inputs(texts, request.prompt, generator.tokenizer)
    inputs = [encoded[index] for index in range(len(encoded))]
    unknown = set(encoded.rows_with([generator.tokenizer.unknown_id]).tolist())
    if request.labels:
        predictions = compare_labels(generator, inputs, request.prompt, request.labels, report)
        results = [RowResult(prediction.output, prediction.probabilities) for prediction in predictions]
    else:
        results = [
            RowResult(outputs[0], n_best=outputs if options.n_best else (), at_limit=at_limit)
            for outputs, at_limit in generate_texts(generator, inputs, request.prompt, options, report)
        ]
    return [
        result._replace(is_truncated=index in truncated, has_unknown=index in unknown)
        for index, result in enumerate(results)
    ]


def parse_inputs(inputs: Input | Iterable[Input], prompt: Prompt) -> list[Fields]:
    """Return a row for each string or dictionary. For a model of spans the texts stay as they are, for the offsets."""
    fields = Template(prompt.input).fields
    items = [inputs] if isinstance(inputs, str | Mapping) else inputs
    raw_flag = None if prompt.has_spans else "raw=True"
    rows = [_parse_input(item, fields, number, raw_flag) for number, item in enumerate(items, 1)]
    return rows if prompt.has_spans else [_cleaned(row) for row in rows]


def _cleaned(row: Fields) -> Fields:
    return {field: clean_cell(cell) for field, cell in row.items()}


def _parse_input(item: Input, fields: list[str], number: int, raw_flag: str | None) -> Fields:
    if isinstance(item, str):
        if len(fields) > 1:
            raise missing_fields_error(fields, "give a dictionary with those keys for each input", raw_flag)
        return {fields[0]: item}
    if not isinstance(item, Mapping):
        raise InputError(f"Input {number} is {type(item).__name__}, and must be a string or a dictionary.")
    keys = [str(key) for key in item]
    row = {}
    for field in fields:
        if not (matches := find_columns(field, keys)):
            raise missing_column_error(f"Input {number}", field, keys)
        value = list(item.values())[matches[0]]
        value = join_words(map(str, value)) if isinstance(value, list | tuple) else value
        row[field] = "" if value is None else str(value)
    return row


def missing_fields_error(fields: list[str], advice: str, raw_flag: str | None) -> InputError:
    names = ", ".join(fields)
    alternative = f", or pass full inputs with {raw_flag}" if raw_flag else ""
    return InputError(f"The model's template has the fields {names}: {advice}{alternative}.")
