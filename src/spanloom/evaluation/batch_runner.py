"""What the runners of both families share. Each cuts its inputs into batches, which may be dealt to several ranks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from spanloom.devices.hardware import Hardware
from spanloom.tokenization.tokenizer import Tokenizer

M = TypeVar("M")
B = TypeVar("B")
R = TypeVar("R")
Dispatch = Callable[[Callable[[Any, Any], Any], Iterable[Any]], Iterator[Any]]


@dataclass(frozen=True)
class BatchRunner(Generic[M]):
    model: M
    tokenizer: Tokenizer
    hardware: Hardware
    dispatch: Dispatch | None = None

    def map_batches(self, work: Callable[[Self, B], R], batches: Iterable[B]) -> Iterator[R]:
        """The results in order, each batch's once. `work` may be sent to another process, and returns host values."""
        return self.dispatch(work, batches) if self.dispatch else (work(self, batch) for batch in batches)
