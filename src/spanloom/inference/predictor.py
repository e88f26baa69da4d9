"""The object that `spanloom.load` returns, which predicts for strings, dictionaries and files."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple, overload

from spanloom.devices.hardware import Hardware
from spanloom.devices.settings import HardwareSettings
from spanloom.errors import InputError
from spanloom.evaluation.encoder_runner import EncoderRunner, Runner
from spanloom.evaluation.generation import Seq2SeqRunner
from spanloom.evaluation.no_answer import apply_threshold
from spanloom.evaluation.scoring import predict_text
from spanloom.evaluation.settings import check_beams
from spanloom.inference.prompts import PromptChooser
from spanloom.inference.word_checks import warn_of_unsplit_words
from spanloom.progress import SILENT, Progress
from spanloom.readers import conll
from spanloom.readers.files import TextFile
from spanloom.readers.objects import original_text
from spanloom.readers.offsets import CellOffsets
from spanloom.readers.rows import ColumnSpec, TableFormat, clean_cell, find_columns, join_words, missing_column_error
from spanloom.readers.tables import append_columns, is_table, read_table
from spanloom.sources.model_source import ModelSource
from spanloom.storage.files import json_line
from spanloom.tasks.outputs.base import Prediction, SpanOutputType
from spanloom.tasks.seq2seq_inputs import encode_seq2seq_inputs
from spanloom.tasks.settings import Prompt
from spanloom.tasks.template import Template, Text

log = logging.getLogger(__name__)
Input = str | Mapping[str, Any]
Fields = Mapping[str, str]  # the text for each field of the input template


class Predictions(NamedTuple):
    outputs: list[Any]  # texts; or, for spans, what JSON can hold
    probabilities: list[dict[str, float]]  # one for each output, or an empty list if no labels were compared

    def as_lines(self, with_probabilities: bool) -> Iterator[str]:
        for output, by_label in zip_longest(self.outputs, self.probabilities if with_probabilities else ()):
            if not isinstance(output, str):
                yield json_line(output)
                continue
            cells = [output, *(f"{label}={value:.6f}" for label, value in (by_label or {}).items())]
            yield "\t".join(" ".join(cell.splitlines()) for cell in cells)

    def as_cells(self, labels: Sequence[str]) -> Iterator[list[str | float]]:
        for output, by_label in zip_longest(self.outputs, self.probabilities):
            yield [output, *(round(by_label[label], 6) if by_label else "" for label in labels)]


class Predictor:
    """A model that is ready to predict. Its weights are loaded on first use."""

    def __init__(
        self, source: ModelSource, task: str | None = None, progress: Progress = SILENT, long_inputs: str | None = None
    ) -> None:
        self._source = source
        self._chooser = PromptChooser(source, task, long_inputs)
        self._progress = progress

    def predict(
        self,
        inputs: Input | Iterable[Input],
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        beams: int = 1,
        entities: bool = False,
    ) -> Any:
        """Return the output for one input, or a list of outputs for several. An empty input gives an empty output.

        An output is a string, except that an encoder's answer is a dictionary, and entities are a list of those.

        Args:
            inputs: Each is a dictionary of the input template's fields, or a string if it has only one field.
            raw: Pass each string to the model as it is, without the template.
            max_tokens: The maximum length of an output. By default, the target length that was used in training.
            beams: The beam search width; 1 is greedy.
            entities: Have a tagger read running text, and return entities with their offsets in place of tags.
        """
        prompt = self._chooser.prompt(raw, max_tokens, entities)
        labels = self._chooser.labels(None, prompt) if self._chooser.compares_labels(prompt) else []
        outputs = self._predict_rows(_parse_inputs(inputs, prompt), prompt, labels, beams).outputs
        return outputs[0] if isinstance(inputs, str | Mapping) else outputs

    @overload
    def probabilities(  # type: ignore[overload-overlap]
        self, inputs: Input, *, labels: Sequence[str] | None = ..., raw: bool = ...
    ) -> dict[str, float]: ...

    @overload
    def probabilities(
        self, inputs: Iterable[Input], *, labels: Sequence[str] | None = ..., raw: bool = ...
    ) -> list[dict[str, float]]: ...

    def probabilities(
        self, inputs: Input | Iterable[Input], *, labels: Sequence[str] | None = None, raw: bool = False
    ) -> dict[str, float] | list[dict[str, float]]:
        """Return the probability of each label: a dictionary for one input, or a list of them for several.

        Args:
            inputs: Each is a dictionary of the input template's fields, or a string if it has only one field.
            labels: The labels to compare. By default, those that the model was trained on.
            raw: Pass each string to the model as it is, without the template.
        """
        prompt = self._chooser.prompt(raw, None)
        rows = _parse_inputs(inputs, prompt)
        predictions = self._predict_rows(rows, prompt, self._chooser.labels(labels, prompt), beams=1)
        probabilities = predictions.probabilities or [{} for _ in rows]
        return probabilities[0] if isinstance(inputs, str | Mapping) else probabilities

    def predict_file(
        self,
        file: TextFile,
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        beams: int = 1,
        probabilities: bool = False,
        labels: Sequence[str] | None = None,
        entities: bool = False,
    ) -> tuple[Predictions, Iterator[str]]:
        """Return the predictions, and the lines to print: one for each line of text, or the table with new columns.

        An encoder's answers and entities are a line of JSON for each row.

        Args:
            file: Text with one input on each line, a table with a column for each template field, or a CoNLL file.
            raw: Pass each line, or a table's column `input`, to the model as it is, without the template.
            max_tokens: The maximum length of an output. By default, the target length that was used in training.
            beams: The beam search width; 1 is greedy.
            probabilities: Also give the probability of each label.
            labels: The labels to compare, in place of the model's. This implies `probabilities`.
            entities: Have a tagger read running text, and give entities with their offsets in place of tags.
        """
        chooser = self._chooser
        prompt = chooser.prompt(raw, max_tokens, entities)
        fields = Template(prompt.input).fields
        probabilities = probabilities or bool(labels)
        labels = chooser.labels(labels, prompt) if probabilities or chooser.compares_labels(prompt) else []
        tags = chooser.classifier.labels if chooser.classifier else chooser.trained_labels
        may_be_conll = prompt.output.per_word and (file.suffix == ".tsv" or not is_table(file))
        is_conll = may_be_conll and conll.looks_like_conll(file, tags)
        if not (is_conll or is_table(file)) and len(fields) == 1 and not _has_header(file, fields[0]):
            predictions = self._predict_rows(_parse_inputs(file.lines(), prompt), prompt, labels, beams)
            return predictions, predictions.as_lines(probabilities)

        try:
            words = fields if prompt.output.per_word else ()
            texts = fields if prompt.has_spans else ()
            columns = ColumnSpec(fields, words=words, texts=texts, has_offsets=prompt.has_spans)
            table = read_table(file, columns, TableFormat(conll=is_conll if may_be_conll else None))
            rows = list(table.rows)
        except InputError as error:
            if raw or not self._source.provenance.tasks:
                names = " and ".join(f"`{field}`" for field in fields)
                advice = (
                    f"With no template, a table's inputs are taken from its column{'s' * (len(fields) > 1)} {names}."
                )
            elif is_table(file) or chooser.gives_spans(prompt):
                advice = f"The model's template is {prompt.input!r}."
            else:
                raise _missing_fields_error(fields, "give a table with those columns", "--raw") from None
            raise InputError(f"{error} {advice}") from None
        if chooser.gives_spans(prompt):
            originals = [{field: original_text(row, field) for field in fields} for row in rows]
            predictions = self._predict_rows(originals, prompt, labels, beams)
            return predictions, predictions.as_lines(probabilities)
        new_columns = ["prediction", *(f"probability:{label}" for label in labels)]
        for name in new_columns:
            if any(name in row.cells for row in rows):
                raise InputError(f"{file.path} has a column {name!r} already. Rename it, so that both are kept.")
        predictions = self._predict_rows([row.fields for row in rows], prompt, labels, beams, table.is_conll)
        return predictions, append_columns(table, rows, new_columns, predictions.as_cells(labels))

    @cached_property
    def _runner(self) -> Runner:
        return self._source.runner(Hardware.choose(HardwareSettings()))

    def _predict_rows(
        self, rows: Sequence[Fields], prompt: Prompt, labels: list[str], beams: int, is_conll: bool = False
    ) -> Predictions:
        """Run the model on the rows that are not empty, and give the others an empty prediction."""
        check_beams(beams)
        originals = rows
        if prompt.has_spans:  # Their cells have not been cleaned yet.
            rows = [{field: clean_cell(cell) for field, cell in row.items()} for row in rows]
        if prompt.output.per_word and not is_conll:  # A CoNLL file says itself what its words are.
            warn_of_unsplit_words(text for row in rows for text in row.values())
        template = Template(prompt.input)
        indices = [index for index, row in enumerate(rows) if any(row.values())]
        texts = [template.render(rows[index]) for index in indices]
        if isinstance(self._runner, EncoderRunner):
            predictions = self._run_encoder(self._runner, texts, prompt, labels)
        else:
            predictions = self._run_generator(self._runner, texts, prompt, labels, beams)
        by_index = dict(zip(indices, predictions, strict=True))
        predictions = [by_index.get(index, Prediction("")) for index in range(len(rows))]
        if isinstance(prompt.output, SpanOutputType) and self._chooser.gives_spans(prompt):
            cells = (CellOffsets(row[template.last_field]) for row in originals)
            predictions = [apply_threshold(prediction, prompt.no_answer_threshold or 0) for prediction in predictions]
            return Predictions(list(map(prompt.output.as_json, predictions, cells)), [])
        has_probabilities = any(prediction.probabilities is not None for prediction in predictions)
        probabilities = [prediction.probabilities or {} for prediction in predictions] if has_probabilities else []
        return Predictions([prediction.output for prediction in predictions], probabilities)

    def _run_generator(
        self, generator: Seq2SeqRunner, texts: list[Text], prompt: Prompt, labels: list[str], beams: int
    ) -> list[Prediction]:
        encoded, _, truncated = encode_seq2seq_inputs(texts, prompt, generator.tokenizer)
        inputs = [encoded[index] for index in range(len(encoded))]
        with self._progress.bar("predict", len(texts)) as bar:
            predictions, at_limit = predict_text(generator, inputs, prompt, labels, beams, bar)
        with_unknown = encoded.rows_with([generator.tokenizer.unknown_id])
        _warn_if_any(len(truncated), len(texts), f"inputs were truncated to {prompt.input_length} tokens")
        _warn_if_any(len(with_unknown), len(texts), "inputs have characters that the vocabulary lacks")
        _warn_if_any(at_limit, len(texts), f"outputs reached the limit of {prompt.target_length} tokens (--max-tokens)")
        return predictions

    def _run_encoder(
        self, runner: EncoderRunner, texts: list[Text], prompt: Prompt, labels: list[str]
    ) -> list[Prediction]:
        is_raw = prompt.predicts and prompt.input == "{input}"
        if is_raw and not (
            prompt.output.per_word or prompt.has_spans
        ):  # With no template, a tab separates the texts of a pair.
            texts = [text._replace(second_start=text.string.find("\t") + 1) for text in texts]
        with self._progress.bar("predict", len(texts)) as bar:
            if prompt.predicts:
                predictions, truncated = runner.classify(texts, prompt, labels or self._chooser.trained_labels, bar)
            else:
                predictions, truncated = runner.fill_masks([text.string for text in texts], prompt, bar)
        advice = ". With --long-inputs windows, all of each is read" if prompt.predicts else ""
        _warn_if_any(truncated, len(texts), f"inputs were truncated to {prompt.input_length} tokens{advice}")
        return predictions


def _warn_if_any(count: int, total: int, problem: str) -> None:
    if count:
        log.warning("%s of %s %s.", f"{count:,}", f"{total:,}", problem)


def _has_header(file: TextFile, field: str) -> bool:
    """Return whether a file without a suffix, such as standard input, starts like a table with the column `field`."""
    first_line = next(file.lines(), "")
    cells = re.split("[,;\t]", first_line.replace('"', ""))
    is_json = first_line.startswith('{"') and f'"{field}"' in first_line
    return not file.suffix and (is_json or (len(cells) > 1 and bool(find_columns(field, cells))))


def _parse_inputs(inputs: Input | Iterable[Input], prompt: Prompt) -> list[Fields]:
    """For a model of spans, leave the texts as they are, since its offsets point into them."""
    fields = Template(prompt.input).fields
    items = [inputs] if isinstance(inputs, str | Mapping) else inputs
    raw_flag = None if prompt.has_spans else "raw=True"
    rows = [_parse_input(item, fields, number, raw_flag) for number, item in enumerate(items, 1)]
    return rows if prompt.has_spans else [{field: clean_cell(cell) for field, cell in row.items()} for row in rows]


def _parse_input(item: Input, fields: list[str], number: int, raw_flag: str | None) -> Fields:
    if isinstance(item, str):
        if len(fields) > 1:
            raise _missing_fields_error(fields, "give a dictionary with those keys for each input", raw_flag)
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


def _missing_fields_error(fields: list[str], advice: str, raw_flag: str | None) -> InputError:
    names = ", ".join(fields)
    alternative = f", or pass full inputs with {raw_flag}" if raw_flag else ""
    return InputError(f"The model's template has the fields {names}: {advice}{alternative}.")
