"""The interface of a pipeline."""

from abc import abstractmethod
from typing import Annotated, Any

from pydantic import Field

from spanloom.inference.rows import Fields, RowRequest, RowResult
from spanloom.serving.model import ServedModel
from spanloom.settings import MAX_COUNT, MAX_TOKENS, Settings

Positive = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Overlap = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
InputLength = Annotated[int, Field(ge=8)]  # It leaves room for the special tokens.


class Pipeline(Settings):
    """One request's `parameters`, which are the fields of a subclass."""

    @abstractmethod
    def request(self, model: ServedModel, rows: list[Fields]) -> RowRequest:
        """Return what to compute. Raise InputError for what this model can't do."""

    @abstractmethod
    def reply(self, model: ServedModel, row: Fields, result: RowResult) -> Any:
        """Return the reply for one input."""

    def combine(self, replies: list[Any], is_batch: bool) -> Any:
        """Return the body of the response. `is_batch` says whether the inputs came in a list."""
        return replies if is_batch else replies[0]
