"""The object that `spanloom.load` returns, which predicts for strings, dictionaries and files."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, overload

from spanloom.errors import InputError
from spanloom.evaluation.generation_options import GenerationOptions
from spanloom.inference.rows import Fields, Input, RowPredictor, RowRequest, missing_fields_error, parse_inputs
from spanloom.inference.tally import Tally
from spanloom.inference.word_checks import warn_of_unsplit_words
from spanloom.progress import SILENT, Progress
from spanloom.readers import conll
from spanloom.readers.files import TextFile
from spanloom.readers.objects import original_text
from spanloom.readers.rows import ColumnSpec, TableFormat, find_columns
from spanloom.readers.tables import append_columns, is_table, read_table
from spanloom.sources.model_source import ModelSource
from spanloom.storage.files import json_line
from spanloom.tasks.settings import Prompt
from spanloom.tasks.template import Template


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
        self,
        source: ModelSource,
        task: str | None = None,
        progress: Progress = SILENT,
        long_inputs: str | None = None,
        precision: str | None = None,
    ) -> None:
        self._source = source
        self._rows = RowPredictor(source, task, progress, long_inputs, precision)
        self._chooser = self._rows.chooser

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
        outputs = self._predict_rows(parse_inputs(inputs, prompt), prompt, labels, beams).outputs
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
        rows = parse_inputs(inputs, prompt)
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
            predictions = self._predict_rows(parse_inputs(file.lines(), prompt), prompt, labels, beams)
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
                raise missing_fields_error(fields, "give a table with those columns", "--raw") from None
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

    def _predict_rows(
        self, rows: Sequence[Fields], prompt: Prompt, labels: list[str], beams: int, is_conll: bool = False
    ) -> Predictions:
        if prompt.output.per_word and not is_conll:  # A CoNLL file says itself what its words are.
            warn_of_unsplit_words(text for row in rows for text in row.values())
        results = self._rows.predict(rows, RowRequest(prompt, tuple(labels), GenerationOptions(beams)))
        tally = Tally(prompt, self._chooser.generates)
        tally.add(results)
        tally.warn()
        has_probabilities = any(result.probabilities is not None for result in results)
        probabilities = [result.probabilities or {} for result in results] if has_probabilities else []
        return Predictions([result.output for result in results], probabilities)


def _has_header(file: TextFile, field: str) -> bool:
    """Return whether a file without a suffix, such as standard input, starts like a table with the column `field`."""
    first_line = next(file.lines(), "")
    cells = re.split("[,;\t]", first_line.replace('"', ""))
    is_json = first_line.startswith('{"') and f'"{field}"' in first_line
    return not file.suffix and (is_json or (len(cells) > 1 and bool(find_columns(field, cells))))
