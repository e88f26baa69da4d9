"""The caller's choices for a run that are not part of its recipe. This module does not import torch."""

from typing import NamedTuple

from spanloom.progress import Progress
from spanloom.signals import StopRequest


class RunOptions(NamedTuple):
    allowed_changes: list[str]  # the keys given to --allow-change
    stop: StopRequest
    progress: Progress
