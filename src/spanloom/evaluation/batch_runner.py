"""The base of the classes that run a model over many inputs, in batches that may be spread over several ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from spanloom.batching.batch import Batch
from spanloom.batching.packed import fixed_batch
from spanloom.batching.ragged import ragged_batch
from spanloom.devices.hardware import Hardware
from spanloom.models.model import Model
from spanloom.tasks.examples import Example
from spanloom.tokenization.tokenizer import Tokenizer

B = TypeVar("B")
R = TypeVar("R")
Dispatch = Callable[[Callable[[Any, Any], Any], Iterable[Any]], Iterator[Any]]  # `map_batches` across ranks
OnProgress = Callable[[int], None]  # is told how many inputs are done


@dataclass(frozen=True)
class BatchRunner:
    """It may cache a copy of the model's weights, so make a new one whenever they change."""

    model: Model
    tokenizer: Tokenizer
    hardware: Hardware
    dispatch: Dispatch | None = None

    def map_batches(self, work: Callable[[Self, B], R], batches: Iterable[B]) -> Iterator[R]:
        """Yield each batch's result in order. `work` may be sent to another process, and must return host values."""
        return self.dispatch(work, batches) if self.dispatch else (work(self, batch) for batch in batches)

    @torch.no_grad()
    def features(self, examples: Sequence[Example]) -> tuple[Batch, dict[str, Tensor]]:
        """Run one batch. Return it, on the host, and each head's features [N, D], which may include padding."""
        batch = fixed_batch(examples) if self.hardware.is_static else ragged_batch(examples)
        with self.hardware.autocast(decoding=True):
            return batch, self.model.features(batch.to(self.hardware.device))
