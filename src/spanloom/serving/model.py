"""The model behind a server: its limits, the rows and settings that a request comes down to, and running them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from spanloom.errors import InputError
from spanloom.evaluation.generation import Seq2SeqRunner
from spanloom.evaluation.generation_options import GenerationOptions
from spanloom.inference.rows import Fields, RowPredictor, RowRequest, RowResult, parse_inputs
from spanloom.models.architectures import architecture_of
from spanloom.serving.interruption import InterruptibleDecoder
from spanloom.serving.limits import MAX_OUTPUT_TOKENS, ServerLimits
from spanloom.serving.outputs import with_output
from spanloom.settings import MAX_TOKENS
from spanloom.sources.model_source import ModelSource
from spanloom.tasks.long_inputs import LongInputs, Windows
from spanloom.tasks.outputs.base import OutputType
from spanloom.tasks.outputs.table import OUTPUT_TYPES
from spanloom.tokenization.tokenizer import Tokenizer

SENT_CONTEXT = "context as sent"  # a key of a row that no template reads
_CACHED_REQUESTS = 64


class Call(NamedTuple):
    """A parsed request."""

    rows: list[Fields]
    settings: RowRequest
    reply: Callable[[Sequence[RowResult]], object]  # turns the rows' results into the body of the response


class ServedModel:
    """`serve` documents the arguments. Call `warm_up` before serving."""

    def __init__(
        self,
        name: str,
        source: ModelSource,
        limits: ServerLimits,
        *,
        task: str | None = None,
        raw: bool = False,
        long_inputs: str | None = None,
        precision: str | None = None,
        calibrated: bool = True,
        pipeline: str | None = None,
    ) -> None:
        self.pipeline = pipeline
        self.name = name
        self.limits = limits
        self.predictor = RowPredictor(source, task, long_inputs=long_inputs, precision=precision)
        self.generates = architecture_of(source.config).generates
        self._raw = raw
        self.temperature = self.predictor.chooser.temperature if calibrated else None
        self.plain_request = self.predictor.request(raw=raw)  # that of `predict` without options
        self._is_tagger = not self.generates and self.plain_request.prompt.head == OUTPUT_TYPES["entities"].head

        own_length = self.plain_request.prompt.target_length or 1
        self.max_output_tokens = limits.max_output_tokens or max(MAX_OUTPUT_TOKENS, own_length)
        if self.max_output_tokens > MAX_TOKENS:
            raise InputError(f"--max-output-tokens can be at most {MAX_TOKENS:,}.")
        self.default_output_tokens = min(own_length, self.max_output_tokens)

        self.request = lru_cache(_CACHED_REQUESTS)(self._request)
        self.prompt = self.request().prompt
        self.fields = self.request().template.fields
        self._writes_answers = self.generates and {*self.fields} == {"question", "context"}
        # This is the field that offsets point into.
        self.text_field = "context" if self._writes_answers else self.request().template.last_field
        self.token_ids = {} if self.generates or self.prompt.predicts else _token_ids(source.tokenizer)  # for masks
        self._decoder: InterruptibleDecoder | None = None

    def _request(
        self,
        *,
        probabilities: bool = False,
        max_tokens: int | None = None,
        generation: GenerationOptions | None = None,
        input_length: int | None = None,
        overlap: int | None = None,
        no_answer_threshold: float | None = None,
        output: OutputType | None = None,
    ) -> RowRequest:
        """Return what to compute. Every route gets its settings here; an unset one is as in `predict`."""
        if (max_tokens or 0) > self.max_output_tokens:
            raise InputError(f"max_new_tokens can be at most {self.max_output_tokens:,} on this server.")
        request = self.predictor.request(
            raw=self._raw,
            max_tokens=(max_tokens or self.default_output_tokens) if self.generates else None,
            entities=self._is_tagger,
            probabilities=probabilities,
            calibrated=self.temperature is not None and bool(probabilities or self.plain_request.labels),
            generation=generation,
        )
        changes: dict[str, Any] = {}
        if input_length is not None:
            changes["input_length"] = min(input_length, request.prompt.input_length)
        if overlap is not None:
            changes["long_inputs"] = LongInputs(method="windows", windows=Windows(overlap=overlap))
        if no_answer_threshold is not None:
            changes["no_answer_threshold"] = no_answer_threshold
        prompt = request.prompt.model_copy(update=changes)
        return replace(request, prompt=with_output(prompt, output) if output else prompt)

    def rows(self, inputs: Sequence[object]) -> list[Fields]:
        """Return a row for each input: a text, an object with the template's fields, or a list of their values."""
        if len(inputs) > self.limits.max_inputs:
            raise InputError(f"A request can have {self.limits.max_inputs:,} inputs, and this has {len(inputs):,}.")
        sent = [self._cells(item, number) for number, item in enumerate(inputs, 1)]
        rows = parse_inputs(sent, self.prompt)
        if not any(cell.strip() for row in rows for cell in row.values()):
            raise InputError("`inputs` has no text.")
        if self._writes_answers:  # The rows are cleaned, but an answer's offsets point into the text that was sent.
            pairs = zip(rows, sent, strict=True)
            return [{**row, SENT_CONTEXT: str(cells["context"]) if row["context"] else ""} for row, cells in pairs]
        return rows

    def _cells(self, item: object, number: int) -> dict[str, Any]:
        if isinstance(item, dict) and item.keys() >= {*self.fields}:
            cells = {field: item[field] for field in self.fields}
            for field, cell in cells.items():
                if any(isinstance(value, list | dict) for value in (cell if isinstance(cell, list) else [cell])):
                    raise InputError(f"Input {number}: {field} must be a text, a number or a list of words.")
            # As in a file of JSON, and not as Python spells them.
            return {field: json.dumps(cell) if isinstance(cell, bool) else cell for field, cell in cells.items()}
        texts = self._texts(item)
        if texts and all(isinstance(text, str) for text in texts):
            if len(texts) == len(self.fields):
                return dict(zip(self.fields, texts, strict=True))
            if len(texts) == 2 and self.pairs_at_tab:
                return {self.text_field: texts[0].replace("\t", " ") + "\t" + texts[1]}
        example = json.dumps(dict.fromkeys(self.fields, "…"), ensure_ascii=False)
        raise InputError(f"Input {number} must be {'a text, or ' * (len(self.fields) == 1)}an object like {example}.")

    def _texts(self, item: object) -> list[Any]:
        """Return an input's texts in the template's order. The Inference API has names of its own for a pair."""
        if not isinstance(item, dict):
            return item if isinstance(item, list) else [item]
        if item.keys() == {"question", "context"} and self.prompt.output.may_abstain:
            return [item["context" if field == self.text_field else "question"] for field in self.fields[:2]]
        return [item[key] for key in ("text", "text_pair") if key in item and item.keys() <= {"text", "text_pair"}]

    @property
    def pairs_at_tab(self) -> bool:
        """Whether the model is a classifier without a template, which reads a tab as the start of a second text."""
        is_classifier = not self.generates and self.prompt.predicts is not None and not self.prompt.has_spans
        return is_classifier and self.prompt.input == "{input}"

    @property
    def precision(self) -> str:
        return self.predictor.runner.hardware.inference_precision

    def warm_up(self) -> None:
        """Load the weights and answer once, so that a model that can't fails now, and the first client waits less."""
        runner = self.predictor.runner
        if isinstance(runner, Seq2SeqRunner):
            self._decoder = vars(runner)["decoder"] = InterruptibleDecoder(runner.decoder)  # a cached property
        self.predict(self.rows([dict.fromkeys(self.fields, "[MASK]")]), self.request(), lambda: None)

    def predict(self, rows: list[Fields], request: RowRequest, check_wanted: Callable[[], None]) -> list[RowResult]:
        """`check_wanted` is called after each micro-batch and before each step of decoding, and may raise."""
        if self._decoder:
            self._decoder.before_step = check_wanted
        return self.predictor.predict(rows, request, lambda _: check_wanted())


def _token_ids(tokenizer: Tokenizer) -> dict[str, int]:
    """Return the id of each token's text. Of two that differ only by a space, it is the one that begins a word."""
    ids = sorted(range(tokenizer.size), key=tokenizer.begins_word.__getitem__)
    return dict(zip(tokenizer.decode([[id_] for id_ in ids]), ids, strict=True))
