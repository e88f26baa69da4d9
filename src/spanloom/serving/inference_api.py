"""`POST /`, in the formats of Hugging Face's Inference API. A request does not name its task, so the model decides."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from spanloom.errors import InputError, quote
from spanloom.inference.rows import RowResult
from spanloom.serving.limits import RequestError
from spanloom.serving.model import Call, ServedModel
from spanloom.serving.pipelines.answers import QuestionAnswering, WrittenAnswer
from spanloom.serving.pipelines.base import Pipeline
from spanloom.serving.pipelines.classification import TextClassification
from spanloom.serving.pipelines.generation import Summarization, TextGeneration, Translation
from spanloom.serving.pipelines.masks import FillMask
from spanloom.serving.pipelines.tagging import TokenClassification
from spanloom.settings import first_validation_error

CLASSIFICATION = "text-classification"
_KEYS = {"inputs", "parameters", "options", "stream"}  # `options` is about the hub's cache, and has no effect.
_WRITING: dict[str, type[Pipeline]] = {
    "text-generation": TextGeneration,
    "summarization": Summarization,
    "translation": Translation,
}


def pipelines(model: ServedModel) -> dict[str, type[Pipeline]]:
    """Return the pipelines that the model can answer. The first is that of `POST /`."""
    output = model.prompt.output
    if not model.generates:
        if output.may_abstain:
            return {"question-answering": QuestionAnswering}
        if model.prompt.has_spans:
            return {"token-classification": TokenClassification}
        return {CLASSIFICATION: TextClassification} if model.prompt.predicts else {"fill-mask": FillMask}

    has_labels = model.prompt.predicts in (None, "label") and len(model.predictor.chooser.trained_labels) > 1
    if model.plain_request.labels or (has_labels and model.prompt.predicts and not model.prompt.explains):
        return {CLASSIFICATION: TextClassification} | _WRITING
    found = dict(_WRITING)
    if output.may_abstain or {*model.fields} == {"question", "context"}:
        found = {"question-answering": WrittenAnswer} | found
    if has_labels:
        found[CLASSIFICATION] = TextClassification
    return found


def parse(model: ServedModel, document: object, pipeline: str | None = None) -> Call:
    """Parse a request for `pipeline`, or with None for the model's own."""
    if not isinstance(document, dict) or "inputs" not in document:
        raise InputError('The body must be an object like {"inputs": "a text"}.')
    if unknown := document.keys() - _KEYS:
        raise InputError(f"The body has the key {quote(min(unknown))}. Options go under `parameters`.")
    if document.get("stream"):
        raise InputError("This server does not stream. Leave `stream` out, to get the whole output at once.")
    parameters = document.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise InputError("`parameters` must be an object.")
    parameters = {name: value for name, value in parameters.items() if value is not None}
    try:
        chosen = _choose(model, pipeline, parameters).model_validate(parameters)
    except ValidationError as error:
        raise InputError(f"parameters.{first_validation_error(error)}") from None

    is_batch = isinstance(document["inputs"], list)
    rows = model.rows(document["inputs"] if is_batch else [document["inputs"]])

    def reply(results: Sequence[RowResult]) -> object:
        replies = [chosen.reply(model, row, result) for row, result in zip(rows, results, strict=True)]
        return chosen.combine(replies, is_batch)

    return Call(rows, chosen.request(model, rows), reply)


def _choose(model: ServedModel, name: str | None, parameters: dict[str, Any]) -> type[Pipeline]:
    """An encoder-decoder with labels can both write and classify, and then the parameters show what is wanted."""
    available = pipelines(model)
    name = name or model.pipeline
    if name is not None:
        if name not in available:
            raise RequestError(404, "route", f"This model's pipelines are: {', '.join(available)}.")
        return available[name]
    if parameters and CLASSIFICATION in available:
        if parameters.keys() <= TextClassification.model_fields.keys():
            return TextClassification
        return available.get("text-generation", TextClassification)
    return next(iter(available.values()))
