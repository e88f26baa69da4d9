"""`POST /predict` and `GET /info`, in the formats of text-embeddings-inference (TEI)."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ValidationError

from spanloom.errors import InputError
from spanloom.inference.rows import RowResult
from spanloom.serving.batcher import BATCH_ROWS, BATCH_TOKENS
from spanloom.serving.inference_api import CLASSIFICATION, pipelines
from spanloom.serving.limits import RequestError
from spanloom.serving.model import Call, ServedModel
from spanloom.serving.pipelines.classification import TextClassification
from spanloom.settings import Settings, first_validation_error
from spanloom.version import __version__

_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


class _PredictRequest(Settings):
    inputs: Any
    truncate: bool | None = None
    truncation_direction: Literal["Right", "right"] | None = None  # The model cuts a text as it did in training.
    raw_scores: bool | None = None


def parse(model: ServedModel, document: object) -> Call:
    """A list of texts is one input, such as a pair. A batch is a list of such lists, or of objects."""
    if CLASSIFICATION not in pipelines(model):
        raise InputError("/predict is for a model that classifies whole texts. Send this one's requests to POST /.")
    if not isinstance(document, dict):
        raise InputError('The body must be an object like {"inputs": "a text"}.')
    try:
        request = _PredictRequest.model_validate(document)
    except ValidationError as error:
        raise InputError(first_validation_error(error)) from None
    if request.inputs == []:
        raise RequestError(400, "empty", "`inputs` is an empty list.")
    is_batch = isinstance(request.inputs, list) and not any(isinstance(item, str) for item in request.inputs)
    most_texts = 2 if model.pairs_at_tab else len(model.fields)
    if isinstance(request.inputs, list) and not is_batch and len(request.inputs) > most_texts:
        raise InputError(f'A list of texts is one input, and this model takes {most_texts}. A batch is [["a"], ["b"]].')
    rows = model.rows(request.inputs if is_batch else [request.inputs])
    pipeline = TextClassification(function_to_apply="none" if request.raw_scores else None)

    def reply(results: Sequence[RowResult]) -> object:
        if request.truncate is False and any(result.is_truncated for result in results):
            raise InputError(f"An input has over {model.prompt.input_length} tokens, and `truncate` is false.")
        replies = [pipeline.reply(model, row, result) for row, result in zip(rows, results, strict=True)]
        return replies if is_batch else replies[0]

    return Call(rows, pipeline.request(model, rows), reply)


def info(model: ServedModel) -> dict[str, Any]:
    """Return TEI's keys, and then those that say how to write a request for this model."""
    chooser = model.predictor.chooser
    labels = chooser.classifier.labels if chooser.classifier else chooser.trained_labels
    classes = {"id2label": dict(enumerate(labels)), "label2id": {label: index for index, label in enumerate(labels)}}
    return {
        "model_id": model.name,
        "model_sha": None,
        "model_dtype": _DTYPES.get(model.precision, model.precision),
        "served_model_name": model.name,
        "model_type": {"classifier": classes} if labels else {},
        "max_concurrent_requests": model.limits.max_queue,
        "max_input_length": model.prompt.input_length,
        "max_batch_tokens": BATCH_TOKENS,
        "max_batch_requests": BATCH_ROWS,
        "max_client_batch_size": model.limits.max_inputs,
        "auto_truncate": True,
        "tokenization_workers": 1,
        "version": __version__,
        "sha": None,
        "docker_label": None,
        "max_body_bytes": model.limits.max_body_bytes,
        "max_output_tokens": model.max_output_tokens if model.generates else None,
        "predicts": model.plain_request.prompt.predicts,
        "template": model.prompt.input,
        "fields": model.fields,
        "text_field": model.text_field,
    }
