"""The default lengths of an encoder-decoder's tasks. They count tokens, and so depend on the tokenizer."""

from typing import TypeVar

from spanloom.tasks.corpus_settings import SpanCorruptionSettings
from spanloom.tasks.settings import TaskSettings
from spanloom.tokenization.tokenizer import Tokenizer

_Task = TypeVar("_Task", TaskSettings, SpanCorruptionSettings)


def with_tokenizer_lengths(task: _Task, tokenizer: Tokenizer) -> _Task:
    """Give the task the tokenizer's default for each length that the recipe leaves out."""
    defaults = {"input_length": tokenizer.spec.default_length, "mean_span_length": tokenizer.spec.default_span_length}
    unset = type(task).model_fields.keys() - task.model_fields_set
    return task.model_copy(update={key: value for key, value in defaults.items() if key in unset})


def default_target_length(longest: int | None, tokenizer: Tokenizer) -> int:
    """Return a limit with headroom over the `longest` known target, so that a longer answer to a new input fits.

    `longest` is None if no target shows how long an output may be.
    """
    highest = tokenizer.spec.default_length
    if longest is None:
        return highest // 2
    return min(highest, max(8, 1 << (longest + longest // 4).bit_length()))
