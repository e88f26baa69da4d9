"""text-classification: a score for each label, or a number."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from scipy.special import expit

from spanloom.errors import InputError
from spanloom.inference.rows import Fields, RowRequest, RowResult
from spanloom.serving.model import ServedModel
from spanloom.serving.pipelines.base import Pipeline, Positive
from spanloom.tasks.outputs.base import Logits, softmax

_FUNCTIONS: dict[str, Callable[[Logits], Logits]] = {"softmax": softmax, "sigmoid": expit, "none": np.asarray}


class TextClassification(Pipeline):
    top_k: Positive | None = None
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None

    def request(self, model: ServedModel, rows: list[Fields]) -> RowRequest:
        if not model.generates:
            return model.request()
        if self.function_to_apply not in (None, "softmax"):
            raise InputError("An encoder-decoder has no logit for a label, so its scores can only be probabilities.")
        return model.request(probabilities=True)

    def reply(self, model: ServedModel, row: Fields, result: RowResult) -> Any:
        if result.is_empty:
            return []
        scores = result.probabilities or {model.prompt.output.fixed_outputs[0]: float(result.output)}
        if self.function_to_apply and result.logits is not None:
            logits = result.logits if self.function_to_apply == "none" else result.logits / (model.temperature or 1)
            scores = dict(zip(scores, _FUNCTIONS[self.function_to_apply](logits).tolist(), strict=True))
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)[: self.top_k]
        if model.prompt.label_thresholds is None:
            return [{"label": label, "score": scores[label]} for label in ranked]
        predicted = model.prompt.output.labels_in(result.output)
        return [{"label": label, "score": scores[label], "predicted": label in predicted} for label in ranked]

    def combine(self, replies: list[Any], is_batch: bool) -> Any:
        return replies  # `InferenceClient` takes the first item even for one text.
