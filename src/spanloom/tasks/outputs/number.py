"""`predicts: number`: regression."""

import math
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spanloom.errors import quote
from spanloom.metrics.regression import parse_number
from spanloom.tasks.answer import Answer
from spanloom.tasks.encodings import Encoding
from spanloom.tasks.examples import HeadTargets, Ids
from spanloom.tasks.outputs.base import Decoding, Logits, OutputType, Prediction, Targets


class Number(OutputType):
    default_metrics = ("pearson_corrcoef", "rmse")
    single_answer = False
    is_numeric = True
    fixed_outputs = ("number",)

    def targets(self, answer: Answer, encoding: Encoding, label_ids: dict[str, int]) -> Targets:
        """The cache holds integers, so this returns the bits of a float32."""
        number = parse_number(answer.references[0])
        if number is None or abs(number) > 1e30:
            raise ValueError(f"the task predicts a number, such as 3.8, and this is {quote(answer.references[0])}.")
        return Targets([int.from_bytes(struct.pack("<f", number), "little", signed=True)])

    def head_targets(self, positions: Ids, cached: Ids, classes: Ids, label_mask: NDArray[np.float32]) -> HeadTargets:
        return HeadTargets(positions, as_numbers(cached)[None])

    def decode(self, logits: Logits, encoding: Encoding, decoding: Decoding) -> Prediction:
        return Prediction(f"{decoding.whole_text(logits).item():.7g}")

    def error(self, references: Sequence[str], prediction: str) -> float:
        try:
            return abs(float(prediction) - float(references[0]))
        except ValueError:
            return math.inf


def as_numbers(encoded: Ids | NDArray[np.int32]) -> NDArray[np.float32]:
    """Return the numbers whose bits `Number.targets` gave."""
    return encoded.astype(np.int32).view(np.float32)
