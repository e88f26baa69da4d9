"""The object that `spanloom.load` returns, which predicts for strings, dictionaries, frames and files."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from spanloom.evaluation.generation_options import GenerationKeywords, GenerationOptions
from spanloom.inference.file_input import FileInput, FileName, open_input
from spanloom.inference.file_job import FileJob, Predictions
from spanloom.inference.output_file import WrittenFile, output_path, write_output
from spanloom.inference.rows import Input, RowPredictor, RowRequest, parse_inputs
from spanloom.inference.tally import Tally
from spanloom.inference.word_checks import warn_of_unsplit_words
from spanloom.progress import SILENT, Progress
from spanloom.readers.files import TextFile
from spanloom.readers.frames import Frame, as_frame
from spanloom.sources.model_source import ModelSource


class FileKeywords(GenerationKeywords, total=False):
    """The options of the methods for files. `Predictor.predict_file` describes them."""

    raw: bool
    max_tokens: int | None
    beams: int | None
    probabilities: bool
    labels: Sequence[str] | None
    calibrated: bool
    entities: bool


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

    def predict(
        self,
        inputs: Input | Iterable[Input],
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        entities: bool = False,
        beams: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        min_tokens: int | None = None,
        no_repeat_ngram: int | None = None,
        repetition_penalty: float | None = None,
        length_penalty: float | None = None,
        n_best: int | None = None,
    ) -> Any:
        """Return the output for one input, or a list of outputs for several. An empty input gives an empty output.

        An output is a string, except that an encoder's answer is a dictionary, and entities are a list of those.
        A pandas or Polars frame comes back with the new column `prediction`.
        The options from `beams` on are by default those of the model's generation_config.json.

        Args:
            inputs: Each is a dictionary of the input template's fields, or a string if it has only one field.
            raw: Pass each string to the model as it is, without the template.
            max_tokens: The maximum length of an output. By default, the target length that was used in training.
            entities: Have a tagger read running text, and return entities with their offsets in place of tags.
            beams: The beam search width; 1 is greedy.
            temperature: Sample, with the logits divided by this. 0 turns sampling off.
            top_p: Sample among the likeliest tokens that together have this probability.
            top_k: Sample among this many of the likeliest tokens: by default 50, and with 0 all.
            seed: A sample depends only on this and on its input. By default 0.
            min_tokens: The minimum length of an output.
            no_repeat_ngram: No sequence of this many tokens occurs twice in an output.
            repetition_penalty: Above 1, tokens that an output has already become less likely.
            length_penalty: Beam search divides an output's log-probability by its length to this power.
            n_best: Make each output a list of this many strings: the best beams, or independent samples.
        """
        generation = GenerationOptions(
            beams=beams,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            min_tokens=min_tokens,
            no_repeat_ngram=no_repeat_ngram,
            repetition_penalty=repetition_penalty,
            length_penalty=length_penalty,
            n_best=n_best,
        )
        request = self._rows.request(raw=raw, max_tokens=max_tokens, entities=entities, generation=generation)
        if frame := as_frame(inputs):
            frame.check_can_add("prediction")
            return frame.with_column("prediction", self._predict(frame, request).outputs)
        outputs = self._predict(inputs, request).outputs
        return outputs[0] if isinstance(inputs, str | Mapping) else outputs

    def probabilities(
        self,
        inputs: Input | Iterable[Input],
        *,
        labels: Sequence[str] | None = None,
        raw: bool = False,
        calibrated: bool = False,
    ) -> Any:
        """Return the probability of each label: a dictionary for one input, or a list of them for several.

        A pandas or Polars frame gives a frame with a column for each label.

        Args:
            inputs: Each is a dictionary of the input template's fields, or a string if it has only one field.
            labels: The labels to compare. By default, those that the model was trained on.
            raw: Pass each string to the model as it is, without the template.
            calibrated: Apply the temperature that the model's run fitted, so that a probability matches the accuracy.
        """
        request = self._rows.request(raw=raw, probabilities=True, labels=labels, calibrated=calibrated)
        frame = as_frame(inputs)
        outputs, probabilities = self._predict(frame or inputs, request)
        probabilities = probabilities or [{} for _ in outputs]
        if frame:
            names = request.labels or dict.fromkeys(name for row in probabilities for name in row)
            return frame.like({name: [row.get(name) for row in probabilities] for name in names})
        return probabilities[0] if isinstance(inputs, str | Mapping) else probabilities

    def predict_file(
        self, file: TextFile | FileName, *, encoding: str | None = None, **options: Unpack[FileKeywords]
    ) -> tuple[Predictions, Iterator[str]]:
        """Return the predictions, and the lines to print: one for each line of text, or the table with new columns.

        An encoder's answers and entities are a line of JSON for each row. All is held in memory; see `stream`.

        Args:
            file: Text with one input on each line, a table with a column for each template field, or a CoNLL file.
            encoding: The file's encoding. By default it is detected.
            options: Those of `predict`; `probabilities`, to also give the probability of each label; and `labels`
                and `calibrated`, as for `probabilities`. With `raw`, a table's inputs are its column `input`.
        """
        with open_input(file, encoding) as opened:
            chunks = list(self._job(opened, **options).printed())
        predictions = Predictions.of([result for results, _ in chunks for result in results])
        return predictions, (line for _, lines in chunks for line in lines)

    def stream(
        self, file: TextFile | FileName, *, encoding: str | None = None, **options: Unpack[FileKeywords]
    ) -> Generator[tuple[Predictions, list[str]], None, None]:
        """Yield what `predict_file` returns, for one chunk of rows after another. Memory does not grow with the file.

        Args:
            file: As for `predict_file`. The lines of a named pipe are answered as they come.
            encoding: The file's encoding. By default it is detected.
            options: Those of `predict_file`.
        """
        with open_input(file, encoding) as opened:
            for results, lines in self._job(opened, **options).printed():
                yield Predictions.of(results), lines

    def predict_to_file(
        self,
        file: TextFile | FileName,
        out: FileName,
        *,
        overwrite: bool = False,
        encoding: str | None = None,
        **options: Unpack[FileKeywords],
    ) -> WrittenFile:
        """Write a file's rows with their predictions, and return the path and the number of rows.

        Memory does not grow with the file. If the call is interrupted, repeating it goes on where it stopped.

        Args:
            file: As for `predict_file`.
            out: The file to write: .csv, .tsv, .jsonl, .parquet or .xlsx. It appears only when it is complete.
            overwrite: Replace an existing `out`, and discard the unfinished work of a different job for it.
            encoding: The input's encoding. By default it is detected.
            options: Those of `predict_file`.
        """
        path = output_path(out)
        with open_input(file, encoding, whole=True) as opened:
            return write_output(self._job(opened, **options), path, overwrite)

    def _job(
        self,
        file: TextFile,
        raw: bool = False,
        max_tokens: int | None = None,
        probabilities: bool = False,
        labels: Sequence[str] | None = None,
        calibrated: bool = False,
        entities: bool = False,
        **generation: Any,
    ) -> FileJob:
        request = self._rows.request(
            raw=raw,
            max_tokens=max_tokens,
            entities=entities,
            probabilities=probabilities,
            labels=labels,
            calibrated=calibrated,
            generation=GenerationOptions(**generation),
        )
        probabilities = probabilities or calibrated or bool(labels)
        return FileJob(self._rows, FileInput(file, self._rows, request, raw), request, probabilities)

    def _predict(self, inputs: Frame | Input | Iterable[Input], request: RowRequest) -> Predictions:
        prompt = request.prompt
        rows = parse_inputs(inputs.records(request.template.fields) if isinstance(inputs, Frame) else inputs, prompt)
        if prompt.output.per_word:
            warn_of_unsplit_words(text for row in rows for text in row.values())
        results = self._rows.predict(rows, request)
        tally = Tally(prompt, self._rows.chooser.generates)
        tally.add(results)
        tally.warn()
        return Predictions.of(results)
