"""`predicts: number`: regression."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spanloom.errors import quote
from spanloom.metrics.regression import parse_number
from spanloom.tasks.examples import Ids
from spanloom.tasks.outputs.base import Logits, OutputType, Prediction


class Number(OutputType):
    default_metrics = ("pearson_corrcoef", "rmse")
    single_answer = False
    is_numeric = True
    fixed_outputs = ("number",)

    def encode(self, target: str, label_ids: dict[str, int]) -> list[int]:
        """The cache holds integers, so this returns the bits of a float32."""
        number = parse_number(target)
        if number is None or abs(number) > 1e30:
            raise ValueError(f"the task predicts a number, such as 3.8, and this is {quote(target)}.")
        return [int(np.float32(number).view(np.int32))]

    def targets(self, encoded: Ids, classes: Ids, label_mask: NDArray[np.float32]) -> NDArray[np.float32]:
        return as_numbers(encoded)[None]

    def decode(self, logits: Logits, labels: Sequence[str]) -> Prediction:
        return Prediction(f"{logits.item():.7g}")

    def error(self, references: Sequence[str], prediction: str) -> float:
        try:
            return abs(float(prediction) - float(references[0]))
        except ValueError:
            return math.inf


def as_numbers(encoded: Ids | NDArray[np.int32]) -> NDArray[np.float32]:
    """Return the numbers whose bits `Number.encode` gave."""
    return encoded.astype(np.int32).view(np.float32)
