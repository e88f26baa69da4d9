"""What the check of an export needs from the program that runs it. `batching.batch` explains the shapes."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from spanloom.tasks.examples import Ids

Floats = NDArray[np.float32]


class EncoderRuntime(Protocol):
    head: str | None  # the head whose logits it gives; None for hidden states

    def run(self, ids: Ids, mask: Ids, types: Ids) -> Floats:
        """Return [R, classes] for a head of whole texts, or else [R, L, classes]. The rows [R, L] end in padding."""


class Seq2SeqRuntime(Protocol):
    def generate(self, inputs: Sequence[Ids], limit: int, banned: list[int]) -> list[list[int]]:
        """Decode greedily. Return at most `limit` ids for each input, the end token included, and none of `banned`."""

    def log_probs(self, inputs: Sequence[Ids], targets: Sequence[Ids]) -> list[Floats]:
        """Return the log-probability of each token of each input's target. A target ends with the end token."""


def pad(sequences: Sequence[Ids]) -> tuple[Ids, Ids]:
    """Return the sequences [R, L], filled up with zeros, and the mask [R, L] of their tokens."""
    lengths = np.array([len(ids) for ids in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(mask.shape, np.int64)
    padded[mask] = np.concatenate(sequences)
    return padded, mask.astype(np.int64)
