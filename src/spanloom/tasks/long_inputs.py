"""A task's `long_inputs`: what an encoder reads of a text that has more tokens than fit in one input."""

from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from spanloom.settings import INTEGER, MAX_TOKENS, Key, Settings, invalid_key
from spanloom.storage.sequences import Ids

Method = Literal["cut", "windows", "head_and_tail"]
Combine = Literal["mean", "max"]
Overlap = Annotated[int, Field(ge=0, le=MAX_TOKENS), INTEGER]
_DEFAULT_OVERLAP = 128
_AFTER_READING = Key(affects_records=False)


class Windows(Settings):
    overlap: Annotated[Overlap | None, _AFTER_READING] = None  # the tokens that a window shares with the next
    combine: Annotated[Combine | None, _AFTER_READING] = None  # how the windows' logits give those of a whole text


class LongInputs(Settings):
    method: Annotated[Method, _AFTER_READING]
    windows: Annotated[Windows | None, _AFTER_READING] = None

    @model_validator(mode="before")
    @classmethod
    def _expand_short_forms(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {"method": "windows"} | values
        return values if isinstance(values, cls) else {"method": values}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.windows and self.method != "windows":
            raise invalid_key("windows", f"this has no effect with `{self.method}`.")
        return self


class Limits(NamedTuple):
    """All of a task's settings that decide how a text is fitted into an encoder's inputs."""

    length: int  # of an input, with its special tokens
    field: str | None  # the one to shorten, or None for the longest
    method: Method | None  # None: tags are read in parts that don't overlap
    overlap: int | None

    def parts(self, count: int, size: int) -> list[Ids]:
        """Return, for each input, the indices of at most `size` of `count` tokens."""
        size = max(1, size)
        if count <= size or self.method == "cut":
            return [np.arange(min(count, size))]
        if self.method == "head_and_tail":  # A quarter is from the head, as in Sun et al. (2019).
            head = (size + 3) // 4
            return [np.r_[:head, count - size + head : count]]
        overlap = min(_DEFAULT_OVERLAP, size // 2) if self.overlap is None else min(self.overlap, 3 * size // 4)
        return [np.arange(start, min(start + size, count)) for start in range(0, count - overlap, size - overlap)]
