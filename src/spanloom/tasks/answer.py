"""What a record says that the model should predict."""

from typing import NamedTuple


class Answer(NamedTuple):
    """All of a record that is not its input. In classification, many rows share one."""

    target: str  # the full text that the model should write, or "" if that is not known
    references: tuple[str, ...]  # the correct answers, without explanations; an unlabelled row has none
    explanations: tuple[str, ...] = ()
    group: str | None = None  # the row's `group_by` value
    is_trained: bool = True
    is_scored: bool = True
    start: int = -1  # where the target begins in the input's last cell, if it is a stretch of that
    notes: tuple[str, ...] = ()  # what was odd about the row's spans, for the checks before training
