"""Lets a server stop a search between two tokens, once nobody waits for its outputs."""

from collections.abc import Callable, Sequence

from torch import Tensor

from spanloom.models.model import Decoder, DecodeState
from spanloom.tasks.examples import Ids


class InterruptibleDecoder:
    """A decoder that calls `before_step` ahead of each step. To end the search, that raises an exception."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.start_id = decoder.start_id
        self.end_id = decoder.end_id
        self.before_step: Callable[[], None] = lambda: None

    def start(self, inputs: Sequence[Ids], limit: int, beams: int = 1) -> DecodeState:
        return _InterruptibleState(self._decoder.start(inputs, limit, beams), self.before_step)

    def caches_cross_attention(self, limit: int, beams: int) -> bool:
        return self._decoder.caches_cross_attention(limit, beams)


class _InterruptibleState:
    def __init__(self, state: DecodeState, before_step: Callable[[], None]) -> None:
        self._state = state
        self._before_step = before_step
        self.device = state.device

    def step(self, tokens: Tensor) -> Tensor:
        self._before_step()
        return self._state.step(tokens)

    def keep(self, rows: list[int]) -> None:
        self._state.keep(rows)

    def reorder_beams(self, parents: Tensor) -> None:
        self._state.reorder_beams(parents)
