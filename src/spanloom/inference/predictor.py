"""`predict`: a model's outputs for new text."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple, overload

from spanloom.devices.hardware import Hardware
from spanloom.devices.settings import HardwareSettings
from spanloom.errors import InputError, quote
from spanloom.evaluation.encoder_runner import EncoderRunner, Runner
from spanloom.evaluation.settings import check_beams
from spanloom.inference.prompts import Prompting
from spanloom.progress import SILENT, Progress
from spanloom.readers import conll
from spanloom.readers.files import TextFile
from spanloom.readers.rows import ColumnSpec, TableFormat, clean_cell, find_columns, join_words, missing_column_error
from spanloom.readers.tables import append_columns, is_table, read_table
from spanloom.sources.model_source import ModelSource
from spanloom.tasks.encoding import encode_inputs
from spanloom.tasks.outputs.base import most_probable
from spanloom.tasks.settings import Prompt
from spanloom.tasks.template import Template, Text

log = logging.getLogger(__name__)
COLUMN = "prediction"

Input = str | Mapping[str, Any]


class Answers(NamedTuple):
    outputs: list[str]
    probabilities: list[dict[str, float]]  # empty unless labels were compared

    def lines(self, with_probabilities: bool) -> Iterator[str]:
        for output, shares in zip_longest(self.outputs, self.probabilities if with_probabilities else ()):
            cells = [output, *(f"{label}={share:.6f}" for label, share in (shares or {}).items())]
            yield "\t".join(" ".join(cell.splitlines()) for cell in cells)

    def cells(self, labels: Sequence[str]) -> Iterator[list[str | float]]:
        for output, shares in zip_longest(self.outputs, self.probabilities):
            yield [output, *(round(shares[label], 6) if shares else "" for label in labels)]


class Predictor:
    """A loaded model. `task` chooses the template of one that was trained on several."""

    def __init__(self, source: ModelSource, task: str | None = None, progress: Progress = SILENT) -> None:
        self._source, self._asking, self._progress = source, Prompting(source, task), progress

    @overload
    def predict(self, inputs: Input, *, raw: bool = ..., max_tokens: int | None = ..., beams: int = ...) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def predict(
        self, inputs: Iterable[Input], *, raw: bool = ..., max_tokens: int | None = ..., beams: int = ...
    ) -> list[str]: ...

    def predict(
        self, inputs: Input | Iterable[Input], *, raw: bool = False, max_tokens: int | None = None, beams: int = 1
    ) -> str | list[str]:
        """An output for each input: a dictionary of the template's fields, or the text of its only one.

        With `raw`, a text goes to the model as it is. An empty input gives an empty output.
        """
        prompt = self._asking.prompt(raw, max_tokens)
        labels = self._asking.labels(None, prompt) if self._asking.compares_labels(prompt) else []
        outputs = self._answers(_rows(inputs, prompt), prompt, beams, labels).outputs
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
        """For each input, the probability of each label; by default of those that the model was trained on."""
        prompt = self._asking.prompt(raw, None)
        rows = _rows(inputs, prompt)
        shares = self._answers(rows, prompt, 1, self._asking.labels(labels, prompt)).probabilities or [{} for _ in rows]
        return shares[0] if isinstance(inputs, str | Mapping) else shares

    def predict_file(
        self,
        file: TextFile,
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        beams: int = 1,
        probabilities: bool = False,
        labels: Sequence[str] | None = None,
    ) -> tuple[Answers, Iterator[str]]:
        """The answers, and the lines to print: one for each line of text, or the table with more columns."""
        prompt = self._asking.prompt(raw, max_tokens)
        fields, asked = Template(prompt.input).fields, probabilities or bool(labels)
        labels = self._asking.labels(labels, prompt) if asked or self._asking.compares_labels(prompt) else []
        classifier = self._asking.classifier
        tags = classifier.labels if classifier else self._asking.own_labels
        may_be_conll = prompt.output.per_word and (file.suffix == ".tsv" or not is_table(file))
        is_conll = may_be_conll and conll.looks_like_conll(file, tags)
        if not (is_conll or is_table(file)) and len(fields) == 1 and not _has_header(file, fields[0]):
            answers = self._answers([{fields[0]: clean_cell(line)} for line in file.lines()], prompt, beams, labels)
            return answers, answers.lines(asked)
        try:
            wanted = ColumnSpec(fields, words=fields if prompt.output.per_word else ())
            table = read_table(file, wanted, TableFormat(conll=is_conll if may_be_conll else None))
            rows = list(table.rows)
        except InputError as error:
            if raw or not self._source.provenance.tasks:
                advice = "With no template, a table's inputs are taken from its column `input`."
            elif is_table(file):
                advice = f"The model's template is {prompt.input!r}."
            else:
                raise _needs_fields(fields, "give a table with those columns", "--raw") from None
            raise InputError(f"{error} {advice}") from None
        names = [COLUMN, *(f"probability:{label}" for label in labels)]
        for name in (name for name in names if any(name in row.cells for row in rows)):
            raise InputError(f"{file.path} has a column {name!r} already. Rename it, so that both are kept.")
        answers = self._answers([row.fields for row in rows], prompt, beams, labels)
        return answers, append_columns(table, rows, names, answers.cells(labels))

    @cached_property
    def _runner(self) -> Runner:
        return self._source.runner(Hardware.choose(HardwareSettings()))

    def _answers(self, rows: Sequence[Mapping[str, str]], prompt: Prompt, beams: int, labels: list[str]) -> Answers:
        """With `labels`, the likeliest of them. Without, what the model writes."""
        check_beams(beams)
        template, tokenizer, limit = Template(prompt.input), self._source.tokenizer, prompt.target_length or 0
        filled = [index for index, row in enumerate(rows) if any(row.values())]
        rendered, runner = [template.render(rows[index]) for index in filled], self._runner
        if isinstance(runner, EncoderRunner):
            return _spread(self._labelled(runner, rendered, prompt, labels), filled, len(rows))
        encoded, _, cut = encode_inputs(rendered, prompt, tokenizer)
        inputs, ids, shares = [encoded[index] for index in range(len(encoded))], [], []
        with self._progress.bar("predict", len(filled)) as bar:
            if labels:
                shares = runner.probabilities(inputs, labels, prompt.explains, bar)
            else:
                ids = runner.generate(inputs, limit, beams, bar)
        at_limit = sum(own[-1] != tokenizer.end_id for own in ids)
        for count, what in (
            (len(cut), f"inputs were cut to {prompt.input_length} tokens"),
            (len(encoded.rows_with([tokenizer.unknown_id])), "inputs hold characters that the vocabulary lacks"),
            (at_limit, f"outputs reached the limit of {limit} tokens (--max-tokens)"),
        ):
            if count:
                log.warning("%s of %s %s.", f"{count:,}", f"{len(filled):,}", what)
        outputs = list(map(most_probable, shares)) if labels else tokenizer.decode(ids)
        return _spread(Answers(outputs, shares), filled, len(rows))

    def _labelled(self, labeller: EncoderRunner, texts: list[Text], prompt: Prompt, labels: list[str]) -> Answers:
        with self._progress.bar("predict", len(texts)) as bar:
            if prompt.output.per_word:
                _warn_of_punctuation(texts)
            elif prompt.predicts and prompt.input == "{input}":  # With no template, a tab parts a pair.
                texts = [own._replace(second_start=own.string.find("\t") + 1) for own in texts]
            if prompt.predicts:
                predictions, cut = labeller.classify(texts, prompt, labels or self._asking.own_labels, bar)
            else:
                predictions, cut = labeller.fill_masks([text.string for text in texts], prompt, bar)
        if cut:
            log.warning("%s of %s inputs were cut to %d tokens.", f"{cut:,}", f"{len(texts):,}", prompt.input_length)
        shares = [probabilities for _, probabilities in predictions if probabilities is not None]
        return Answers([prediction.output for prediction in predictions], shares)


def _warn_of_punctuation(texts: list[Text]) -> None:
    if words := [word for text in texts for word in re.findall(r"(?<!\S)[(\[\"“«]+\w\S*", text.string)]:
        log.warning(
            "A word's tag is that of its first piece. Put spaces around punctuation, as in %s.", quote(words[0])
        )


def _spread(answers: Answers, filled: list[int], count: int) -> Answers:
    """The answers to the `filled` rows, among empty ones for the others."""
    outputs, shares = (
        dict(zip(filled, answers.outputs, strict=True)),
        dict(zip(filled, answers.probabilities, strict=False)),
    )
    return Answers([outputs.get(at, "") for at in range(count)], [shares.get(at, {}) for at in range(count) if shares])


def _has_header(file: TextFile, field: str) -> bool:
    """A table on standard input has no suffix to tell it by."""
    first = next(file.lines(), "")
    cells = re.split("[,;\t]", first.replace('"', ""))
    return not file.suffix and (
        (first.startswith('{"') and f'"{field}"' in first) or (len(cells) > 1 and bool(find_columns(field, cells)))
    )


def _rows(inputs: Input | Iterable[Input], prompt: Prompt) -> list[dict[str, str]]:
    fields, items = Template(prompt.input).fields, [inputs] if isinstance(inputs, str | Mapping) else inputs
    return [_fields(item, fields, number) for number, item in enumerate(items, 1)]


def _fields(item: Input, fields: list[str], number: int) -> dict[str, str]:
    if isinstance(item, str):
        if len(fields) > 1:
            raise _needs_fields(fields, "give a dictionary with those keys for each input", "raw=True")
        return {fields[0]: clean_cell(item)}
    if not isinstance(item, Mapping):
        raise InputError(f"Input {number} is {type(item).__name__}, and must be a text or a dictionary.")
    columns, values, row = [str(key) for key in item], list(item.values()), {}
    for field in fields:
        if not (found := find_columns(field, columns)):
            raise missing_column_error(f"Input {number}", field, columns)
        value = values[found[0]]
        value = join_words(map(str, value)) if isinstance(value, list | tuple) else value
        row[field] = "" if value is None else clean_cell(str(value))
    return row


def _needs_fields(fields: list[str], advice: str, raw: str) -> InputError:
    return InputError(
        f"The model's template has the fields {', '.join(fields)}: {advice}, or pass whole inputs with {raw}."
    )
